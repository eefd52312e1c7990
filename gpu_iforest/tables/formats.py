"""Telling a file's format and what it holds, by its name or its first bytes, and undoing compression."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from gpu_iforest.errors import InputError, lacks_memory

STANDARD_STREAM, STDIN_NAME = "-", "standard input"
PARTITION = re.compile(r"([^=]+)=([^=]*)")
_PACKED_ENDS = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_TEXT_ENDS = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".lvm", ".asc", ".prn")
_ARRAY_ENDS = (".arrow", ".arrows", ".feather", ".ipc", ".npy")
_CONVERTED_ENDS = (".jsonl", ".ndjson", ".xlsx", ".xlsm", ".zip")
TABLE_ENDS = (*_TEXT_ENDS, *PARQUET_SUFFIXES, *_ARRAY_ENDS, *_CONVERTED_ENDS)
_OTHER_ENDS = (".npz", ".onnx", ".pkl", ".xls", ".json", ".html", ".h5")
_UNWRITTEN = (*_ARRAY_ENDS, *_CONVERTED_ENDS, *_OTHER_ENDS)

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
"""What the libraries raise for a file that is unreadable, cut short or corrupt."""

_SIGNATURES = {
    "parquet": rb"PAR1[\0-\x1f]",
    "arrow": rb"ARROW1\0|\xff\xff\xff\xff",
    "npy": rb"\x93NUMPY",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "unsupported": rb"\xd0\xcf\x11\xe0|\x89HDF|\x89PNG|%PDF-|SQLite format|TDSm",
}
_NEED_SEEKING = ("parquet", "arrow", "npy", "zip")
NOT_A_TABLE = "this isn't delimited text, JSON Lines, .xlsx, Parquet, Arrow IPC or .npy"


class NoRows(InputError):
    """An input is empty, or holds only its names and perhaps a first row that is still being written."""

    def __init__(self, message: str, has_unfinished_line: bool = False) -> None:
        super().__init__(message)
        self.has_unfinished_line = has_unfinished_line


def unpacked_name(path: Path) -> Path:
    """The file's name without the suffix of its compression."""
    return Path(path.stem if path.suffix.lower() in _PACKED_ENDS else path.name)


def is_table_name(path: Path) -> bool:
    """Whether a file's name says that it holds a table, compressed or not."""
    return path.suffix.lower() in TABLE_ENDS or unpacked_name(path).suffix.lower() in TABLE_ENDS


def result_name(path: str | os.PathLike[str]) -> str:
    """Where an input's result goes in an output folder: in the same partition folders, under its own name.

    A format that isn't written becomes Parquet or CSV.
    """
    if os.fspath(path) == STANDARD_STREAM:
        return "stdin.csv"
    name = Path(Path(path).name)
    if unpacked_name(name).suffix.lower() in _UNWRITTEN:
        name = unpacked_name(name)
    if name.suffix.lower() in _ARRAY_ENDS:
        name = name.with_suffix(".parquet")
    elif name.suffix.lower() in _UNWRITTEN:
        name = Path(f"{name.stem.removesuffix('.csv')}.csv")
    return str(Path(*partition_folders(os.fspath(path)), name))


def check_result_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name that promises a format which isn't written."""
    suffix = Path(path).suffix.lower()
    if suffix in _UNWRITTEN or (suffix in _PACKED_ENDS and Path(path).stem.endswith(PARQUET_SUFFIXES)):
        raise InputError(f"{os.fspath(path)}: results are written as .csv or .parquet, not {suffix}")


class Input(NamedTuple):
    """An open input. `path` is None for a stream, which can be read only once."""

    file: IO[bytes]
    path: Path | None
    format: str
    """parquet, arrow, npy, xlsx, text, or the compression around text."""

    def unpacked(self, raw: IO[bytes]) -> Any:
        """A binary stream of the text inside `raw`, which is `file` or `path` opened again."""
        if self.format in ("zstd", "lz4"):
            return pa.CompressedInputStream(raw, self.format)
        openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zip": _only_member}
        return openers[self.format](raw) if self.format in openers else raw


def open_input(name: str, rereadable: bool, stack: ExitStack) -> Input:
    """Open a file or standard input until `stack` closes, copying a stream to disk if it must seek."""
    file: Any = sys.stdin.buffer if name == STANDARD_STREAM else stack.enter_context(Path(name).open("rb"))  # noqa: SIM115
    path = Path(name) if name != STANDARD_STREAM and Path(name).is_file() else None
    file = file if hasattr(file, "peek") else io.BufferedReader(file)
    start = file.peek(16)
    kind = next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, start)), "text")
    if kind == "unsupported":
        raise InputError(f"{NOT_A_TABLE}; export it as CSV")
    if path is None and (rereadable or kind in _NEED_SEEKING):
        path = scratch_file(stack)
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        return open_input(str(path), rereadable, stack)
    if kind == "zip":
        with zipfile.ZipFile(path or file) as archive:
            kind = "xlsx" if "xl/workbook.xml" in archive.namelist() else kind
    return Input(file, path, kind)


def scratch_file(stack: ExitStack) -> Path:
    """The name for a temporary file, which lasts until `stack` closes."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-iforest-"))) / "input"


def _only_member(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX"))]
    if any(name.endswith((".xml", ".npy")) for name in names):
        raise InputError(f"{NOT_A_TABLE}; export it as CSV")
    if len(names) != 1:
        raise InputError(f"this archive holds {len(names)} files; unpack it and give the folder")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise InputError("this archive has a password; unpack it first")
    return archive.open(names[0])


def partition_folders(path: str) -> list[str]:
    """The run of KEY=VALUE folders just above a file, in its path as given."""
    return list(takewhile(PARTITION.fullmatch, reversed(Path(path).parent.parts)))[::-1]


def partition_values(path: str) -> dict[str, str | None]:
    """What those folders say, as Spark, Hive and pyarrow write them."""
    pairs = (map(unquote, folder.split("=")) for folder in partition_folders(path))
    return {key.strip(): None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


@contextmanager
def errors_from(name: str) -> Iterator[None]:
    """Say whose fault an error is: that of the input with this name, or a lack of memory."""
    try:
        yield
    except InputError as error:
        error.args = (f"{name}: " + str(error).removeprefix(f"{name}: "),)
        raise error from None
    except MemoryError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"{name}: it uses a feature that pyarrow can't read ({error})") from error
    except (*DAMAGE, RuntimeError) as error:
        if lacks_memory(error):
            raise MemoryError(str(error)) from error
        if not isinstance(error, DAMAGE):
            raise
        cause = getattr(error, "strerror", None) or f"the file is damaged or cut short ({str(error).strip()})"
        raise InputError(f"{name}: {cause}") from error


_START_BYTES = 1 << 20
_RESULT_NAMES = re.compile(
    rb"(^|,)(anomaly_score,is_anomaly|alerts,peak_score|missing_share,alert_share|last_page,pages)(,|\r?$)",
    re.MULTILINE,
)


class FileKind(Enum):
    RESULTS = auto()
    """Scores, events or incidents as this program writes them, or nothing at all."""
    WORDS = auto()
    """Text without a number."""
    DAMAGED = auto()
    READINGS = auto()
    """Anything else, as it may be readings."""


def file_kind(path: Path) -> FileKind:
    """What a file holds, by its first bytes or its columns' names."""
    try:
        with ExitStack() as stack:
            opened = open_input(str(path), False, stack)
            if opened.format == "parquet":
                import pyarrow.parquet as pq

                names = ",".join(pq.read_schema(opened.file).names).encode()
                return FileKind.RESULTS if _RESULT_NAMES.search(names) else FileKind.READINGS
            if opened.format in ("arrow", "npy", "xlsx"):
                return FileKind.READINGS
            start = opened.unpacked(opened.file).read(_START_BYTES)
    except InputError:
        return FileKind.READINGS
    except DAMAGE:
        return FileKind.DAMAGED
    if not start or _RESULT_NAMES.search(start):
        return FileKind.RESULTS
    return FileKind.READINGS if re.search(rb"\d", start) else FileKind.WORDS
