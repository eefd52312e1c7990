"""Immutable records of arrays, which check themselves when built, unpickled or loaded; and their file.

That is an .npz of versioned JSON, and of the bytes of the arrays that it lists. It has no pickle. The arrays
share one member, since a fleet has thousands and each member is slow to open.
"""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import DTypeLike

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import InputError, ModelFileError

Made = TypeVar("Made")

FORMAT = "gpu_iforest"
VERSION = 2  # adds records and optional fields to version 1, whose files are read as they are
MAX_BYTES = {"metadata": 64 << 20, "arrays": 4 << 30}
ALIGNMENT = 8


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

    @cached_property
    def digest(self) -> str:
        """The checksum that its file has, which tells it from any other record."""
        return _digest(*_laid_out(self))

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


def write_record(record: Record, path: str | os.PathLike[str]) -> None:
    """Save a record. The file appears whole or not at all, and the same record gives the same bytes."""
    content, parts = _laid_out(record)
    metadata = {"format": FORMAT, "version": VERSION, "sha256": _digest(content, parts), "content": content}
    members = {"metadata": [np.frombuffer(json.dumps(metadata).encode(), np.uint8)], "arrays": parts}
    with replacing(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, pieces in members.items():
            header = {"descr": "|u1", "fortran_order": False, "shape": (sum(map(len, pieces)),)}
            if sum(map(len, pieces)) > MAX_BYTES[name] - 1024:
                raise InputError(
                    f"the model is too large: {_limit(name)}. Use fewer trees, samples or groups"
                )
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                np.lib.format.write_array_header_1_0(stream, header)
                stream.writelines(piece.data for piece in pieces)


def read_record(path: str | os.PathLike[str]) -> Any:
    """Load a record, every part of which has checked itself."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _unpacked(archive)
        except ModelFileError as error:
            raise ModelFileError(f"can't load {path}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # zip, zlib, JSON and NumPy each raise several kinds for bad bytes
            raise ModelFileError(
                f"can't load {path}: it is damaged, or not a {FORMAT} model ({error})"
            ) from None


def starts_like_model(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a model, whole or damaged. A zip's first name follows a header of 30 bytes."""
    with Path(path).open("rb") as file:
        return file.read(42)[30:] == b"metadata.npy"


def _limit(name: str) -> str:
    return f"the limit is {MAX_BYTES[name] >> 20:,} MiB of {name}"


def _unpacked(archive: zipfile.ZipFile) -> Any:
    metadata = json.loads(_member(archive, "metadata").tobytes())
    version, content = metadata["version"], metadata.get("content")
    if metadata["format"] != FORMAT:
        raise ModelFileError(f"it is not a {FORMAT} model")
    if version > VERSION:
        raise ModelFileError(f"its format version {version} is newer than this release's: upgrade {FORMAT}")
    stored = _member(archive, "arrays")
    if version < 1 or len(archive.namelist()) != 2 or metadata["sha256"] != _digest(content, [stored]):
        raise ModelFileError("it was altered or damaged after it was saved: its checksum does not match")
    if isinstance(record := _Decoder(stored).decoded(content), Record):
        vars(record)["digest"] = metadata["sha256"]  # which spares working it out again
    return record


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """One member's bytes, once its header is seen to ask for no more memory than it holds."""
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > MAX_BYTES[name]:
        raise ModelFileError(f"it is too large: {_limit(name)}")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype != np.uint8 or shape != (member.file_size - stream.tell(),):
            raise ModelFileError(f"it is damaged: {member.filename} is not the bytes that it claims")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _laid_out(record: Record) -> tuple[Any, list[np.ndarray]]:
    """Its content as JSON, and the bytes of its arrays."""
    arrays: list[np.ndarray] = []
    content = _encoded(record, arrays)
    return content, [part for array in arrays for part in _stored(array)]


def _stored(array: np.ndarray) -> Iterator[np.ndarray]:
    yield array.ravel().view(np.uint8)
    yield np.zeros(-array.nbytes % ALIGNMENT, np.uint8)


def _digest(content: Any, parts: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(content).encode())
    for part in parts:
        digest.update(part.data)
    return digest.hexdigest()


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """`value` as JSON, in which every object is tagged, so that users' keys can't be taken for ours."""
    if isinstance(value, Record):
        fields = {name: _encoded(field, arrays) for name, field in value.contents().items()}
        return {"record": type(value).__name__, "fields": fields}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": value.dtype.str, "shape": value.shape}
    if isinstance(value, dict):
        return {"items": {key: _encoded(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_encoded(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


class _Decoder:
    """Undoes `_encoded`. Each array takes the next of the stored bytes."""

    def __init__(self, stored: np.ndarray) -> None:
        self.stored, self.start = stored, 0

    def decoded(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decoded(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return self._array(np.dtype(value["array"]), value["shape"])
        if "items" in value:
            return {key: self.decoded(item) for key, item in value["items"].items()}
        if value["record"] not in Record.kinds:
            raise ModelFileError(
                f"it holds a {value['record']}, which needs a newer release: upgrade {FORMAT}"
            )
        return Record.kinds[value["record"]](**self.decoded({"items": value["fields"]}))

    def _array(self, dtype: np.dtype, shape: list[int]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biuf" or not 0 <= size <= len(self.stored) - self.start:
            raise ModelFileError(f"it is damaged: it has no {dtype} array of shape {shape}")
        array = np.ndarray(shape, dtype, self.stored, self.start)
        self.start += size + -size % ALIGNMENT
        return array
