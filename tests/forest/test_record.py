"""A record checks its fields against their annotations."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_iforest.errors import ModelFileError
from gpu_iforest.forest import Scaling


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"center": [0.0, 0.0]}, "center is of the wrong kind"),
        ({"center": np.zeros(2, np.float32)}, "center must be float64"),
        ({"center": np.zeros((2, 1))}, "center must be float64"),
        ({"scale": np.ones(3)}, r"scale must be float64 of shape \(2,\)"),
        ({"scale": np.array([1, np.nan])}, "scale must lie between"),
        ({"center": np.zeros(0), "scale": np.ones(0)}, "no array may be empty"),
    ],
)
def test_a_field_that_breaks_its_annotation_is_named(fields, complaint):
    with pytest.raises(ModelFileError, match=f"invalid Scaling: {complaint}"):
        replace(Scaling(np.zeros(2), np.ones(2)), **fields)


def test_arrays_are_made_contiguous():
    assert Scaling(np.zeros(4)[::2], np.ones(2)).center.flags.c_contiguous
