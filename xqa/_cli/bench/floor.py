"""Probes of the device's read bandwidth and peak rates. They are timed in turn with the contenders."""

import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import SupportsFloat

import torch

from xqa import _C

BANDWIDTH, FLOAT_RATE, INTEGER_RATE = "bandwidth", "float_rate", "integer_rate"
STREAMS, PREFETCH_BYTES = (1, 2, 4, 6, 8, 16), (0, 256, 1024, 8192)  # which pair reads fastest depends on the CPU
MOST_COLD_BYTES = 512 << 20  # so that all contenders fit in memory; a larger cache is emptied by the others' turns


@dataclass(frozen=True)
class Probe:
    call: Callable[[], SupportsFloat]
    work: float  # bytes or operations
    result: float  # what it returns if it has skipped nothing

    def rate(self) -> float:
        if abs((result := float(self.call())) - self.result) > 0.01 * self.result:
            raise RuntimeError(f"a probe skipped work: it gave {result}, not {self.result}")
        return self.work / min(timeit.repeat(lambda: float(self.call()), number=1, repeat=3))


def fastest(probes: Iterable[Probe]) -> Probe:
    return max(probes, key=Probe.rate)


def cold_bytes(device: torch.device) -> int:
    """How much must be read between two uses of the same memory for no cache to hold it."""
    if device.type == "cuda":
        return 4 * torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max([32 << 20, *(int(size.read_text().strip("K\n")) << 10 for size in sizes)])
    return min(4 * largest, MOST_COLD_BYTES)


def torch_probes(device: torch.device, dtype: torch.dtype, read_bytes: int, side: int = 4096) -> dict[str, Probe]:
    """On random numbers: a GPU draws less power on constant ones, and so runs faster than it would on a cache."""
    values, matrix = torch.rand(read_bytes // 4096, 1024, device=device), torch.randn(side, side).to(device, dtype)
    sums = values.sum, lambda: values.sum(0).sum(), lambda: values.sum(1).sum()
    multiply = Probe(lambda: (matrix @ matrix.T)[-1, -1], 2 * side**3, float(matrix[-1].float().square().sum()))
    return {
        BANDWIDTH: fastest(Probe(each, values.nbytes, values.numel() / 2) for each in sums),
        FLOAT_RATE: fastest([multiply]),
    }


def cpu_probes(dtype: torch.dtype, read_bytes: int, steps: int = 1 << 20) -> dict[str, Probe]:
    """PyTorch's own sum and matrix product fall well short of a CPU's limits, and would flatter every contender."""
    ones, threads = torch.ones(read_bytes // 4), torch.get_num_threads()

    def reader(streams: int, ahead: int) -> Probe:
        return Probe(lambda: _C.probe_read(ones.data_ptr(), read_bytes, streams, ahead, threads), read_bytes, len(ones))

    def multiplier(*operands: str) -> Probe:
        names = [name for name in _C.probe_multipliers() if name.startswith(operands)]
        counts = {name: steps * _C.probe_multiply(name, 1, threads) for name in names}
        return fastest(Probe(partial(_C.probe_multiply, name, steps, threads), 2 * n, n) for name, n in counts.items())

    floats = ("fp32", "bf16") if dtype == torch.bfloat16 else ("fp32",)
    return {
        BANDWIDTH: fastest(reader(*pattern) for pattern in product(STREAMS, PREFETCH_BYTES)),
        FLOAT_RATE: multiplier(*floats),
        INTEGER_RATE: multiplier("int16", *floats),
    }


def make_probes(device: torch.device, dtype: torch.dtype) -> dict[str, Probe]:
    if device.type == "cuda":
        return torch_probes(device, dtype, 10 * cold_bytes(device))
    return cpu_probes(dtype, 2 * cold_bytes(device))
