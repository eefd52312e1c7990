"""From a method's name to its kind of forest, and to a fitted detector."""

from importlib import import_module
from typing import Any

from gpu_iforest.detectors.detector import Detector, Settings, require_choice
from gpu_iforest.detectors.fitting import Fit
from gpu_iforest.errors import InputError
from gpu_iforest.methods import KINDS

METHODS: dict[str, type[Fit]] = {
    name: getattr(import_module(f"gpu_iforest.detectors.kinds.{name}"), kind) for name, kind in KINDS.items()
}


def kind_of(settings: Settings, labelled: bool = False) -> type[Fit]:
    """The kind that `settings` ask for, if it takes their options, and labels where rows are `labelled`."""
    require_choice("method", settings.method, METHODS)
    kind = METHODS[settings.method]
    if unknown := sorted(settings.options.keys() - kind.options.keys()):
        takers = " or ".join(name for name, each in METHODS.items() if unknown[0] in each.options)
        only = f", only to the {takers} forest" if takers else ""
        raise InputError(f"{unknown[0]} does not apply to the {settings.method} forest{only}")
    if labelled and not kind.takes_labels:
        takers = ", ".join(name for name, each in METHODS.items() if each.takes_labels)
        raise InputError(f"the {settings.method} forest takes no labels; these do: {takers}")
    return kind


def fit(rows: Any, settings: Settings | str = "robust", **how: Any) -> Detector:
    """Fit to (rows, features), dense or CSR. `how` is the other fields of `Fit`."""
    settings = Settings(settings) if isinstance(settings, str) else settings
    labelled = how.get("labels") is not None or how.get("labelled") is not None
    return kind_of(settings, labelled)(rows, settings, **how).run()
