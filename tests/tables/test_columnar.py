import io
import subprocess
import sys
import tarfile
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError
from gpu_iforest.pipeline.inputs import expand_inputs
from gpu_iforest.tables import columnar, open_source

X = np.random.default_rng(0).normal(size=(5000, 2))
TABLE = pa.table({"n": np.arange(5000), "a": X[:, 0], "b": X[:, 1]})


def write_stream(path):
    with pa.ipc.new_stream(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=70)


WRITERS = {
    "one row group": lambda path: pq.write_table(TABLE, path),
    "small row groups": lambda path: pq.write_table(TABLE, path, row_group_size=300),
    "feather": lambda path: feather.write_feather(TABLE, path),
    "arrow stream": write_stream,
    "npy": lambda path: np.save(path, X),
    "big-endian npy by columns": lambda path: np.save(path, np.asfortranarray(X.astype(">f8"))),
    "structured npy": lambda path: np.save(path, np.rec.fromarrays(X.T, names="a,b")),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_typed_formats_stream_and_damage_is_reported(read, tmp_path, small_blocks, kind):
    path = tmp_path / "told-by-content.npy"
    WRITERS[kind](path)
    result = read(path)
    assert_array_equal(result.X, X)
    assert result.rows == list(range(1, 5001))
    assert len(result.batches) > 2
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(InputError, match="told-by-content"):
        read(path)


def test_float32_stays_narrow_only_on_its_own(read, tmp_path):
    table = pa.table(
        {"a": np.float32([1.5, -999.9]), "b": [1e50, None], "c": [Decimal("0.3"), Decimal("0.1")]}
    )
    table = table.append_column("d", pa.array(["2,5", "Bad Input"]).dictionary_encode())
    pq.write_table(table.append_column("e", pa.array([[1], []])), path := tmp_path / "t.parquet")
    assert read(path, columns=("a",)).X.dtype == np.float32
    assert_array_equal(
        read(path, missing=("-999.9",)).X, [[1.5, 1e50, 0.3, 2.5], [np.nan, np.nan, 0.1, np.nan]]
    )


def test_parquet_can_be_read_by_row_groups(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "t.parquet", row_group_size=1000)
    with open_source(path, row_groups=range(2, 4)) as source:
        (batch,) = source.batches(keep_features=True)
    assert source.row_group_rows == [1000] * 5
    assert batch.table.equals(TABLE[2000:4000])
    assert batch.rows[0] == 2001


def test_standard_input_can_be_read_twice_when_asked(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n1.5\n0.5\n")))
    with open_source("-", rereadable=True) as source:
        assert [next(source.batches()).features.sum() for _ in range(2)] == [2, 2]


def test_a_folder_stands_for_its_tables_in_natural_order(tmp_path):
    for name in ["10.csv", "2.CSV.gz", "notes.md", ".hidden.csv", "_SUCCESS", "sub/1.parquet"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = [str(tmp_path / name) for name in ["2.CSV.gz", "10.csv", "sub/1.parquet"]]
    assert expand_inputs([tmp_path, tmp_path / "10.csv", "-"])[0] == [*expected, "-"]
    with pytest.raises(InputError, match="no such file"):
        expand_inputs([tmp_path / "gone.csv"])


def test_reading_and_writing_import_neither_pandas_nor_scikit_learn(tmp_path):
    (tmp_path / "a.csv").write_text("time;tag;value\n13.01.2024;=a;1,5\n13.01.2024;b;x\n14.01.2024;b;2\n;;\n")
    script = """
import sys
from gpu_iforest.tables import *
pivot = ReadOptions(pivot="tag,value", every="1d", since="2024-01-14", bad_cells="missing")
for path, options, out in [("a.csv", pivot, "b.parquet"), ("b.parquet", None, "c.csv")]:
    with open_source(path, options) as source, open_writer(out) as writer:
        for batch in source.batches(keep_features=True):
            writer.write(with_columns(batch.table, {"at": to_arrow(batch.parsed_times.sure().instants)}))
sys.exit("pandas" in sys.modules or "sklearn" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


WORDS = ["a", None, "longer than a view's twelve bytes", "b"] * 1250
VIEWS = {
    "text": lambda: pl.Series(WORDS),
    "category": lambda: pl.Series(WORDS, dtype=pl.Categorical),
    "bytes": lambda: pl.Series(WORDS).cast(pl.Binary),
    "list": lambda: pl.Series([[word] for word in WORDS]),
    "list of structs": lambda: pl.Series([[{"word": word, "n": 1}] for word in WORDS]),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_the_rows_of_a_file_from_polars_can_be_picked(read, tmp_path, small_blocks, kind):
    other = VIEWS[kind]()
    pl.from_arrow(TABLE).with_columns(other=other).write_ipc(path := tmp_path / "t.arrow")
    result = read(path, time="n", since="10")
    assert_array_equal(result.X, X[10:])
    assert result.other["other"] == other[10:].to_list()


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
def test_the_fields_of_a_struct_are_columns(read, tmp_path, small_blocks, write):
    rows = [{"temp": a, "air": {"hum": b, "word": w}} for (a, b), w in zip(X.tolist(), WORDS, strict=True)]
    getattr(pl.DataFrame({"payload": [*rows, None]}), write)(path := tmp_path / "t")
    result = read(path)
    assert result.names == ["payload.temp", "payload.air.hum"]
    assert_array_equal(result.X, [*X, [np.nan, np.nan]])
    assert result.other["payload.air.word"] == [*WORDS, None]


@pytest.mark.parametrize("kind", ["plain", "repeated", "category", "late", "nested"])
def test_long_text_comes_in_small_pieces(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(columnar, "PIECE_BYTES", 100_000)
    notes = pa.array([None if kind == "late" and i < 4200 else "xyz"[i % 3] * 2000 for i in range(5000)])
    notes = {"category": notes.dictionary_encode(), "nested": pc.make_struct(notes)}.get(kind, notes)
    path, table = tmp_path / "t.parquet", TABLE.append_column("note", notes)
    pq.write_table(table, path, row_group_size=1000, use_dictionary=kind != "plain")
    with open_source(path) as source:
        batches = list(source.batches())
    assert_array_equal(np.concatenate([batch.features for batch in batches]), X)
    assert max(len(batch) - batch.table.column(-1).null_count for batch in batches) <= 100


def test_a_parquet_file_of_many_pages_is_not_called_damaged(read, tmp_path):
    values = np.random.default_rng(0).normal(size=300_000)
    table = pa.table(
        {"a": values, "b": values[::-1], "word": np.array(["a", "bb", "c" * 20])[(values > 0) * 2]}
    )
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert_array_equal(read(path, columns=("a",)).X[:, 0], values)


def test_run_end_encoding_is_undone(read, tmp_path):
    table = TABLE.append_column("other", pc.run_end_encode(pa.array(WORDS)))
    feather.write_feather(table, path := tmp_path / "t.arrow")
    assert read(path).other["other"] == WORDS


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_archive_is_refused(read, tmp_path, mode):
    np.savetxt(tmp_path / "a.csv", X, delimiter=",")
    with tarfile.open(path := tmp_path / "archive", mode) as archive:
        archive.add(tmp_path / "a.csv", "a.csv")
    with pytest.raises(InputError, match="tar archive"):
        read(path)
