"""How well scores and alerts match labels. The metrics are scikit-learn's."""

from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
from sklearn import metrics

from gpu_iforest.detectors.detector import require_count
from gpu_iforest.errors import InputError
from gpu_iforest.tables.columns.labels import Labels, shown


@dataclass(frozen=True)
class Goals:
    """What to measure. `k` defaults to the number of anomalies, and one cost to 1 if the other is given."""

    k: int | None = None
    miss_cost: float | None = None
    false_alarm_cost: float | None = None

    def __post_init__(self) -> None:
        if self.k is not None:
            require_count("k", self.k)
        for name in ("miss_cost", "false_alarm_cost"):
            cost: Any = getattr(self, name)
            if cost is not None and not (isinstance(cost, Real) and 0 < float(cost) < 1e100):
                flag = "--" + name.replace("_", "-")
                raise InputError(f"{flag} ({name} in Python) must be a positive number; got {cost!r}")

    def cost(self, misses: Any, false_alarms: Any) -> Any:
        """The cost of these counts, or None if no cost was given."""
        if self.miss_cost is None and self.false_alarm_cost is None:
            return None
        return float(self.miss_cost or 1) * misses + float(self.false_alarm_cost or 1) * false_alarms


@dataclass(frozen=True)
class Alerts:
    """The outcome of alerting above `threshold`, which is None where each group has its own."""

    threshold: float | None
    caught: int
    misses: int
    false_alarms: int
    miss_rate: float
    false_alarm_rate: float
    cost: float | None

    @staticmethod
    def of(truth: np.ndarray, alerts: np.ndarray, threshold: float | None, goals: Goals) -> "Alerts":
        quiet, false_alarms, misses, caught = np.bincount(2 * truth + alerts, minlength=4).tolist()
        rates = misses / (misses + caught), false_alarms / (false_alarms + quiet)
        return Alerts(threshold, caught, misses, false_alarms, *rates, goals.cost(misses, false_alarms))

    def __str__(self) -> str:
        return (
            f"false alarms {self.false_alarm_rate:.2%} ({self.false_alarms:,}), "
            f"misses {self.miss_rate:.2%} ({self.misses:,})"
            + ("" if self.cost is None else f", cost {self.cost:,.10g}")
        )


@dataclass(frozen=True)
class Evaluation:
    """`rows` is `anomalies + normal + unlabelled + unscored`. Only the first two enter the metrics."""

    rows: int
    anomalies: int
    normal: int
    unlabelled: int
    unscored: int
    unscored_anomalies: int
    anomaly_labels: list[str]
    normal_labels: list[str]
    roc_auc: float
    average_precision: float
    k: int
    precision_at_k: float
    recall_at_k: float
    at_threshold: Alerts
    cheapest: Alerts | None

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    def lines(self) -> list[str]:
        threshold, chance = self.at_threshold.threshold, self.anomalies / (self.anomalies + self.normal)
        where = "each group's threshold" if threshold is None else f"threshold {threshold:.4f}"
        lines = [
            *self.row_lines(),
            f"ROC-AUC            {self.roc_auc:.4f}",
            f"Average precision  {self.average_precision:.4f} (by chance {chance:.4f})",
            f"Top {self.k:<14,} precision {self.precision_at_k:.2%}, recall {self.recall_at_k:.2%}",
            f"At {where}: {self.at_threshold}",
        ]
        if self.cheapest is not None:
            lines.append(f"Cheapest, --threshold {self.cheapest.threshold}: {self.cheapest}")
        return lines

    def row_lines(self) -> list[str]:
        """Which rows were judged, and as what."""
        judged = (
            f"Anomalies ({shown(self.anomaly_labels)}): {self.anomalies:,}. "
            f"Normal rows ({shown(self.normal_labels)}): {self.normal:,}."
        )
        left_out = (
            f"Left out: {self.unlabelled:,} without a label, and {self.unscored:,} without a score "
            f"(anomalies among those: {self.unscored_anomalies:,})."
        )
        return [judged, left_out] if self.unlabelled or self.unscored else [judged]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def measure(
    scores: np.ndarray, alerts: np.ndarray, labels: Labels, threshold: float | None, goals: Goals
) -> Evaluation:
    """Judge (rows,) float64 scores, NaN where a row has none, and boolean alerts."""
    labelled, scored = ~np.isnan(labels.truth), ~np.isnan(scores)
    judged = labelled & scored
    truth, scores = labels.truth[judged] == 1, scores[judged]
    anomalies, unscored = int(truth.sum()), int(np.sum(labelled & ~scored))
    normal, unlabelled = len(truth) - anomalies, int(np.sum(~labelled))
    if not (anomalies and normal):
        advice = ". If a blank means normal, give --normal-label ''" if anomalies and unlabelled else ""
        raise InputError(
            f"metrics need both anomalies and normal rows, and there are {anomalies:,} labelled as anomalies "
            f"and {normal:,} as normal ({unlabelled:,} rows have no label, and {unscored:,} no score){advice}"
        )
    k, cheapest = int(min(goals.k or anomalies, len(truth))), None
    false_alarm_rates, recalls, lowest = metrics.roc_curve(truth, scores)
    caught, false_alarms = np.rint(recalls * anomalies), np.rint(false_alarm_rates * normal)
    hits = float(np.interp(k, caught + false_alarms, caught))  # Rows tied for the last places share them.
    if (costs := goals.cost(anomalies - caught, false_alarms)) is not None:
        best = int(np.argmin(costs))  # Of equals, it has the fewest alerts.
        cut = _plainest(float(scores[scores < lowest[best]].max(initial=0)), float(min(lowest[best], 1)))
        cheapest = Alerts.of(truth, scores > cut, cut, goals)
    return Evaluation(
        rows=len(judged),
        anomalies=anomalies,
        normal=normal,
        unlabelled=unlabelled,
        unscored=unscored,
        unscored_anomalies=int(np.sum(labels.truth[~scored] == 1)),
        anomaly_labels=labels.anomalies,
        normal_labels=labels.normals,
        roc_auc=float(metrics.auc(false_alarm_rates, recalls)),
        average_precision=float(metrics.average_precision_score(truth, scores)),
        k=k,
        precision_at_k=hits / k,
        recall_at_k=hits / anomalies,
        at_threshold=Alerts.of(truth, alerts[judged], threshold, goals),
        cheapest=cheapest,
    )


def _plainest(quiet: float, alert: float) -> float:
    """A number that is easy to type, midway between the highest quiet score and the lowest alert."""
    rounded = (round((quiet + alert) / 2, digits) for digits in range(2, 18))
    return next((value for value in rounded if quiet <= value < alert), quiet)
