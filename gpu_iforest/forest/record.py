"""Immutable records of arrays that check themselves when built, unpickled or loaded."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpu_iforest.errors import ModelFileError

Made = TypeVar("Made")


class Caching:
    """A place where backends keep their packed copies of a forest. It is never saved or pickled."""

    @cached_property
    def cache(self) -> dict[Any, Any]:
        return {}

    def cached(self, key: Any, make: Callable[[Any], Made]) -> Made:
        """`make(self)`, which is called only the first time for a `key`."""
        return self.cache[key] if key in self.cache else self.cache.setdefault(key, make(self))


@dataclass(frozen=True, eq=False)
class Record:
    """Base of everything that a model file can hold.

    A subclass's name and fields are part of the file format. Its `__post_init__` must refuse
    whatever would make a kernel read out of bounds or lose exactness: kernels check nothing.
    """

    kinds: ClassVar[dict[str, type["Record"]]] = {}

    def __init_subclass__(cls) -> None:
        Record.kinds[cls.__name__] = cls

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields alone, leaving out caches such as device memory."""
        return partial(type(self), **self.contents()), ()

    def contents(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise ModelFileError(f"invalid {type(self).__name__}: {rule}")

    def require_array(self, name: str, dtype: DTypeLike, *shape: int | None) -> tuple[int, ...]:
        """Check a field's dtype and shape (None is any length), make it C-ordered, return its shape."""
        array = getattr(self, name)
        if not (
            isinstance(array, np.ndarray)
            and array.dtype == dtype
            and array.ndim == len(shape)
            and all(wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True))
        ):
            self.require(False, f"{name} must be {np.dtype(dtype)} of shape {shape}")
        if not array.flags.carray:
            object.__setattr__(self, name, array.copy(order="C"))
        return array.shape

    def require_within(self, name: str, low: float, high: float) -> None:
        """Check that every value of a field lies in [low, high], which NaN does not."""
        lowest = highest = values = getattr(self, name)
        if not isinstance(values, int | float):
            if not (values := np.asarray(values)).size:
                return
            lowest, highest = np.minimum.reduce(values, None).item(), np.maximum.reduce(values, None).item()
        if not low <= lowest <= highest <= high:
            self.require(False, f"{name} must lie between {low} and {high}")

    def require_kind(self, name: str, kind: Any) -> None:
        self.require(isinstance(getattr(self, name), kind), f"{name} is of the wrong kind")
