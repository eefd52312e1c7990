import csv
import gzip
import os
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_iforest.atomic import replacing
from gpu_iforest.errors import DataWarning, InputError
from gpu_iforest.tables import Schema, open_writer, result_name, to_arrow, with_columns

CELLS = ["=1+1", "+cmd", "@x", " -a", "\tb", "-5", "-1,5", "007", 'a,"b"\nc', "é", None]
TABLE = pa.table({"=name": CELLS, "x": [-0.1] * len(CELLS)})


def write(path, *tables):
    with open_writer(path) as writer:
        for table in tables:
            writer.write(table)
    return path


def test_csv_keeps_formulas_as_text_and_parquet_is_verbatim(tmp_path):
    with write(tmp_path / "o.csv", TABLE).open(newline="", encoding="utf-8") as file:
        names, numbers = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", *(f"'{cell}" for cell in CELLS[:5]), *CELLS[5:-1], "")
    assert set(numbers) == {"x", "-0.1"}
    assert pq.read_table(write(tmp_path / "o.parquet", TABLE)).equals(TABLE)


def test_blocks_keep_their_order_and_every_digit(tmp_path):
    values = np.random.default_rng(0).random(300_000)
    table = pa.table({"s": to_arrow(values)})
    lines = gzip.decompress(write(tmp_path / "o.csv.gz", table[:7], table[7:]).read_bytes()).split()
    assert list(map(float, lines[1:])) == values.tolist()
    assert pq.read_table(write(tmp_path / "o.parquet", table[:7], table[7:], table[:0])).equals(table)


def test_standard_output_gets_a_header_even_without_rows(capfdbinary):
    write("-", TABLE[:0])
    assert capfdbinary.readouterr().out == b"'=name,x\n"


def test_later_tables_line_up_by_name(tmp_path):
    first = pa.table({"a": ["x"], "b": [1]})
    path = write(tmp_path / "o.parquet", first, pa.table({"B": [2.0], "a": [7]}), first.select(["b"]))
    assert pq.read_table(path).to_pydict() == {"a": ["x", "7", None], "b": [1, 2, 1]}
    for unlike in (pa.table({"c": [1]}), pa.table({"b": ["007"]})):
        with pytest.raises(InputError, match="can't share one output"):
            write(path, first, unlike)


def test_an_inputs_own_result_column_is_renamed_aloud():
    with pytest.warns(DataWarning, match="input_is_anomaly"):
        table = with_columns(pa.table({"is_anomaly": [1]}), {"is_anomaly": to_arrow(np.array([False]))})
    assert table.to_pydict() == {"input_is_anomaly": [1], "is_anomaly": [False]}


def test_only_formats_that_are_written_are_named(tmp_path):
    assert [result_name(name) for name in ("d/a.csv.gz", "a.npy", "a.zip")] == [
        "a.csv.gz",
        "a.parquet",
        "a.csv",
    ]
    with pytest.raises(InputError, match=r"not \.xlsx"):
        write(tmp_path / "o.xlsx")


@pytest.mark.parametrize("name", ["o.csv", "o.parquet"])
def test_an_earlier_output_survives_an_interruption(tmp_path, name):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt), open_writer(tmp_path / name) as writer:
        writer.write(TABLE)
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["o.csv", "o.parquet"])
def test_a_full_disk_is_an_error(tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        write(tmp_path / name, TABLE)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, modes and pipes")
def test_replacing_keeps_links_modes_and_pipes(tmp_path):
    target, link, pipe = tmp_path / "target", tmp_path / "link", tmp_path / "pipe"
    target.touch(0o600)
    link.symlink_to(target)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (
        True,
        "new",
        0o600,
    )
    os.mkfifo(pipe)
    with replacing(pipe) as draft:
        assert draft == pipe
    assert pipe.is_fifo()


def test_names_that_look_like_formulas_are_read_back(tmp_path, read):
    rails = pa.table({name: [5.01, 4.98, 5.02] for name in ("+5V", "-12V", "=A1+B2", "'quoted")})
    pq.write_table(rails, tmp_path / "rails.parquet")
    schema, written = read(tmp_path / "rails.parquet").source.schema, write(tmp_path / "o.csv", rails)
    assert read(written).names == read(written, schema).names == rails.column_names
    assert read(written, Schema(("'+5V",))).names == ["+5V"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_control_characters_spelled_out(tmp_path):
    table = pa.table({"a\x1b[2J": ["é\x1b]0;title\x07\x9b"]})
    screen, terminal = os.openpty()
    write(os.ttyname(terminal), table)
    shown = b""
    while shown.count(b"\n") < 2:
        shown += os.read(screen, 999)
    os.close(screen)
    os.close(terminal)
    assert shown.decode().split() == [r"a\x1b[2J", r'"é\x1b]0;title\x07\x9b"']
    assert write(tmp_path / "o.csv", table).read_bytes().count(b"\x1b") == 2
