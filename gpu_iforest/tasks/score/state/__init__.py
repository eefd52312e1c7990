"""What `score --state` carries from one run to the next, so that many runs give what one would.

A run's outputs wait under hidden names until its state is saved, and its pages wait in a note beside the
state until the user has them. So wherever a run is killed, each row's score appears once and no page is lost.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import InputError
from gpu_iforest.health.blindness import PATIENCE
from gpu_iforest.health.pages import Finding
from gpu_iforest.health.watch import Watch
from gpu_iforest.pipeline.inputs import Inputs
from gpu_iforest.tasks.score.receipts import file_stamp
from gpu_iforest.tasks.score.result import Summary
from gpu_iforest.tasks.score.state import file
from gpu_iforest.tasks.score.state.seen import Seen
from gpu_iforest.tasks.score.state.trackers import restore_trackers, saved_trackers
from gpu_iforest.ticks import DAY, NO_TIME, SECOND

REMEMBERED_FILES = 100  # beyond those among a run's inputs


class State(ExitStack):
    """A state file, which no other run can use until this is closed.

    Its facts have the marks of the `files` that were scored and of those that were `unfinished`, and when a
    run was last `fed` rows that moved the clock on, to `newest`.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._note = path, Path(path).with_name(f".{Path(path).name}.untold")
        self._moves: dict[Path, Path] = {}
        self.known_files = 0

    def __enter__(self) -> "State":
        with ExitStack() as stack:
            stack.enter_context(file.locked(self._path))
            facts, self._arrays = file.read(self._path)
            self._facts: dict[str, Any] = {"files": [], "unfinished": [], "fed": None, "newest": None} | facts
            self.untold = self._recovered()
            self.push(stack.pop_all())
        self.callback(self._discard)
        return self

    def _recovered(self) -> list[Finding]:
        """Finish or undo what a killed run left, and give back its pages."""
        try:
            note = json.loads(self._note.read_bytes())
        except FileNotFoundError:
            return []
        for draft, final in note["moves"]:
            with suppress(FileNotFoundError):
                Path(draft).replace(final) if note["run"] == self._facts.get("run") else Path(draft).unlink()
        return [Finding(**each | {"sensors": tuple(each["sensors"])}) for each in note["findings"]]

    def _discard(self) -> None:
        while self._moves:
            self._moves.popitem()[0].unlink(missing_ok=True)

    def pass_over_known(self, inputs: Inputs) -> None:
        """Leave only the inputs that are new or changed. A file that stands still has a surer end."""
        asked = inputs.options.since, inputs.options.until, inputs.options.sheet
        stamps = {name: file_stamp(name)[1:] for name in inputs.paths if not inputs.is_stream(name)}
        self._marks = {
            name: hashlib.sha256(ascii((stamp, *asked)).encode()).hexdigest()[:24]
            for name, stamp in stamps.items()
        }
        known = set(self._facts["files"])
        inputs.names = [name for name in inputs.names if self._marks.get(name) not in known]
        for name, (_, written, *_) in stamps.items():
            is_old = abs(time.time() - written / 1e9) >= DAY / SECOND
            is_still = self._marks[name] in self._facts["unfinished"]
            inputs.growing[name] = "stopped" if is_old else "still" if is_still else True
        self.known_files = len(inputs.given) - len(inputs.names)

    def restore(self, watch: Watch, inputs: Inputs) -> None:
        """Set a new run's trackers to where the last one ended."""
        self._discard()
        try:
            facts, arrays = self._facts, self._arrays
            if facts.get("version") == 1:
                from gpu_iforest.tasks.score.state.version_1 import upgraded

                facts, arrays = upgraded(facts, arrays, watch.scorer)
            self.seen = Seen(watch.scorer, inputs, facts.get("digested"), arrays.get("seen", {}))
            if "model" in facts:
                restore_trackers(watch, facts, arrays)
        except (LookupError, TypeError, ValueError):
            raise InputError(file.damaged(self._path)) from None
        self.clocks = watch.sight.clocks.copy()

    @property
    def has_seen(self) -> bool:
        """Whether some of this run's rows had been scored before."""
        return bool(self.known_files or self.seen.rows_passed)

    @property
    def has_clock(self) -> bool:
        return self._facts["newest"] is not None

    def waited_until(self, watch: Watch) -> int:
        """If no row has moved a clock on, how far the time has gone meanwhile; otherwise NO_TIME."""
        if not self.has_clock or watch.sight.has_advanced():
            return NO_TIME
        waited = int((time.time() - self._facts["fed"]) * SECOND)
        return int(self._facts["newest"]) + waited * (waited > PATIENCE)

    def staging(self, place: str) -> Callable[[], str]:
        """For `open_writer`: the hidden name under which an output waits."""
        final = Path(place).resolve()
        draft = final.with_name(f".{final.name[:40]}.{secrets.token_hex(6)}.tmp")
        self._moves[draft] = final
        return lambda: str(draft)

    def commit(self, watch: Watch, inputs: Inputs, summary: Summary) -> None:
        """Save the state and give the outputs their names. Bad inputs are left for the next run."""
        facts, arrays = saved_trackers(watch)
        waiting = [name for name in sorted(inputs.unfinished) if inputs.growing[name] != "stopped"]
        again, facts["unfinished"] = {*inputs.faults, *waiting}, [self._marks[name] for name in waiting]
        marks = dict.fromkeys(mark for name, mark in self._marks.items() if name not in again)
        older = [mark for mark in self._facts["files"] if mark not in marks][-REMEMBERED_FILES:]
        facts |= {"files": [*older, *marks], "run": secrets.token_hex(8)}
        facts |= {name: self._facts[name] for name in ("fed", "newest")}
        if len(moved := watch.sight.clocks[watch.sight.clocks != self.clocks]):
            facts |= {"fed": time.time(), "newest": int(moved.max())}
        facts["digested"], arrays["seen"] = self.seen.saved(facts["newest"])
        moves = [[str(draft), str(final)] for draft, final in self._moves.items()]
        findings = list(map(asdict, summary.new_findings))
        with replacing(self._note) as draft:
            draft.write_text(json.dumps({"run": facts["run"], "moves": moves, "findings": findings}))
        self._moves = {}  # From here on, the note says what becomes of them.
        file.write(self._path, facts, arrays)
        self._facts = facts
        self._recovered()
        inputs.progress.when_told(lambda: self._note.unlink(missing_ok=True))
