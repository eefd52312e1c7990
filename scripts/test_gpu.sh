#!/bin/sh
# Runs the tests that need a GPU, then again under compute-sanitizer if it is on the PATH.
# Fails if no GPU can be used. Set PYTHON to choose the interpreter; arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
[ -n "${PYTHON:-}" ] || { [ -x .venv/bin/python ] && PYTHON=.venv/bin/python; } || PYTHON=python3

"$PYTHON" -c 'import sys; from gpu_iforest.backends import unusable; sys.exit(unusable("cuda"))'
"$PYTHON" -m pytest -m gpu "$@"

if ! command -v compute-sanitizer > /dev/null; then
    echo "compute-sanitizer is not on the PATH, so memory and race checks were not run" >&2
    exit 0
fi
# CuPy handles failed API calls itself, so they are not errors here.
for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
        --kernel-name 'regex=axis_walk|project_walk|sparse_walk|prepare' \
        "$PYTHON" -m pytest -m gpu -k 'not past_32_bits' tests/backends/cuda/test_kernels.py
done
