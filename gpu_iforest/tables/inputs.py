"""Finding the input files, telling their format, and undoing compression."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from gpu_iforest.errors import InputError

STANDARD_STREAM = "-"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".lvm", ".asc", ".prn")
_TABLE_SUFFIXES = (
    *_TEXT_SUFFIXES,
    *PARQUET_SUFFIXES,
    ".arrow",
    ".arrows",
    ".feather",
    ".ipc",
    ".npy",
    ".zip",
)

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
_HEADER_BYTES = 1 << 20
_NEED_SEEKING = ("parquet", "arrow", "npy", "zip")
_NOT_A_TABLE = "this isn't delimited text, Parquet, Arrow IPC or .npy; export it as CSV"


def unpacked_name(path: Path) -> Path:
    """The file's name without the suffix of its compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name)


def is_table_name(path: Path) -> bool:
    """Whether a file's name says that it holds a table, compressed or not."""
    return any(name.suffix.lower() in _TABLE_SUFFIXES for name in (path, unpacked_name(path)))


def expand_inputs(inputs: Iterable[str | os.PathLike[str]], results: str | None = None) -> list[str]:
    """The files to read, each once: a folder stands for the tables anywhere in it, in natural order.

    If the folder `results` lies inside one, an earlier run's output in it is passed over.
    """
    found: dict[str, str] = {}
    for given in [os.fspath(entry) for entry in inputs]:
        if given != STANDARD_STREAM and not Path(given).exists():
            raise InputError(f"{given}: no such file or folder")
        is_folder = given != STANDARD_STREAM and Path(given).is_dir()
        for name in _tables_in(Path(given), results) if is_folder else [given]:
            found.setdefault(os.path.realpath(name), name)
    return list(found.values())


def _tables_in(folder: Path, results: str | None) -> list[str]:
    passed = Path(results).resolve() if results and Path(results).is_dir() else None
    passed = passed if passed and folder.resolve() in passed.parents else None

    def is_table(path: Path) -> bool:
        # Hidden files, Spark's markers and Excel's lock files hold no readings.
        hidden = any(part.startswith((".", "_", "~$")) for part in path.relative_to(folder).parts)
        if hidden or not is_table_name(path) or not path.is_file():
            return False
        return not (passed in path.resolve().parents and _holds_results(_start_of(path)))

    names = [str(path) for path in folder.rglob("*") if is_table(path)]
    if not names:
        raise InputError(f"{folder}: no file in this folder ends in {', '.join(_TABLE_SUFFIXES)}")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _start_of(path: Path) -> bytes | None:
    """A table's first bytes, which hold its column names. None if it can't be read."""
    with suppress(InputError, *DAMAGE), ExitStack() as stack:
        opened = open_input(str(path), False, stack)
        if opened.format == "parquet":
            import pyarrow.parquet as pq

            return ",".join(pq.read_schema(opened.file).names).encode()
        return opened.unpacked(opened.file).read(_HEADER_BYTES)
    return None


def _holds_results(start: bytes | None) -> bool:
    """Whether a table is one of scores or of events. Readings must not pass for those, and be replaced."""
    return start is not None and (not start or b"anomaly_score" in start or b"peak_score" in start)


def holds_readings_like(path: Path, other: Path) -> bool:
    """Whether a file is no result, and has the same first line or column names as the file `other`."""
    start = _start_of(path) if path.is_file() and other.is_file() else None
    if not start or _holds_results(start):
        return False
    return start.splitlines()[:1] == (_start_of(other) or b"").splitlines()[:1]


@dataclass(frozen=True)
class Input:
    """An open input. `path` is None for a stream, which can be read only once."""

    file: IO[bytes]
    path: Path | None
    format: str
    """parquet, arrow, npy, text, or the compression around text."""

    def unpacked(self, raw: IO[bytes]) -> Any:
        """A binary stream of the text inside `raw`, which is `file` or `path` opened again."""
        if self.format == "zip":
            return _only_member(zipfile.ZipFile(raw))
        if self.format in ("zstd", "lz4"):
            return pa.CompressedInputStream(raw, self.format)
        openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
        return openers[self.format](raw) if self.format in openers else raw


def open_input(name: str, rereadable: bool, stack: ExitStack) -> Input:
    """Open a file or standard input until `stack` closes, copying a stream to disk if it must seek."""
    file: Any = sys.stdin.buffer if name == STANDARD_STREAM else stack.enter_context(Path(name).open("rb"))  # noqa: SIM115
    path = Path(name) if name != STANDARD_STREAM and Path(name).is_file() else None
    if hasattr(file, "peek"):
        start = file.peek(16)
    else:
        start = file.read(16)
        file.seek(0)
    kind = next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, start)), "text")
    if kind == "unsupported":
        raise InputError(_NOT_A_TABLE)
    if path is None and (rereadable or kind in _NEED_SEEKING):
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-iforest-"))) / "input"
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        return open_input(str(path), rereadable, stack)
    return Input(file, path, kind)


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [
        name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")
    ]
    if any(name.endswith((".xml", ".npy")) for name in names):
        raise InputError(_NOT_A_TABLE)
    if len(names) != 1:
        raise InputError(f"this archive holds {len(names)} files; unpack it and give the folder")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise InputError("this archive has a password; unpack it first")
    return archive.open(names[0])
