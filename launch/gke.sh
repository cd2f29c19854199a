#!/usr/bin/env bash
# Builds and pushes an image of this checkout, and submits a command to TPU slices as a JobSet.
# It needs docker, and kubectl with a current context for a GKE cluster that has the JobSet
# controller and a node pool for each slice. The JobSet restarts after a preemption, and the command
# then resumes the run. The command is first checked here, so run `make install`, or set PYTHON to
# an interpreter that has the package. --service-account must have access to the bucket.
#
#   launch/gke.sh [--dry-run] --name NAME --image REGISTRY/REPOSITORY --type tpu7x-64 \
#     [--slices 1] [--restarts 20] [--service-account default] [--queue KUEUE_LOCAL_QUEUE] \
#     [--node-selector LABEL=VALUE,...] \
#     -- train --config wan5b --manifest gs://BUCKET/videos/captions.jsonl \
#        --workdir gs://BUCKET/run --config.pretrained.folder=gs://BUCKET/wan5b
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name="" image="" type="" slices=1 restarts=20 service_account=default queue=none node_selector=none
read_flags "name image type slices restarts service_account queue node_selector" "$@"
require_numbers slices restarts
require_name
[[ ${image##*/} != *[:@]* ]] || fail "--image takes a repository without a tag, not $image."
# A restarted pod pulls its image again, so each submission has its own tag.
image+=":$name-$(date -u +%Y%m%d-%H%M%S)"
options=("--name=$name" "--image=$image" "--topology=${slices}x$type" "--restarts=$restarts")
options+=("--service-account=$service_account" "--libtpu-init-args=$(get_libtpu_init_args "$type")")
[[ $queue == none ]] || options+=("--queue=$queue")
[[ $node_selector == none ]] || options+=("--node-selector=$node_selector")
manifest=$(run_python launch/jobset.py "${options[@]}" -- "${job[@]}") || exit 2
preflight "$type" "$slices" ""

context_directory=$(mktemp -d)
trap 'rm -r "$context_directory"' EXIT
run cp -R "$root"/{incantation_jax,configs,launch,requirements.txt,.python-version} "$context_directory"
run docker build --platform=linux/amd64 "--build-arg=PYTHON_VERSION=$(cat "$root/.python-version")" \
  "--file=$context_directory/launch/Dockerfile" "--tag=$image" "$context_directory"
run docker push "$image"
# `create` refuses a name that is in use, where `apply` would modify that JobSet.
if $dry_run; then
  printf "kubectl create --filename=- <<'END'\n%s\nEND\n" "$manifest"
else
  kubectl create --filename=- <<<"$manifest"
  echo "Logs: kubectl logs --follow --selector=jobset.sigs.k8s.io/jobset-name=$name,batch.kubernetes.io/job-completion-index=0"
  echo "Stop: kubectl delete jobset $name"
fi
