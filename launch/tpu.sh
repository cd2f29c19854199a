#!/usr/bin/env bash
# Queues a Cloud TPU slice, installs this checkout on every worker, and runs a command on them.
# After a preemption it queues a new slice and runs the command again, which resumes the run.
# The slice is deleted at the end, whether the command succeeded or not. The command is first
# checked here, so run `make install`, or name a Python that has the package in PYTHON.
#
#   launch/tpu.sh [--dry-run] --name NAME --project PROJECT --zone ZONE --type v5p-128 \
#     --runtime v2-alpha-tpuv5 [--slices 1] [--capacity spot|reserved|on-demand] [--restarts 20] \
#     -- train --config wan5b --manifest gs://BUCKET/videos/captions.jsonl \
#        --workdir gs://BUCKET/run --config.pretrained.folder=gs://BUCKET/wan5b
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name="" project="" zone="" type="" runtime="" slices=1 capacity=spot restarts=20
read_flags "name project zone type runtime slices capacity restarts" "$@"
require_numbers slices restarts
require_name
[[ $type != tpu7x-* ]] || fail "the Cloud TPU API does not offer --type $type. Use launch/gke.sh."
request=("--accelerator-type=$type" "--runtime-version=$runtime")
case $capacity in
  spot | reserved) request+=("--$capacity") ;;
  on-demand) ;;
  *) fail "--capacity is spot, reserved or on-demand." ;;
esac
if [[ $slices -gt 1 ]]; then request+=("--node-count=$slices"); else request+=("--node-id=$name"); fi
preflight "$type" "$slices" ""
everywhere=(--node=all --worker=all --batch-size=all)
environment=(env "LIBTPU_INIT_ARGS=$(get_libtpu_init_args "$type")")
pause=${POLL_SECONDS:-30}

queued() {
  run gcloud compute tpus queued-resources "$@" "--project=$project" "--zone=$zone" --quiet
}

state() {
  if $dry_run; then echo ACTIVE; else queued describe "$name" "--format=value(state.state)"; fi
}

release() {
  if $created; then
    created=false
    queued delete "$name" --force
  fi
}

acquire() {
  local now
  queued create "$name" "${request[@]}"
  created=true # Only now, so that a slice of the same name which was already there is left alone.
  until now=$(state || true) && [[ $now =~ ^(ACTIVE|SUSPENDING|SUSPENDED)$ ]]; do
    [[ $now != FAILED ]] || fail "the request for $name failed."
    sleep "$pause"
  done
}

on_workers() {
  queued ssh "$name" "${everywhere[@]}" "--command=$1"
}

# gcloud exits with 0 when it has reached no worker, so only the job's own word is believed.
follow() {
  local misses=0 token="job-$RANDOM$RANDOM" ends
  while ((misses < 5)); do
    on_workers "bash incantation/launch/tpu_job.sh follow $token" | tee "$scratch/said" || true
    ! $dry_run || return 0
    if ends=$(sed -n "s/^$token ended \([0-9a-z]*\).*/\1/p" "$scratch/said" | sort -u) && [[ $ends ]]; then
      [[ $ends == 0 ]]
      return
    fi
    [[ $(state || echo ACTIVE) == ACTIVE ]] || return 1
    if grep --quiet "^$token reached" "$scratch/said"; then misses=0; else misses=$((misses + 1)); fi
    sleep "$pause"
  done
  echo "No worker of $name could be reached." >&2
  return 1
}

attempt() {
  local unpack="mkdir -p incantation && tar -xzf incantation.tgz -C incantation"
  queued scp "$scratch/incantation.tgz" "$name:" "${everywhere[@]}" &&
    on_workers "$unpack && bash incantation/launch/tpu_worker.sh -c pass" &&
    on_workers "$(quoted "${environment[@]}" bash incantation/launch/tpu_job.sh start "${job[@]}")" &&
    follow
}

was_preempted() {
  for _ in 1 2 3 4 5 6; do # The state lags behind the workers.
    [[ $(state) == ACTIVE ]] || return 0
    sleep "$pause"
  done
  return 1
}

created=false
scratch=$(mktemp -d)
trap 'rm -r "$scratch"; release' EXIT
run tar -czf "$scratch/incantation.tgz" -C "$root" --exclude=__pycache__ \
  incantation_jax configs launch requirements.txt .python-version

for ((try = 0; try <= restarts; try++)); do
  acquire
  attempt && exit 0
  was_preempted || fail "the command failed on a healthy slice; its message is above."
  echo "$name was preempted." >&2
  release
done
fail "$name was preempted more than $restarts times."
