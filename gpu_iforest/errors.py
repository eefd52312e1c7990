"""The errors and warnings that users are meant to read. The CLI prints them without a traceback."""

import errno
import re

_NO_MEMORY = re.compile(
    r"(?i)(start new|launch worker) thread|bad_alloc|alloc\w* .*fail|(out of|not enough|allocate) memory"
)


class Error(Exception):
    """Base of every error whose message says what to change."""


class InputError(Error, ValueError):
    """The data or an option can't be used as given."""


class TooShortError(InputError):
    """There are too few consecutive rows to learn how a series moves."""


class ModelFileError(Error, ValueError):
    """A model is damaged, too large, or from a newer release."""


class BackendError(Error, RuntimeError):
    """The backend that was asked for can't run here."""


class DataWarning(UserWarning):
    """The data was used, but something in it deserves a look."""


class BackendWarning(UserWarning):
    """A faster backend is present but can't be used."""


def lacks_memory(error: Exception) -> bool:
    """Whether a library's error, of any class, comes from too little memory. A thread's stack needs some."""
    return getattr(error, "errno", None) == errno.ENOMEM or bool(_NO_MEMORY.search(str(error)))
