#!/usr/bin/env bash
# Submits a command to Slurm, with one process for each GPU. Five minutes before its time is up
# it is sent SIGTERM and saves; submit it again to resume. A preempted job is queued again.
# PYTHON is that of an environment with this package and its `cuda` extra, which all the nodes can
# read. On a login node without a GPU, `make install ACCELERATOR=cuda` builds the default one.
#
#   launch/slurm.sh [--dry-run] --partition NAME --nodes 2 [--gpus 8] [--cpus 8] [--time 24:00:00] \
#     [--name incantation] [--python PYTHON] -- train --config wan5b --data DIR --workdir DIR
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

partition="" nodes="" gpus=8 cpus=8 time=24:00:00 name=incantation python=$root/.venv/bin/python
read_flags "partition nodes gpus cpus time name python" "$@"
require_numbers nodes gpus cpus
# Without a plugin, JAX would train on the CPUs of the GPU nodes. PYTHON may exist only on those.
if ! $dry_run && command -v "$python" >/dev/null && ! "$python" -c "import jax_plugins" 2>/dev/null; then
  fail "$python has no GPU plugin for JAX. Run \`make install ACCELERATOR=cuda\`, or pass --python."
fi

run sbatch "--job-name=$name" "--partition=$partition" "--nodes=$nodes" "--time=$time" \
  "--ntasks-per-node=$gpus" "--gpus-per-node=$gpus" "--cpus-per-task=$cpus" \
  --requeue --signal=TERM@300 \
  "--wrap=$(quoted srun "--cpus-per-task=$cpus" "$python" "${job[@]}")"
