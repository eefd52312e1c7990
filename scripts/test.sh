#!/bin/sh
# Installs the project and its test tools into .venv, and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
. scripts/environment.sh

install_into .venv --editable ".[test]"
exec .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"
