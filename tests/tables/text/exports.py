"""One small table, and its text in any layout."""

import numpy as np

X = np.random.default_rng(0).normal([20, 1300, 0], [2, 50, 1], (12, 3)).round(2)
NAMES = ["temp", "pressure", "offset"]
ROWS = [[f"2024-01-13 10:{i:02}:00", *map(str, row)] for i, row in enumerate(X.tolist())]


def text(separator=",", above=(), below=(), names=("time", *NAMES), end="\n", cell=str, rows=ROWS):
    body = [separator.join(map(cell, row)) for row in rows]
    return end.join([*above, *([separator.join(names)] if names else []), *below, *body, ""])
