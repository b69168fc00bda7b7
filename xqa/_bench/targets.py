"""The project's speed targets, held against a run's results."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from xqa._bench.contenders import CACHES, HEADLINE
from xqa._bench.measure import Result
from xqa._bench.peers import FLASHINFER_XQA, FOLDED_SDPA, VLLM

LARGE_SECONDS = 50e-6  # a GPU workload whose floor is below this measures latency


@dataclass(frozen=True)
class Target:
    what: str
    value: float
    bound: float
    at_most: bool = False

    @property
    def reached(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


def time_ratios(results: list[Result], over: tuple[str, ...], under: tuple[str, ...]) -> dict[str, float]:
    """For each workload where both ran. A contender is a library and, optionally, a variant."""
    pairs = {result.workload.name: (result.find(*over), result.find(*under)) for result in results}
    return {name: top.seconds / bottom.seconds for name, (top, bottom) in pairs.items() if top and bottom}


def mean(what: str, values: dict[str, float], bound: float, at_most: bool = False) -> Iterator[Target]:
    if values:
        yield Target(f"{what}, geometric mean", geometric_mean(values.values()), bound, at_most)


def worst(what: str, values: dict[str, float], bound: float, at_most: bool = False) -> Iterator[Target]:
    if values:
        name = (max if at_most else min)(values, key=values.__getitem__)
        yield Target(f"{what}, at worst ({name})", values[name], bound, at_most)


def cpu_targets(results: list[Result]) -> Iterator[Target]:
    ours = ("xqa", HEADLINE)
    rows = {result.workload.name: row for result in results if (row := result.find(*ours))}
    yield from mean("speed over folded SDPA", time_ratios(results, (FOLDED_SDPA,), ours), 3)
    yield from mean("speed over vLLM", time_ratios(results, (VLLM,), ours), 1.7)
    yield from mean("share of the floor", {name: row.floor_share for name, row in rows.items()}, 0.75)
    yield from never_behind(results)
    for variant in (HEADLINE, "paged NHD"):
        ratios = time_ratios(results, ("xqa", variant), ("xqa", "linear"))
        yield from mean(f"time of {variant} over linear", ratios, 1.1, at_most=True)
        yield from worst(f"time of {variant} over linear", ratios, 1.1, at_most=True)
    memory_bound = [result for result in results if (row := result.find(*ours)) and row.memory_bound]
    for variant in ("paged FP8", "paged INT8"):
        ratios = time_ratios(memory_bound, ours, ("xqa", variant))
        yield from worst(f"speed of {variant} over {HEADLINE} where memory is the limit", ratios, 1)


def scaling_targets(scaling: dict[str, dict], threads: int) -> Iterator[Target]:
    for name, speedup in scaling["thread_speedup"].items():
        context = f"{speedup['warm']:.2f} from a warm cache, {speedup['bandwidth']:.2f} for the bandwidth probe"
        yield Target(f"speed of {threads} threads over one on {name} ({context})", speedup["cold"], 0.9 * threads)
    length, tiny = scaling["ten_times_the_length"], scaling["tiny_call_seconds"]
    yield Target("time of ten times the length", length["time_ratio"], 11, at_most=True)
    yield Target("MiB of memory added by ten times the length", length["extra_bytes"] / 2**20, 1, at_most=True)
    what = f"us for a tiny call (SDPA takes {tiny['sdpa'] * 1e6:.1f})"
    yield Target(what, tiny["xqa"] * 1e6, max(20, 1.5e6 * tiny["sdpa"]), at_most=True)


def gpu_targets(results: list[Result]) -> Iterator[Target]:
    ours = ("xqa", HEADLINE)
    rows = {result.workload.name: row for result in results if (row := result.find(*ours))}
    large = {name: row.floor_share for name, row in rows.items() if row.seconds * row.floor_share > LARGE_SECONDS}
    yield from worst("share of the floor on large workloads", large, 0.9)
    yield from never_behind(results)
    if ratio := time_ratios(results, (FLASHINFER_XQA,), ours).get("ragged"):
        yield Target("speed over FlashInfer's XQA on ragged", ratio, 1.5)
    if "short" in rows:
        yield Target("us for short", rows["short"].seconds * 1e6, 7, at_most=True)


def never_behind(results: list[Result]) -> Iterator[Target]:
    ratios = {
        f"{result.workload.name}, {row.variant}": row.over_best_peer
        for result in results
        for row in result.rows
        if row.library == "xqa" and row.over_best_peer and row.variant in CACHES
    }
    yield from worst("speed over the best peer", ratios, 1)
