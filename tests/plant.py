"""Made-up files for the tests of jobs and of the command line."""

import numpy as np
import pandas as pd

from gpu_iforest.detectors import Settings

SENSORS = ["flow", "pressure", "heat"]
SETTINGS = Settings(n_estimators=20, random_state=0)


def frame(rows, seed=0, machines=None):
    """Healthy readings, a second apart. Each of `machines` runs at its own level."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 3)).round(4) + 10, columns=SENSORS)
    if machines:
        which = rng.integers(len(machines), size=rows)
        table += 100.0 * which[:, None]
        table.insert(0, "machine", np.array(machines)[which])
    table.insert(0, "time", pd.date_range("2025-01-01", periods=rows, freq="s"))
    return table


def save(table, path):
    path.parent.mkdir(exist_ok=True)
    (table.to_parquet if path.suffix == ".parquet" else table.to_csv)(path, index=False)
    return str(path)


def load(path):
    if str(path).endswith(".parquet"):
        return pd.read_parquet(path)
    # By itself, pandas 2 may read the last bit of a score wrong.
    return pd.read_csv(path, converters={"anomaly_score": lambda cell: float(cell or "nan")})
