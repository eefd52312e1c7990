"""The deep forest's column map: small random networks, in fixed point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from gpu_iforest.forest.columns import Scaling
from gpu_iforest.forest.maps import MAX_INPUTS, ColumnMap, squared_shares, standardised
from gpu_iforest.forest.record import Array, Record, Within

ONE = 2.0**16  # a unit's output is a whole number from -ONE to ONE
LIMIT = 2.0**12  # of a standardised reading; the first layer's sums stay below 2**53
MAX_UNITS = 1024


@dataclass(frozen=True, eq=False)
class Layer(Record):
    """A unit's output is softsign(gain * (weights @ inputs) + offset)."""

    weights: Annotated[np.ndarray, Array(np.int8, "networks", "units", "inputs")]
    gain: Annotated[np.ndarray, Array(np.float64, "networks", "units", 1), Within(-1e30, 1e30)]
    offset: Annotated[np.ndarray, Array(np.float64, "networks", "units", 1), Within(-1e30, 1e30)]

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.weights.astype(np.float64)

    def __call__(self, inputs: np.ndarray, networks: slice = slice(None)) -> np.ndarray:
        """From ([networks,] inputs, rows) to (networks, units, rows)."""
        sums = self.matrix[networks] @ inputs
        sums *= self.gain[networks]
        sums += self.offset[networks]
        # Libraries round tanh differently. Softsign has its shape, and the same bits everywhere.
        size = np.abs(sums)
        size += 1
        sums /= size
        sums *= ONE
        return np.rint(sums, out=sums)


@dataclass(frozen=True, eq=False)
class Networks(ColumnMap):
    """Its columns are each network's outputs in turn. A missing reading counts as the median."""

    scaling: Scaling
    layers: list[Layer]

    effort = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.features <= MAX_INPUTS, f"there are at most {MAX_INPUTS:,} inputs")
        self.require(self.layers and all(isinstance(layer, Layer) for layer in self.layers), "no layers")
        inputs = self.features
        for layer in self.layers:
            inputs = layer.require_array("weights", np.int8, len(self), None, inputs)[1]
            self.require(inputs <= MAX_UNITS, f"a layer has 1 to {MAX_UNITS} units")

    def __len__(self) -> int:
        return len(self.layers[0].weights)

    @property
    def features(self) -> int:
        return len(self.scaling.center)

    @property
    def outputs(self) -> int:
        return self.layers[-1].weights.shape[1]

    @property
    def columns(self) -> int:
        return len(self) * self.outputs

    def __call__(self, rows: np.ndarray, starts: Any = None, networks: slice = slice(None)) -> np.ndarray:
        values = fed(self.scaling, rows)
        for layer in self.layers:
            values = layer(values, networks)
        return values.reshape(-1, len(rows)).T

    def names(self, features: list[str]) -> list[str]:
        return [f"network {at // self.outputs} output {at % self.outputs}" for at in range(self.columns)]

    def credited(self, shares: np.ndarray) -> np.ndarray:
        shares = shares.reshape(*shares.shape[:-1], len(self), 1, self.outputs)
        for layer in reversed(self.layers):
            shares = shares @ squared_shares(layer.weights)
        return shares.sum(axis=(-3, -2))


def fed(scaling: Scaling, rows: np.ndarray) -> np.ndarray:
    """From float64 rows to the first layer's (features, rows) inputs. Only an empty row keeps its NaN."""
    gaps = np.isnan(rows)
    gaps &= ~gaps.all(axis=1, keepdims=True)
    return np.ascontiguousarray(np.where(gaps, 0.0, np.rint(standardised(scaling, LIMIT, rows) * ONE)).T)
