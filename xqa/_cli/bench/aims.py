"""What xqa is meant to reach by the clock, held against a run."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

from xqa._cli.bench import report
from xqa._cli.bench.entries import ENTRIES
from xqa._cli.bench.measure import Result
from xqa._cli.bench.peers.flashinfer import FLASHINFER_XQA
from xqa._cli.bench.workloads import GROUPS

LARGE_SECONDS = 50e-6  # a workload whose floor is below this measures latency
FEW_ROWS = 4

Aim = tuple[str, dict[str, float], str, float]  # what, its value for each workload, how they must compare, the bound


def verdict(what: str, values: dict[str, float], rule: str, bound: float) -> str:
    worst = (max if rule == "at most" else min)(values, key=values.__getitem__)
    value, where = (geometric_mean(values.values()), "") if "mean" in rule else (values[worst], f" ({worst})")
    reached = value <= bound if rule == "at most" else value >= bound
    return f"{'reached' if reached else 'MISSED':8} {what}: {value:.2f}{where}, against {rule} {bound}"


def named(results: list[Result], *names: str) -> list[Result]:
    return [result for result in results if result.workload.name in names]


def time_over(results: list[Result], variant: str, *other: str) -> dict[str, float]:
    return report.speedups(results, other, ("xqa", variant))


def cpu_aims(results: list[Result]) -> Iterator[Aim]:
    on, figures = partial(named, results), report.figures_of
    dense = [result for result in results if result.workload in GROUPS["dense"]]
    for rule, bound in ("a mean of", 2.2), ("at least", 1.8):
        yield "speed over the best peer", figures(dense, "hnd", "over_best_peer"), rule, bound
    yield "speed over the best peer", figures(on("prefill"), "hnd", "over_best_peer"), "at least", 1.3
    yield "share of the floor, 16 rows", figures(on("mqa", "drafts", "mla-16"), "hnd", "floor_share"), "a mean of", 0.75
    few = [result for result in dense if result.workload.rows <= FEW_ROWS]
    for rows, chosen, bounds in [
        (f"up to {FEW_ROWS}", few, {"int8-scaled": 1.8, "nvfp4": 1.8}),
        ("more", [result for result in dense if result not in few], {"int8-scaled": 1.6, "nvfp4": 1.3, "fp8": 0.95}),
    ]:
        for cache, bound in bounds.items():
            yield f"{cache}'s speed over hnd's, {rows} rows", time_over(chosen, "hnd", "xqa", cache), "a mean of", bound

    bounds = {"mask": 1.1, "bias": 1.2, "static": 1.3, "scores": 0.7, "listed": 1.5, "prefix": 0.33}
    for result in on(*bounds):
        control, bound = next(iter(result.workload.controls())), bounds[result.workload.name]
        yield f"time over {control}", time_over([result], "hnd", "xqa", f"hnd, {control}"), "at most", bound
    yield "speed over SDPA with a mask", report.speedups(on("mask", "bias"), ("xqa", "hnd"), ("SDPA",)), "at least", 1.7
    for result in on("indexer"):
        yield "share of the floor", figures([result], "fp8-scaled", "floor_share"), "at least", 0.7
        if (ours := result.find("xqa", "fp8-scaled")) and (theirs := result.find("PyTorch")):
            yield "speed over transformers' code", {"indexer": theirs.seconds / ours.seconds}, "at least", 3
            yield "memory over that code's", {"indexer": ours.extra_bytes / max(theirs.extra_bytes, 1)}, "at most", 0.1

    ways_in = {"hnd": 0.8} | dict.fromkeys(ENTRIES, 1.4) | {"DecodeAttention": 1.1, "torch op": 1.5}
    for variant, bound in ways_in.items():
        yield f"{variant}'s time over SDPA's", time_over(on("tiny", "tiny-latent"), variant, "SDPA"), "at most", bound
    yield "time over SDPA's", time_over(on("hot-128", "hot-1k", "one-token"), "linear", "SDPA"), "at most", 1


def gpu_aims(results: list[Result]) -> Iterator[Aim]:
    results = [result for result in results if not result.workload.appends and not result.workload.hot]
    rows = report.rows_of(results, "hnd")
    large = {name: row for name, row in rows.items() if row.seconds * row.floor_share > LARGE_SECONDS}
    shares = {name: row.floor_share for name, row in large.items() if row.memory_bound}
    yield "share of measured bandwidth on large calls", shares, "at least", 0.9
    decodes = [result for result in results if "prefill" not in result.workload.features]
    for cache in report.variants_of(decodes):
        yield f"{cache}'s speed over the best peer", report.figures_of(decodes, cache, "over_best_peer"), "at least", 1
    over_xqa = report.speedups(named(results, "ragged"), ("xqa", "hnd"), (FLASHINFER_XQA,))
    yield "speed over FlashInfer's XQA", over_xqa, "at least", 1.5
    yield "microseconds", {name: row.seconds * 1e6 for name, row in rows.items() if name == "short"}, "at most", 7


def verdicts(results: list[Result], device_type: str) -> list[str]:
    """Of the aims that these results bear on."""
    return [verdict(*aim) for aim in (gpu_aims if device_type == "cuda" else cpu_aims)(results) if aim[1]]
