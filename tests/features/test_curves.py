"""What a context can excuse, and the clock as one."""

import numpy as np
import pytest

from gpu_iforest import RobustIsolationForest
from gpu_iforest.features.clock import explained_by_clock, hour_of_week
from gpu_iforest.features.curves import fit_context


@pytest.fixture(scope="module", params=["even", "spiky at rest"])
def bearing(request):
    """A reference of the ambient and a bearing, its context, and a forest on the residuals."""
    rng = np.random.default_rng(0)
    ambient, noise = rng.uniform(0, 20, 3000), rng.normal(size=3000)
    if request.param != "even":  # Its largest residuals are hundreds of spreads.
        noise *= np.where(ambient > 10, 3, np.where(rng.random(3000) < 0.02, 3, 0.01))
    rows = np.c_[ambient, 40 + ambient + noise]
    context = fit_context(rows, [0], [0], [])
    return rows, context, RobustIsolationForest(random_state=0).fit(context.residuals(rows))


@pytest.mark.parametrize("ambient", [np.nan, np.inf, -9999, -30, 0.5, 15, 21, 50, 850])
def test_a_reading_a_whole_range_out_alerts_whatever_the_context(bearing, ambient):
    rows, context, forest = bearing
    low, high = rows[:, 1].min(), rows[:, 1].max()
    readings = [2 * low - high, 2 * high - low, high + 500, -np.inf]
    assert (forest.predict(context.residuals(np.c_[[ambient] * 4, readings])) == -1).all()


def test_a_curve_is_not_drawn_past_the_reference(bearing):
    _, context, _ = bearing
    rows = np.array([[30, 60.0], [850, 50], [np.nan, 50]])
    assert context.expectation(rows).value[0] == pytest.approx([60, 50, 50], abs=1.5)
    assert context.unknown(rows).all() and np.isnan(context.residuals(rows)[:, 1]).all()


def office(weeks):
    """Its power, which peaks in working hours; noise; a slow drift; and the hour of the week."""
    rng, row = np.random.default_rng(weeks), np.arange(weeks * 336)
    hours = hour_of_week(np.datetime64("2025-01-06") + row * np.timedelta64(30, "m"))
    working = (hours < 120) & (hours % 24 >= 7) & (hours % 24 < 17)
    power, noise, drift = rng.normal(size=(3, len(row)))
    return np.c_[20 + 80 * working + power, noise, drift.cumsum(), hours]


def test_the_hour_of_the_week_starts_on_monday():
    times = np.array(["2025-01-06T00:00", "2025-01-12T23:30", "1969-12-31T06:00", "NaT"], "M8[us]")
    np.testing.assert_array_equal(hour_of_week(times), [0, 167.5, 54, np.nan])


def test_a_weekday_peak_is_expected_on_weekdays_only():
    context = fit_context(office(4), [3], [3], [], clock=3)
    noons = np.c_[np.zeros((7, 3)), 12 + 24 * np.arange(7)]
    assert context.followers.tolist() == [0]
    assert context.expectation(noons).value[0] == pytest.approx([100] * 5 + [20] * 2, abs=1)


def test_four_days_show_a_day_and_no_week():
    context = fit_context(office(1)[:192], [3], [3], [2], clock=3)
    sunday = np.array([[0, 0, 0, 156.0]])
    assert context.expectation(sunday).value[0] > 80 and not context.unknown(sunday)


@pytest.mark.parametrize(("rows", "found"), [(4 * 336, [0]), (96, [])])
def test_the_clock_explains_a_cycle_that_it_has_seen_repeat(rows, found):
    reference = office(4)[:rows]
    assert explained_by_clock(reference[:, :3], reference[:, 3]) == found
