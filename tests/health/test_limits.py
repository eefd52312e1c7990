"""A --limit reads a column that is no sensor as the rest of the job would."""

import numpy as np
import pytest

from gpu_iforest import Monitor
from gpu_iforest.errors import InputError
from tests.health.test_incidents import plant


def messages(cells, changed, limit, **flags):
    """The pages when one row of the column `tank` has `changed` in the place of its usual `cells`."""
    monitor = Monitor(trees=10, **flags).fit(plant(10, 0).assign(tank=cells))
    rows = plant(1).assign(tank=cells)
    rows.loc[100, "tank"] = changed
    return [each.message for each in monitor.score(rows, limit=limit).findings]


def test_a_code_for_missing_breaks_no_limit():
    flags = {"exclude": "tank", "missing": [-9999]}
    assert messages(60.0, -9999, "tank < 5", **flags) == []
    assert messages(60.0, 4, "tank < 5", **flags) == [
        'tank passed its limit "tank < 5" at 2025-03-01 16:40, at 4'
    ]


def test_a_reading_with_a_unit_is_told():
    (message,) = messages("60 kW", "1.5 MW", "tank > 90", exclude="tank")
    assert message.endswith(", at 1500")


@pytest.mark.parametrize("blank", [None, "", " ", "NA", "LOST"])
def test_a_blank_cell_breaks_no_limit_on_words(blank):
    assert messages("OK", blank, "tank != ok", missing=["LOST"]) == []
    assert len(messages("OK", "Shutdown", "tank != ok", missing=["LOST"])) == 1


def test_a_word_against_numbers_names_the_flag():
    with pytest.raises(InputError, match="--limit compares 'heat'"):
        Monitor(trees=10).fit(plant(10, 0)).score(plant(1), limit="heat == hot")


def test_a_remembered_where_finds_its_sensor_in_a_file_without_names(tmp_path):
    monitor, rows = Monitor(trees=10, where="heat > 0").fit(plant(10, 0)), plant(1)
    rows.loc[100, "heat"] = -1
    rows.to_csv(tmp_path / "bare.csv", header=False, index=False)
    scores = monitor.score(tmp_path / "bare.csv").rows.anomaly_score
    assert np.flatnonzero(scores.isna()).tolist() == [100]
