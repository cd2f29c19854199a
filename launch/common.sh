# shellcheck shell=bash
# What the launch scripts share: their flags, the dry run, and quoting.

# shellcheck disable=SC2034
root=$(cd "$(dirname "$0")/.." && pwd)
dry_run=false

usage() {
  sed -n '2,/^set /s/^# \?//p' "$0" >&2
  exit 2
}

fail() {
  echo "error: $*" >&2
  exit 2
}

# Words as one line, which any POSIX shell reads back as the same words.
quoted() {
  local word line="" quote="'\\''"
  for word in "$@"; do
    [[ $word =~ ^[[:alnum:]_./:=@,+-]+$ ]] || word="'${word//\'/"$quote"}'"
    line+="$word "
  done
  printf '%s' "${line% }"
}

run() {
  if $dry_run; then
    quoted "$@"
    echo
  else
    "$@"
  fi
}

# Reads `--name value` for each name in $1 into that variable; each must end up with a value.
# What follows `--` becomes `job`: the module's command, on all the hosts.
read_flags() {
  local names=$1 flag
  shift
  while [[ $# -gt 0 && $1 != -- ]]; do
    flag=${1#--}
    flag=${flag//-/_}
    if [[ $1 == --dry-run ]]; then
      dry_run=true
      shift
    elif [[ $1 == --* && $flag =~ ^[a-z_]+$ && " $names " == *" $flag "* && $# -gt 1 ]]; then
      printf -v "$flag" '%s' "$2"
      shift 2
    else
      echo "error: $1 is not a flag of this script, or lacks its value." >&2
      usage
    fi
  done
  [[ ${2:-} == train || ${2:-} == prepare ]] || usage
  verb=("${@:2}")
  job=(-m "incantation_jax.$2" --distributed "${@:3}")
  for flag in $names; do
    [[ -n ${!flag:-} ]] || fail "--${flag//_/-} is required."
  done
}

# Runs a script of this checkout on this machine's CPU.
run_python() {
  local python=${PYTHON:-$root/.venv/bin/python}
  command -v "$python" >/dev/null ||
    fail "the command is checked here first. Run \`make install\`, or name a Python in PYTHON."
  python=$(command -v "$python")
  [[ $python == /* ]] || python=$PWD/$python
  (cd "$root" && JAX_PLATFORMS=cpu PYTHONPATH=. "$python" "$@")
}

# Refuses a command that could not work on slices of a type, given any folder that they all mount.
preflight() {
  run_python launch/preflight.py "$@" "${verb[@]}" || exit 2
}

require_name() {
  # shellcheck disable=SC2154
  [[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "--name takes lower-case letters, digits and hyphens."
}

# Prints LIBTPU_INIT_ARGS for a slice type: the caller's value if it is set, even to "", and else
# flags that hide FSDP's all-gathers behind matmuls. libtpu aborts on a flag that it rejects, so a
# generation gets only flags that MaxText uses on it. We have never run them on a TPU.
get_libtpu_init_args() {
  # Lets the all-gather of a layer's weights start before the matmul that needs them.
  local async=--xla_enable_async_all_gather=true
  # Lets one TensorCore compute while its collective is in flight.
  local overlap=--xla_tpu_overlap_compute_collective_tc=true
  # Fuses an asynchronous collective with the compute that it overlaps. libtpu rejects it on v5p.
  local fusion=--xla_tpu_enable_async_collective_fusion
  local flags=""
  case $1 in
    v4-* | tpu7x-*) flags=$async ;;
    v5p-*) flags="$async $overlap $fusion=false" ;;
    v5e-* | v5litepod-* | v6e-*)
      flags="$async $overlap $fusion=true"
      flags+=" ${fusion}_fuse_all_gather=true" # Applies that fusion to all-gathers.
      flags+=" ${fusion}_multiple_steps=true"  # Lets one all-gather span several fused operations.
      ;;
  esac
  printf '%s' "${LIBTPU_INIT_ARGS-$flags}"
}

require_numbers() {
  local flag
  for flag in "$@"; do
    [[ ${!flag} =~ ^(0|[1-9][0-9]*)$ ]] || fail "--${flag//_/-} takes a whole number."
  done
}
