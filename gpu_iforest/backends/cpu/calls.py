"""What a kernel is called with: a `Packed` model, whose fields it reads as attributes, and a `Call`.

A kernel returns nothing, and neither allocates nor raises. What it has to keep goes in its work area.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numpy import float32, float64, int32

from gpu_iforest.backends.cpu.packing import CACHE_LINE, Packed
from gpu_iforest.backends.cpu.target import LANES, TILE
from gpu_iforest.backends.cpu.vectors import I64, jit, llvm_type
from gpu_iforest.forest import temporal
from gpu_iforest.forest.columns import MAX_BLOCK

BATCH = 128  # rows, in whole tiles, that `nodewise` takes down a tree while its normals are in the cache
BEFORE = 16  # rows that `temporal` keeps from the tile before: at least RECENT + 1, and a whole cache line

# The arrays of a work area, each of whole cache lines. Kernels read their addresses as attributes.
WORK = np.dtype([
    ("totals", float64, BATCH),  # of each row's leaves
    ("divisors", float64, BATCH),
    ("marks", float32, 2 * TILE),  # each row's greatest distance in the envelope, then 1 if it is breached
    ("nodes", int32, BATCH),  # where each row waits, for walks that can't keep that in registers
    ("projections", float32, TILE),
    ("held", float64, BATCH),  # a number for each row, while something else is worked out
    # For filling a block's gaps.
    ("known", float64, (MAX_BLOCK, TILE)),  # the block's values, with 0.0 for the gaps
    ("rights", float64, (MAX_BLOCK, TILE)),  # each member's right-hand side
    ("masks", int32, (2, TILE)),  # a bit for each missing member, and their number
    ("queues", int32, (MAX_BLOCK + 1, TILE)),  # the rows that have each number of gaps
    ("lengths", int32, 2 * MAX_BLOCK),  # of the queues
    ("places", int32, (MAX_BLOCK, LANES)),  # the missing members
    ("solution", float32, (MAX_BLOCK, LANES)),
    ("system", float64, (MAX_BLOCK, MAX_BLOCK + 1, LANES)),  # the matrix and right-hand side
    # For `estimates`.
    ("grains", float32, (2, TILE)),  # a row's grain, and DOUBT of them
    ("credit", int32, CACHE_LINE // 4),  # the tile's steps are estimated while the first is above 0
    # For `temporal`.
    ("ages", int32, TILE),
    ("paths", float64, (3, TILE)),
    ("sums", float64, temporal.RECENT + TILE),  # of each row's first four signs, after those before the tile
    ("terms", float32, (temporal.MAX_BLOCK, temporal.TERMS, TILE)),  # of a block's forecast
    ("steps", float32, BEFORE + TILE),
    ("lagged", float32, (temporal.RECENT, TILE)),  # the values of a mean
    ("tile", float32, 0),  # (features + 1, TILE), and then whatever else grows with the features
])  # fmt: skip


def sizes(more_bytes: int = 0, more_a_feature: int = 0) -> dict[str, int]:
    """The SIZES of a module whose kernels need so much after the tile."""
    work_bytes = CACHE_LINE + WORK.itemsize + more_bytes
    return {"tile_rows": TILE, "work_bytes": work_bytes, "feature_bytes": 4 * TILE + more_a_feature}


class Rows(NamedTuple):
    """Float32 or float64 readings. The strides are in bytes."""

    address: int
    length: int
    row_stride: int
    column_stride: int
    item_size: int


class Call(NamedTuple):
    rows: Rows
    starts: Any  # the sorted rows at which the past begins afresh
    runs: int  # how many those are
    scores: int  # whether scores are wanted, or paths
    results: Any  # float64
    pitch: int  # between the results' rows, where they are a table
    work: Any


class Structure(types.Type):
    """The address of a `Packed` of this kind, or with none, of a work area."""

    def __init__(self, kind: type[Packed] | None = None) -> None:
        self.fields = kind.FIELDS if kind else {}
        super().__init__(kind.__name__ if kind else "Work")

    def field(self, name: str) -> Any:
        kind = self.fields[name] if self.fields else WORK[name].base.type
        if issubclass(kind, Packed):
            return Structure(kind)
        return from_dtype(np.dtype(kind)) if kind in (int, float) else types.CPointer(from_dtype(kind))


register_model(Structure)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Structure

    def generic_resolve(self, structure: Structure, name: str) -> Any:  # type: ignore[override]
        return structure.field(name)


@lower_getattr_generic(Structure)
def _read_field(_: Any, builder: Any, structure: Structure, start: Any, name: str) -> Any:
    kind = llvm_type(structure.field(name))
    if not structure.fields:
        return builder.bitcast(builder.gep(start, [I64(dict(WORK.fields or {})[name][1])]), kind)
    place = builder.gep(start, [I64(8 * list(structure.fields).index(name))])
    value = builder.load(builder.bitcast(place, kind.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it may leave a loop
    return value


@jit
def some_rows(rows: Rows, first: int, most: int) -> Rows:
    start, length = rows.address + first * rows.row_stride, min(most, rows.length - first)
    return Rows(start, length, rows.row_stride, rows.column_stride, rows.item_size)
