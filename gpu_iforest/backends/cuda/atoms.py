"""The functional forest on a GPU. One matmul gives the atoms' products with the curves and their slopes."""

import numpy as np

from gpu_iforest.backends.cuda.engines import Engine, Gather
from gpu_iforest.backends.cuda.mapped import CudaMappedScorer, Feed, Multiplied
from gpu_iforest.forest import Forest
from gpu_iforest.forest.atoms import GRID, LIMIT, Atoms


class CudaAtomsScorer(CudaMappedScorer):
    @staticmethod
    def engine_for(forest: Forest, atoms: Atoms) -> Engine:
        (values, value_factors), (slopes, slope_factors) = atoms.terms
        # A product with a curve's slopes is one with its values, which these whole numbers weigh.
        by_parts = -np.diff(np.pad(slopes, ((0, 0), (1, 1))))
        feed = Feed(forest, atoms.scaling, np.vstack([values, by_parts]), LIMIT=LIMIT, GRID=GRID, BRIDGED=1)
        defines = {"ATOMS": len(values), "USED": f"{atoms.alpha != 0:d}, {atoms.alpha != 1:d}"}
        factors = np.concatenate([value_factors, slope_factors, atoms.usual_sizes], axis=None)
        return Multiplied(forest, feed, Gather(forest), "mix", defines, factors)
