"""Prints how many warp instructions a second the simulator runs, with every check on: python tests/ptxsim/speed.py"""

import json
import tempfile
import time

import numpy as np
import triton_kernels
from simulator import gpu, zeros


def measure(label, arch, launch):
    library = gpu(arch).library
    with tempfile.NamedTemporaryFile() as report:
        library.ptxsimSetReport(report.name.encode())
        launch()
        library.ptxsimSetReport(None)
        instructions = json.load(report)["warp_instructions"]
    seconds = []
    for _ in range(5):
        start = time.thread_time()
        launch()
        seconds.append(time.thread_time() - start)
    print(f"{label:50} {instructions:9,} instructions, {instructions / np.median(seconds) / 1e6:5.1f} million a second")


def main():
    for arch, n in ("sm_80", 64), ("sm_90", 16), ("sm_90", 128):
        depth = 1 << 15
        a, b, c = zeros((64, depth), np.float16), zeros((depth, n), np.float16), zeros((64, n), np.float32)
        a.flags.writeable = b.flags.writeable = False
        arguments = [("*fp16", a), ("*fp16", b), ("*fp32", c), ("i64", depth)]
        constants = {"m": 64, "n": n, "k": 64, "a_t": False, "b_t": False}
        _, launch = triton_kernels.prepare(arch, triton_kernels.matmul, arguments, constants)
        measure(f"Triton product, 64 x {n} tiles, {'mma' if arch == 'sm_80' else 'wgmma'}", arch, launch)

    device, out = gpu("sm_90"), zeros(128)
    short = device.compile("""extern "C" __global__ void kernel(int* out, int n) { int h = blockIdx.x;
      for (int i = 0; i < n; ++i) h = h * 31 + __shfl_xor_sync(~0u, h ^ i, 1);
      if (h == 12345) out[threadIdx.x] = h; }""")
    device.cuFuncSetAttribute(short, 8, 220_000)
    shape = {"grid": 1056, "block": 128, "shared": 220_000}
    measure("1,056 short blocks with 220 KB of shared memory", "sm_90", lambda: device.launch(short, out, 40, **shape))


if __name__ == "__main__":
    main()
