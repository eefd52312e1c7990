from numpy.testing import assert_array_equal

from gpu_iforest.backends import score_rows


def assert_matches_oracle(forest, rows, outputs=("path",), threads=None):
    for output in outputs:
        expected = score_rows(forest, rows, output, "numpy")
        assert_array_equal(score_rows(forest, rows, output, "cuda", threads), expected, strict=True)


def launched(machine):
    return {name for name, _, _ in machine.launches}
