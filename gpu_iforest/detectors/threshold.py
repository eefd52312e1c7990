"""Setting the alert threshold.

"auto" is the 99.9th percentile of up to 8,192 reference rows, with plausible values in their gaps. With
very few rows, each half is scored by a forest grown on the other, which errs toward silence.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpu_iforest.detectors.detector import Calibration
from gpu_iforest.forest import LEAF_ONE, Forest
from gpu_iforest.forest.scaling import bounded
from gpu_iforest.forest.score import half_power
from gpu_iforest.growing.relations import completed

FALSE_ALARMS = 0.001  # what contamination="auto" aims at
AMPLE = (256, 2000)  # rows enough not to be overfitted: ROWS_A_FEATURE each, within these bounds
ROWS_A_FEATURE = 32
FEWEST = 8  # with fewer rows, a half is too small to grow a forest on or to score
TAIL_ROWS = 16
TAIL_TAPER = 0.75  # scores are bounded, so their tail thins faster than an exponential
QUANTILES = 1025

Score = Callable[[Forest, np.ndarray], np.ndarray]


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


def at_share(scores: np.ndarray, share: float) -> Calibration:
    """Flag `share` of the training rows, as scikit-learn does. Rows tied at the threshold are not flagged."""
    scores = scores[~np.isnan(scores)]
    return calibration(scores, -np.percentile(-scores, 100.0 * share))


def automatic(
    forest: Forest, rows: np.ndarray, score: Score, regrow: Callable[[np.ndarray], Forest]
) -> Calibration:
    """Aim at FALSE_ALARMS on rows to come, from reference `rows` that are free of sentinels.

    A forest on few rows scores those rows lower than new ones, which would set the threshold too low.
    So each half of them is also scored by a forest grown on the other.
    """

    def cross_scores(*halves: np.ndarray) -> list[np.ndarray]:
        return [score(_without_fences(regrow(seen)), other) for seen, other in (halves, halves[::-1])]

    own = score(_without_fences(forest), rows)
    threshold = _quantile(own)
    if len(rows) >= ample_rows(rows.shape[1]):
        threshold = alerting_on_oddest(threshold, own)  # which matters under 1,000 rows
    elif len(rows) >= FEWEST:
        unseen = cross_scores(*np.array_split(rows, 2))
        if max(map(np.median, unseen)) > threshold:  # the halves are different modes: interleave them
            unseen = cross_scores(rows[::2], rows[1::2])
        threshold = max(threshold, _extrapolated(np.concatenate(unseen)))
    return calibration(own, min(threshold, ceiling(forest)), FALSE_ALARMS)


def with_gaps_drawn(score: Score, forest: Forest, rows: np.ndarray) -> np.ndarray:
    """A robust forest's scores for `rows` with their gaps drawn, since rows with gaps score too low."""
    scores, gaps = score(forest, rows), np.isnan(rows)
    gaps[scores.argmax()] = False  # keep the top score, so that its row can still be an alert
    if forest.envelope is None or forest.relations is None or not gaps.any():
        return scores
    scaling = forest.scaling
    drawn = completed(forest.relations, bounded(scaling.apply(rows)), np.random.default_rng(2))
    with np.errstate(over="ignore"):
        return score(forest, np.where(gaps, drawn / scaling.scale + scaling.center, rows))


def held_out(scores: np.ndarray) -> Calibration:
    """Aim at FALSE_ALARMS, from the scores of rows that no fit has seen."""
    scores = scores[~np.isnan(scores)]
    few = FEWEST <= len(scores) < 1 / FALSE_ALARMS
    return calibration(scores, min(_extrapolated(scores) if few else _quantile(scores), 1), FALSE_ALARMS)


def alerting_on_oddest(threshold: float, scores: np.ndarray) -> float:
    """A threshold that the highest of some hundred training `scores` passes, unless it is tied."""
    second, oddest = np.sort(np.nan_to_num(scores))[-2:]
    return float(min(threshold, max(second, np.nextafter(oddest, 0))))


def _quantile(scores: np.ndarray) -> float:
    """The score that FALSE_ALARMS of such rows pass, or the highest where there are too few to tell."""
    return float(np.quantile(scores, 1 - FALSE_ALARMS, method="weibull"))


def _extrapolated(scores: np.ndarray) -> float:
    """The same for few rows, from an exponential tail through the highest scores."""
    tail = np.sort(scores)[-TAIL_ROWS - 1 :]
    rarer = (len(tail) - 1) / len(scores) / FALSE_ALARMS
    return max(_quantile(scores), tail[0] + TAIL_TAPER * np.mean(tail[1:] - tail[0]) * np.log(rarer))


def _without_fences(forest: Forest) -> Forest:
    """Fences alert whatever the threshold, so they have no say in it."""
    return (
        forest if forest.envelope is None else replace(forest, envelope=replace(forest.envelope, breach=1.0))
    )


def longest_path(forest: Forest) -> float:
    """No row's mean path through the trees is longer."""
    return float(forest.trees.leaves.max(axis=1).mean() / LEAF_ONE)


def ceiling(forest: Forest) -> float:
    """A threshold that every row outside a fence still passes."""
    if forest.envelope is None:
        return 1.0
    longest = longest_path(forest) / forest.envelope.breach
    return float(half_power(np.float64(1.001 * longest / forest.normaliser)))
