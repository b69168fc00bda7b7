"""Probes of the device's read bandwidth and peak rate. They are timed in turn with the contenders."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

BANDWIDTH, SHUFFLED_BANDWIDTH, PEAK_RATE = "bandwidth", "shuffled_bandwidth", "peak_rate"
BLOCK_BYTES = 32768  # 16 tokens of 8 heads x 128 in bf16


@dataclass(frozen=True)
class Probe:
    call: Callable[[], object]
    work: float  # bytes or operations


def cold_bytes(device: torch.device) -> int:
    """How much must be read between two uses of the same memory for no cache to hold it."""
    if device.type == "cuda":
        return 4 * torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 4 * max([32 << 20, *(int(size.read_text().strip("K\n")) << 10 for size in sizes)])


def require_result(probe: Probe, expected: float) -> Probe:
    result = float(probe.call())
    if abs(result - expected) > 0.01 * expected:
        raise RuntimeError(f"a probe skipped work: it gave {result}, not {expected}")
    return probe


def torch_probes(device: torch.device, dtype: torch.dtype, read_bytes: int) -> dict[str, Probe]:
    ones, side = torch.ones(read_bytes // 4, device=device), 4096 if device.type == "cuda" else 512
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    return {
        BANDWIDTH: require_result(Probe(ones.sum, read_bytes), len(ones)),
        PEAK_RATE: require_result(Probe(lambda: (matrix @ matrix)[-1, -1], 2 * side**3), side),
    }


def build_native_probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "probes.so"), Path(__file__).with_name("probes.c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        probes = ctypes.CDLL(str(library))
    probes.sumRuns.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    probes.sumRuns.restype = probes.multiplyOnes.restype = ctypes.c_double
    return probes


def native_probes(dtype: torch.dtype, read_bytes: int) -> dict[str, Probe]:
    """PyTorch's own sum and matrix product fall well short of a CPU's limits, and would flatter every contender."""
    library, blocks, threads = build_native_probes(), read_bytes // BLOCK_BYTES, torch.get_num_threads()

    def reader(order: torch.Tensor) -> Probe:
        ones, offsets = torch.ones(blocks * BLOCK_BYTES // 4), torch.cat([order, order[:1]]) * BLOCK_BYTES

        def read() -> float:
            return library.sumRuns(ones.data_ptr(), offsets.data_ptr(), blocks, BLOCK_BYTES, torch.get_num_threads())

        return require_result(Probe(read, ones.nbytes), len(ones))

    multiply = partial(library.multiplyOnes, 1 << 20, dtype == torch.bfloat16, threads)
    return {
        BANDWIDTH: reader(torch.arange(blocks)),
        SHUFFLED_BANDWIDTH: reader(torch.randperm(blocks)),
        PEAK_RATE: Probe(multiply, 2 * multiply()),
    }


def make_probes(device: torch.device, dtype: torch.dtype) -> dict[str, Probe]:
    if device.type == "cuda":
        return torch_probes(device, dtype, 10 * cold_bytes(device))
    try:
        return native_probes(dtype, 2 * cold_bytes(device))
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Measuring the floor with PyTorch, which understates the hardware: cannot build the probes: {error}")
        return torch_probes(device, dtype, 2 * cold_bytes(device))
