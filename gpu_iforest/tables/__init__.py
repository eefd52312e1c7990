"""Sensor files in, result files out.

`open_source` opens an input (`formats`), picks a `Reader` for it, pivots it if asked, and infers
a `Schema` from a sample of it (`columns/`) or finds the columns of a model's:

    with open_source(path, options, schema) as source, open_writer("out.csv") as out:
        for batch in source.batches():
            scores = score(batch.features)
            out.write(with_columns(batch.table, {"anomaly_score": to_arrow(scores, np.isnan(scores))}))
"""

from gpu_iforest.tables.cells.arrays import texts, to_arrow, to_numpy
from gpu_iforest.tables.cells.times import parse_interval
from gpu_iforest.tables.formats import STANDARD_STREAM, NoRows, result_name
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.reader import Batch
from gpu_iforest.tables.source import Source, open_source
from gpu_iforest.tables.writers import open_writer, with_columns

__all__ = [
    "STANDARD_STREAM",
    "Batch",
    "NoRows",
    "ReadOptions",
    "Schema",
    "Source",
    "open_source",
    "open_writer",
    "parse_interval",
    "result_name",
    "texts",
    "to_arrow",
    "to_numpy",
    "with_columns",
]
