"""What `open_source` makes of tables, empty and growing files, and a model's remembered flags."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.tables import NoRows, Schema
from gpu_iforest.tables.formats import errors_from


def plant(rows=40, **more):
    random = np.random.default_rng(0)
    readings = {name: random.normal(10, 1, rows).round(2) for name in ("flow", "power")}
    return pd.DataFrame({"time": pd.date_range("2025-01-13", periods=rows, freq="min"), **readings, **more})


def left_out(result):
    return np.flatnonzero(np.concatenate([batch.left_out for batch in result.batches])).tolist()


def test_a_table_is_read_as_its_parquet_file_is(read, tmp_path, small_blocks):
    frame = plant(3000, n=np.arange(3000), kwh=np.random.default_rng(1).random(3000).cumsum(), mode="RUN")
    pq.write_table(table := pa.Table.from_pandas(frame), path := tmp_path / "t.parquet")
    held, saved = (read(each, since="2025-01-13 00:05") for each in (table, path))
    assert (held.source.name, held.source.schema.steps) == ("the frame", ("kwh",))
    assert (held.source.roles, held.other, held.rows) == (saved.source.roles, saved.other, saved.rows)
    assert_array_equal(held.X, saved.X)
    with pytest.raises(InputError, match=r"^the frame: there is no column 'flow'"):
        read(table.drop_columns("flow"), held.source.schema)


def test_other_inputs_may_be_tables_or_empty(read, tmp_path):
    (tmp_path / "empty.csv").touch()
    first, second = plant(late=np.nan, mode="RUN"), plant(late=np.arange(40) % 7 / 2, mode="STOP")
    others = [str(tmp_path / "empty.csv"), pa.Table.from_pandas(second)]
    schema = read(pa.Table.from_pandas(first), others=others, include=("mode",)).source.schema
    assert "late" in schema.sensors and schema.states == {"mode": ["RUN", "STOP"]}


EMPTY = {
    "no bytes": b"",
    "a mark": "\ufeff\r\n",
    "names": "time,flow,power\n",
    "names with no line end": "time;flow;power",
    "numbered names": "time,Pump 1,PM2.5\n",
    "names and units": "Report of 2025-01-13\ntime,flow,power\nUTC,m3/h,kW\n",
    "a logger's header": '"TOA5","A","CR6","123"\n"time","flow","power"\n"TS","l/s","kW"\n',
    "compressed": gzip.compress(b"time,flow,power\n"),
    "a table": pa.Table.from_pandas(plant(0)),
    "no columns": pa.table({}),
}


@pytest.mark.parametrize("form", [*EMPTY, "parquet"])
def test_an_input_with_no_rows_says_so(read, tmp_path, form):
    pq.write_table(EMPTY["a table"], path := tmp_path / "t.parquet")
    for options in ({}, {"schema": Schema(("flow", "power"))}, {"pivot": "flow,power", "every": "1h"}):
        with pytest.raises(NoRows):
            read(EMPTY.get(form, path), **options)


def test_rows_that_cannot_be_split_are_not_taken_for_none(read):
    with pytest.raises(InputError, match="--separator") as error:
        read("a~b\n1.5~2\n")
    assert not isinstance(error.value, NoRows)


@pytest.mark.parametrize("rows", [1, 2, 3000])
@pytest.mark.parametrize("form", ["csv", "utf-16", "json"])
def test_a_line_that_is_being_written_waits(read, small_blocks, form, rows):
    frame = plant(rows)
    text = (
        frame.to_json(orient="records", lines=True, date_format="iso")
        if form == "json"
        else frame.to_csv(index=False)
    )
    schema, whole = Schema(("flow", "power")), text.rstrip()

    def rows_read(text, growing):
        try:
            result = read(text.encode("utf-16" if form == "utf-16" else "utf-8"), schema, growing)
        except NoRows as error:
            return 0, error.has_unfinished_line
        assert_array_equal(result.X, frame[["flow", "power"]][: len(result.X)])
        return len(result.X), result.source.has_unfinished_line

    assert rows_read(text, True) == rows_read(whole, False) == rows_read(whole, "stopped") == (rows, False)
    assert rows_read(whole[:-1], True) == (rows - 1, True)
    for torn in (whole[: whole.rindex(",")], whole[: whole.rfind("\n") + 8], *[whole + "e"] * (rows > 1)):
        assert rows_read(torn, True) == rows_read(torn, "stopped") == (rows - 1, True)


def test_a_model_remembers_its_conditions(read):
    content = plant(4).assign(power=[0, 5, 9, 0]).to_csv(index=False)
    schema = read(content, where=("power > 0",), settle="10min").source.schema
    schema = Schema.from_dict(json.loads(json.dumps(schema.to_dict())))

    def applied(**flags):
        result = read(content, schema, **flags)
        return result.source.options.leaves_out and left_out(result), result.source.options.settle

    assert applied() == ([0, 3], "10min")
    assert applied(settle="1h") == ([0, 3], "1h")
    assert applied(where=("power > 6",)) == ([0, 1, 3], "10min")
    assert applied(where=("",)) == (False, None)
    with pytest.raises(InputError, match="--settle follows"):
        applied(where=("",), settle="1h")
    with pytest.raises(ModelFileError):
        Schema.from_dict(replace(schema, where=("power",)).to_dict())


@pytest.mark.parametrize("fitted", ["cp1251", "utf-16-le", "utf-8"])
def test_a_remembered_encoding_garbles_no_later_file(read, fitted):
    content = plant().rename(columns={"flow": "Расход"}).to_csv(index=False)
    schema = read(content.encode(fitted), encoding=fitted).source.schema
    for encoding in (fitted, "utf-8", "utf-8-sig", "utf-16"):
        assert read(content.encode(encoding), schema).names == ["Расход", "power"]


def test_a_condition_on_a_muted_sensor_leaves_no_row_out(read):
    frame = plant(4, pump=list("ABAB")).assign(power=[np.nan, 0, np.nan, 5])
    schema = read(
        plant(pump=list("AB" * 20)).to_csv(index=False), by="pump", where=("power > 0",)
    ).source.schema
    for mute, expected in {(): [0, 1, 2], ("power@A",): [1], ("power",): []}.items():
        assert left_out(read(frame.to_csv(index=False), schema, mute=mute)) == expected


def test_a_batch_keeps_its_times_when_it_is_cut(read, small_blocks):
    frame = plant(3000)
    result = read(frame.assign(time=frame.time.dt.strftime("%d/%m/%Y %H:%M+0100")).to_csv(index=False))
    batch = result.batches[-1].take(np.arange(0, len(result.batches[-1]), 7))
    times, expected = batch.parsed_times, frame.time[batch.rows - 1]
    assert len(result.batches) > 2 and times.dated and times.doubt is None
    assert_array_equal(times.local, expected)
    assert_array_equal(times.utc, expected - pd.Timedelta("1h"))


@pytest.mark.parametrize(
    "error",
    [
        pa.ArrowMemoryError("malloc of size 64 failed"),
        pa.ArrowException("Unknown error: Failed to launch worker thread: Resource temporarily unavailable"),
        RuntimeError("can't start new thread"),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
        OSError(12, "Cannot allocate memory"),
    ],
)
def test_a_lack_of_memory_is_not_blamed_on_the_file(error):
    with pytest.raises(MemoryError), errors_from("good.parquet"):
        raise error


def test_damage_in_another_input_is_not_blamed_on_the_first(read, tmp_path):
    packed = gzip.compress(plant(30_000, trip=0).to_csv(index=False).encode())
    (tmp_path / "cut.gz").write_bytes(packed[:-100])
    result = read(plant(trip=0).to_csv(index=False), others=[str(tmp_path / "cut.gz")])
    assert result.names == ["flow", "power", "trip"]
