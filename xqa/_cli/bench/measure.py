"""Checks contenders' answers and times them in turn, on cold caches."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import torch

import xqa
from xqa._cli.bench.contenders import Contender
from xqa._cli.bench.floor import BANDWIDTH, FLOAT_RATE, INTEGER_RATE, Probe, cold_bytes
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.workloads import Workload
from xqa._dispatch.call import FP4

TOLERANCE = 0.01
PEER_TOLERANCE = 0.1  # some round queries and weights to FP8; the table shows each one's error
NOISE = 0.05  # by which a contender's median may beat the probes' fastest samples
MOST_COPIES = 256
MOST_CPU_OPERATIONS = 20e9  # in a sample; a call with so many is not limited by where its cache is
SECONDS_PER_ROUND = 0.2  # for each contender
HOT_CALLS = 100
CALLS_PER_GRAPH = 10

Timer = Callable[[], float]  # takes one sample, in seconds per call


@dataclass
class Row:
    library: str
    variant: str
    kernel: str | None
    narrow: bool  # whether the cache has 8 bits a value or fewer
    error: float
    seconds: float = math.nan
    spread: float = math.nan  # the samples' interquartile range over their median
    bytes_per_second: float = math.nan
    floor_share: float = math.nan
    memory_bound: bool = True  # whether bandwidth sets the floor
    beats_floor: bool = False
    over_best_peer: float | None = None

    @property
    def name(self) -> str:
        return f"{self.library}, {self.variant}"


@dataclass
class Result:
    workload: Workload
    dtype: str
    rates: dict[str, float]
    rows: list[Row]
    skipped: dict[str, str] = field(default_factory=dict)

    def find(self, library: str, variant: str | None = None) -> Row | None:
        """Without a variant, the library's fastest on a cache of the queries' type."""
        rows = [row for row in self.rows if row.library == library]
        rows = [row for row in rows if (row.variant == variant if variant else not row.narrow)]
        return min(rows, key=lambda row: row.seconds, default=None)


def timer_of(calls: Sequence[Callable[[], object]], in_graph: bool = False) -> Timer:
    """A graph's replay counts every launch that a call makes, and none of the host's time."""

    def on_host() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(calls)  # `calls` also keeps the graph's tensors alive

    if not in_graph:
        return on_host
    calls, graph = list(calls) * math.ceil(CALLS_PER_GRAPH / len(calls)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on_host()
    return replay


def enter(contender: Contender, inputs: Inputs) -> tuple[Row, Timer]:
    """Of a contender that gives the right answer. A sample passes over so many caches that each is cold."""
    work, on_gpu = inputs.workload, inputs.device.type == "cuda"
    copies = min(MOST_COPIES, math.ceil(cold_bytes(inputs.device) / work.bytes_read(contender.format)))
    if work.operations and not on_gpu:
        copies = min(copies, math.ceil(MOST_CPU_OPERATIONS / work.operations))
    with contender.setting():
        first = contender.prepare(inputs)
        error = inputs.error_of(first.result(first.call()), contender.format)
        if not error <= (TOLERANCE if contender.library == "xqa" else PEER_TOLERANCE):
            raise RuntimeError(f"{contender.name} is off by {error:.1%} on {work.name}")
        if work.hot:
            timer = timer_of([first.call] * HOT_CALLS)
        else:
            others = [contender.prepare(inputs.numbered_copy(number)) for number in range(1, copies)]
            timer = timer_of([each.call for each in [first, *others]], on_gpu)

    def sample() -> float:
        with contender.setting():
            return timer()

    return Row(contender.library, contender.variant, first.kernel, contender.format.is_narrow, error), sample


def interleave(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each timer's samples, sorted. Every round has a new order, so drift and neighbours treat them alike.

    A slow timer sits rounds out: on some processors a peer's call takes seconds.
    """
    samples: list[list[float]] = [[] for _ in timers]
    shuffler, spent = random.Random(0), [0.0] * len(timers)
    for number in range(rounds + 1):
        for index in shuffler.sample(range(len(timers)), len(timers)):
            if spent[index] <= number * SECONDS_PER_ROUND:
                start = time.perf_counter()
                samples[index].append(timers[index]())
                spent[index] += time.perf_counter() - start
    return [sorted(each[1:] or each) for each in samples]


def least_seconds(inputs: Inputs, format: xqa.KVFormat, rates: dict[str, float]) -> tuple[float, float]:
    """To read, and to multiply. INT8 and FP4 can be multiplied in integers, so that peak is their limit."""
    work, in_integers = inputs.workload, format.dtype in (torch.int8, FP4) and INTEGER_RATE in rates
    size = work.bytes_appended(format, inputs.wide) if work.appends else work.bytes_read(format)
    return size / rates[BANDWIDTH], work.operations / rates[INTEGER_RATE if in_integers else FLOAT_RATE]


def measure(inputs: Inputs, contenders: Sequence[Contender], probes: dict[str, Probe], rounds: int) -> Result:
    work, entrants, skipped = inputs.workload, [], {}
    entries = [(contender, inputs) for contender in contenders if contender.enters(work)]
    if entries and (first := entries[0][0]).library == "xqa":
        entries[1:1] = [
            (replace(first, variant=f"{first.variant}, {name}"), Inputs(control, inputs.device, inputs.dtype))
            for name, control in work.controls().items()
        ]
    for contender, given in entries:
        try:
            entrants.append((*enter(contender, given), given, contender.format))
        except Exception as error:
            # A peer may fail in any way. xqa may only decline.
            declined = isinstance(error, xqa.UnsupportedError | MemoryError | torch.cuda.OutOfMemoryError)
            if contender.library == "xqa" and not declined:
                raise
            skipped[contender.name] = (str(error).strip() or type(error).__name__).splitlines()[0]

    timers = [timer_of([probe.call], inputs.device.type == "cuda") for probe in probes.values()]
    samples = interleave(timers + [timer for _, timer, *_ in entrants], rounds)
    rates = {name: probes[name].work / median(each) for name, each in zip(probes, samples, strict=False)}
    best_rates = {name: probes[name].work / each[0] for name, each in zip(probes, samples, strict=False)}
    for (row, _, given, format), times in zip(entrants, samples[len(probes) :], strict=True):
        reading, multiplying = least_seconds(given, format, rates)
        row.seconds, row.memory_bound = median(times), reading >= multiplying
        row.spread = (times[-1 - len(times) // 4] - times[len(times) // 4]) / row.seconds
        row.bytes_per_second = reading * rates[BANDWIDTH] / row.seconds
        row.floor_share = max(reading, multiplying) / row.seconds
        # Fewer rounds cannot tell noise apart, and the floor is that of a cold cache.
        if rounds >= 3 and not work.hot:
            row.beats_floor = row.seconds * (1 + NOISE) < max(least_seconds(given, format, best_rates))
    rows = [row for row, *_ in entrants]
    for row, _, given, _ in entrants:
        # A narrow cache competes with every peer; a wider one only with its like.
        peers = [peer.seconds for peer in rows if peer.library != "xqa" and (row.narrow or not peer.narrow)]
        row.over_best_peer = min(peers) / row.seconds if peers and given is inputs else None
    return Result(work, str(inputs.dtype), rates, rows, skipped)
