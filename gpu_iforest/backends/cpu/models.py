"""What the kernels read of a model that is more than one `PackedForest`."""

from typing import Any, ClassVar

import numpy as np
from numpy import float32, float64, int32, int64

from gpu_iforest.backends.cpu.packing import Packed, PackedForest, packed
from gpu_iforest.forest import Forest, Normals, Trees
from gpu_iforest.forest.atoms import Atoms
from gpu_iforest.forest.maps import ColumnMap
from gpu_iforest.forest.networks import Networks
from gpu_iforest.forest.temporal import TemporalForest

BLOCK = 4  # a map's products summed at once: enough to keep the multipliers busy, and few enough not to spill
CACHE_LINE = 64
WINDOW_LINES = 6  # of float64, as long as a column, in the work area of `maps.windows`
_HEAPS = {"cuts": float32, "heaps": int32, "slots": int}


class PackedSeries(Packed):
    """A `TemporalForest`, with the fields of its `Forecast`, `UsedTerms`, `Charts` and `Pooling`."""

    FIELDS: ClassVar = {
        **dict.fromkeys(["level", "surprise", "movement"], PackedForest),
        **dict.fromkeys(["blocks", "size", "terms"], int),  # the shape of the used terms
        **dict.fromkeys(["members", "places"], int32),
        **dict.fromkeys(["trusted", "weights", "doubts", "offset", "reach"], float32),
        **dict.fromkeys(["scatter", "middle", "chart_reach"], float32),
        **dict.fromkeys(["usual", "unit", "limits"], float64),
    }

    def __init__(self, forest: TemporalForest) -> None:
        used, charts, walks = forest.forecast.used, forest.charts, list(map(packed, forest.forests))
        fields = charts.contents() | forest.forecast.contents() | used._asdict() | forest.pooling.contents()
        fields |= zip(self.FIELDS, (*walks, *used.places.shape), strict=False)
        super().__init__(**fields, chart_reach=charts.reach)
        self.row_work = sum(walk.row_work for walk in walks) + used.places.size


class PackedNodewise(Packed):
    """`normals` are dense, and each is `width` floats, which is whole cache lines."""

    FIELDS: ClassVar = {
        "forest": PackedForest,
        **_HEAPS,
        "normals": float32,
        "width": int,
    }

    def __init__(self, forest: Forest, normals: Normals) -> None:
        width = forest.features + -forest.features % (CACHE_LINE // 4)
        room = np.empty(len(normals) * width + CACHE_LINE // 4, float32)
        dense = room[-room.ctypes.data % CACHE_LINE // 4 :][: len(normals) * width]
        dense[:] = normals.dense(width).ravel()
        super().__init__(forest=packed(forest), normals=dense, width=width, **_heaps(forest.trees, width))
        self.row_work = packed(forest).row_work


class PackedMap(Packed):
    """A forest over a column map. `blocks` are the map's weights, as `_blocks` lays them out."""

    FIELDS: ClassVar = {
        "forest": PackedForest,
        "inputs": int,
        **dict.fromkeys(["center", "scale", "blocks"], float64),
        "usual_sizes": float64,  # atoms: infinite for a term that is left out
        "length": int,  # of a window
        "layers": int,  # from here on, networks
        "units": int64,
        **_HEAPS,
    }

    def __init__(self, forest: Forest, column_map: ColumnMap) -> None:
        fields: dict[str, Any] = {"length": column_map.history + 1}
        if isinstance(column_map, Atoms):
            fields["blocks"] = _blocks(*column_map.terms[0], *column_map.terms[1])
            fields["usual_sizes"] = np.where(column_map.alpha == np.r_[0, 1], np.inf, column_map.usual_sizes)
        elif isinstance(column_map, Networks):
            layers = column_map.layers
            fields["blocks"] = np.hstack(
                [_blocks(layer.weights, layer.gain, layer.offset) for layer in layers]
            )
            fields["units"] = np.array([layer.gain.shape[1] for layer in layers])
            fields |= {"layers": len(layers), **_heaps(forest.trees)}
        if isinstance(column_map, Atoms | Networks):
            fields |= column_map.scaling.contents()
        super().__init__(forest=packed(forest), inputs=column_map.features, **fields)
        self.row_work = packed(forest).row_work + np.size(fields.get("blocks", ())) // 4


def _heaps(trees: Trees, step: int = 1) -> dict:
    """For walks that follow the padded trees. A heap is `step` x each node's column, and then the leaves."""
    heaps = np.hstack([trees.node_columns() * step, trees.leaves])
    return {"cuts": trees.cuts, "heaps": heaps, "slots": 1 << trees.depth}


def _blocks(*parts: np.ndarray) -> np.ndarray:
    """(..., units, terms) arrays side by side, as (..., blocks x terms x BLOCK), padded with units of 0."""
    table = np.concatenate(parts, axis=-1, dtype=float64)
    *leading, units, terms = table.shape
    table = np.pad(table, [*[(0, 0)] * len(leading), (0, -units % BLOCK), (0, 0)])
    return table.reshape(*leading, -1, BLOCK, terms).swapaxes(-1, -2).reshape(*leading, -1)
