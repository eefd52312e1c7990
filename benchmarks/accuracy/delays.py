"""How soon the temporal and the robust forest alert on small lasting faults, and how often on none.

    python -m benchmarks delays [--write]

The readings are made: 8 sensors of unit noise, either white or with a correlation of 0.9 from row to row.
With --write, the table replaces that in docs/figures.md.
"""

from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from benchmarks.common import accuracy_parser, markdown, show
from gpu_iforest import RobustIsolationForest, TemporalIsolationForest

SENSORS, REFERENCE_ROWS, STEADY_ROWS = 8, 10_000, 30_000
LEAD_ROWS, FAULT_ROWS = 150, 500  # of each trial: healthy, then faulty
MODELS, TRIALS = 3, 10  # seeds, and trials of each fault with each
EVENT_GAP = 10  # Alerts at most this many rows apart are one event.
NOISES = {"white": 0.0, "autocorrelated": 0.9}
FORESTS = {"temporal": TemporalIsolationForest, "robust": RobustIsolationForest}
FAULTS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "Stuck": lambda x, row: np.full_like(x, x[0]),
    "Vibration": lambda x, row: x + 2 * np.sin(2.1 * row),
    "Ramp": lambda x, row: x + row / 200,
    "Shift": lambda x, row: x + 1,
}


def readings(rows: int, memory: float, rng: np.random.Generator) -> np.ndarray:
    noise = rng.normal(size=(rows + 200, SENSORS))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)[200:]


def first(alerts: np.ndarray) -> float:
    return float(alerts.argmax()) if alerts.any() else np.inf


def line(kind: type, memory: float) -> list[str]:
    """Each fault's median delay and share of rows flagged, the delay with no fault, and the false events."""
    faults = FAULTS | {"None": lambda x, row: x}
    alerts: dict[str, list[np.ndarray]] = {name: [] for name in faults}
    events = []
    for seed in range(MODELS):
        rng = np.random.default_rng(seed)
        model = kind(random_state=seed).fit(readings(REFERENCE_ROWS, memory, rng))
        false = np.flatnonzero(model.predict(readings(STEADY_ROWS, memory, rng)) == -1)
        events.append(np.count_nonzero(np.diff(false, prepend=-np.inf) > EVENT_GAP))
        for trial in range(TRIALS):
            healthy, sensor = readings(LEAD_ROWS + FAULT_ROWS, memory, rng), trial % SENSORS
            for name, change in faults.items():
                x = healthy.copy()
                x[LEAD_ROWS:, sensor] = change(x[LEAD_ROWS:, sensor], np.arange(FAULT_ROWS))
                alerts[name].append(model.predict(x)[LEAD_ROWS:] == -1)
    cells = []
    for found in alerts.values():
        delay = np.median([first(each) for each in found])
        cells.append(f"{f'{delay:.0f}' if np.isfinite(delay) else 'never'} ({np.mean(found):.0%})")
    return [*cells, f"{1000 * np.mean(events) / STEADY_ROWS:.1f}"]


def main() -> None:
    options = accuracy_parser(__doc__, data=False).parse_args()
    text = markdown(
        ["Noise", "Forest", *FAULTS, "No fault", "False events per 1,000 rows"],
        (
            [noise, name, *line(kind, memory)]
            for noise, memory in NOISES.items()
            for name, kind in FORESTS.items()
        ),
    )
    show("delays", text, options.write)
