"""Naming, in an input's findings, the sensor that leads most of its alerts."""

from dataclasses import dataclass

import numpy as np

from gpu_iforest.jobs.findings import ANOMALY, Finding
from gpu_iforest.jobs.leads import Leads
from gpu_iforest.jobs.scorer import Scorer
from gpu_iforest.jobs.tally import Tally


@dataclass(frozen=True)
class LedFinding(Finding):
    """`sensor` leads `lead_share` of the alerts. `rounding` is its step, if that is why, or else None."""

    sensor: str
    lead_share: float
    rounding: float | None


def attributed(findings: list[Finding], tally: Tally, scorer: Scorer) -> list[Finding]:
    """The `findings` of a tally, with the sensor added to the last anomaly among them."""
    anomalies = [finding for finding in findings if finding.kind == ANOMALY]
    if not (anomalies and len(tally.sample)):
        return findings
    leads = Leads.of(scorer, tally.sample)
    sensor, share = int(leads.shares.argmax()), float(leads.shares.max())
    if share <= 0.5:
        return findings
    last, name, step = anomalies[-1], scorer.schema.sensors[sensor], leads.rounding(sensor)
    message = f"{last.message}; {name} leads {share:.0%} of the alerts"
    if step is not None:
        message += (
            f", because it is rounded to {np.format_float_positional(step, trim='-')}, more coarsely than in "
            "the reference: export more decimals, or fit to readings that are rounded alike"
        )
    led = LedFinding(last.kind, last.file, message, name, share, step)
    return [led if finding is last else finding for finding in findings]
