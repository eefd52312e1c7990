#!/bin/sh
# Runs the tests that need a GPU, then the kernels' again under compute-sanitizer if it is on the PATH.
#     scripts/test_gpu.sh [--only tests|sanitizer] [PYTEST ARGUMENTS]
# Needs only CuPy, the core dependencies and pytest. Fails if no GPU can be used.
# Set PYTHON to choose the interpreter.
set -eu
cd "$(dirname "$0")/.."
[ -n "${PYTHON:-}" ] || { [ -x .venv/bin/python ] && PYTHON=.venv/bin/python; } || PYTHON=python3
only=
if [ "${1:-}" = --only ]; then
    only=$2
    shift 2
fi

"$PYTHON" -c 'import sys; from gpu_iforest.backends import unusable; sys.exit(unusable("cuda"))'
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # or JAX, where it is installed, takes most of the card

if [ "$only" != sanitizer ]; then
    # The other tests, and their conftest.py, import optional libraries. Only the cluster's use a GPU.
    cluster=$("$PYTHON" -c 'import distributed, pandas' 2> /dev/null && echo tests/tasks/score/test_cluster.py || true)
    "$PYTHON" -m pytest -m gpu --confcutdir tests/backends tests/backends/cuda $cluster "$@"
    [ "$only" != tests ] || exit 0
    set --
fi

if ! command -v compute-sanitizer > /dev/null; then
    echo "compute-sanitizer is not on the PATH, so memory and race checks were not run" >&2
    exit 0
fi
# CuPy handles failed API calls itself, so they are not errors here.
for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
        --kernel-name 'regex=_walk|prepare|feed|layers|mix|windows|views|pool' \
        "$PYTHON" -m pytest -m gpu --confcutdir tests/backends -k 'not past_32_bits' \
        tests/backends/cuda/test_kernels.py tests/backends/cuda/test_kinds.py tests/backends/cuda/test_temporal.py "$@"
done
