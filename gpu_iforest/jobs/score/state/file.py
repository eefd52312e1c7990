"""The state file: an .npz of versioned JSON and plain arrays. No pickle."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import InputError

FORMAT, VERSION = "gpu_iforest state", 1

Arrays = dict[str, np.ndarray]


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other runs off a state. The system lets go of the lock if the run is killed."""
    from filelock import FileLock, Timeout

    target = Path(path).resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is using {path}; run this one again when it has ended") from None
    try:
        yield
    finally:
        lock.release()


def write(path: str, facts: dict[str, Any], parts: dict[str, Arrays]) -> None:
    """The file appears whole or not at all."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **facts})
    arrays: dict[str, Any] = {f"{part}.{name}": each for part in parts for name, each in parts[part].items()}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, state=np.frombuffer(text.encode(), np.uint8), **arrays)


def read(path: str) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """The facts and the parts. There are none before the first run."""
    if not (Path(path).exists() and Path(path).stat().st_size):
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
        except Exception:  # zip, JSON and NumPy each raise several kinds for bad bytes
            ours = False
    if not ours:
        raise InputError(
            f"{path} is damaged, or is no state of score: give --state another name, "
            "or delete it to start afresh"
        )
    if newer:
        raise InputError(f"{path} is the state of a newer release: upgrade gpu_iforest")
    return facts, parts
