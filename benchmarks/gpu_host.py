"""Times the host's side of a GPU call on a machine without a GPU, against a driver that launches nothing.

python benchmarks/gpu_host.py

It counts everything from Python to the driver's door: reading the arguments, the checks, the plan and the launch's
arguments. It leaves out the driver's own time, torch's stream lookup and its allocation of scratch, and the result is
allocated on the CPU. It needs a C compiler and NVRTC.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch

import xqa
from xqa._cli.bench.aims import verdict
from xqa._cli.bench.measure import interleave, timer_of

CALLS, ROUNDS, AIM_MICROSECONDS = 1000, 21, 8
# It answers as an H100 would. The core takes CPU tensors from a driver that has the simulator's entry point.
DRIVER = """
int launches;
int cuLaunchKernelEx() { ++launches; return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuModuleGetFunction(void** function) { *function = &launches; return 0; }
int cuDeviceGetAttribute(int* value, int which) {
  *value = which == 16 ? 132 : which == 75 ? 9 : which == 81 ? 228 << 10 : which == 97 ? 227 << 10 : 0;
  return 0;
}
"""
IDLE = """
cuInit cuDeviceGet cuDeviceGetName cuDevicePrimaryCtxRetain cuCtxGetCurrent cuModuleLoadData cuFuncSetAttribute
cuTensorMapEncodeTiled cuMemAllocAsync cuMemFreeAsync cuThreadExchangeStreamCaptureMode ptxsimAdoptHostMemory
"""


def load_driver() -> ctypes.CDLL:
    """The loader then answers the core's dlopen with it, since it has the driver's name."""
    source = DRIVER + "".join(f"int {name}() {{ return 0; }}\n" for name in IDLE.split())
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "libcuda.so.1")
        command = ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


def main() -> None:
    if torch.cuda.is_available():
        sys.exit("This machine has a GPU, so time the real thing: xqa bench --workload small")
    launches = ctypes.c_int.in_dll(load_driver(), "launches")
    table = torch.arange(8 * 64, dtype=torch.int32).view(8, 64)
    kv = xqa.KVFormat.of("bf16").allocate(8 * 64, 8, 16, 128, layout="HND", block_table=table)
    q, new = torch.zeros(8, 32, 128, dtype=torch.bfloat16), torch.zeros(8, 8, 128, dtype=torch.bfloat16)
    attend = partial(xqa.decode_attention, q, kv, torch.full((8,), 1024, dtype=torch.int32), impl="jit")
    calls = {"Attending": attend, "Appending and attending": partial(attend, k=new, v=new)}

    counts = []
    for call in calls.values():  # which also compiles its kernels before the timing
        launches.value = 0
        call()
        counts.append(launches.value)
    samples = interleave([timer_of([call] * CALLS) for call in calls.values()], ROUNDS)
    print("| Call | Launches | Host time (µs) |\n| --- | ---: | ---: |")
    for name, count, seconds in zip(calls, counts, samples, strict=True):
        print(f"| {name} | {count} | {median(seconds) * 1e6:.1f} |")
    attending = {"attending": median(samples[0]) * 1e6}
    print(verdict("a GPU call's host side, us", attending, "at most", AIM_MICROSECONDS), file=sys.stderr)


if __name__ == "__main__":
    main()
