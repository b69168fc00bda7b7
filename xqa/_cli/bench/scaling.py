"""How the CPU implementation's cost follows threads and length, and what a tiny call costs."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import xqa
from xqa._cli.bench.contenders import decode_arguments, xqa_contender
from xqa._cli.bench.floor import Probe
from xqa._cli.bench.formats import CACHES
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.measure import Timer, enter, interleave, wall_timer
from xqa._cli.bench.peers.sdpa import fold
from xqa._cli.bench.workloads import Workload

CPU = torch.device("cpu")
TINY = Workload("tiny", 8, 2, 64, (16,))
TINY_CALLS = 1000
WARM_BLOCKS = 4  # few enough to stay in a core's own cache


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


def on_threads(count: int, timer: Timer) -> float:
    with threads(count):
        return timer()


def thread_speedup(workload: Workload, dtype: torch.dtype, bandwidth: Probe, rounds: int) -> dict[str, float]:
    """Of all threads over one. Where cores share their way to memory, the last two tell that from a poor split."""
    headline, inputs = xqa_contender(CACHES["hnd"], dtype), Inputs(workload, CPU, dtype)
    (q, kv, seq_lens), _ = decode_arguments(inputs, CACHES["hnd"])
    few_blocks = xqa.KVBlockArray(kv.k, kv.v, kv.block_table % WARM_BLOCKS, layout="HND")
    timers = {
        "cold": enter(headline, inputs).timer,
        "warm": wall_timer([partial(xqa.decode_attention, q, few_blocks, seq_lens)]),
        "bandwidth": wall_timer([bandwidth.call]),
    }
    counts = (1, torch.get_num_threads())
    times = medians([partial(on_threads, count, timer) for timer in timers.values() for count in counts], rounds)
    return {name: alone / together for name, alone, together in zip(timers, times[::2], times[1::2], strict=True)}


def peak_resident_bytes() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) << 10


def length_scaling(workload: Workload, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """What ten times the length costs: the ratio of times, and the rise in peak memory over its first call."""
    headline = xqa_contender(CACHES["hnd"], dtype)
    longer = Inputs(replace(workload, lengths=tuple(10 * length for length in workload.lengths)), CPU, dtype)
    short_timer = enter(headline, Inputs(workload, CPU, dtype)).timer

    first = headline.prepare(longer)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_resident_bytes()
    first.call()
    extra_bytes = peak_resident_bytes() - before

    short, long = medians([short_timer, enter(headline, longer).timer], rounds)
    return {"time_ratio": long / short, "extra_bytes": extra_bytes}


def tiny_call(dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """Seconds per call from Python, on a warm cache."""
    inputs = Inputs(TINY, CPU, dtype)
    folded = partial(sdpa, fold(inputs.queries(), TINY.kv_heads), *inputs.dense(slice(None), "HND"))
    calls = [partial(xqa.decode_attention, *decode_arguments(inputs, CACHES["hnd"])[0]), folded]
    return dict(zip(["xqa", "sdpa"], medians([wall_timer([call] * TINY_CALLS) for call in calls], rounds), strict=True))
