"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: str | os.PathLike[str], instead: Callable[[], str] | None = None) -> Iterator[Path]:
    """Yield an empty file beside `path`, which takes its place if the block ends without an error.

    The file keeps the permissions of the one it replaces, and a symbolic link keeps pointing at it.
    A device or a pipe has no contents to protect and must not be replaced, so it is yielded itself.
    `instead` is asked at the end for the file's name, which may be another in the same folder.
    """
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a directory", str(given))
    if given.exists() and not given.is_file():
        yield given
        return
    target = given.resolve()
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:  # The user knows the target's name, not the draft's.
        raise OSError(error.errno, error.strerror, str(given)) from None
    try:
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        target = Path(instead()).resolve() if instead else target
        draft.replace(target)
    except OSError as error:
        if error.errno in _FULL and error.filename is None:
            error.filename = str(given)
        raise
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on systems that can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
