"""The state file: an .npz of versioned JSON and plain arrays. No pickle."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import DataWarning, InputError

FORMAT, VERSION = "gpu_iforest state", 2

Arrays = dict[str, np.ndarray]


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other runs off a state. The system lets go of the lock if the run is killed."""
    target = Path(path).resolve()
    with target.with_name(f".{target.name}.lock").open("a") as lock:
        try:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {path}; run this one again when it has ended") from None
        except (OSError, ImportError):
            warnings.warn(f"{path} can't be locked there, so don't start two runs at once", DataWarning, 2)
        yield


def write(path: str, facts: dict[str, Any], parts: dict[str, Arrays]) -> None:
    """The file appears whole or not at all."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **facts})
    arrays: dict[str, Any] = {f"{part}.{name}": each for part in parts for name, each in parts[part].items()}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, state=np.frombuffer(text.encode(), np.uint8), **arrays)


def damaged(path: str) -> str:
    return (
        f"{path} is damaged, or is no state of score: give --state another name, or delete it to start afresh"
    )


def read(path: str) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """The facts and the parts. There are none before the first run."""
    if not Path(path).exists():
        return {}, {}
    parts: dict[str, Arrays] = {}
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                facts = json.loads(archive["state"].tobytes())
                ours, newer = facts["format"] == FORMAT, facts["version"] > VERSION
                for key in set(archive.files) - {"state"}:
                    part, name = key.split(".", 1)
                    parts.setdefault(part, {})[name] = archive[key]
        except MemoryError:
            raise
        except Exception:  # zip, JSON and NumPy each raise several kinds for bad bytes
            ours = False
    if not ours:
        raise InputError(damaged(path))
    if newer:
        raise InputError(f"{path} is the state of a newer release: upgrade gpu_iforest")
    return facts, parts
