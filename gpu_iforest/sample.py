"""Made-up readings from a pump: a healthy period, and a later one with faults to find."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpu_iforest.errors import InputError
from gpu_iforest.tables import open_writer, texts, to_arrow

START = np.datetime64("2025-01-06T00:00:00", "s")
BLOCK_ROWS = 1 << 17
FAULT_ROWS = 40

SENSORS = {  # reading at middling load, its change with load, noise, decimals
    "speed_rpm": (1480, 120, 2, 1),
    "flow_m3h": (62, 9, 0.3, 2),
    "inlet_bar": (1.8, -0.12, 0.015, 3),
    "outlet_bar": (6.4, 0.7, 0.03, 3),
    "current_a": (21, 3.5, 0.12, 2),
    "voltage_v": (400, -1, 1.5, 1),
    "bearing_c": (58, 3, 0.35, 2),
    "vibration_mms": (2.1, 0.25, 0.06, 3),
}
FAULTS = {  # where it starts, as a share of the period; its rows; how far it moves each sensor
    "cavitation": (0.15, FAULT_ROWS, {"inlet_bar": -0.2, "vibration_mms": 0.9, "flow_m3h": -3}),
    "pressure spike": (0.4, 1, {"outlet_bar": 5.0}),
    "leak": (0.6, FAULT_ROWS, {"flow_m3h": -4.5}),
    "hot bearing": (0.85, FAULT_ROWS, {"bearing_c": 9.0}),
}


def readings(rows: int, seed: int = 0, faulty: bool = False) -> Iterator[pa.Table]:
    """A row a second, in blocks. The faulty period follows the healthy one.

    `is_fault` is named as answers are and `fault` is text, so neither is taken for a sensor.
    """
    rng = np.random.default_rng([seed, faulty])
    for start in range(0, rows, BLOCK_ROWS):
        row = np.arange(start, min(start + BLOCK_ROWS, rows))
        second = row + rows * faulty
        load = 0.6 * np.sin(second / 47) + 0.3 * np.sin(second / 13.7) + rng.normal(0, 0.1, len(row))
        values = {
            name: middle + slope * load + rng.normal(0, noise, len(row))
            for name, (middle, slope, noise, _) in SENSORS.items()
        }
        fault = np.zeros(len(row), np.int8)
        for number, (where, length, shifts) in enumerate(FAULTS.values() if faulty else (), 1):
            during = (row >= int(where * rows)) & (row < int(where * rows) + min(length, rows // 25))
            fault[during] = number
            for name, shift in shifts.items():
                values[name][during] += shift
        columns = {
            "time": to_arrow(START + second),
            **{name: to_arrow(values[name].round(sensor[3])) for name, sensor in SENSORS.items()},
            "is_fault": to_arrow(fault > 0),
            "fault": texts(["healthy", *FAULTS]).take(to_arrow(fault)),
        }
        yield pa.Table.from_arrays(list(columns.values()), list(columns))


def write_sample(
    folder: Path, rows: int, seed: int = 0, suffix: str = "csv", force: bool = False
) -> list[Path]:
    """Write the healthy and the faulty period, of `rows` rows each, and return their paths."""
    paths = [folder / f"{name}.{suffix}" for name in ("healthy", "faulty")]
    if not force and (taken := [path for path in paths if path.exists()]):
        raise InputError(f"{taken[0]} exists; give another folder, or --force to replace it")
    folder.mkdir(parents=True, exist_ok=True)
    for path, faulty in zip(paths, (False, True), strict=True):
        with open_writer(path) as writer:
            for table in readings(rows, seed, faulty):
                writer.write(table)
    return paths
