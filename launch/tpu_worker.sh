#!/usr/bin/env bash
# On a TPU worker, in a copy of the project: installs it if need be, and runs Python on "$@".
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cmp --silent requirements.txt .venv-tpu/requirements.txt; then
  python3 -m pip install --quiet --upgrade --target .uv uv
  # uv brings its own Python, since a TPU image's may be too old.
  .uv/bin/uv venv --quiet --clear --python "$(cat .python-version)" .venv-tpu
  .uv/bin/uv pip install --quiet --python .venv-tpu --requirement requirements.txt "jax[tpu]"
  cp requirements.txt .venv-tpu/requirements.txt
fi
exec .venv-tpu/bin/python "$@"
