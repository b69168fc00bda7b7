"""How the CPU implementation's cost follows threads and length, and what a tiny call costs."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.contenders import xqa_contenders
from benchmarks.measure import Timer, checked_timer, interleave, wall_timer
from benchmarks.workloads import Inputs, Workload

CPU = torch.device("cpu")
TINY = Workload("tiny", 8, 2, 64, (16,))
TINY_CALLS = 1000


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def medians(timers: list[Timer], rounds: int) -> list[float]:
    return [statistics.median(samples) for samples in interleave(timers, rounds)]


def thread_speedup(workload: Workload, dtype: torch.dtype, rounds: int) -> float:
    """Of all threads over one."""
    headline, inputs = xqa_contenders(dtype)[0], Inputs(workload, CPU, dtype)
    contenders = [replace(headline, setting=partial(threads, count)) for count in (1, torch.get_num_threads())]
    alone, together = medians([checked_timer(contender, inputs)[0] for contender in contenders], rounds)
    return alone / together


def peak_resident_bytes() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) << 10


def length_scaling(workload: Workload, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """What ten times the length costs: the ratio of times, and the rise in peak memory over its first call."""
    headline = xqa_contenders(dtype)[0]
    longer = Inputs(replace(workload, lengths=tuple(10 * length for length in workload.lengths)), CPU, dtype)
    short_timer, _ = checked_timer(headline, Inputs(workload, CPU, dtype))

    first = headline.prepare(longer)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_resident_bytes()
    first.call()
    extra_bytes = peak_resident_bytes() - before

    short, long = medians([short_timer, checked_timer(headline, longer)[0]], rounds)
    return {"time_ratio": long / short, "extra_bytes": extra_bytes}


def tiny_call(dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """Seconds per call from Python, on a warm cache."""
    inputs = Inputs(TINY, CPU, dtype)
    folded = partial(sdpa, inputs.folded_queries(), *inputs.dense(slice(None), dtype, "HND"))
    calls = [xqa_contenders(dtype)[0].prepare(inputs).call, folded]
    return dict(zip(["xqa", "sdpa"], medians([wall_timer([call] * TINY_CALLS) for call in calls], rounds), strict=True))
