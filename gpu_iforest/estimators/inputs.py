"""From what users pass to the rows and weights that detectors take, with no needless copy."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from gpu_iforest.arrays import CHUNK_CELLS, dense
from gpu_iforest.backends import on_device
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import frames, lazy
from gpu_iforest.estimators.tensors import is_cupy, on_host, shared
from gpu_iforest.features.states import States, indicator_names, known_states

if TYPE_CHECKING:
    from gpu_iforest.tables import Schema  # Most fits need neither it nor pyarrow.


class Reader(BaseEstimator):
    """The part of an estimator that knows its columns, checks X against them, and turns it into rows.

    _coding    the schema, if states, steps, context, codes for missing or a --where change the readings
    _left_out  why each other column of a loaded model's reference is no sensor
    _labels    the columns of a fit's frame, where their names are not text
    """

    _coding: "Schema | None" = None
    _left_out: Mapping[str, str] = frames.NONE_LEFT_OUT
    _labels: Sequence[str] = ()

    @property
    def _states(self) -> States:
        return self._coding.state_features if self._coding else frames.NO_STATES

    @property
    def _names(self) -> list[str] | None:
        """Those of the forest's features, indicators of states included."""
        if not hasattr(self, "feature_names_in_"):
            return None
        return list(self._coding.features if self._coding else self.feature_names_in_)

    @property
    def _reading(self) -> dict[str, Any]:
        """`Model.reading`."""
        return {"schema": self._coding.to_dict()} if self._coding else {}

    def _adopt_columns(self, names: list[str] | None, features: int, reading: Mapping[str, Any]) -> None:
        """Expect the columns of a model that has these."""
        self._coding, self._left_out, self.n_features_in_ = None, {}, features
        if "schema" in reading:
            from gpu_iforest.tables import Schema

            schema = Schema.from_dict(reading["schema"])
            self._coding = schema if schema.coded_columns() or schema.missing or schema.where else None
            self._left_out = {
                name: why for name, why in schema.left_out.items() if name not in schema.sensors
            }
            self.n_features_in_ = len(schema.columns)
        if names is not None:
            self.feature_names_in_ = np.array(names[: self.n_features_in_], object)

    @contextmanager
    def _unchanged_on_error(self) -> Iterator[None]:
        """Keep the earlier fit whole if a new one fails: checking X overwrites the width and names."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """A numeric 2-D NumPy, CuPy or CSR array, or `Rows`. `reset` sets the expected columns."""
        if reset:
            self._coding, self._left_out, self._labels = None, {}, ()
        if reset or (rows := self._plain(X)) is None:
            rows = self._checked(X, reset)
        if (schema := self._coding) is None:
            return rows
        if schema.coded_columns() and (on_device(rows) or sparse.issparse(rows)):
            raise InputError(f"the model watches {schema.coded_columns()}: pass a frame or a NumPy array")
        if rows.shape[1] < len(schema.features):  # An array holds the states' numbers.
            rows = self._states.widened(dense(rows))
        if not (schema.missing or schema.where or schema.steps or schema.context):
            return rows
        from gpu_iforest.estimators.timed import prepared

        return prepared(rows, schema, self.detector_.context if schema.context else None)

    def _row(self, x: Any) -> np.ndarray:
        """One row as a (1, features) NumPy array: from a sequence, a pandas Series or a table of one row."""
        x = on_host(x)
        if self._names and hasattr(x, "to_frame") and hasattr(x, "index"):
            x = x.to_frame().T
        elif np.ndim(x) == 1:
            x = (x if sparse.issparse(x) else np.asanyarray(x)).reshape(1, -1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")  # a list can have none
            rows = self._rows(x)
        if rows.shape[0] != 1:
            raise InputError(f"x must be one row; got {rows.shape[0]}")
        return dense(rows)

    def _plain(self, X: Any) -> Any:
        """X as floats, if it is plainly like the fit's rows. scikit-learn's checks outlast a scoring."""
        if type(X) is np.ndarray or is_cupy(X):
            fits = not hasattr(self, "feature_names_in_") and X.shape[1:] == (self.n_features_in_,)
            return X if fits and X.dtype.kind == "f" and len(X) else None
        if self._has_only_sensors(X) and 0 < len(X) * X.shape[1] <= CHUNK_CELLS and not self._states:
            return rows if (rows := X.to_numpy()).dtype == np.float64 else None
        return None

    def _has_only_sensors(self, X: Any) -> bool:
        names = getattr(self, "feature_names_in_", None)
        return frames.is_pandas(X) and names is not None and list(X.columns) == list(names)

    def _clocks(self, X: Any) -> list[np.ndarray]:
        """The times in each level of a frame's index, and in each of its columns, that holds some."""
        found = [*frames.index_clocks(X, self._left_out)] if frames.is_pandas(X) else []
        if type(X) is np.ndarray or self._has_only_sensors(X) or (frame := frames.as_frame(X)) is None:
            return found
        return [*found, *frames.column_clocks(frame, self._left_out)]

    def _checked(self, X: Any, reset: bool) -> Any:
        if lazy.is_lazy(X):
            return lazy.lazy_rows(self._checked_lazy(X, reset), self._states)
        if frames.is_pandas(X) and not all(isinstance(name, str) for name in X.columns):
            X = self._labelled(X, reset)
        if (frame := frames.as_frame(X)) is not None:
            frame = frames.sensors_of(frame, self._left_out)
            _require_rows(frame.shape)
            validate_data(self, frames.with_readable_names(frame), reset=reset, skip_check_array=True)
            if reset:
                self._learn_states(
                    {at: frames.factorized(frame[:, at])[1] for at in frames.categorical(frame)}
                )
            return frames.frame_rows(frame, self._states)
        X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else shared(X)
        if on_device(X):
            _require_rows(X.shape)
            if X.dtype.kind not in "biuf":
                raise InputError(f"readings must be real numbers; got {X.dtype}")
            return validate_data(self, X, reset=reset, skip_check_array=True)
        rows = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if not sparse.issparse(rows):
            return rows if rows.dtype.kind in "biuf" else rows.astype(np.float64)
        rows = sparse.csr_array(rows, copy=not rows.has_canonical_format)
        rows.sum_duplicates()
        return rows

    def _labelled(self, X: Any, reset: bool) -> Any:
        """scikit-learn checks only names that are text. Tag numbers must keep their order too."""
        labels = list(map(str, X.columns))
        if reset:
            self._labels = labels
        elif {*labels} & {*getattr(self, "feature_names_in_", ())}:
            return X.set_axis(labels, axis=1)
        elif labels != self._labels and sorted(labels) == sorted(self._labels):
            raise InputError(f"the columns must be in the order that they had in fit: {self._labels[:12]}")
        return X

    def _checked_lazy(self, X: Any, reset: bool = False) -> Any:
        """A Dask collection, with whole rows in each block. What can be checked without computing is."""
        if X.ndim != 2:
            raise InputError(f"expected a 2-D array of rows by features; got {X.ndim} dimensions")
        if self._coding and self._coding.steps:
            raise InputError(
                "steps would break at the edges of a Dask collection's parts: compute() it first"
            )
        if self._coding and self._coding.context:
            raise InputError("a model with context takes no Dask collection: compute() it first")
        if (empty := frames.as_frame(X._meta)) is None:
            return validate_data(self, X, reset=reset, skip_check_array=True).rechunk({1: -1})
        validate_data(self, X._meta, reset=reset, skip_check_array=True)
        if reset:
            self._learn_states(
                {at: X.iloc[:, at].dropna().unique().compute() for at in frames.categorical(empty)}
            )
        frames.float_type(empty, self._states)
        return X

    def _learn_states(self, categories: Mapping[int, Iterable[Any]]) -> None:
        """Take the values of the categorical columns, by place, for states. Those of numbers stay numbers."""
        if worded := {at: values for at, values in categories.items() if not all(map(_is_number, values))}:
            from gpu_iforest.tables import Schema

            names = self._names or Schema.unnamed(self.n_features_in_).features
            known = {names[at]: known_states(names[at], values) for at, values in worded.items()}
            self._coding = Schema((*names, *indicator_names(known)), bool(self._names), states=known)


def _is_number(value: Any) -> bool:
    try:
        float(value or 0)
    except (TypeError, ValueError):
        return False
    return True


def _require_rows(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"expected a 2-D array of at least one row and feature; got shape {shape}")


def as_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """(rows,) float64, or None where all are equal."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    sample_weight = on_host(sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight must have shape ({rows},), one for each row; got {weights.shape}")
    if weights.min() < 0 or weights.max() == 0:
        raise InputError("sample_weight must not be negative, and the weights must not all be zero")
    return None if weights.min() == weights.max() else weights / weights.max()
