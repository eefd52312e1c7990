"""How the program ends: exit codes, and errors without tracebacks."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import Any

from gpu_iforest.cli.console import as_flags, console
from gpu_iforest.errors import Error, lacks_memory

STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Exit(IntEnum):
    """Click exits with 2 for a wrong command line, and a signal gives 128 plus its number."""

    FAILED = 1
    FOUND = 3
    BLIND = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def _stop(number: int, frame: Any) -> None:
    """Unwind as for Ctrl-C, so that unfinished files are removed."""
    raise SystemExit(128 + number)


@contextmanager
def plain_failures() -> Iterator[None]:
    """Print warnings and errors as single lines, and turn errors and signals into exit codes."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        stack.callback(console.reset)
        warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
        for number in STOPPING if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, a hang-up stays ignored.
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        try:
            yield
        except BrokenPipeError:
            with suppress(OSError, ValueError):  # Python flushes standard output once more at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(Exit.PIPE_CLOSED)
        except KeyboardInterrupt:
            console.say("Interrupted. Unfinished files were not written.")
            sys.exit(Exit.INTERRUPTED)
        except (Error, OSError, MemoryError) as error:
            console.failed(_explained(error))
            sys.exit(Exit.FAILED)
        except RuntimeError as error:
            if not lacks_memory(error):
                raise
            console.failed(_explained(MemoryError()))
            sys.exit(Exit.FAILED)


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: give the job more, or fit with fewer --trees, --samples or columns"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return as_flags(str(error))
