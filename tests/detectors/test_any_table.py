"""Any table of numbers either fits, or gets a plain message about the data."""

import numpy as np
import pytest

from gpu_iforest.detectors import METHODS, Settings, fit
from gpu_iforest.errors import InputError
from gpu_iforest.features.curves import fit_context
from gpu_iforest.features.meters import meter_fields

pytestmark = pytest.mark.filterwarnings("error", "ignore::gpu_iforest.DataWarning")

ODD = [np.nan, np.nan, np.inf, -np.inf, -9999, -9999, 32767, 9.9e37, -1.7e308, 1.7e308, 5e-324, 0]
TABLES = 12


def column(rng, rows):
    noise, row = rng.normal(size=rows), np.arange(rows)
    kinds = (
        noise,
        noise.round(),
        noise.cumsum(),
        0 * noise,
        noise > 1,
        noise[row // 20],
        row,
        np.exp(5 * noise),
    )
    unit = 10.0 ** rng.choice([0, 0, 0, 0, -300, -30, 30, 290])
    return (kinds[rng.integers(len(kinds))] + rng.choice([0, 20, 1e9])) * unit


def table(seed):
    """With odd values in cells, rows, columns and spells."""
    rng = np.random.default_rng(seed)
    rows, width = rng.choice([1, 2, 9, 75, 75, 140, 300, 300]), rng.choice([1, 1, 2, 4])
    x = np.column_stack([column(rng, rows) for _ in range(width)])
    for _ in range(rng.integers(4)):
        shape = [(rows, width), (rows, 1), (1, width)][rng.integers(3)]
        spoilt = rng.random(shape) < rng.choice([0.01, 0.01, 0.1, 0.5, 0.97])
        x = np.where(np.sort(spoilt, axis=0) if rng.random() < 0.3 else spoilt, rng.choice(ODD), x)
    with np.errstate(over="ignore"):
        return x.astype(rng.choice([np.float64, np.float64, np.float32]))


def fits_or_says_why(x, method, seed):
    settings = Settings(method, 3, contamination=["auto", "auto", 0.05][seed % 3], random_state=seed)
    try:
        detector = fit(x, settings, backend="numpy")
    except InputError as error:
        assert "invalid" not in str(error) and ("row" in str(error) or "reading" in str(error))
        return
    scores = detector.evaluate(x, backend="numpy")[~np.isnan(x).all(axis=1)]
    assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_forest(method):
    first = TABLES * list(METHODS).index(method)
    for seed in range(first, first + TABLES):
        fits_or_says_why(table(seed), method, seed)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [1, 2])
def test_a_row_of_sentinels(method, width):
    x = np.random.default_rng(0).normal(8, 1, (200, width))
    x[150] = -9999
    detector = fit(x, Settings(method, 6, random_state=0), backend="numpy")
    assert detector.limits.extremes.min() > 0


def context_and_meters_fit(x):
    meter_fields(dict(enumerate([each] for each in x.T)))
    assert fit_context(x, [0], [0], []).residuals(x).shape == x.shape


def test_a_context_and_meters():
    for seed in range(4 * TABLES):
        context_and_meters_fit(table(seed))
