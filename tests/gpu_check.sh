#!/usr/bin/env bash
# Builds xqa for this machine's GPU and checks it, offline: tests, benchmarks and compute-sanitizer, the most telling
# first. Each row of its table is a process with a time limit, so a hang or a fault costs only that row. The log, the
# table and the figures are written as it goes, to FOLDER (default: $OUT, or else build/gpu-check).
# The `python3` on PATH needs a CUDA build of torch, and setuptools, cmake, ninja, pybind11, pytest and pytest-xdist.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/steps.sh"

usage() {
  echo "usage: $0 [--only REGEX] [--seconds N] [--row-seconds N] [FOLDER]" >&2
  exit 2
}

only=. deadline=540 row_seconds=
while [[ ${1-} == -* ]]; do
  [[ $# -ge 2 ]] || usage
  case $1 in
    --only) only=$2 ;;
    --seconds) deadline=$2 ;;
    --row-seconds) row_seconds=$2 ;;
    *) usage ;;
  esac
  shift 2
done
[[ $# -le 1 && $deadline =~ ^[0-9]+$ && $row_seconds =~ ^[0-9]*$ ]] || usage

results=$(realpath -m "${1:-${OUT:-$root/build/gpu-check}}")
mkdir -p "$results" || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PYTHONPATH=$scratch/site:$root/tests/gpu${PYTHONPATH:+:$PYTHONPATH} XQA_CACHE_DIR=$scratch/jit-cache
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1 HF_HUB_OFFLINE=1
unset XQA_KERNEL
ulimit -c 0

# `limited NAME SECONDS COMMAND...`. On SIGABRT, Python prints where each of its threads was.
limited() {
  local left=$((deadline - SECONDS)) limit=${row_seconds:-$2}
  if ((left < 1)); then
    record_step "NOT RUN" 0 "$1"
  else
    step "$1" timeout --signal ABRT --kill-after 5 $((limit < left ? limit : left)) "${@:3}"
  fi
  summarise >"$results/table.txt"
}

row() { if [[ $1 =~ $only ]]; then limited "$@"; fi; }

# After a fault every later call in the process fails too, hence the bound on failures.
pytest=(env OMP_NUM_THREADS=2 python3 -m pytest --quiet -p no:cacheprovider -p report_at_once --no-summary --maxfail 8
  --device cuda)
in_parallel=(--numprocesses auto --maxprocesses 12 --dist worksteal)
bench=(python3 -m xqa bench --device cuda --rounds 5)
plain=(--workload dense serving latent)
# Without torch's pool each tensor is an allocation of its own, whose bounds the sanitizer then knows.
sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no
  --kernel-name kns=xqa_)

check() {
  local major types kernel tool
  if ! major=$(timeout 60 python3 -c 'import torch; print(torch.cuda.get_device_capability()[0])'); then
    limited "a GPU that torch can use" 5 false
    return
  fi
  types=(ampere)
  [[ $major != 9 ]] || types+=(hopper)
  limited "build" 240 env "XQA_CUDA_ARCHS=${XQA_CUDA_ARCHS:-${major}0}" \
    python3 -m pip install --quiet --no-index --no-deps --no-build-isolation --target site "$root"
  ((step_failures == 0)) || return

  row "xqa info" 30 python3 -m xqa info
  row "default: demo" 30 python3 "$root/scripts/demo.py"
  row "default: kernel tests" 70 "${pytest[@]}" "${in_parallel[@]}" "$root/tests" -m kernels --impl auto
  row "default: beside the peers" 120 "${bench[@]}" "${plain[@]}" --kernel-type auto --out "$results"

  # From here the types take turns, so that one that hangs cannot use up the other's time.
  for kernel in "${types[@]}"; do
    row "$kernel: a loaded GPU" 60 env "XQA_KERNEL=$kernel" "${pytest[@]}" "$root/tests/gpu/test_whole_gpu.py" \
      -k "not tiny"
  done
  for kernel in "${types[@]}"; do
    row "$kernel: JIT kernel tests" 70 env "XQA_KERNEL=$kernel" "${pytest[@]}" "${in_parallel[@]}" "$root/tests" \
      -m kernels --impl jit
    row "$kernel: graphs, streams, CuPy" 50 env "XQA_KERNEL=$kernel" "${pytest[@]}" "${in_parallel[@]}" \
      "$root/tests/cuda" -k "real or cupy"
    row "$kernel: times" 50 "${bench[@]}" "${plain[@]}" --kernel-type "$kernel" --no-peers --out "$results/$kernel"
  done
  # The figures of these two stay in the log.
  row "default: formats" 40 "${bench[@]}" --kernel-type auto --workload llama-8b long --cache all --no-peers
  row "default: options" 40 "${bench[@]}" --kernel-type auto --workload options --cache hnd deepseek
  for kernel in "${types[@]}"; do
    row "$kernel: tuning sweep" 90 "${bench[@]}" --kernel-type "$kernel" --sweep --out "$results/$kernel"
  done
  for tool in memcheck racecheck synccheck; do
    for kernel in "${types[@]}"; do
      row "$kernel: $tool" 30 env "XQA_KERNEL=$kernel" "${sanitize[@]}" --tool $tool \
        python3 "$root/tests/sanitizer_cases.py" cuda
    done
  done
  row "the PyTorch implementation" 60 "${pytest[@]}" "${in_parallel[@]}" "$root/tests" -m kernels --impl torch
  row "torch ops, DLPack, bad arguments" 60 "${pytest[@]}" "${in_parallel[@]}" \
    "$root"/tests/{api/test_{torch_ops,dlpack},runner/test_bad_arguments}.py
}

{
  check
  summarise
} 2>&1 | tee "$results/log.txt"
