from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from gpu_iforest.tables import ReadOptions, open_source, reader
from gpu_iforest.tables.text import delimited, records


@pytest.fixture
def read(tmp_path):
    """Read text, bytes or a path to the end."""

    def read(content, schema=None, growing=False, others=(), **options):
        path = content
        if isinstance(content, str | bytes):
            path = tmp_path / "input.csv"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        path = "-" if path is None else path
        with open_source(path, ReadOptions(**options), schema, growing=growing, others=others) as source:
            batches = list(source.batches())
            return SimpleNamespace(
                source=source,
                batches=batches,
                names=source.features,
                X=np.concatenate([batch.features for batch in batches]),
                rows=np.concatenate([batch.rows for batch in batches]).tolist(),
                other=pa.concat_tables(batch.table for batch in batches).to_pydict(),
            )

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a file of a few hundred kilobytes large: more than a sample, and many blocks."""
    monkeypatch.setattr(records, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 5000)
    monkeypatch.setattr(delimited, "_RUN_BYTES", 300)
    monkeypatch.setattr(delimited, "_STREAM_SAMPLE_BYTES", 80_000)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 3000)
