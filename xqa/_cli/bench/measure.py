"""Checks contenders' answers and times them in turn, on cold caches."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

import xqa
from xqa._cli.bench.contenders import Contender
from xqa._cli.bench.floor import BANDWIDTH, PEAK_RATE, Probe, cold_bytes
from xqa._cli.bench.formats import Format
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.workloads import Workload

TOLERANCE = 0.01
PEER_TOLERANCE = 0.1  # some round queries and weights to FP8; the table shows each one's error
MOST_COPIES = 256
MOST_CPU_OPERATIONS = 20e9  # in a sample; a call with so many is not limited by where its cache is
CALLS_PER_GRAPH = 10

Timer = Callable[[], float]  # takes one sample, in seconds per call


class WrongAnswer(RuntimeError):
    pass


@dataclass
class Row:
    library: str
    variant: str
    kernel: str | None
    narrow: bool  # whether the cache has 8 bits a value or fewer
    error: float
    seconds: float
    spread: float  # the samples' interquartile range over their median
    bytes_per_second: float
    floor_share: float
    memory_bound: bool  # whether bandwidth sets the floor
    over_best_peer: float | None = None

    @property
    def name(self) -> str:
        return f"{self.library}, {self.variant}"


@dataclass
class Result:
    workload: Workload
    rates: dict[str, float]
    rows: list[Row]
    skipped: dict[str, str] = field(default_factory=dict)

    def find(self, library: str, variant: str | None = None) -> Row | None:
        """Without a variant, the library's fastest on a cache of the queries' type."""
        rows = [row for row in self.rows if row.library == library]
        rows = [row for row in rows if (row.variant == variant if variant else not row.narrow)]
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


@dataclass(frozen=True)
class Entrant:
    """A contender that gave the right answer."""

    contender: Contender
    workload: Workload
    timer: Timer
    error: float
    kernel: str | None


def enter(contender: Contender, inputs: Inputs) -> Entrant:
    """A sample passes over enough copies of the cache that none stays in the hardware's."""
    work = inputs.workload
    copies = math.ceil(cold_bytes(inputs.device) / (work.tokens_read * contender.format.token_bytes(work)))
    if inputs.device.type == "cpu" and work.operations:
        copies = min(copies, math.ceil(MOST_CPU_OPERATIONS / work.operations))
    with contender.setting():
        first = contender.prepare(inputs)
        error = inputs.error_of(first.result(first.call()), contender.format)
        if not error <= (TOLERANCE if contender.library == "xqa" else PEER_TOLERANCE):
            raise WrongAnswer(f"{contender.name} is off by {error:.1%} on {work.name}")
        others = [contender.prepare(inputs.numbered_copy(n)) for n in range(1, min(copies, MOST_COPIES))]
        timer = timer_of([each.call for each in [first, *others]], inputs.device)

    def sample() -> float:
        with contender.setting():
            return timer()

    return Entrant(contender, work, sample, error, first.kernel)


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


def bytes_moved(work: Workload, format: Format, wide: Format) -> int:
    if work.appends:
        return sum(work.q_lens) * (wide.token_bytes(work) + format.token_bytes(work))
    return work.tokens_read * format.token_bytes(work)


def row_of(entrant: Entrant, samples: list[float], rates: dict[str, float], wide: Format) -> Row:
    contender, seconds = entrant.contender, statistics.median(samples)
    size = bytes_moved(entrant.workload, contender.format, wide)
    reading, multiplying = size / rates[BANDWIDTH], entrant.workload.operations / rates[PEAK_RATE]
    return Row(
        contender.library,
        contender.variant,
        entrant.kernel,
        narrow=contender.format.narrow,
        error=entrant.error,
        seconds=seconds,
        spread=spread_of(samples),
        bytes_per_second=size / seconds,
        floor_share=max(reading, multiplying) / seconds,
        memory_bound=reading >= multiplying,
    )


def measure(inputs: Inputs, contenders: Sequence[Contender], probes: dict[str, Probe], rounds: int) -> Result:
    work, entrants, skipped = inputs.workload, [], {}
    entries = [(contender, inputs) for contender in contenders if contender.enters(work)]
    for first, _ in entries[:1]:
        entries[1:1] = [
            (replace(first, variant=f"{first.variant}, {name}"), Inputs(control, inputs.device, inputs.dtype))
            for name, control in work.controls().items()
            if first.library == "xqa"
        ]
    for contender, given in entries:
        try:
            entrants.append(enter(contender, given))
        except Exception as error:
            # A peer may fail in any way. xqa may only decline.
            declined = isinstance(error, xqa.UnsupportedError | MemoryError | torch.cuda.OutOfMemoryError)
            if contender.library == "xqa" and not declined:
                raise
            skipped[contender.name] = (str(error).strip() or type(error).__name__).splitlines()[0]

    timers = [timer_of([probe.call], inputs.device) for probe in probes.values()]
    samples = interleave(timers + [entrant.timer for entrant in entrants], rounds)
    rates = {name: probes[name].work / statistics.median(each) for name, each in zip(probes, samples, strict=False)}
    rows = [row_of(*timed, rates, inputs.wide) for timed in zip(entrants, samples[len(probes) :], strict=True)]
    for row, entrant in zip(rows, entrants, strict=True):
        # A narrow cache competes with every peer; a wider one only with its like.
        peers = [peer.seconds for peer in rows if peer.library != "xqa" and (row.narrow or not peer.narrow)]
        row.over_best_peer = min(peers) / row.seconds if peers and entrant.workload == work else None
    return Result(work, rates, rows, skipped)
