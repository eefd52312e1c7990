"""The promises of docs/fitting.md, each on seeded random sensors, row orders and units."""

import numpy as np
import pytest

from gpu_iforest import RobustIsolationForest, TemporalIsolationForest
from tests.detectors.kinds.test_robust import flagged, having

pytestmark = pytest.mark.filterwarnings("ignore::gpu_iforest.DataWarning")

SIGNALS = {
    "bell": lambda rng, n: rng.normal(size=n),
    "cycle": lambda rng, n: np.sin(np.linspace(0, 2 * np.pi, n)) + 0.02 * rng.normal(size=n),
    "ramp": lambda rng, n: np.linspace(0, 1, n) + 0.01 * rng.normal(size=n),
    "walk": lambda rng, n: rng.normal(size=n).cumsum(),
    "long tail": lambda rng, n: rng.lognormal(size=n),
    "mostly zero": lambda rng, n: (np.arange(n) % 10 == 0) * rng.exponential(size=n),
    "coarse": lambda rng, n: np.rint(2 * rng.normal(size=n)),
    "on and off": lambda rng, n: (np.arange(n) > n / 3) * rng.normal(3000, 1, n),
}


class Plant:
    """Fits and scores with the first sensor in random units, and the rows as given, sorted or shuffled."""

    def __init__(self, seed):
        self.rng, self.order = np.random.default_rng(seed), seed % 3
        self.unit = self.rng.choice([-1, 1]) * 10 ** self.rng.uniform(-9, 9)
        self.zero = self.rng.choice([0, 273.15, -1e6])

    def read(self, x):
        return having(x, 0, (x[:, 0] + self.zero) * self.unit)

    def fit(self, x, trees=25):
        order = (np.arange(len(x)), np.argsort(x[:, 0]), self.rng.permutation(len(x)))[self.order]
        self.model = RobustIsolationForest(n_estimators=trees, random_state=0).fit(self.read(x[order]))

    def flagged(self, x):
        return flagged(self.model, self.read(x))


@pytest.fixture(params=range(3))
def plant(request):
    return Plant(request.param)


@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize("rows, features", [(20, 3), (300, 1), (3000, 5)])
def test_a_whole_range_out_alerts_and_further_out_scores_no_lower(plant, signal, rows, features):
    x = having(plant.rng.normal(size=(rows, features)), 0, SIGNALS[signal](plant.rng, rows))
    plant.fit(x)
    low, high, step = x[:, 0].min(), x[:, 0].max(), np.diff(np.unique(x[:, 0])).min()
    for edge, span in ((low, -max(high - low, 2 * step)), (high, max(high - low, 2 * step))):
        out = [having(x[:20], 0, edge + times * span) for times in (1, 1.5, 3, 30, 1e6)]
        assert plant.flagged(np.vstack(out)) == 1
        assert np.diff([plant.model.anomaly_score(plant.read(each)) for each in out], axis=0).min() > -0.005


@pytest.mark.parametrize("count", [2, 3, 7, 40])
@pytest.mark.parametrize("reading", ["noisy", "rounded", "uneven"])
def test_a_reading_between_levels_alerts(plant, count, reading):
    rng = plant.rng
    gaps = 10 ** rng.uniform(2.5, 4.5, count) if reading == "uneven" else np.full(count, 1000)
    levels = gaps.cumsum() - gaps[0]
    x = rng.normal(size=(8000, 3))
    x[:, 0] = (speed := rng.choice(levels, len(x))) + 3 * x[:, 0] * (speed > 0)
    x[:, 0] = np.rint(x[:, 0]) if reading == "rounded" else x[:, 0]
    plant.fit(x[:4000])
    for share in (0.25, 0.5, 0.75):
        assert plant.flagged(having(x[: count - 1], 0, levels[:-1] + share * gaps[1:])) == 1
    assert plant.flagged(x[4000:]) < 0.01


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_reading_between_exact_set_points_alerts(plant, offset):
    x = having(plant.rng.normal(size=(2000, 3)), 0, offset + plant.rng.choice([0, 900, 1500, 3000], 2000))
    plant.fit(x)
    assert plant.flagged(having(x[:3], 0, np.add(offset, [450, 1200, 2000]))) == 1
    assert plant.flagged(x) < 0.005


@pytest.mark.parametrize("signal", ["held", "ramps"])
def test_held_readings_and_ramps_are_no_levels(plant, signal):
    def readings(rng):
        if signal == "held":
            return np.repeat(rng.normal(size=40), 100)
        return np.clip(20 * np.sin(np.arange(4000) / 200 + rng.random()), -1, 1) + rng.normal(0, 1e-3, 4000)

    x, fresh = (having(plant.rng.normal(size=(4000, 3)), 0, readings(plant.rng)) for _ in range(2))
    plant.fit(x)
    assert plant.flagged(fresh) < 0.03


@pytest.mark.parametrize("rare", [0.002, 0.02, 0.3])
def test_a_last_digit_is_no_evidence(plant, rare):
    x = plant.rng.normal(size=(8000, 8))
    x[:, 0] = 21.61 - 0.01 * (plant.rng.random(len(x)) < rare)
    plant.fit(x[:4000], trees=100)
    fresh = x[4000:]
    assert plant.flagged(having(fresh, 0, 21.60)) < 0.05
    assert plant.flagged(having(fresh, 0, 21.62)) < 0.05
    assert plant.flagged(fresh + 2.5 * (np.arange(8) > 0)) > 0.85
    assert plant.flagged(having(fresh, 0, 21.70)) == 1


def test_a_flag_that_disagrees_with_its_sensor_alerts(plant):
    x = plant.rng.normal(size=(3000, 4))
    x[:, 0] = plant.rng.random(len(x)) < 0.5
    x[:, 1] += 100 * x[:, 0]
    plant.fit(x)
    assert plant.flagged(having(x, 0, 1 - x[:, 0])) == 1


def test_a_long_tail_is_seen_in_two_thousand_rows():
    x = np.random.default_rng(0).lognormal(size=(22_000, 32))
    assert flagged(RobustIsolationForest(n_estimators=30, random_state=0).fit(x[:2000]), x[2000:]) <= 0.003


@pytest.mark.parametrize("tail", ["student", "lognormal", "mostly zero"])
def test_long_tails_do_not_flood(plant, tail):
    rng, shape = plant.rng, (25_000, 64)
    x = {
        "student": lambda: rng.standard_t(3, shape),
        "lognormal": lambda: rng.lognormal(size=shape),
        "mostly zero": lambda: (rng.random(shape) < 0.05) * rng.exponential(size=shape),
    }[tail]()
    plant.fit(x[:5000], trees=100)
    assert plant.flagged(x[5000:]) <= 0.003


@pytest.mark.parametrize("forest", [RobustIsolationForest, TemporalIsolationForest])
@pytest.mark.parametrize("seed", range(2))
def test_a_reading_that_is_held_all_day_is_no_set_point(forest, seed):
    rng = np.random.default_rng(seed)
    days = rng.normal(2e6, 4e5, 10)
    x = np.c_[np.repeat([*days, *rng.uniform(days.min(), days.max(), 10)], 48), rng.normal(size=960)]
    model = forest(random_state=0).fit(x[:480])
    assert flagged(model, x[480:]) < 0.02
    assert flagged(model, having(x, 0, days.max() + np.ptp(days))) == 1


@pytest.mark.parametrize("visits", [[50, 52, 55, 57], [0, 700, 1450, 1480, 2200, 2900] * 2])
def test_set_points_that_are_few_or_come_back_keep_their_promise(visits):
    x = np.c_[np.repeat(visits, 200), np.random.default_rng(0).normal(size=200 * len(visits))]
    model = RobustIsolationForest(n_estimators=25, random_state=0).fit(x)
    assert flagged(model, having(x, 0, (visits[1] + visits[2]) / 2)) == 1 and flagged(model, x) < 0.01


@pytest.mark.parametrize("code", [-9.9e37, -9999, 4294967295, -7777, 850, 3276.7])
@pytest.mark.parametrize(("noise", "share"), [(1, 0.1), (1, 0.9), (0, 0.5)])
def test_a_frequent_code_widens_no_limit(code, noise, share):
    rng = np.random.default_rng(0)
    x = rng.normal(60, [noise, 1], (1000, 2))
    coded = having(x, 0, np.where(rng.random(1000) < share, code, x[:, 0]))
    model = RobustIsolationForest(n_estimators=10, random_state=0).fit(coded)
    assert flagged(model, having(x[:3], 0, [5000, 90, 30])) == 1
    assert flagged(model, x) * (1 - share) < 0.01
    assert (flagged(model, having(x, 0, code)) == 1) == (code not in (-7777, 850))
