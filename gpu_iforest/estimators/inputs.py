"""From what users pass to the rows and weights that detectors take, with no needless copy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import sklearn
from scipy import sparse
from sklearn.utils.validation import check_array, validate_data

from gpu_iforest.arrays import CHUNK_CELLS, dense
from gpu_iforest.backends import on_device
from gpu_iforest.errors import InputError
from gpu_iforest.estimators import frames, lazy
from gpu_iforest.estimators.coding import coding, learn_states, states_of
from gpu_iforest.estimators.tensors import is_cupy, shared

_READS_ANY_FRAME = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)


def as_rows(estimator: Any, X: Any, reset: bool) -> Any:
    """A numeric 2-D NumPy, CuPy or CSR array, or `Rows`. `reset` sets the expected columns."""
    if reset:
        estimator._coding, estimator._left_out = None, {}
    rows = _readings(estimator, X, reset)
    if (schema := coding(estimator)) is None:
        return rows
    if schema.coded_columns() and (on_device(rows) or sparse.issparse(rows)):
        raise InputError(f"the model watches {schema.coded_columns()}: pass a frame or a NumPy array")
    if rows.shape[1] < len(schema.features):  # An array holds the states' numbers.
        rows = schema.state_features.widened(dense(rows))
    if reset:
        return rows
    from gpu_iforest.estimators.timed import prepared

    return prepared(estimator, schema, rows)


def _readings(estimator: Any, X: Any, reset: bool) -> Any:
    if not reset and (rows := _plain(estimator, X)) is not None:
        return rows
    if lazy.is_lazy(X):
        return lazy.lazy_rows(lazy.checked(estimator, X, reset), states_of(estimator))
    if (frame := frames.as_frame(X)) is not None:
        frame = frame.drop(others) if (others := frames.not_sensors(estimator, frame)) else frame
        _require_rows(frame.shape)
        validate_data(estimator, _with_readable_names(frame), reset=reset, skip_check_array=True)
        if reset:
            learn_states(
                estimator, {at: frames.factorized(frame[:, at])[1] for at in frames.categorical(frame)}
            )
        return frames.frame_rows(frame, states_of(estimator))
    X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else shared(X)
    if on_device(X):
        _require_rows(X.shape)
        if X.dtype.kind not in "biuf":
            raise InputError(f"readings must be real numbers; got {X.dtype}")
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    rows = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if not sparse.issparse(rows):
        return rows if rows.dtype.kind in "biuf" else rows.astype(np.float64)
    rows = sparse.csr_array(rows, copy=not rows.has_canonical_format)
    rows.sum_duplicates()
    return rows


def _plain(estimator: Any, X: Any) -> Any:
    """X as floats, if it is plainly like the training rows. scikit-learn's checks outlast a row's scoring."""
    if type(X) is np.ndarray or is_cupy(X):
        fits = not hasattr(estimator, "feature_names_in_") and X.shape[1:] == (estimator.n_features_in_,)
        return X if fits and X.dtype.kind == "f" and len(X) else None
    if (
        frames.has_only_sensors(estimator, X)
        and 0 < len(X) * X.shape[1] <= CHUNK_CELLS
        and not states_of(estimator)
    ):
        rows = X.to_numpy()
        return rows if rows.dtype == np.float64 else None
    return None


def _with_readable_names(frame: Any) -> Any:
    """Before 1.9, scikit-learn finds a table's names through `__dataframe__`, which polars 2 lacks."""
    if frame.implementation.is_pandas() or _READS_ANY_FRAME:
        return frame.to_native()
    outline = SimpleNamespace(column_names=lambda: frame.columns)
    return SimpleNamespace(shape=frame.shape, __dataframe__=lambda: outline)


@contextmanager
def unchanged_on_error(estimator: Any) -> Iterator[None]:
    """Keep the earlier fit whole if a new one fails: checking X already overwrites the width and names."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def as_row(estimator: Any, x: Any) -> np.ndarray:
    """One row as a (features,) NumPy array: from a sequence, a pandas Series or a table of one row."""
    x = on_host(x)
    named = hasattr(estimator, "feature_names_in_")
    if named and hasattr(x, "to_frame") and hasattr(x, "index"):
        x = x.to_frame().T
    elif not sparse.issparse(x) and np.ndim(x) == 1:
        x = np.asanyarray(x)[None]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")  # a list can have none
        rows = as_rows(estimator, x.reshape(1, -1) if getattr(x, "ndim", 2) == 1 else x, reset=False)
    if rows.shape[0] != 1:
        raise InputError(f"x must be one row; got {rows.shape[0]}")
    return dense(rows)[0]


def on_host(values: Any) -> Any:
    values = shared(values)
    return dense(values) if on_device(values) else values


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
