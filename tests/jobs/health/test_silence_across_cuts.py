import numpy as np
import pytest

from gpu_iforest.jobs.groups import Runs
from gpu_iforest.jobs.health.silence import Silences


def counted(readings):
    silences = Silences(1, readings.shape[1], step=1)
    for part in np.array_split(readings, 2):
        silences.add(part, Runs.of(np.zeros(len(part), np.int16)))
    return silences


@pytest.mark.parametrize("pieces", [2, 7, 40])
def test_a_silence_across_cuts_is_as_long_as_in_one_piece(pieces):
    readings = np.random.default_rng(0).normal(size=(1000, 3))
    readings[130:720, 0], readings[300:, 1] = 4, np.nan
    whole = Silences(1, 3, step=1)
    for piece in np.array_split(readings, pieces):
        whole.absorb(counted(piece))
    assert whole.longest.tolist() == counted(readings).longest.tolist() == [[589, 700, 0]]
