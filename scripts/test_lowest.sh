#!/bin/sh
# Runs the tests with the lowest release of each library that pyproject.toml allows, in .venv-lowest.
# Arguments go to pytest. The oldest releases have wheels only for the oldest Pythons: use 3.11 or 3.12.
set -eu
cd "$(dirname "$0")/.."
. scripts/environment.sh

install_into .venv-lowest uv
# Without --upgrade, an installed release would stay although a floor has been lowered.
.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --upgrade \
    --editable ".[test]"
exec .venv-lowest/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"
