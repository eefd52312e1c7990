"""A state in memory, laid out for the model of this run."""

import hashlib
from typing import Any

import numpy as np

from gpu_iforest.jobs.batches import BatchScorer
from gpu_iforest.jobs.history import Carried
from gpu_iforest.jobs.score.state import file
from gpu_iforest.jobs.score.state.file import Arrays

# What is kept for each group, with its value before the first run:
_GROUPS = {
    "last": np.nan,  # the time of its last row
    "reported": False,  # whether its silence since then has been a finding
    "streak": 0,  # its alerts in a row up to that row
    "scored": 0,  # its rows since it began to have more alerts than it should,
    "alerts": 0,  # and the alerts among them
}


class Past:
    """Groups and sensors are matched by name, so a new model keeps what still applies.

    facts     "files": fingerprints of files that were scored; "fed": when a run last had new rows;
              "newest": the latest time of any row
    groups    a (groups,) array for each entry of `_GROUPS`
    history   each group's latest rows
    trackers  what each of an input's trackers saved, which they restore by `numbers`, `columns` and `alike`
    """

    def __init__(self, path: str, scorer: BatchScorer) -> None:
        self._path, self._layout = path, _layout(scorer)
        facts, parts = file.read(path)
        before, now = facts.get("model", self._layout), self._layout
        self.facts: dict[str, Any] = {"files": [], "fed": None, "newest": None} | facts
        self.alike = before == now
        same_fleet = before["by"] == now["by"]
        self.numbers = _places(before["groups"], now["groups"] if same_fleet else [])
        """Each saved group's number now, or -1."""
        self.columns = _places(now["features"], before["features"])
        """Each feature's column in what was saved, or -1."""
        self.groups = {name: np.full(len(now["groups"]), start) for name, start in _GROUPS.items()}
        for name, saved in parts.pop("groups", {}).items():
            if self.alike or name not in ("scored", "alerts"):
                self.groups[name][self.numbers[self.numbers >= 0]] = saved[self.numbers >= 0]
        if not same_fleet:
            self.groups["last"][:] = self.newest
        self.history, tails = scorer.history(), parts.pop("history", {})
        wanted: dict[str, np.ndarray | None] = {"levels": _places(now["steps"], before["steps"])}
        wanted |= dict.fromkeys(("settle", "ticks", "holes"))
        # With context, the rows are what one model's curves left over, which means nothing to another.
        if scorer.detectors[0].history and (self.alike or not (before["context"] or now["context"])):
            wanted |= {"readings": self.columns, "gaps": None}
        self.history.restore({kind: self._tails(tails, kind, columns) for kind, columns in wanted.items()})
        self.trackers: dict[str, Arrays] = parts

    @property
    def newest(self) -> float:
        return np.nan if self.facts["newest"] is None else self.facts["newest"]

    def _tails(self, saved: Arrays, kind: str, columns: np.ndarray | None) -> dict[int, np.ndarray]:
        if kind not in saved or (columns is not None and not (columns >= 0).any()):
            return {}
        rows = saved[kind] if columns is None else np.where(columns >= 0, saved[kind][:, columns], np.nan)
        groups, sizes = saved[f"{kind}.sizes"]
        tails = zip(self.numbers[groups].tolist(), np.split(rows, np.cumsum(sizes)), strict=False)
        return {group: tail for group, tail in tails if group >= 0}

    def keep(self, trackers: dict[str, Arrays]) -> None:
        """Take what the trackers of an input saved at its end."""
        self.trackers, self.alike = trackers, True
        self.numbers, self.columns = (np.arange(len(self._layout[each])) for each in ("groups", "features"))

    def save(self) -> None:
        """Call `keep` first."""
        parts = {"groups": self.groups, "history": _packed(self.history.carried()), **self.trackers}
        file.write(self._path, self.facts | {"model": self._layout}, parts)


def _layout(scorer: BatchScorer) -> dict[str, Any]:
    """A feature that is watched by its steps is not the feature that was watched by its level."""
    schema, digest = scorer.schema, hashlib.sha256(scorer.thresholds.tobytes())
    for detector in scorer.detectors:
        digest.update(detector.usual.tobytes() + detector.settings.method.encode())
    return {
        "digest": digest.hexdigest(),
        "by": schema.by,
        "groups": list(scorer.model.detectors),
        "features": [f"{'step' if name in schema.steps else 'level'} {name}" for name in schema.features],
        "context": list(schema.context),
        "steps": list(schema.steps),
    }


def _places(names: list[str], among: list[str]) -> np.ndarray:
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, -1) for name in names], np.intp)


def _packed(carried: Carried) -> Arrays:
    """Each kind's tails as one array, since a fleet has thousands."""
    packed = {}
    for kind, tails in carried.items():
        if tails:
            packed[kind] = np.concatenate(list(tails.values()))
            packed[f"{kind}.sizes"] = np.array([list(tails), [len(tail) for tail in tails.values()]])
    return packed
