"""The stand-in notices the mistakes that it is there to catch."""

import pytest

from gpu_iforest.backends import WrongCardError
from tests.backends.cuda import stand_in
from tests.backends.cuda.parity import assert_matches_oracle
from tests.forests import awkward_rows, random_forest


@pytest.mark.parametrize(
    ("features", "right", "wrong", "complaint"),
    [
        (16, "finish_copies();\n    __syncthreads();", "finish_copies();", "self-check|not equal"),
        (16, "limbs);\n  __syncthreads();", "limbs);", "self-check|not equal"),
        (16, "if (group + 1 < groups) prefetch", "prefetch", "out of bounds|unfinished copy"),
        (16, " && first_row() + row < rows", "", "out of bounds"),
        (16, "int trees", "long long trees", "long long int got"),
        (100, "model, tile);\n  __syncthreads();", "model, tile);", "self-check|not equal"),
        (100, "leaves[i]);\n  __syncthreads();", "leaves[i]);", "self-check|not equal"),
    ],
)
def test_a_broken_kernel_fails(host, monkeypatch, features, right, wrong, complaint):
    make = stand_in.RawKernel
    monkeypatch.setattr(stand_in, "RawKernel", lambda code, *rest: make(code.replace(right, wrong), *rest))
    forest = random_forest("level", features, trees=19, terms=4)
    with pytest.raises((AssertionError, WrongCardError), match=complaint):
        assert_matches_oracle(forest, awkward_rows(forest, 600))
