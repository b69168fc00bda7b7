"""Tables and the plot."""

from collections.abc import Iterable
from pathlib import Path

from xqa._bench.contenders import HEADLINE
from xqa._bench.floor import BANDWIDTH, PEAK_RATE, SHUFFLED_BANDWIDTH
from xqa._bench.measure import Result, Row
from xqa._bench.targets import Target


def shown_rows(result: Result) -> list[Row]:
    """All of xqa's, and each peer's fastest for each width of cache."""
    peers: dict[tuple[str, bool], Row] = {}
    for row in sorted(result.rows, key=lambda row: row.seconds):
        peers.setdefault((row.library, row.eight_bit), row)
    return [row for row in result.rows if row.library == "xqa" or row is peers[row.library, row.eight_bit]]


def table(result: Result) -> str:
    rates, rows = result.rates, shown_rows(result)
    shuffled = f" ({rates[SHUFFLED_BANDWIDTH] / 1e9:.1f} in shuffled blocks)" if SHUFFLED_BANDWIDTH in rates else ""
    names = [f"{row.library}, {row.variant}" for row in rows]
    width = max(map(len, names), default=0)
    lines = [
        str(result.workload),
        f"  floor: {rates[BANDWIDTH] / 1e9:.1f} GB/s{shuffled}, {rates[PEAK_RATE] / 1e9:.0f} GFLOP/s",
        f"  {'':{width}} {'us':>10} {'spread':>7} {'GB/s':>8} {'of floor':>9} {'x best peer':>12} {'error':>7}",
    ]
    for name, row in zip(names, rows, strict=True):
        ratio = f"{row.over_best_peer:.2f}" if row.over_best_peer else "-"
        lines.append(
            f"  {name:{width}} {row.seconds * 1e6:10.1f} {row.spread:7.0%} {row.bytes_per_second / 1e9:8.1f}"
            f" {row.floor_share:9.0%} {ratio:>12} {row.error:7.2%}"
        )
    lines += [f"  skipped {name}: {reason}" for name, reason in result.skipped.items()]
    return "\n".join(lines)


def verdicts(targets: Iterable[Target]) -> str:
    return "\n".join(
        f"  {'reached' if target.reached else 'MISSED ':7} {target.value:6.2f} {'<=' if target.at_most else '>='}"
        f" {target.bound:<5.3g} {target.what}"
        for target in targets
    )


def plot(results: list[Result], title: str, path: Path) -> None:
    """Each library's KV bandwidth under the floor's. Needs matplotlib."""
    from matplotlib.figure import Figure

    peers = dict.fromkeys(row.library for result in results for row in result.rows if row.library != "xqa")
    series = [("xqa", HEADLINE), *((peer, None) for peer in peers)]
    figure = Figure(figsize=(max(5, len(results)), 3.8), layout="constrained")
    axes, width, floors = figure.subplots(), 0.8 / len(series), {}
    for place, (library, variant) in enumerate(series):
        rows = {index: row for index, result in enumerate(results) if (row := result.find(library, variant))}
        heights = [row.bytes_per_second / 1e9 for row in rows.values()]
        bars = axes.bar([index - 0.4 + (place + 0.5) * width for index in rows], heights, width, label=library)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
        floors |= {index: row.bytes_per_second / row.floor_share / 1e9 for index, row in rows.items()}
    axes.hlines(list(floors.values()), [x - 0.4 for x in floors], [x + 0.4 for x in floors], "black", label="floor")
    axes.set_xticks(range(len(results)), [result.workload.name for result in results])
    axes.set(title=title, ylabel="GB/s of KV cache")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series) + 1, frameon=False)
    figure.savefig(path, dpi=110)
