"""Immutable records of arrays that check themselves when built, unpickled or loaded."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from types import GenericAlias
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import DTypeLike

from gpu_iforest.errors import ModelFileError

Made = TypeVar("Made")


class Array:
    """In a field's annotation: its dtype and axes. Axes of one name have one length, and none is empty."""

    def __init__(self, dtype: DTypeLike, *axes: int | str) -> None:
        self.dtype, self.axes = np.dtype(dtype), axes
        self.fixed = [None if isinstance(axis, str) else axis for axis in axes]


class Within(NamedTuple):
    """In a field's annotation: the range of its values."""

    low: float
    high: float


def _differs(wanted: int | None, length: int) -> bool:
    return wanted is not None and wanted != length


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

    A subclass's name and fields are part of the file format. Its annotations and `__post_init__` must
    refuse whatever would make a kernel read out of bounds or lose exactness: kernels check nothing.
    """

    kinds: ClassVar[dict[str, type["Record"]]] = {}

    def __init_subclass__(cls) -> None:
        Record.kinds[cls.__name__] = cls

    @classmethod
    @cache
    def _annotations(cls) -> list[tuple[str, Any, list[Any]]]:
        """Each field's name and class, and any `Array` and `Within`."""
        found = []
        for field in fields(cls):
            held, *rules = get_args(field.type) if get_origin(field.type) is Annotated else [field.type]
            found.append((field.name, get_origin(held) if isinstance(held, GenericAlias) else held, rules))
        return found

    def __post_init__(self) -> None:
        """Check each field against its annotation."""
        lengths: dict[int | str, int] = {}
        for name, kind, rules in self._annotations():
            if not isinstance(value := getattr(self, name), kind):
                self.require_kind(name, kind)
            if value is None:
                continue
            for rule in rules:
                if isinstance(rule, Within):
                    self.require_within(name, *rule)
                else:
                    shape = self.require_array(name, rule.dtype, *map(lengths.get, rule.axes, rule.fixed))
                    lengths.update(zip(rule.axes, shape, strict=True))
        self.require(all(lengths.values()), "no array may be empty")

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
        typed = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
        if not typed or (array.shape != shape and any(map(_differs, shape, array.shape))):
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
