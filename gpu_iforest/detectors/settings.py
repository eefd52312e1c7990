"""The parameters of a fit, and what makes them valid."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_iforest.errors import InputError
from gpu_iforest.forest import Record

AUTO_SAMPLES = 256


def is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not (is_number(value, Integral) and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}; got {value!r}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def share_or_count(name: str, value: Any, whole: int) -> int:
    """An int as it is, or a float as a share of `whole`, rounded down."""
    if is_number(value, Integral) and value >= 1:
        return int(value)
    if is_number(value) and 0 < value <= 1:
        return int(value * whole)
    raise InputError(f"{name} must be a whole number of at least 1, or a share in (0, 1]; got {value!r}")


@dataclass(frozen=True, eq=False)
class Settings(Record):
    """Named as in scikit-learn. `options` are the method's own, such as `extension_level`.

    `random_state` is a seed, or None for a fresh one.
    """

    method: str = "robust"
    n_estimators: int = 100
    max_samples: int | float | str = "auto"
    contamination: float | str = "auto"
    bootstrap: bool = False
    random_state: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.require_kind("method", str)
        self.require_kind("options", dict)
        require_count("n_estimators", self.n_estimators)
        if self.max_samples != "auto":
            share_or_count("max_samples", self.max_samples, 1)
        share: Any = self.contamination
        if share != "auto" and not (is_number(share) and 0 < share <= 0.5):
            raise InputError(f'contamination must be "auto" or a share in (0, 0.5]; got {share!r}')
        if not isinstance(self.bootstrap, bool | np.bool_):
            raise InputError(f"bootstrap must be True or False; got {self.bootstrap!r}")
        if self.random_state is not None:
            require_count("random_state", self.random_state, 0)

    def samples(self, rows: int) -> int:
        """How many of `rows` rows each tree takes."""
        if self.max_samples == "auto":
            return min(AUTO_SAMPLES, rows)
        samples = share_or_count("max_samples", self.max_samples, rows)
        if samples == 0:
            raise InputError(f"max_samples={self.max_samples} of {rows} rows leaves no row for a tree")
        if samples > rows:
            warnings.warn(
                f"max_samples ({samples}) is more than the {rows} rows: "
                "max_samples will be set to n_samples for estimation.",
                stacklevel=2,
            )
        return min(samples, rows)
