"""Finding the readings of a reference that are no measurements, such as -9999 or 9.9E+37.

A failure code is a sentinel however often it comes, if it lies over two ranges from the rest. That is a
usual one such as 9999, 3276.7 or 1e30, or a huge value that repeats and is a million times the rest.
Any other sentinel fills at most 5% of the rows, and lies over 30 ranges from the rest; or over 2, if the
same non-zero value repeats in a continuous signal. A far value that fills more rows is a level.
"""

import numpy as np

from gpu_iforest.growing.levels import MODE_ROWS, STATES, ranked

RARE = 0.05
SENTINEL_RANGES, REPEAT_RANGES = 30, 2
_WHOLE_CODES = (999, 7999, 9999, 99999, 999999, 9999999, 32767, 32768, 65535)
CODES = [
    code / scale for code in _WHOLE_CODES for scale in (1, 10, 100) if code >= 300 * scale
]  # of either sign
HUGE, ABSURD = 1e9, 9.9e29  # From the first on, a value may be a code. From the second on, it is one.
MOST_CODES = 8  # in one sensor
WIDEST = np.array([[-1], [1]]) * np.finfo(np.float64).max


def drop_sentinels(ordered: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Take the sentinels out of (features, rows), sorted with NaN last, and out of their `counts`, in place.

    Returns the (2, features) bounds outside which a reading is one.
    """
    trusted = np.repeat(WIDEST, len(ordered), axis=1)
    ends = np.abs([ordered[:, 0], ranked(ordered, counts - 1)])
    for at in np.flatnonzero((_is_code(ends) | (ends >= HUGE)).any(axis=0)):
        trusted[:, at] = _within_codes(ordered[at, : counts[at]])
    _keep_within(ordered, counts, trusted)

    tails = np.where(counts >= 10, np.maximum(1, counts * RARE), 0).astype(int)
    places = np.minimum(np.arange(tails.max() + 2)[:, None], tails)
    bottom, top = ranked(ordered, places), ranked(ordered, counts - 1 - places)
    continuous = (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) >= MODE_ROWS
    trusted[0] = np.fmax(trusted[0], -_before_far_tail(-bottom, -top[-1], continuous))
    trusted[1] = np.fmin(trusted[1], _before_far_tail(top, bottom[-1], continuous))
    _keep_within(ordered, counts, trusted)
    return trusted


def _is_code(values: np.ndarray) -> np.ndarray:
    size = np.minimum(np.abs(values), 2 * ABSURD)
    return np.isin(size.astype(np.float32), np.array(CODES, np.float32)) | (size >= ABSURD)


def _within_codes(readings: np.ndarray) -> tuple[float, float]:
    """The bounds that lie half way from one sensor's readings to the nearest failure code on each side."""
    values, rows = np.unique(readings, return_counts=True)
    size, frequent = np.abs(values), rows > RARE * len(readings)
    suspect = _is_code(values) | (frequent & (size >= HUGE))
    rest = values[~suspect] if not suspect.all() else np.zeros(1)
    beyond, largest = np.maximum(rest[0] - values, values - rest[-1]), np.abs(rest).max()
    far = beyond > max(REPEAT_RANGES * (rest[-1] - rest[0]), largest / STATES)
    if np.sum(suspect & (beyond > 0)) > MOST_CODES:
        return WIDEST[0, 0], WIDEST[1, 0]
    far &= _is_code(values) | (size > 1e6 * largest)
    # A sensor that only reads 0 and 32767 is off and on.
    codes = values[suspect & far & ((largest > 0) | ~frequent | (size >= ABSURD))]
    low = np.max(rest[0] / 2 + codes[codes < rest[0]] / 2, initial=WIDEST[0, 0])
    return low, np.min(rest[-1] / 2 + codes[codes > rest[-1]] / 2, initial=WIDEST[1, 0])


def _keep_within(ordered: np.ndarray, counts: np.ndarray, trusted: np.ndarray) -> None:
    for at in np.flatnonzero((ordered[:, 0] < trusted[0]) | (ranked(ordered, counts - 1) > trusted[1])):
        kept = ordered[at, (ordered[at] >= trusted[0, at]) & (ordered[at] <= trusted[1, at])]
        ordered[at], counts[at] = np.nan, len(kept)
        ordered[at, : len(kept)] = kept


def _before_far_tail(tail: np.ndarray, base: np.ndarray, continuous: np.ndarray) -> np.ndarray:
    """The bound that parts each feature's rare, far, high values from the rest.

    `tail` is (values, features), descending from the highest; `base` is where the bulk starts.
    """
    gaps, rest = tail[:-1] - tail[1:], tail - base
    # A constant or a flag has no range of its own to measure by.
    ranges = np.where(tail[-1] > base, rest, SENTINEL_RANGES * np.maximum(rest, np.abs(base)))
    ranges = np.where(ranges > 0, ranges, np.inf)
    repeats = np.zeros(gaps.shape, bool)
    repeats[1:] = continuous & (tail[1:-1] == tail[:-2]) & (tail[1:-1] != 0)
    few = np.arange(1, len(tail))[:, None] < MODE_ROWS
    codes = (np.cumsum(gaps > 0, axis=0) <= MOST_CODES) & (tail[:-1] != 0)  # zero is "off", not a code
    far = (gaps > np.where(repeats, REPEAT_RANGES, SENTINEL_RANGES) * ranges[1:]) & (few | codes)
    count = (far * np.arange(1, len(tail))[:, None]).max(axis=0)
    last, reach = ranked(tail.T, count), SENTINEL_RANGES * ranked(ranges.T, count)
    return last + np.where(count > 0, np.minimum(reach, ranked(gaps.T, count - 1) / 2), reach)
