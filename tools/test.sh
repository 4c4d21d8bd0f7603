#!/usr/bin/env bash
# Sets up .venv with all that the checks need, then runs ruff, mypy and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"

# The tested torch goes in first, or the extras would bring the newest. The first run also compiles llama.cpp.
python -m pip install --quiet torch==2.13.0
python -m pip install --quiet --editable '.[dev]' 'transformers==5.27.*' llama-cpp-python==0.3.38

ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE python -m pytest --numprocesses auto --dist loadfile --no-loadscope-reorder "$@"
