#!/bin/sh
# Tests and times this machine's GPU in under ten minutes, offline, and writes FOLDER/report.md and report.json.
#     scripts/gpu_report.sh [FOLDER] [--quick] [--wheels FOLDER]      --help shows the rest
# The project need not be installed. Set PYTHON to choose the interpreter.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
[ -n "${PYTHON:-}" ] || { [ -x "$root/.venv/bin/python" ] && PYTHON=$root/.venv/bin/python; } || PYTHON=python3

PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -P -m benchmarks gpu-report "$@"
