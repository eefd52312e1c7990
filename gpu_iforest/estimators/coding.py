"""Columns that reach a forest as something other than their readings: states, steps and context."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_iforest.detectors import Detector, Model, Reference
from gpu_iforest.features.states import States, indicator_names, known_states

if TYPE_CHECKING:
    from gpu_iforest.tables import Schema  # Most fits need neither it nor pyarrow.


def coding(estimator: Any) -> "Schema | None":
    """The estimator's schema, if it has states, steps, context, codes for missing or a --where."""
    return getattr(estimator, "_coding", None)


def states_of(estimator: Any) -> States | None:
    schema = coding(estimator)
    return None if schema is None else schema.state_features


def learn_states(estimator: Any, categories: Mapping[int, Iterable[Any]]) -> None:
    """Take the values of the categorical columns, by place, for states. Those of numbers stay numbers."""
    worded = {place: values for place, values in categories.items() if not all(map(_is_number, values))}
    if not worded:
        return
    from gpu_iforest.tables import Schema

    named = hasattr(estimator, "feature_names_in_")
    names = estimator.feature_names_in_ if named else Schema.unnamed(estimator.n_features_in_).features
    known = {names[place]: known_states(names[place], values) for place, values in worded.items()}
    estimator._coding = Schema((*names, *indicator_names(known)), named, states=known)


def _is_number(value: Any) -> bool:
    try:
        float(value or 0)
    except (TypeError, ValueError):
        return False
    return True


def adopt_columns(estimator: Any, names: list[str] | None, features: int, reading: Mapping[str, Any]) -> None:
    """Set the width, names and coding that a fitted model's rows must have."""
    schema = None
    if "schema" in reading:
        from gpu_iforest.tables import Schema

        schema = Schema.from_dict(reading["schema"])
    estimator._coding = (
        schema if schema and (schema.coded_columns() or schema.missing or schema.where) else None
    )
    estimator._left_out = dict(schema.left_out) if schema else {}
    estimator.n_features_in_ = len(schema.columns) if schema and schema.coded_columns() else features
    if names is not None:
        estimator.feature_names_in_ = np.array(names[: estimator.n_features_in_], object)


def feature_names(estimator: Any) -> list[str] | None:
    """The names of the forest's features, indicators of states included."""
    if not hasattr(estimator, "feature_names_in_"):
        return None
    return list(schema.features if (schema := coding(estimator)) else estimator.feature_names_in_)


def reading_of(estimator: Any) -> dict[str, Any]:
    """`Model.reading`."""
    return {"schema": schema.to_dict()} if (schema := coding(estimator)) else {}


def model_of(estimator: Any, detector: Detector, pace: Any = None) -> Model:
    reference = Reference(pace and np.array(pace))
    return Model({"": detector}, feature_names(estimator), None, reading_of(estimator), [reference])


def credited(estimator: Any, shares: Any) -> Any:
    """Shares by the forest's features, as shares by the caller's columns."""
    return states.credited(shares) if (states := states_of(estimator)) else shares
