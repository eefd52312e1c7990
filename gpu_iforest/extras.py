"""Optional dependencies, and the command that installs each."""

from importlib import import_module
from types import ModuleType

from gpu_iforest.errors import Error


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which comes with the project's `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, which can't be imported ({error}): "
            f'run pip install ".[{extra}]" in the project\'s folder'
        ) from error


def require_report() -> None:
    for module in ("matplotlib", "jinja2"):
        require(module, "report")
