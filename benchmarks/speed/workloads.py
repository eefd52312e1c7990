"""The inputs that scoring is timed on: a base case, then one thing changed at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.common import tables

MADE_ROWS = 1 << 18  # larger inputs repeat these, which are far more than any cache holds
REAL_TABLES = ("http", "shuttle", "satellite")


@dataclass(frozen=True)
class Workload:
    rows: int = 1_000_000
    features: int = 16
    trees: int = 100
    samples: int = 256
    dtype: str = "float32"
    order: str = "C"
    missing: float = 0
    table: str = ""

    def beside(self, base: "Workload") -> str:
        """How this differs from `base`, in words."""
        words = {
            "rows": f"{self.rows:,} row{'s' * (self.rows > 1)}",
            "features": f"{self.features:,} features",
            "trees": f"{self.trees} trees",
            "samples": f"{self.samples:,} samples",
            "dtype": self.dtype,
            "order": "column-major",
            "missing": f"{self.missing:.0%} missing",
            "table": f"real: {self.table}",
        }
        return (
            ", ".join(words[name] for name in words if getattr(self, name) != getattr(base, name)) or "base"
        )

    def arrays(self, data: Path | None) -> tuple[np.ndarray, np.ndarray]:
        """Rows to fit to, and rows to score. Made ones are correlated sensors in different units."""
        rng = np.random.default_rng(0)
        if self.table and data:
            pool = rng.permutation(next(rows for name, rows, _ in tables(data) if name == self.table))
        else:
            count = min(MADE_ROWS, (1 << 24) // self.features)
            pool = rng.standard_t(8, (count, self.features))
            pool += rng.normal(size=(count, 3)) @ rng.normal(size=(3, self.features))
            pool = (pool + rng.normal(0, 10, self.features)) * 10 ** rng.uniform(-2, 3, self.features)
        pool = pool.astype(self.dtype)
        train = pool[:20_000].copy()
        pool[rng.random(pool.shape) < self.missing] = np.nan
        rows = np.empty((self.rows, pool.shape[1]), self.dtype, self.order)
        for start in range(0, self.rows, len(pool)):
            rows[start : start + len(pool)] = pool[: self.rows - start]
        return train, rows


QUICK = Workload(rows=600, trees=9)  # enough to run every line, and no more


def workloads(base: Workload, most_rows: int, data: Path | None) -> list[Workload]:
    """The widths come first, since a run with a time limit may not reach the end."""
    sizes = [rows for rows in (1, 1000, 100_000, 20_000_000, 100_000_000) if rows <= most_rows]
    wide = min(base.rows // 10, 1_000_000)  # 6 GB at the widest
    changes: list[dict] = [
        {},
        *({"features": features} for features in (3, 17, 51, 64)),
        *({"features": features, "rows": wide} for features in (129, 512, 1500)),
        *({"rows": rows} for rows in sizes if rows != base.rows),
        {"trees": 500},
        {"samples": 4096},
        {"dtype": "float64"},
        {"order": "F"},
        {"dtype": "float64", "order": "F"},
        {"missing": 0.1},
        {"missing": 0.1, "features": 512, "rows": wide},
        *({"table": name} for name in REAL_TABLES if data),
    ]
    return [replace(base, **change) for change in changes]
