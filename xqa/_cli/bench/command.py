"""From the flags to a run and its files."""

import json
import platform
import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import xqa
from xqa._cli.bench import BATCH, DTYPES, LAYER, OPTIONS, aims, contenders, peers, report, scaling
from xqa._cli.bench.floor import BANDWIDTH, Probe, make_probes
from xqa._cli.bench.formats import CACHES, DEFAULT_CACHES, HEADLINE, Cache
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.measure import Result, measure
from xqa._cli.bench.workloads import GROUPS, WORKLOADS, Workload
from xqa._jit.model_config import read_model

SWEPT_WORKLOADS = ["short", "llama-8b", "ragged", "shard", "mla-128"]


def choose_device(options: Namespace) -> torch.device:
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    if name != "cuda" and (options.sweep or options.kernel_type):
        raise ValueError("--sweep and --kernel-type are about the GPU kernels, and need --device cuda")
    return torch.device(name)


def own_workloads(options: Namespace) -> list[Workload]:
    """Of the shape flags, or of each kind of layer in the model."""
    layer, batch, option = (
        {name: value for name in defaults if (value := getattr(options, name)) is not None}
        for defaults in (LAYER, BATCH, OPTIONS)
    )
    if options.model and layer:
        raise ValueError(f"--{min(layer).replace('_', '-')} does not go with a model, whose config gives it")
    if options.model:
        shapes = read_model(options.model).layers
        layers = [(one.heads, one.kv_heads, one.head_dim, one.value_dim, one.values_in_keys) for one in shapes]
    else:
        layers = [tuple((LAYER | layer).values())] if layer or batch or option or options.append else []

    batch = BATCH | batch
    lengths, q_len = tuple(length for length in batch["length"] for _ in range(batch["batch"])), batch["q_len"]
    if option.get("listed", 0) > min(lengths) or option.get("shared_prefix", 0) > max(min(lengths) - q_len, 0):
        raise ValueError("--listed must be at most --length, and --shared-prefix at most --length less --q-len")
    workloads = []
    for number, (heads, kv_heads, dim, value_dim, latent) in enumerate(dict.fromkeys(layers), start=1):
        if heads % kv_heads or q_len > min(lengths):
            raise ValueError("--heads must be a multiple of --kv-heads, and --q-len at most --length")
        if latent and (value_dim or dim) > dim:
            raise ValueError("--latent needs a --value-dim of at most --dim")
        name = f"layer-{number}" if options.model else "custom"
        workloads.append(
            Workload(name, heads, kv_heads, dim, lengths, q_len, value_dim, latent, appends=options.append, **option)
        )
    return workloads


def grid_workloads(names: list[str]) -> list[Workload]:
    return list(dict.fromkeys(each for name in names for each in GROUPS.get(name) or [WORKLOADS[name]]))


def choose_contenders(options: Namespace, device: torch.device, dtype: torch.dtype) -> list[contenders.Contender]:
    def caches(*default: str) -> list[Cache]:
        names = options.cache or default
        return [CACHES[name] for name in (CACHES if "all" in names else dict.fromkeys(names))]

    has_both = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    kernel_types = options.kernel_type or (["auto", "ampere", "hopper"] if has_both else ["auto"])
    named = [kernel_type for kernel_type in kernel_types if kernel_type != "auto"]
    if options.sweep:
        return [
            each for cache in caches("hnd") for each in contenders.sweep_contenders(cache, dtype, named or ["auto"])
        ]

    chosen = [contenders.xqa_contender(cache, dtype) for cache in caches(*DEFAULT_CACHES) if "auto" in kernel_types]
    for cache in caches("hnd", "fp8"):
        chosen += [contenders.with_kernel(contenders.xqa_contender(cache, dtype), each) for each in named]
    return chosen if options.no_peers else [*chosen, *peers.peers_on(device, dtype, not options.no_optional_peers)]


def describe(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    path = contenders.prepare_xqa(Inputs(scaling.TINY, device, dtype), cache=CACHES["hnd"]).kernel
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, {path}"


def measure_scaling(dtype: torch.dtype, bandwidth: Probe, rounds: int) -> dict[str, dict]:
    speedups = {name: scaling.thread_speedup(WORKLOADS[name], dtype, bandwidth, rounds) for name in ("long", "ragged")}
    return {
        "thread_speedup": speedups,
        "ten_times_the_length": scaling.length_scaling(WORKLOADS["long"], dtype, rounds),
        "tiny_call_seconds": scaling.tiny_call(dtype, rounds),
    }


def conclude(results: list[Result], options: Namespace, device: torch.device) -> None:
    """A sweep's means are over all that it ran. Otherwise they are over the workloads that every peer can run."""
    alike = [result for result in results if options.sweep or result.workload in GROUPS["dense"]]
    if len(alike) > 1:
        print(f"\n{report.summary(alike)}")
    if device.type == "cuda" and not options.sweep:
        print("\naims", *aims.verdicts(results), sep="\n  ")


def write(record: dict[str, Any], path: Path) -> None:
    """Whole or not at all, since a run may be killed."""
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(record, indent=1))
    unfinished.replace(path)


def main(options: Namespace) -> None:
    device, dtype, own = choose_device(options), DTYPES[options.dtype], own_workloads(options)
    grid = grid_workloads(options.workload or ([] if own else SWEPT_WORKLOADS if options.sweep else list(GROUPS)))
    if device.type == "cuda" and not options.sweep:
        grid += [workload.times_batch(8) for workload in grid]
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{'sweep' if options.sweep else device.type}.json"

    threads = options.threads or torch.get_num_threads()
    entrants = choose_contenders(options, device, dtype)
    torch.set_num_threads(threads)  # after importing the peers, which may change it
    title = f"{describe(device, dtype)}, {options.dtype}"
    print(f"xqa {xqa.__version__}, torch {torch.__version__}, {title}")

    probes, results = make_probes(device, dtype), []
    record: dict[str, Any] = {"hardware": title, "torch": torch.__version__, "results": []}
    for workload in [*grid, *own]:
        results.append(measure(Inputs(workload, device, dtype), entrants, probes, options.rounds))
        print(f"\n{report.table(results[-1])}", flush=True)
        record["results"].append(asdict(results[-1]))
        write(record, path)
    conclude(results, options, device)
    if device.type == "cpu" and not own and not options.workload:
        record["scaling"] = measure_scaling(dtype, probes[BANDWIDTH], options.rounds)
        print(f"\n{report.scaling_lines(record['scaling'], threads)}")
        write(record, path)
    print(f"\nWrote {path}")

    if plotted := [result for result in results if result.find("xqa", HEADLINE)]:
        try:
            report.plot(plotted, title, path.with_suffix(".png"))
            print(f"Wrote {path.with_suffix('.png')}")
        except ImportError:
            print("No plot: pip install matplotlib")
