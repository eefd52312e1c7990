"""Frames, memory maps and Dask collections give the bits that the same numbers give as an array."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_iforest import (
    InputError,
    IsolationForest,
    Monitor,
    RobustIsolationForest,
    TemporalIsolationForest,
    arrays,
    load,
)
from gpu_iforest.detectors import detector
from gpu_iforest.estimators import frames, inputs
from tests.estimators.kinds import FORESTS

LIBRARIES = {
    "arrow": lambda table: pa.Table.from_batches(table.to_batches(len(table) // 4 + 1)),
    "batch": lambda table: table.to_batches()[0],
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas().set_axis(range(len(table), 0, -1)),
    "nullable": lambda table: table.to_pandas().convert_dtypes(),
    "arrow-backed": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
METHODS = ["anomaly_score", "score_samples", "decision_function", "predict", "path_length"]


def small(forest=RobustIsolationForest, **options):
    return forest(n_estimators=5, random_state=0, backend="numpy", **options)


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    x = np.c_[
        rng.normal(size=300), rng.integers(50, size=300), rng.integers(2, size=300), rng.random(300).round(2)
    ]
    x[rng.random(x.shape) < 0.1] = x[17] = np.nan
    return x


@pytest.fixture
def table(x):
    kinds = {"flow": float, "count": int, "on": bool, "price": lambda value: Decimal(f"{value:.2f}")}
    return pa.table(
        {
            name: [None if np.isnan(value) else kind(value) for value in column]
            for (name, kind), column in zip(kinds.items(), x.T, strict=True)
        }
    )


def use_chunks(monkeypatch, cells):
    for module in (frames, inputs, detector, arrays):
        monkeypatch.setattr(module, "CHUNK_CELLS", cells)


@library
@pytest.mark.parametrize("forest", [IsolationForest, RobustIsolationForest])
@pytest.mark.parametrize("cells", [500, 1 << 22])
def test_frames_fit_and_score_with_nulls_as_gaps(make, forest, cells, x, table, monkeypatch):
    use_chunks(monkeypatch, cells)
    model, plain = small(forest, contamination=0.1).fit(make(table)), small(forest, contamination=0.1).fit(x)
    assert list(model.feature_names_in_) == table.column_names
    assert_array_equal(model.decision_function(make(table)), plain.decision_function(x))


@library
def test_names_are_checked(make, table):
    with pytest.raises(ValueError, match="same order"):
        small().fit(make(table)).predict(make(table.select([1, 0, 2, 3])))


@library
@pytest.mark.parametrize(
    "cells",
    [["a", "b"], np.array([1, 2], "timedelta64[s]"), [[1, 2], [3, 4]]],
    ids=["text", "duration", "list"],
)
def test_other_columns_are_refused_by_name(make, cells):
    with pytest.raises(InputError, match="not numbers: 'when'"):
        small().fit(make(pa.table({"flow": [1.0, 2.0], "when": cells})))


@library
def test_a_column_of_nothing_is_a_gap(make, x, table):
    x[:, 0] = np.nan
    model = small().fit(make(table))
    with pytest.warns(UserWarning, match="feature names"):
        assert_array_equal(
            model.anomaly_score(make(table.set_column(0, "flow", pa.nulls(300)))), model.anomaly_score(x)
        )


def test_unnamed_and_categorical_pandas_columns(x):
    frame = pd.DataFrame(x).astype({1: "Int64"}).astype({1: "category"})
    assert_array_equal(small().fit(frame).anomaly_score(frame), small().fit(x).anomaly_score(x))


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "float32", ">i2"])
def test_large_inputs_are_never_copied_whole(kind, tmp_path, monkeypatch):
    use_chunks(monkeypatch, 1 << 16)
    x = np.random.default_rng(0).normal(size=(200_000, 32)) * 100
    if kind in LIBRARIES:
        rows = LIBRARIES[kind](pa.table({f"s{place}": column for place, column in enumerate(x.T)}))
    else:
        np.save(tmp_path / "rows.npy", x.astype(kind))
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    tracemalloc.start()
    small(IsolationForest, max_samples=16).fit(rows).anomaly_score(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("method", METHODS)
def test_dask_arrays_score_lazily(x, method):
    model, computed = small().fit(x), []
    blocks = da.from_array(x, ((100, 0, 200), 3)).map_blocks(
        lambda block: computed.append(1) or block, meta=x[:0]
    )
    lazy, expected = getattr(model, method)(blocks), getattr(model, method)(x)
    assert not computed
    model.fit(x[:50])
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(lazy.compute(), expected)


def test_dask_frames_keep_their_index(table):
    frame = LIBRARIES["nullable"](table.drop_columns("price")).set_axis(range(1000, 1300))
    parts, model = dd.from_pandas(frame, 3), small().fit(frame)
    scores, labels, paths = dask.compute(
        model.anomaly_score(parts), model.predict(parts), model.path_length(parts, True)
    )
    pd.testing.assert_series_equal(scores, pd.Series(model.anomaly_score(frame), frame.index))
    assert_array_equal(labels, model.predict(frame))
    assert_array_equal(paths, model.path_length(frame, per_tree=True))
    assert_array_equal(small().fit(parts).anomaly_score(frame), scores)
    with pytest.raises(ValueError, match="missing"):
        model.predict(parts[["flow"]])


def test_dask_arrays_fit_and_may_be_of_unknown_length(x):
    blocks, kept = da.from_array(x, 70), x[:, 0] > -1
    blocks, expected = blocks[blocks[:, 0] > -1], small().fit(x[kept])
    paths = small().fit(blocks).path_length(blocks, per_tree=True)
    assert_array_equal(paths.compute(), expected.path_length(x[kept], per_tree=True))


@pytest.mark.parametrize("forest", FORESTS)
def test_pipelines_grid_search_and_threads(forest, table):
    frame = table.to_pandas().astype(float).dropna()
    pipeline = make_pipeline(StandardScaler().set_output(transform="polars"), small(forest))
    grid = {f"{pipeline.steps[-1][0]}__max_samples": [16, 32]}
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=2, error_score="raise")
    best = search.fit(frame, np.where(frame.flow.abs() > 1.5, -1, 1)).best_estimator_
    assert list(best[-1].feature_names_in_) == table.column_names
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(best.score_samples, [frame] * 8)), [best.score_samples(frame)] * 8)


def test_joblib_workers_get_the_same_bits(x):
    model = small().fit(x)
    parts = Parallel(2)(delayed(model.anomaly_score)(part) for part in np.split(x, 2))
    assert_array_equal(np.concatenate(parts), model.anomaly_score(x))


@pytest.mark.parametrize("library", [lambda table: table, pl.from_arrow], ids=["arrow", "polars"])
def test_the_index_that_pandas_saved_is_no_feature(library):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(99, 2)), columns=["a", "b"])
    frame = frame.sample(frac=0.8, random_state=0)
    table = library(pa.Table.from_pandas(frame))
    forest = IsolationForest(n_estimators=5).fit(table)
    assert forest.feature_names_in_.tolist() == ["a", "b"]
    assert_array_equal(forest.anomaly_score(table), forest.anomaly_score(frame))


def test_names_are_checked_without_the_interchange_protocol(monkeypatch):
    monkeypatch.delattr(pl.DataFrame, "__dataframe__", raising=False)  # as in polars 2
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), ["flow", "heat"])
    with pytest.raises(ValueError, match="same order"):
        small().fit(table).predict(table.select("heat", "flow"))


CLOCKS = {
    "zoned": lambda frame: frame.tz_localize("UTC").tz_convert("Europe/Berlin"),
    "nanoseconds": lambda frame: frame.set_axis(frame.index.as_unit("ns")),
    "periods": lambda frame: frame.to_period("D"),
    "elapsed": lambda frame: frame.set_axis(frame.index - frame.index[0]),
    "a level": lambda frame: frame.assign(pump="a").set_index("pump", append=True),
    "a column": lambda frame: frame.tz_localize("UTC").reset_index(),
    "polars dates": lambda frame: pl.from_pandas(frame.reset_index()).cast({"time": pl.Date}),
    "arrow": lambda frame: pa.Table.from_pandas(frame.reset_index()),
    "two clocks": lambda frame: frame.assign(logged=frame.index),
}


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("make", CLOCKS.values(), ids=CLOCKS)
def test_any_clock_gives_the_order_and_the_gaps(make, way):
    times = pd.date_range("2020", periods=700, freq="D", name="time")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 2)), times, ["flow", "heat"])
    before, after = frame[:400].reset_index(drop=True), frame[500:].reset_index(drop=True)
    model = small(TemporalIsolationForest).fit(make(frame[:400][::way]))
    plain = small(TemporalIsolationForest).fit(before)
    expected = np.r_[plain.anomaly_score(before), plain.anomaly_score(after)]
    broken = frame.drop(times[400:500])[::way]
    assert_array_equal(model.anomaly_score(make(broken))[::way], expected)


def test_names_are_checked_in_a_frame_with_a_clock():
    times = pd.date_range("2020", periods=400)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), times, ["flow", "heat"])
    with pytest.raises(ValueError, match="same order"):
        small(TemporalIsolationForest).fit(frame).predict(frame[["heat", "flow"]])


def test_a_loaded_model_that_is_fitted_again_takes_every_column(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["flow", "heat", "shake"])
    Monitor(exclude="shake", trees=5).fit(frame).save(tmp_path / "model.npz")
    assert list(load(tmp_path / "model.npz").fit(frame).feature_names_in_) == ["flow", "heat", "shake"]
