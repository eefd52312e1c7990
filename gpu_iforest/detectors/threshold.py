"""Setting the alert threshold.

"auto" is the 99.9th percentile of up to 8,192 reference rows, with plausible values in their gaps. With
very few rows, each half is scored by a forest grown on the other, which errs toward silence.
"""

import numpy as np

from gpu_iforest.detectors.detector import Calibration
from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.forest.score import half_power

FALSE_ALARMS = 0.001  # what contamination="auto" aims at
AMPLE = (256, 2000)  # rows enough not to be overfitted: ROWS_A_FEATURE each, within these bounds
ROWS_A_FEATURE = 32
FEWEST = 8  # with fewer rows, a half is too small to grow a forest on or to score
TAIL_ROWS = 16
TAIL_TAPER = 0.75  # scores are bounded, so their tail thins faster than an exponential
QUANTILES = 1025


def reference_rows(features: int) -> int:
    """How many rows set an automatic threshold."""
    return int(np.clip((1 << 23) // features, AMPLE[1], 8192))


def ample_rows(features: int) -> int:
    return int(np.clip(ROWS_A_FEATURE * features, *AMPLE))


def calibration(scores: np.ndarray, threshold: float, expected: float | None = None) -> Calibration:
    """Record a threshold beside the reference `scores`, which have no NaN."""
    flagged = float(np.mean(scores > threshold))
    ranks = np.rint(np.linspace(0, len(scores) - 1, QUANTILES)).astype(int)
    expected = flagged if expected is None else expected
    return Calibration(float(threshold), expected, flagged, len(scores), np.sort(scores)[ranks])


def at_share(scores: np.ndarray, share: float, labels: np.ndarray | None = None) -> Calibration:
    """Flag `share` of the training rows that are no known anomalies. Rows tied at the threshold are not."""
    scores = scores[~np.isnan(scores) & (labels is None or labels >= 0)]
    return calibration(scores, -np.percentile(-scores, 100.0 * float(share)))


def held_out(scores: np.ndarray) -> Calibration:
    """Aim at FALSE_ALARMS, from the scores of rows that no fit has seen."""
    scores = scores[~np.isnan(scores)]
    few = FEWEST <= len(scores) < 1 / FALSE_ALARMS
    return calibration(scores, min(extrapolated(scores) if few else rare_score(scores), 1), FALSE_ALARMS)


def alerting_on_oddest(threshold: float, scores: np.ndarray) -> float:
    """A threshold that the highest of some hundred training `scores` passes, unless it is tied."""
    second, oddest = np.sort(np.nan_to_num(scores))[-2:]
    return float(min(threshold, max(second, np.nextafter(oddest, 0))))


def rare_score(scores: np.ndarray) -> float:
    """The score that FALSE_ALARMS of such rows pass, or the highest where there are too few to tell."""
    return float(np.quantile(scores, 1 - FALSE_ALARMS, method="weibull"))


def extrapolated(scores: np.ndarray) -> float:
    """The same for few rows, from an exponential tail through the highest scores."""
    tail = np.sort(scores)[-TAIL_ROWS - 1 :]
    rarer = (len(tail) - 1) / len(scores) / FALSE_ALARMS
    return max(rare_score(scores), tail[0] + TAIL_TAPER * np.mean(tail[1:] - tail[0]) * np.log(rarer))


def longest_path(forest: Forest) -> float:
    """No row's mean path through the trees is longer."""
    return float(forest.trees.leaves.max(axis=1).mean() / LEAF_ONE)


def ceiling(forest: Forest) -> float:
    """A threshold that every row outside a fence still passes."""
    if forest.envelope is None:
        return 1.0
    longest = longest_path(forest) / forest.envelope.breach
    return float(half_power(np.float64(1.001 * longest / forest.normaliser)))
