"""Everything that the program prints. Messages go to standard error, and answers to standard output."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

BAR_AFTER, LINE_EVERY = 0.5, 5.0  # seconds
_FLAGS = {"max_samples": "--samples", "n_estimators": "--trees", "n_networks": "--networks", "k": "--top"}
_SCIKIT_LEARNS_WORDS = "max_samples will be set to n_samples for estimation."
_PARAMETER = re.compile(
    r"^(?:alpha|contamination|dictionary|directions|k|normals|window)(?= (?:must|does) )"
    r"|(?<!\S)(?:extension_level|max_samples|n_estimators|n_networks)(?!\S)"
)


def as_flags(message: str) -> str:
    """A message of the library, with flags in the places of its parameters."""
    message = message.replace(_SCIKIT_LEARNS_WORDS, "each tree takes them all")
    return _PARAMETER.sub(lambda name: _FLAGS.get(name[0], f"--{name[0].replace('_', '-')}"), message)


def _write(line: str, stream: TextIO) -> None:
    """Names come from files, so control characters are spelled out, as is what the stream can't encode."""
    line = line.encode(errors="surrogateescape").decode(errors="surrogateescape")  # paths in an ASCII locale
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class Console:
    """A `Progress` that prints: a progress bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._held: list[str] | None = None
        self._silent = False
        self.is_process = False
        """Whether the program has a process of its own, whose last act can be left to `last_acts`."""
        self.last_acts: list[Callable[[], None]] = []
        self.reset()

    def reset(self) -> None:
        self._hide_bar()
        self.quiet = False
        self._warned: set[str] = set()
        self._stage, self._shown = "", 0.0
        self._when_told: list[Callable[[], None]] = []

    @contextmanager
    def holding(self, silent: bool) -> Iterator[None]:
        """Keep messages back, so that pages come first. If `silent`, lines of progress are dropped too."""
        self._held, self._silent = [], silent
        try:
            yield
        finally:
            held, self._held, self._silent = self._held, None, False
            for line in held:
                self._print(line)

    def pages(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._print(line)

    def when_told(self, action: Callable[[], None]) -> None:
        self._when_told.append(action)

    def told(self) -> None:
        """The findings are printed. A process has told them only once it exits with their code."""
        for action in self._when_told:
            self.last_acts.append(action) if self.is_process else action()

    def _message(self, line: str) -> None:
        self._print(line) if self._held is None else self._held.append(line)

    def _print(self, line: str) -> None:
        self._hide_bar()
        with suppress(OSError, AttributeError):  # A job is not lost because nobody reads its messages.
            _write(line, sys.stderr)

    def say(self, line: str) -> None:
        if not self.quiet:
            self._message(line)

    def warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._message(f"Warning: {as_flags(problem)}")

    def failed(self, problem: str) -> None:
        self._message(f"Error: {problem}")

    def answer(self, lines: Iterable[str]) -> None:
        self._hide_bar()
        for line in lines:
            _write(line, sys.stdout)

    def answer_json(self, facts: Any, stdout_taken: bool = False) -> None:
        """One line of JSON, on standard error if results have standard output."""
        self._hide_bar()
        print(json.dumps(facts), file=sys.stderr if stdout_taken else sys.stdout, flush=True)

    def result(self, result: Any, as_json: bool) -> None:
        """Print what a command was asked for: its `lines()`, or its `to_dict()`."""
        if as_json:
            self.answer_json(result.to_dict())
        else:
            self.answer(result.lines())

    def summary(self, summary: Any, as_json: bool, stdout_taken: bool) -> None:
        """The same for what a job did, whose lines are messages."""
        if as_json:
            self.answer_json(summary.to_dict(), stdout_taken)
        else:
            for line in summary.lines():
                self.say(line)

    def advance(self, stage: str, rows: int, share: float | None) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._hide_bar()
            self._stage, self._shown = stage, now
        if self.quiet or sys.stderr is None:
            return
        if sys.stderr.isatty():
            if now - self._shown >= BAR_AFTER:
                self._draw_bar(f"{stage}: {rows:,} rows", share)
        elif now - self._shown >= LINE_EVERY and not self._silent:
            self._shown = now
            self._print(f"{stage}: {rows:,} rows" + ("" if share is None else f" ({share:.0%})"))

    def _draw_bar(self, text: str, share: float | None) -> None:
        if self._bar is None:
            from rich import console, progress

            screen = console.Console(stderr=True)
            self._bar = progress.Progress(
                console=screen, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(text, total=None if share is None else 1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=text, completed=share)

    def _hide_bar(self) -> None:
        if self._bar is not None:
            bar, self._bar = self._bar, None
            bar.stop()


console: Any = Console()
