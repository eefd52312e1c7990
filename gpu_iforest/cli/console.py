"""Everything that the program prints, and how it ends: with an exit code, and no traceback.

Messages go to standard error, and answers to standard output.
"""

import json
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import Any, TextIO

from gpu_iforest.errors import Error, lacks_memory

STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
BAR_AFTER, LINE_EVERY = 0.5, 5.0  # seconds
_FLAGS = {"max_samples": "--samples", "n_estimators": "--trees", "n_networks": "--networks", "k": "--top"}
_SCIKIT_LEARNS_WORDS = "max_samples will be set to n_samples for estimation."
_PARAMETER = re.compile(
    r"^(?:alpha|contamination|dictionary|directions|k|normals|window)(?= (?:must|does) )"
    r"|(?<!\S)(?:extension_level|max_samples|n_estimators|n_networks)(?!\S)"
)


class Exit(IntEnum):
    """Click exits with 2 for a wrong command line, and a signal gives 128 plus its number."""

    FAILED = 1
    FOUND = 3
    BLIND = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def as_flags(message: str) -> str:
    """A message of the library, with flags in the places of its parameters."""
    message = message.replace(_SCIKIT_LEARNS_WORDS, "each tree takes them all")
    return _PARAMETER.sub(lambda name: _FLAGS.get(name[0], f"--{name[0].replace('_', '-')}"), message)


def _write(line: str, stream: TextIO) -> None:
    """Names come from files, so control characters are spelled out, as is what the stream can't encode."""
    line = line.encode(errors="surrogateescape").decode(errors="surrogateescape")  # paths in an ASCII locale
    if not line.isprintable():
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class Console:
    """A `Progress` that prints: a progress bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._held: list[str] | None = None
        self._silent = False
        self.has_told = False
        self.reset()

    def reset(self) -> None:
        self._hide_bar()
        self.quiet = self.as_json = False
        self._warned: set[str] = set()
        self._stage, self._shown = "", 0.0
        self._when_told: list[Callable[[], None]] = []

    def switch(self, context: Any, option: Any, on: bool) -> None:
        """Click's callback for --quiet and --json, which no command needs to see."""
        setattr(self, option.name, on)

    @contextmanager
    def holding(self, silent: bool) -> Iterator[None]:
        """Keep messages back, so that pages come first. If `silent`, lines of progress are dropped too."""
        self._held, self._silent = [], silent
        try:
            yield
        finally:
            held, self._held, self._silent = self._held, None, False
            self.print(*held)

    def when_told(self, action: Callable[[], None]) -> None:
        self._when_told.append(action)

    def told(self) -> None:
        """The findings are printed, and all that is left is to exit with their code."""
        for action in self._when_told:
            action()
        self.has_told = bool(self._when_told)

    def _message(self, line: str) -> None:
        self.print(line) if self._held is None else self._held.append(line)

    def print(self, *lines: str) -> None:
        self._hide_bar()
        for line in lines:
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

    def answer(self, lines: Iterable[str], facts: Any) -> None:
        """Print what a command was asked for: its `lines`, or with --json its `facts`."""
        self._hide_bar()
        for line in [json.dumps(facts)] if self.as_json else lines:
            _write(line, sys.stdout)

    def result(self, result: Any) -> None:
        self.answer(result.lines(), result.to_dict())

    def summary(self, summary: Any, stdout_taken: bool = False) -> None:
        """What a job did is a message. As JSON it is an answer, unless results have standard output."""
        if not self.as_json:
            self.print(*[] if self.quiet else summary.lines())
        elif stdout_taken:
            self.print(json.dumps(summary.to_dict()))
        else:
            self.result(summary)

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
            self.print(f"{stage}: {rows:,} rows" + ("" if share is None else f" ({share:.0%})"))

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


@contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, Any], Any]) -> Iterator[ExitStack]:
    """Handle some signals until what is yielded is closed. One that is ignored, as under nohup, stays so."""
    with ExitStack() as restore:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield restore


@contextmanager
def plain_failures() -> Iterator[None]:
    """Print warnings and errors as single lines. A signal unwinds too, which removes unfinished files."""
    with warnings.catch_warnings(), handling(STOPPING, lambda number, _: sys.exit(128 + number)):
        warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
        try:
            yield
        except BrokenPipeError:
            with suppress(OSError, ValueError):  # Python flushes standard output once more at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(Exit.PIPE_CLOSED)
        except KeyboardInterrupt:
            console.say("Interrupted. Unfinished files were not written.")
            sys.exit(Exit.INTERRUPTED)
        except Exception as error:
            console.failed(_explained(error))
            sys.exit(Exit.FAILED)
        finally:
            console.reset()


def _explained(error: Exception) -> str:
    """What to tell the user. A bug is raised again, with its traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, Error | OSError):
        return as_flags(str(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and lacks_memory(error)):
        return "out of memory: give the job more, or fit with fewer --trees, --samples or columns"
    raise error
