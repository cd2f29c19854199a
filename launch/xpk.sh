#!/usr/bin/env bash
# Submits a command to TPU slices of an existing GKE cluster, through xpk. xpk is deprecated,
# and launch/gke.sh does not need it.
# GKE restarts it after a preemption, and the command then resumes the run. The command is first
# checked here, so run `make install`, or name a Python that has the package in PYTHON. Its paths
# are in a bucket, or under --mounted, a folder that the cluster mounts for every workload.
#
#   launch/xpk.sh [--dry-run] --name NAME --cluster CLUSTER --project PROJECT --zone ZONE \
#     --type v6e-256 [--slices 1] [--restarts 20] [--image python:3.14] [--mounted DIR] \
#     -- train --config wan5b --manifest gs://BUCKET/videos/captions.jsonl \
#        --workdir gs://BUCKET/run --config.pretrained.folder=gs://BUCKET/wan5b \
#        --config.{teacher,ode_init,self_forcing}.batch=256
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name="" cluster="" project="" zone="" type="" slices=1 restarts=20 image=python:3.14 mounted=none
read_flags "name cluster project zone type slices restarts image mounted" "$@"
require_numbers slices restarts
environment=(env "LIBTPU_INIT_ARGS=$(get_libtpu_init_args "$type" | tr '\n' ' ')")
[[ ${job[*]} != *$'\n'* ]] || fail "xpk cannot pass on an argument that holds a line break."
preflight "$type" "$slices" "${mounted#none}"

# xpk puts a whole folder in the image, so it gets one without runs or environments.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
run cp -R "$root"/{incantation_jax,configs,launch,requirements.txt,.python-version} "$scratch"
# With exec, Python itself gets the SIGTERM that xpk forwards, and has five minutes to save.
run xpk workload create "--workload=$name" "--cluster=$cluster" "--project=$project" \
  "--zone=$zone" "--tpu-type=$type" "--num-slices=$slices" "--max-restarts=$restarts" \
  "--base-docker-image=$image" "--script-dir=$scratch" --termination-grace-period-seconds=300 \
  "--command=$(quoted exec "${environment[@]}" bash launch/tpu_worker.sh "${job[@]}")"
