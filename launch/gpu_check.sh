#!/usr/bin/env bash
# Runs the GPU acceptance checks from a checkout, in nine minutes and without a network.
#
#   launch/gpu_check.sh --bundle   first, where there is a network: downloads wheels into .gpu-bundle
#   launch/gpu_check.sh OUT        on the GPU machine: writes a JSON file and a log for each step
#
# The steps are compiled in parallel into one cache, and then run one at a time. Each result is
# written as it comes, and a step that exceeds its timeout is stopped and reported. Name steps after
# OUT to run only those, with no overall deadline. docs/performance.md lists the steps, and the
# packages that the machine needs. GPU_PYTHON is that machine's Python version, by default 3.12.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
bundle=$root/.gpu-bundle
python=${PYTHON:-python3}
config=${CONFIG:-wan5b}
training_config=${TRAINING_CONFIG:-${CONFIG:-wan5b_lora}}
timeout_scale=${PATIENCE:-1}

if [[ ${1:-} == --bundle ]]; then
  platforms=(--platform={manylinux_2_{28,27,17},manylinux2014}_x86_64)
  pip_flags=(--quiet --no-deps --constraint "$root/requirements.txt")
  rm -rf "$bundle"
  "$python" -m pip download "${pip_flags[@]}" --dest "$bundle" --only-binary=:all: \
    --python-version "${GPU_PYTHON:-3.12}" "${platforms[@]}" --requirement "$root/launch/gpu-bundle.txt"
  "$python" -m pip wheel "${pip_flags[@]}" --wheel-dir "$bundle" promise # It has no wheel on PyPI.
  # The short training run needs a tokenizer, but no text encoder weights.
  exec "$python" -c 'import sys, huggingface_hub as hub
hub.hf_hub_download("google/flan-t5-small", "spiece.model", local_dir=sys.argv[1])' "$bundle/tokenizer"
fi
if [[ $# -lt 1 || $1 == -* ]]; then
  sed -n '2,/^set /s/^# \?//p' "$0" >&2
  exit 2
fi
out=$1
shift
steps=("$@")
deadline=$((86400 * timeout_scale))
if [[ $# == 0 ]]; then
  steps=(student check fp8 check_fp8 train_{teacher,ode_init,self_forcing} train generate)
  deadline=$((535 * timeout_scale))
fi

# Sets `step_timeout` in seconds, `arguments` for `python -m`, and `compile_flags`: what to add to
# those to only fill the compilation cache. A step without any is not compiled ahead.
define_step() {
  local benchmark=(incantation_jax.benchmark --json "$2/$1.json")
  local sampling=("${benchmark[@]}" --config "$config" --skip-start-up)
  local latency=("${sampling[@]}" --skip-text-encoder) fp8=--config.sampling.precision=fp8
  step_timeout=90 compile_flags=()
  case $1 in
    student) arguments=("${latency[@]}" --frames 300 --profile) compile_flags=(--frames 1) ;;
    fp8) arguments=("${latency[@]}" --frames 300 --profile "$fp8") compile_flags=(--frames 1) ;;
    check) arguments=("${sampling[@]}" --config.model.layers=2 --check) compile_flags=(--check) ;;
    check_fp8)
      arguments=("${sampling[@]}" --config.model.layers=2 --check "$fp8") compile_flags=(--check)
      ;;
    train_teacher | train_ode_init | train_self_forcing)
      arguments=("${benchmark[@]}" --config "$training_config" --training --stage "${1#train_}")
      compile_flags=(--compile-only)
      ;;
    train)
      arguments=(incantation_jax.train --config smoke --workdir "$2/run")
      arguments+=(--config.text.conditioner=action_id)
      [[ ! -d $bundle/tokenizer ]] || arguments+=("--config.text.encoder=$bundle/tokenizer")
      compile_flags=(--config.seed=0) step_timeout=150
      ;;
    generate) arguments=(incantation_jax.generate --model "$2/run" --out "$2/generate.mp4") ;;
    teacher) arguments=("${latency[@]}" --teacher --frames 3 --profile) step_timeout=150 ;;
    new_phrase) arguments=("${sampling[@]}" --frames 5 --config.model.layers=1) step_timeout=120 ;;
    tune) arguments=("${sampling[@]}" --tune) step_timeout=480 ;;
    training)
      arguments=("${sampling[@]}" --training --config.model.layers=12 --config.teacher.batch=4)
      ;;
    baseline)
      arguments=("${latency[@]}" --baseline torch --frames 200 --config.model.layers=4)
      step_timeout=200
      ;;
    *)
      echo "error: $1 is not a step. docs/performance.md lists the steps." >&2
      exit 2
      ;;
  esac
}

for step in "${steps[@]}"; do define_step "$step" "$out"; done
if [[ -e $out/summary.json ]]; then
  echo "error: $out holds an earlier run. Choose another directory." >&2
  exit 1
fi
mkdir -p "$out"
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -rf "$scratch"' EXIT
if [[ -d $bundle && $("$python" -V) == "Python ${GPU_PYTHON:-3.12}."* ]]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/site" "$bundle"/*.whl
fi
export PYTHONPATH="$root:$scratch/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} # Without a GPU, JAX fails rather than time the CPU.
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-$scratch/xla}
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0

# Whatever is not compiled by this timeout is compiled in its own step, so a failure is not final.
compile_pids=() compile_status=0
for step in "${steps[@]}"; do
  define_step "$step" "$scratch"
  [[ ${#steps[@]} -gt 1 && ${#compile_flags[@]} -gt 0 ]] || continue
  XLA_PYTHON_CLIENT_PREALLOCATE=false timeout --signal KILL $((150 * timeout_scale)) \
    "$python" -m "${arguments[@]}" "${compile_flags[@]}" >"$out/$step.compile.log" 2>&1 &
  compile_pids+=($!)
done
for pid in "${compile_pids[@]}"; do wait "$pid" || compile_status=$?; done
rows=("\"compile\": {\"status\": $compile_status, \"seconds\": $SECONDS}")
echo "== compiled after $SECONDS s"

failed=0
for step in "${steps[@]}"; do
  define_step "$step" "$out"
  status=124 start=$SECONDS limit=$((step_timeout * timeout_scale))
  ((limit <= deadline - start)) || limit=$((deadline - start))
  if ((limit > 0)); then
    status=0
    timeout --kill-after 2 "$limit" "$python" -m "${arguments[@]}" 2>&1 | tee "$out/$step.log" || status=$?
  fi
  echo "== $step: status $status after $((SECONDS - start)) s"
  rows+=("\"$step\": {\"status\": $status, \"seconds\": $((SECONDS - start))}")
  (IFS=,; echo "{${rows[*]}}") >"$out/summary.json"
  [[ $status == 0 ]] || failed=1
done
exit "$failed"
