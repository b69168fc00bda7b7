"""Checks contenders' answers and times them in turn, on cold caches."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

import xqa
from xqa._bench.contenders import Contender
from xqa._bench.floor import BANDWIDTH, PEAK_RATE, Probe, cold_bytes
from xqa._bench.workloads import Inputs, Workload

TOLERANCE = 0.01
PEER_TOLERANCE = 0.1  # some round queries and weights to FP8; the table shows each one's error
MOST_COPIES = 256
CALLS_PER_GRAPH = 10

Timer = Callable[[], float]  # takes one sample, in seconds per call


class WrongAnswer(Exception):
    pass


@dataclass
class Row:
    library: str
    variant: str
    eight_bit: bool
    error: float
    seconds: float
    spread: float  # the samples' interquartile range over their median
    bytes_per_second: float
    floor_share: float
    memory_bound: bool  # whether bandwidth sets the floor
    over_best_peer: float | None = None


@dataclass
class Result:
    workload: Workload
    rates: dict[str, float]
    rows: list[Row]
    skipped: dict[str, str] = field(default_factory=dict)

    def find(self, library: str, variant: str | None = None) -> Row | None:
        """Without a variant, the library's fastest on a cache of the queries' type."""
        rows = [row for row in self.rows if row.library == library]
        rows = [row for row in rows if (row.variant == variant if variant else not row.eight_bit)]
        return min(rows, key=lambda row: row.seconds, default=None)


def wall_timer(calls: Sequence[Callable[[], object]]) -> Timer:
    def sample() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    return sample


def graph_timer(calls: Sequence[Callable[[], object]]) -> Timer:
    """A replay counts every launch that a call makes, and none of the host's time."""
    calls = list(calls) * math.ceil(CALLS_PER_GRAPH / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(calls)  # `calls` also keeps the graph's tensors alive

    return sample


def timer_of(calls: Sequence[Callable[[], object]], device: torch.device) -> Timer:
    return graph_timer(calls) if device.type == "cuda" else wall_timer(calls)


def checked_timer(contender: Contender, inputs: Inputs) -> tuple[Timer, float]:
    """A sample passes over enough copies of the cache that none stays in the hardware's. Also gives the error."""
    copies = math.ceil(cold_bytes(inputs.device) / inputs.workload.kv_bytes(contender.storage))
    with contender.setting():
        prepared = [contender.prepare(inputs)]
        error = inputs.error_of(prepared[0].result(prepared[0].call()))
        if not error <= (TOLERANCE if contender.library == "xqa" else PEER_TOLERANCE):
            raise WrongAnswer(f"{contender.name} is off by {error:.1%} on {inputs.workload.name}")
        prepared += [contender.prepare(inputs.numbered_copy(n)) for n in range(1, min(copies, MOST_COPIES))]
        timer = timer_of([each.call for each in prepared], inputs.device)

    def sample() -> float:
        with contender.setting():
            return timer()

    return sample, error


def interleave(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each timer's samples. Every round runs them all in a new order, so drift and neighbours treat them alike."""
    samples: list[list[float]] = [[] for _ in timers]
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for index in shuffler.sample(range(len(timers)), len(timers)):
            samples[index].append(timers[index]())
    return [each[1:] for each in samples]


def spread_of(samples: list[float]) -> float:
    ordered, quarter = sorted(samples), len(samples) // 4
    return (ordered[-1 - quarter] - ordered[quarter]) / statistics.median(ordered)


def measure(inputs: Inputs, contenders: Sequence[Contender], probes: dict[str, Probe], rounds: int) -> Result:
    work, entrants, skipped = inputs.workload, [], {}
    for contender in contenders:
        try:
            entrants.append((contender, *checked_timer(contender, inputs)))
        except Exception as error:
            # A peer may fail in any way. xqa may only decline.
            declined = isinstance(error, xqa.UnsupportedError | MemoryError | torch.cuda.OutOfMemoryError)
            if contender.library == "xqa" and not declined:
                raise
            skipped[contender.name] = (str(error).strip() or type(error).__name__).splitlines()[0]

    timers = [timer_of([probe.call], inputs.device) for probe in probes.values()]
    samples = interleave(timers + [timer for _, timer, _ in entrants], rounds)
    rates = {name: probes[name].work / statistics.median(each) for name, each in zip(probes, samples, strict=False)}

    rows = []
    for (contender, _, error), each in zip(entrants, samples[len(probes) :], strict=True):
        seconds, size = statistics.median(each), work.kv_bytes(contender.storage)
        reading, multiplying = size / rates[BANDWIDTH], work.operations / rates[PEAK_RATE]
        rows.append(
            Row(
                contender.library,
                contender.variant,
                eight_bit=contender.storage.itemsize == 1,
                error=error,
                seconds=seconds,
                spread=spread_of(each),
                bytes_per_second=size / seconds,
                floor_share=max(reading, multiplying) / seconds,
                memory_bound=reading >= multiplying,
            )
        )
    for row in rows:
        # An 8-bit cache competes with every peer; a wider one only with its like.
        peers = [peer.seconds for peer in rows if peer.library != "xqa" and (row.eight_bit or not peer.eight_bit)]
        row.over_best_peer = min(peers) / row.seconds if peers else None
    return Result(work, rates, rows, skipped)
