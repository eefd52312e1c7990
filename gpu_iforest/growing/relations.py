"""Finding which sensors predict one another."""

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.forest import Relations
from gpu_iforest.forest.columns import MAX_BLOCK

ROWS = 4096
ROWS_A_MEMBER = 8  # with fewer, a block's residuals would mostly be overfitting
RIDGE = 1e-6
FAR = 64  # in spreads. A row beyond it would dominate the covariance
GRID = 2.0**12  # FAR * GRID and ROWS keep every sum of products exact, whatever BLAS's threads do
REDRAWS = 24  # at most
SETTLED = 1.1  # they end once no relation tightens by this much
READINGS_A_MEMBER = 4  # a feature read less often than this is related to no other
WINDOW = 2048  # features further apart than this in a row are not compared
NEIGHBOURS = 8
CHUNK_CELLS = 1 << 17
TIGHT = 0.99  # a feature this correlated with another stays beside it


def fit_relations(rows: np.ndarray, largest_block: int = MAX_BLOCK) -> Relations:
    """Fit to bounded, standardised (rows, features) float32, which may have gaps."""
    rows = spaced(rows, ROWS)
    far = (np.abs(rows) > FAR).any(axis=1)
    # Far rows are dropped only while they are few, as a rare flag is far whenever it is set.
    rows = _within(rows[~far] if 0 < far.mean() < 0.25 else rows)
    gaps = np.isnan(rows)
    filled = np.where(gaps, np.float32(0), rows)
    readings = len(rows) - gaps.sum(axis=0)
    paired = np.median(readings) ** 2 / len(rows)  # the rows in which two features are both read
    size = int(np.clip(paired // ROWS_A_MEMBER, 1, largest_block))
    scarce = readings < READINGS_A_MEMBER * min(size, len(readings))
    unrelated = (readings < len(rows)) & (scarce | ~filled.any(axis=0))
    rows[:, unrelated] = filled[:, unrelated] = 0
    members = related_blocks(series := on_grid(filled.T), size)
    gaps = np.isnan(rows)
    if not gaps.any():
        return _gaussian(members, series)
    # Gaps are drawn, since expected values would overstate every relation, and more so at each turn.
    rng = np.random.default_rng(0)
    spread = np.sqrt((filled * filled).sum(axis=0) / np.maximum(readings, 1))
    drawn = np.where(gaps, _within(spread * rng.standard_normal(rows.shape)), rows)
    relations = _gaussian(members, on_grid(drawn.T))
    for _ in range(REDRAWS):
        earlier, relations = (
            relations,
            _gaussian(members, on_grid(_within(completed(relations, rows, rng)).T)),
        )
        if (
            np.einsum("bii->bi", relations.precision) < SETTLED * np.einsum("bii->bi", earlier.precision)
        ).all():
            break
    return relations


def completed(relations: Relations, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bounded float32 rows, each gap drawn given the rest of its block: they scatter as whole rows do."""
    if not (gaps := np.isnan(rows)).any():
        return rows
    gapped = np.flatnonzero(gaps.any(axis=1))
    members, varies = relations.members, np.fmin.reduce(rows) < np.fmax.reduce(rows)
    mixing = np.linalg.inv(np.linalg.cholesky(relations.precision)).astype(np.float32)
    whole, step = rows.copy(), max(1, CHUNK_CELLS // rows.shape[1])
    for some in np.split(gapped, range(step, len(gapped), step)):
        white = rng.standard_normal((*members.shape, len(some)), np.float32)
        noise = np.empty((rows.shape[1] + 1, len(some)), np.float32)
        noise[members] = np.einsum("bji,bjr->bir", mixing, white)  # not BLAS, whose sums vary with threads
        # A draw of the whole row, moved by what the readings say of the gaps.
        drawn, read = noise[:-1].T * varies, rows[some]
        whole[some] = np.where(np.isnan(read), relations.filled(read - drawn) + drawn, read)
    return whole


def _within(rows: np.ndarray) -> np.ndarray:
    return np.clip(rows, -FAR, FAR)


def on_grid(values: np.ndarray) -> np.ndarray:
    steps = values * np.float32(GRID)
    return np.multiply(np.rint(steps, out=steps), 1 / GRID, dtype=np.float64)


def _moments(series: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean, one over the deviation, and correlation of (..., features, rows). A constant is unrelated."""
    mean = series.mean(axis=-1)
    covariance = series @ series.swapaxes(-1, -2) / series.shape[-1] - mean[..., None] * mean[..., None, :]
    variance = np.einsum("...ii->...i", covariance)
    live = variance > 1e-9
    inverse = 1 / np.sqrt(np.where(live, variance, 1))
    correlation = covariance * (inverse * live)[..., None] * (inverse * live)[..., None, :]
    np.einsum("...ii->...i", correlation)[...] = 1
    return mean, inverse, correlation


def _gaussian(members: np.ndarray, series: np.ndarray) -> Relations:
    """Of (features, rows) `on_grid`."""
    blocks = series[members]
    blocks[members < 0] = 0
    mean, inverse, correlation = _moments(blocks)
    precision = np.linalg.inv(correlation + RIDGE * np.eye(members.shape[1]))
    precision *= inverse[:, :, None] * inverse[:, None]
    precision = (precision + precision.swapaxes(1, 2)) / 2
    return Relations(members, precision, (precision * mean[:, None]).sum(axis=2))


def related_blocks(series: np.ndarray, size: int) -> np.ndarray:
    """Group (features, rows) into (blocks, size) members, keeping the most correlated pairs together."""
    features = len(series)
    if features <= size:
        return np.arange(features, dtype=np.int32)[None]
    groups: list[list[int]] = []
    strongest = np.empty(features)
    for start in range(0, features, WINDOW):
        strength = np.abs(_moments(series[start : start + WINDOW])[2] - np.eye(min(WINDOW, features - start)))
        groups += [[start + feature for feature in group] for group in _groups(strength, size)]
        strongest[start : start + WINDOW] = strength.max(axis=1)
    blocks: list[list[int]] = []
    roomy: list[list[int]] = []
    for group in sorted(groups, key=len, reverse=True):
        block = next((block for block in roomy if len(block) + len(group) <= size), None)
        if block is None:
            blocks.append(block := [])
            roomy.append(block)
        block += group
        if len(block) == size:
            roomy.remove(block)
    _even_out(blocks, strongest)
    size = max(map(len, blocks))
    return np.array([sorted(block) + [-1] * (size - len(block)) for block in blocks], np.int32)


def _even_out(blocks: list[list[int]], strongest: np.ndarray) -> None:
    """Move weakly correlated features into small blocks, whose members would have too few to predict them."""
    block_of = {feature: block for block in blocks for feature in block}
    for feature in np.argsort(strongest, kind="stable")[: np.count_nonzero(strongest < TIGHT)].tolist():
        smallest = min(blocks, key=len)
        if len(block_of[feature]) > len(strongest) / len(blocks) >= len(smallest) + 1:
            block_of[feature].remove(feature)
            smallest.append(feature)


def _groups(strength: np.ndarray, size: int) -> list[list[int]]:
    """Merge features along their strongest correlations first, while a group stays within `size`."""
    nearest = np.argsort(-strength, axis=1, kind="stable")[:, :NEIGHBOURS]
    order = np.argsort(-np.take_along_axis(strength, nearest, axis=1), axis=None, kind="stable")
    group_of = [[feature] for feature in range(len(strength))]
    for one, other in zip((order // nearest.shape[1]).tolist(), nearest.flat[order].tolist(), strict=True):
        group, joining = group_of[one], group_of[other]
        if group is not joining and len(group) + len(joining) <= size:
            group += joining
            for feature in joining:
                group_of[feature] = group
    return [group for feature, group in enumerate(group_of) if group[0] == feature]
