#!/usr/bin/env bash
# Builds xqa and checks it on this machine's GPU, offline: tests, compute-sanitizer and benchmarks. It goes on past a
# failure and ends with a table within 8 minutes. The argument is a folder for the figures (default: build/gpu-check).
# The `python3` on PATH needs a CUDA build of torch, and setuptools, cmake, ninja, pybind11, pytest and pytest-xdist.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/steps.sh"

results=$(realpath -m "${1:-$root/build/gpu-check}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$results"
cd "$scratch"
export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} XQA_CACHE_DIR=$scratch/jit-cache
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset XQA_KERNEL

# `limited NAME SECONDS COMMAND...`: a kernel that hangs costs one row of the table. No step runs past `deadline`, which
# leaves the benchmarks their share of the 8 minutes.
deadline=330
limited() {
  local left=$((deadline - SECONDS))
  if [ "$left" -lt 5 ]; then
    record_step "NOT RUN" 0 "$1"
  else
    step "$1" timeout --kill-after 5 $(($2 < left ? $2 : left)) "${@:3}"
  fi
}

pytest=(env OMP_NUM_THREADS=2 python3 -m pytest --quiet -p no:cacheprovider --device cuda --numprocesses auto
  --maxprocesses 8 --dist worksteal)

# Without torch's pool each tensor is an allocation of its own, whose bounds the sanitizer then knows.
sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no
  --kernel-name kns=xqa_)

limited "build" 240 python3 -m pip install --quiet --no-index --no-deps --no-build-isolation --target site "$root"
limited "xqa info" 30 python3 -m xqa info
if ! major=$(python3 -c 'import torch; print(torch.cuda.get_device_capability()[0])'); then
  record_step FAILED 0 "a GPU that torch can use"
  summarise
  exit
fi

# `for_each_kernel NAME SECONDS COMMAND...`
for_each_kernel() {
  for kernel in ampere $([ "$major" = 9 ] && echo hopper); do
    limited "$kernel: $1" "$2" env "XQA_KERNEL=$kernel" "${@:3}"
  done
}

for_each_kernel "kernel tests" 70 "${pytest[@]}" "$root/tests" -m kernels --impl precompiled --impl jit
for_each_kernel "graphs, streams, CuPy" 50 "${pytest[@]}" "$root/tests/cuda" -k "real or cupy"
for tool in memcheck racecheck synccheck; do
  for_each_kernel $tool 30 "${sanitize[@]}" --tool $tool python3 "$root/tests/sanitizer_cases.py" cuda
done
limited "auto and the PyTorch implementation" 60 "${pytest[@]}" "$root/tests" -m kernels --impl auto --impl torch
limited "torch ops, DLPack, bad arguments" 60 "${pytest[@]}" "$root"/tests/{api/test_{torch_ops,dlpack},runner/test_bad_arguments}.py

deadline=470
limited "demo" 20 python3 "$root/scripts/demo.py"
ln -s "$root/benchmarks" benchmarks
benchmark=(python3 -m benchmarks --device cuda --out "$results")
limited "benchmarks" 150 "${benchmark[@]}" --rounds 5 --no-optional-peers
limited "tuning sweep" 90 "${benchmark[@]}" --rounds 3 --sweep --workload llama-8b short
summarise
