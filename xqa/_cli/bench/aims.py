"""What the GPU kernels are meant to reach by the clock, held against a run."""

from collections.abc import Iterator

from xqa._cli.bench import report
from xqa._cli.bench.formats import CACHES, HEADLINE
from xqa._cli.bench.measure import Result
from xqa._cli.bench.peers.flashinfer import FLASHINFER_XQA

LARGE_SECONDS = 50e-6  # a workload whose floor is below this measures latency


def at_least(bound: float, what: str, values: dict[str, float]) -> str:
    if not values:
        return f"not measured  {what}"
    worst = min(values, key=values.__getitem__)
    verdict = "reached" if values[worst] >= bound else "MISSED"
    return f"{verdict:13} {what}: {values[worst]:.2f} at worst ({worst}), against {bound}"


def verdicts(results: list[Result]) -> Iterator[str]:
    results = [result for result in results if not result.workload.appends]
    rows, ours = report.rows_of(results, HEADLINE), ("xqa", HEADLINE)
    large = {name: row for name, row in rows.items() if row.seconds * row.floor_share > LARGE_SECONDS}
    shares = {name: row.floor_share for name, row in large.items() if row.memory_bound}
    yield at_least(0.9, "share of measured bandwidth on large calls", shares)

    decodes = [result for result in results if not result.workload.is_prefill]
    over_peers = {
        f"{name}, {cache.variant}": row.over_best_peer
        for cache in CACHES.values()
        for name, row in report.rows_of(decodes, cache.variant).items()
        if row.over_best_peer
    }
    yield at_least(1, f"speed over the best of {', '.join(report.peers_of(decodes)) or 'the peers'}", over_peers)

    ragged = [result for result in results if result.workload.name == "ragged"]
    yield at_least(1.5, "speed over FlashInfer's XQA on ragged", report.speedups(ragged, ours, (FLASHINFER_XQA,)))
    if short := rows.get("short"):
        yield f"{'reached' if short.seconds <= 7e-6 else 'MISSED':13} short: {short.seconds * 1e6:.1f} us, against 7"
    if ratios := report.speedups(results, ("xqa", f"{HEADLINE} hopper"), ("xqa", f"{HEADLINE} ampere")):
        yield f"{'':13} the Hopper type x the Ampere type: {report.mean_and_worst(ratios)}"
