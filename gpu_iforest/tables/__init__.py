"""Sensor files in, result files out: finding a table's layout, reading it in batches, writing it.

To fit, let the first input choose its columns and read the others the same way:

    paths = expand_inputs(["january.csv", "february/"])       # "-" is standard input
    with open_source(paths[0], ReadOptions(exclude=("label",))) as source:
        print(source.describe())                               # which columns are used, and which not
        schema = source.schema                                 # keep schema.to_dict() in the model
        for batch in source.batches():
            batch.features                                     # (rows, features), column-major

To score, pass the model's schema:

    with open_source(path, options, Schema.from_dict(saved)) as source, open_writer("out.csv") as out:
        for batch in source.batches(keep_features=False):
            scores = score(batch.features)
            out.write(with_columns(batch.table, {"anomaly_score": to_arrow(scores, np.isnan(scores))}))

`batches()` may be called again, except on standard input or a pipe: for two passes over those, open
with `rereadable=True`. `pa.array`, `pa.scalar` and `to_numpy` import pandas where it is installed, as
does any compute function given a Python value: `to_arrow`, `to_numpy` and `texts` don't.
"""

from gpu_iforest.tables.cells.arrays import texts, to_arrow, to_numpy
from gpu_iforest.tables.columns.times import parse_interval
from gpu_iforest.tables.inputs import STANDARD_STREAM, expand_inputs
from gpu_iforest.tables.options import ReadOptions, Schema
from gpu_iforest.tables.source import Batch, Source, open_source
from gpu_iforest.tables.writers import TableWriter, open_writer, result_name, with_columns

__all__ = [
    "STANDARD_STREAM",
    "Batch",
    "ReadOptions",
    "Schema",
    "Source",
    "TableWriter",
    "expand_inputs",
    "open_source",
    "open_writer",
    "parse_interval",
    "result_name",
    "texts",
    "to_arrow",
    "to_numpy",
    "with_columns",
]
