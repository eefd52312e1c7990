"""The functional forest of Staerman, Mozharovskyi, Clémençon and d'Alché-Buc.

Rows are curves. They are projected on the atoms of a dictionary, and each node tests one projection.

A projection is divided by the curve's size, so it sees shape alone. A few splits test the size itself, and
a curve k times the largest usual size has its path divided by k.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar

import numpy as np

from gpu_iforest.arrays import spaced
from gpu_iforest.detectors.detector import require_choice
from gpu_iforest.detectors.kinds.standard import grow_standard
from gpu_iforest.detectors.mapped import MappedDetector, MappedFit
from gpu_iforest.errors import InputError
from gpu_iforest.forest import Forest, Scaling
from gpu_iforest.forest.atoms import GRID, MAX_WEIGHT, Atoms
from gpu_iforest.forest.maps import mapped
from gpu_iforest.growing.levels import MARGIN
from gpu_iforest.growing.statistics import USUAL, Statistics

ATOMS = 256
MEASURED_ROWS = 512
WIDEST, FURTHEST = 8, 32  # a point's spread and its distance from the origin, in typical spreads
CYCLES = 10  # the most that a Fourier atom has along a curve


@dataclass(frozen=True, eq=False)
class FunctionalDetector(MappedDetector):
    column_map: Atoms

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.forest.normals is None, "each node must test one projection")


class FunctionalFit(MappedFit):
    options: ClassVar = {"dictionary": "fourier", "alpha": 0.5}
    detector_type = FunctionalDetector

    def draw_map(self) -> Atoms:
        dictionary, alpha = self.option("dictionary"), self.option("alpha")
        require_choice("dictionary", dictionary, DICTIONARIES)
        if not (isinstance(alpha, Real) and 0 <= float(alpha) <= 1):
            raise InputError(
                f"alpha must lie from 0, for slopes alone, to 1, for values alone; got {alpha!r}"
            )
        # All points share one origin and unit, so a curve keeps its shape; only a stray point has its own.
        stats = self.stats
        middle, moving = np.nan_to_num(stats.usual[1]), stats.spread[stats.spread > 0]
        typical = np.quantile(moving, 0.5, method="lower") if len(moving) else 1 / stats.scaling().scale
        unit = np.clip(np.maximum(stats.spread / WIDEST, typical), 1e-307, 1e305)
        center = np.clip(
            np.quantile(middle, 0.5, method="lower"), middle - FURTHEST * unit, middle + FURTHEST * unit
        )
        atoms = DICTIONARIES[dictionary](ATOMS, len(middle), self.rng)
        peaks = np.maximum(np.abs(atoms).max(axis=1, keepdims=True), 1e-300)
        weights = np.rint(atoms / peaks * MAX_WEIGHT).astype(np.int16)
        draft = Atoms(Scaling(np.nan_to_num(center), 1 / unit), weights, float(alpha), np.ones(2))
        sizes = np.quantile(mapped(draft, spaced(self.sample.rows, MEASURED_ROWS))[:, -2:], USUAL[-1], axis=0)
        return replace(draft, usual_sizes=np.where(sizes >= 1, sizes * (1 + MARGIN), GRID))

    def grow(self) -> Forest:
        projections = mapped(self.column_map, self.sample.rows)
        scaling = Statistics.of(spaced(projections, MEASURED_ROWS)).scaling()
        return grow_standard(projections, self.sample.picks, scaling, self.rng)


def _fourier(count: int, points: int, rng: np.random.Generator) -> np.ndarray:
    cycles, phase = rng.uniform(0, min(CYCLES, points / 2), (count, 1)), rng.random((count, 1))
    return np.cos(2 * np.pi * (cycles * np.arange(points) / points + phase))


def _wavelet(count: int, points: int, rng: np.random.Generator) -> np.ndarray:
    """Mexican hats, from about a point wide to half the curve."""
    width = 0.5 * points ** rng.random((count, 1))
    squares = np.square((np.arange(points) - rng.uniform(-0.5, points - 0.5, (count, 1))) / width)
    return (1 - squares) * np.exp(-squares / 2)


def _brownian(count: int, points: int, rng: np.random.Generator) -> np.ndarray:
    """Random walks, each from a point of its own, so that neither end of a curve counts for less."""
    walks = rng.standard_normal((count, points + 1)).cumsum(axis=1)
    return walks[:, 1:] - np.take_along_axis(walks, rng.integers(max(points, 2) - 1, size=(count, 1)), axis=1)


DICTIONARIES = {"fourier": _fourier, "wavelet": _wavelet, "brownian": _brownian}
