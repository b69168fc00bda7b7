"""Tables and the plot."""

from pathlib import Path
from statistics import geometric_mean

from xqa._cli.bench.floor import BANDWIDTH, FLOAT_RATE, INTEGER_RATE
from xqa._cli.bench.measure import Result, Row


def shown_rows(result: Result) -> list[Row]:
    """All of xqa's, and each peer's fastest for each width of cache."""
    peers: dict[tuple[str, bool], Row] = {}
    for row in sorted(result.rows, key=lambda row: row.seconds):
        peers.setdefault((row.library, row.narrow), row)
    return [row for row in result.rows if row.library == "xqa" or row is peers[row.library, row.narrow]]


def table(result: Result) -> str:
    rates, rows = result.rates, shown_rows(result)
    integers = f" ({rates[INTEGER_RATE] / 1e9:.0f} in integers)" if INTEGER_RATE in rates else ""
    width = max((len(row.name) for row in rows), default=0)
    kernel = f"; the first row runs {rows[0].kernel}" if rows and rows[0].kernel else ""
    lines = [
        f"  floor: {rates[BANDWIDTH] / 1e9:.1f} GB/s, {rates[FLOAT_RATE] / 1e9:.0f} GFLOP/s{integers}{kernel}",
        f"  {'':{width}}         us  spread     GB/s  of floor  x first row  x best peer   error",
    ]
    for row in rows:
        ratio = f"{row.over_best_peer:.2f}" if row.over_best_peer else "-"
        share = "-" if result.workload.hot else f"{row.floor_share:.0%}"
        lines.append(
            f"  {row.name:{width}} {row.seconds * 1e6:10.1f} {row.spread:7.0%} {row.bytes_per_second / 1e9:8.1f}"
            f" {share:>9} {rows[0].seconds / row.seconds:12.2f} {ratio:>12} {row.error:7.2%}"
            + "  plain PyTorch"
            * (row.kernel == "plain PyTorch")
        )
    lines += [f"  skipped {name}: {reason}" for name, reason in result.skipped.items()]
    return "\n".join(lines)


def speedups(results: list[Result], of: tuple[str, ...], over: tuple[str, ...]) -> dict[str, float]:
    """For each workload where both ran. A contender is a library and, optionally, a variant."""
    pairs = {result.workload.name: (result.find(*of), result.find(*over)) for result in results}
    return {name: other.seconds / row.seconds for name, (row, other) in pairs.items() if row and other}


def rows_of(results: list[Result], variant: str) -> dict[str, Row]:
    return {result.workload.name: row for result in results if (row := result.find("xqa", variant))}


def figures_of(results: list[Result], variant: str, figure: str) -> dict[str, float]:
    return {name: value for name, row in rows_of(results, variant).items() if (value := getattr(row, figure))}


def variants_of(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(row.variant for result in results for row in result.rows if row.library == "xqa"))


def mean_and_worst(values: dict[str, float], form: str = ".2f") -> str:
    if not values:
        return "-"
    worst = min(values, key=values.__getitem__)
    return f"{geometric_mean(values.values()):{form}} ({values[worst]:{form}} {worst})"


def summary(results: list[Result]) -> str:
    """Each of xqa's rows over several workloads, and then its first against each peer."""
    variants = variants_of(results)
    width = max(map(len, variants), default=0)
    lines = [
        f"geometric means (and the worst) over {', '.join(result.workload.name for result in results)}",
        f"  {'':{width}}  {'of floor':24} {'x first row':24} x best peer",
    ]
    for variant in variants:
        floor = mean_and_worst(figures_of(results, variant, "floor_share"), ".0%")
        first = mean_and_worst(speedups(results, ("xqa", variant), ("xqa", variants[0])))
        peer = mean_and_worst(figures_of(results, variant, "over_best_peer"))
        lines.append(f"  {variant:{width}}  {floor:24} {first:24} {peer}")
    for library in peers_of(results) if variants else []:
        if ratios := speedups(results, ("xqa", variants[0]), (library,)):
            lines.append(f"  {variants[0]} x {library}: {mean_and_worst(ratios)}, on {len(ratios)} workloads")
    return "\n".join(lines)


def peers_of(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(row.library for result in results for row in result.rows if row.library != "xqa"))


def plot(results: list[Result], title: str, path: Path) -> None:
    """Each library's KV bandwidth under the floor's. Needs matplotlib."""
    from matplotlib.figure import Figure

    series: list[tuple[str, str | None]] = [("xqa", "hnd"), *((peer, None) for peer in peers_of(results))]
    floors: dict[int, float] = {}
    figure = Figure(figsize=(max(5, len(results)), 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for place, (library, variant) in enumerate(series):
        rows = {index: row for index, result in enumerate(results) if (row := result.find(library, variant))}
        heights = [row.bytes_per_second / 1e9 for row in rows.values()]
        bars = axes.bar([index - 0.4 + (place + 0.5) * width for index in rows], heights, width, label=library)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
        floors |= {index: row.bytes_per_second / row.floor_share / 1e9 for index, row in rows.items()}
    axes.hlines(list(floors.values()), [x - 0.4 for x in floors], [x + 0.4 for x in floors], "black", label="floor")
    axes.set_xticks(range(len(results)), [result.workload.name for result in results], rotation=20)
    axes.set(title=title, ylabel="GB/s of KV cache")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series) + 1, frameon=False)
    figure.savefig(path, dpi=110)
