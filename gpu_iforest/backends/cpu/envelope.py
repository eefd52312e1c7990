"""`Envelope.divisors` for a tile. `marks` is (2, TILE) float32: the greatest distance, and 1 if breached."""

from typing import Any

import numpy as np

from gpu_iforest.backends.cpu.memory import load, store
from gpu_iforest.backends.cpu.target import TILE
from gpu_iforest.backends.cpu.vectors import any_true, convert, full, jit, larger, where


@jit
def _judge(forest: Any, axis: int, along: Any, marks: Any) -> None:
    distance = abs(along - forest.middle[axis]) * forest.reach[axis]
    store(marks, 0, larger(distance, load(marks, 0, TILE)))
    breached = (along < forest.low[axis]) | (along > forest.high[axis])
    if any_true(breached):
        store(marks, TILE, where(breached, 1, load(marks, TILE, TILE)))


@jit
def judge_readings(forest: Any, tile: Any, marks: Any) -> None:
    """Start the marks from the readings, while the gaps are still NaN."""
    store(marks, 0, full(TILE, 0.5, np.float32))
    store(marks, TILE, full(TILE, 0, np.float32))
    for feature in range(forest.features):
        values = load(tile, feature * TILE, TILE)
        _judge(forest, feature, values, marks)
        for gap in range(forest.voids):
            edge = 2 * gap * forest.features + feature
            above, below = forest.void[edge], forest.void[edge + forest.features]
            if above < below:
                store(marks, TILE, where((values > above) & (values < below), 1, load(marks, TILE, TILE)))


@jit
def judge_residuals(forest: Any, tile: Any, marks: Any, divisors: Any) -> None:
    """Add the residuals of the filled tile to the marks, and multiply the divisors by the verdict."""
    size = forest.size
    for block in range(forest.blocks):
        for slot in range(block * size, (block + 1) * size):
            if forest.members[slot] == forest.features:
                continue
            total = full(TILE, 0, np.float32)
            for member in range(size):
                values = load(tile, forest.members[block * size + member] * TILE, TILE)
                total += values * forest.weights[slot * size + member]
            _judge(forest, forest.features + forest.members[slot], total, marks)
    stretch = 1 + forest.weight * convert(load(marks, 0, TILE) - 0.5, np.float64)
    stretch = where(load(marks, TILE, TILE) > 0, stretch * forest.breach, stretch)
    store(divisors, 0, load(divisors, 0, TILE) * stretch)
