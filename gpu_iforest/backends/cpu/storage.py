"""Keeping compiled kernels between runs. A failure here only means compiling again."""

import hashlib
import marshal
import os
import stat
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpu_iforest import forest
from gpu_iforest.atomic import replacing

_USER = os.getuid() if hasattr(os, "getuid") else None  # Windows gives each user their own folders.
_DIGEST_LENGTH = 16
LONGEST_COMPILE = 120  # seconds: an older reservation is that of a process that was killed


class Build(NamedTuple):
    """An object file, its entry point, and the sizes that it was compiled for."""

    symbol: str
    sizes: dict[str, int]
    code: bytes


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


@cache
def _version() -> str:
    """Changes with any source that goes into a kernel."""
    folders = Path(__file__).parent, Path(forest.__file__).parent
    return _digest(b"".join(file.read_bytes() for folder in folders for file in sorted(folder.glob("*.py"))))


def _usual_folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "gpu_iforest"


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"gpu_iforest-{_USER or 0}"


def _is_private(folder: Path) -> bool:
    """Cached code gets run, so nobody else may have had the chance to write it."""
    status = folder.lstat()
    shared = status.st_uid != _USER or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and (_USER is None or not shared)


def _folder() -> Path:
    """The first place that is safe and can be written to."""
    for place in (_usual_folder, _temporary_folder):
        with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home.
            folder = place()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(folder) and os.access(folder, os.W_OK):
                return folder
    raise PermissionError("there is no private folder for compiled kernels")


def _file(name: str, machine: str) -> Path:
    """Machines that share a home must never swap machine code, so each has its own file."""
    return _folder() / f"{name}-{_version()}-{_digest(machine.encode())}.kernel"


def seems_stored(name: str) -> bool:
    """Whether this kernel is stored for any machine, which is far quicker to find out than for this one."""
    with suppress(OSError):
        return any(_folder().glob(f"{name}-{_version()}-*.kernel"))
    return False


def read(name: str, machine: str) -> Build | None:
    with suppress(OSError):
        stored = _file(name, machine).read_bytes()
        checksum, content = stored[:_DIGEST_LENGTH], stored[_DIGEST_LENGTH:]
        if checksum == _digest(content).encode():
            return Build(*marshal.loads(content))
    return None


def write(name: str, machine: str, build: Build) -> None:
    content = marshal.dumps(tuple(build), 2)  # a format that every Python reads
    with suppress(OSError), replacing(_file(name, machine)) as draft:
        draft.write_bytes(_digest(content).encode() + content)


def reserve(name: str) -> bool:
    """Take on compiling a kernel, unless another process has. Raises OSError if none could be stored."""
    marker = _folder() / f"{name}.compiling"
    with suppress(FileNotFoundError):
        if abs(time.time() - marker.stat().st_mtime) > LONGEST_COMPILE:
            marker.unlink()
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


def release(name: str) -> None:
    with suppress(OSError):
        (_folder() / f"{name}.compiling").unlink()
