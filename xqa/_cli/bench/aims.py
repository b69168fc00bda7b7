"""What the GPU kernels are meant to reach by the clock, held against a run."""

from collections.abc import Iterator
from statistics import geometric_mean

from xqa._cli.bench import report
from xqa._cli.bench.measure import Result
from xqa._cli.bench.peers.flashinfer import FLASHINFER_XQA

LARGE_SECONDS = 50e-6  # a workload whose floor is below this measures latency

Aim = tuple[str, dict[str, float], str, float]  # what, its value for each workload, how they must compare, the bound


def verdict(what: str, values: dict[str, float], rule: str, bound: float) -> str:
    worst = (max if rule == "at most" else min)(values, key=values.__getitem__)
    value, where = (geometric_mean(values.values()), "") if "mean" in rule else (values[worst], f" ({worst})")
    reached = value <= bound if rule == "at most" else value >= bound
    return f"{'reached' if reached else 'MISSED':8} {what}: {value:.2f}{where}, against {rule} {bound}"


def gpu_aims(results: list[Result]) -> Iterator[Aim]:
    results = [result for result in results if not result.workload.appends and not result.workload.hot]
    rows = report.rows_of(results, "hnd")
    large = {name: row for name, row in rows.items() if row.seconds * row.floor_share > LARGE_SECONDS}
    shares = {name: row.floor_share for name, row in large.items() if row.memory_bound}
    yield "share of measured bandwidth on large calls", shares, "at least", 0.9
    decodes = [result for result in results if "prefill" not in result.workload.features]
    for cache in report.variants_of(decodes):
        yield f"{cache}'s speed over the best peer", report.figures_of(decodes, cache, "over_best_peer"), "at least", 1
    ragged = [result for result in results if result.workload.name == "ragged"]
    yield "speed over FlashInfer's XQA", report.speedups(ragged, ("xqa", "hnd"), (FLASHINFER_XQA,)), "at least", 1.5
    yield "microseconds", {name: row.seconds * 1e6 for name, row in rows.items() if name == "short"}, "at most", 7


def verdicts(aims: Iterator[Aim]) -> list[str]:
    """Of those that the run bears on."""
    return [verdict(*aim) for aim in aims if aim[1]]
