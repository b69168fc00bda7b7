"""Probes of the device's read bandwidth and peak rate. They are timed in turn with the contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import SupportsFloat

import torch

from xqa import _C

BANDWIDTH, SHUFFLED_BANDWIDTH, PEAK_RATE = "bandwidth", "shuffled_bandwidth", "peak_rate"
BLOCK_BYTES = 32768  # 16 tokens of 8 heads x 128 in bf16
MOST_COLD_BYTES = 512 << 20  # so that all contenders fit in memory; a larger cache is emptied by the others' turns


@dataclass(frozen=True)
class Probe:
    call: Callable[[], SupportsFloat]
    work: float  # bytes or operations


def cold_bytes(device: torch.device) -> int:
    """How much must be read between two uses of the same memory for no cache to hold it."""
    if device.type == "cuda":
        return 4 * torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max([32 << 20, *(int(size.read_text().strip("K\n")) << 10 for size in sizes)])
    return min(4 * largest, MOST_COLD_BYTES)


def require_result(probe: Probe, expected: float) -> Probe:
    result = float(probe.call())
    if abs(result - expected) > 0.01 * expected:
        raise RuntimeError(f"a probe skipped work: it gave {result}, not {expected}")
    return probe


def torch_probes(device: torch.device, dtype: torch.dtype, read_bytes: int, side: int = 4096) -> dict[str, Probe]:
    """On random numbers: a GPU draws less power on constant ones, and so runs faster than it would on a cache."""
    values = torch.rand(read_bytes // 4, device=device)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    corner = float(matrix[-1].float().square().sum())
    return {
        BANDWIDTH: require_result(Probe(values.sum, read_bytes), len(values) / 2),
        PEAK_RATE: require_result(Probe(lambda: (matrix @ matrix.T)[-1, -1], 2 * side**3), corner),
    }


def cpu_probes(dtype: torch.dtype, read_bytes: int) -> dict[str, Probe]:
    """PyTorch's own sum and matrix product fall well short of a CPU's limits, and would flatter every contender."""
    blocks = read_bytes // BLOCK_BYTES

    def reader(order: torch.Tensor) -> Probe:
        ones, offsets = torch.ones(blocks * BLOCK_BYTES // 4), torch.cat([order, order[:1]]) * BLOCK_BYTES

        def read() -> float:
            return _C.probe_read(ones.data_ptr(), offsets.data_ptr(), blocks, BLOCK_BYTES, torch.get_num_threads())

        return require_result(Probe(read, ones.nbytes), len(ones))

    multiply = partial(_C.probe_multiply, 1 << 20, dtype == torch.bfloat16, torch.get_num_threads())
    return {
        BANDWIDTH: reader(torch.arange(blocks)),
        SHUFFLED_BANDWIDTH: reader(torch.randperm(blocks)),
        PEAK_RATE: Probe(multiply, 2 * multiply()),
    }


def make_probes(device: torch.device, dtype: torch.dtype) -> dict[str, Probe]:
    if device.type == "cuda":
        return torch_probes(device, dtype, 10 * cold_bytes(device))
    return cpu_probes(dtype, 2 * cold_bytes(device))
