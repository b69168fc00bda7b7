"""From the flags to a run and its files."""

import functools
import json
import os
import platform
import re
from argparse import Namespace
from dataclasses import asdict
from itertools import product
from pathlib import Path

import torch

import xqa
from xqa._cli import describe_cpu_path
from xqa._cli.bench import BATCH, LAYER, OPTIONS, aims, peers, report
from xqa._cli.bench.contenders import TUNINGS, Contender, xqa_contender
from xqa._cli.bench.floor import Probe, make_probes
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.measure import Result, measure
from xqa._cli.bench.workloads import CACHES, DEFAULT_CACHES, GROUPS, WORKLOADS, Workload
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
        shapes = [one for one in read_model(options.model).layers if "index_scores" not in one.features]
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
            raise ValueError("--latent needs a --value-dim of at most --head-dim")
        name = f"layer-{number}" if options.model else "custom"
        workloads.append(
            Workload(name, heads, kv_heads, dim, lengths, q_len, value_dim, latent, appends=options.append, **option)
        )
    return workloads


def choose_contenders(options: Namespace, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    def caches(*default: str) -> list[str]:
        names = options.cache or default
        return CACHES if "all" in names else list(dict.fromkeys(names))

    has_both = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    kernel_types = options.kernel_type or (["auto", "ampere", "hopper"] if has_both else ["auto"])
    named = [kernel_type for kernel_type in kernel_types if kernel_type != "auto"]
    if options.sweep:
        settings = product(caches("hnd"), named or ["auto"], [{}, *TUNINGS])
        return [xqa_contender(cache, dtype, kernel_type, **tuning) for cache, kernel_type, tuning in settings]

    chosen = [xqa_contender(cache, dtype) for cache in caches(*DEFAULT_CACHES) if "auto" in kernel_types]
    chosen += [xqa_contender(cache, dtype, each) for cache in caches("hnd", "fp8") for each in named]
    return chosen if options.no_peers else [*chosen, *peers.peers_on(device, dtype, not options.no_optional_peers)]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {describe_cpu_path()}"


def write(title: str, results: list[Result], path: Path) -> None:
    """Whole or not at all, since a run may be killed."""
    record = {"hardware": title, "torch": torch.__version__, "results": [asdict(result) for result in results]}
    path.with_suffix(".part").write_text(json.dumps(record, indent=1))
    path.with_suffix(".part").replace(path)


def require_floor(results: list[Result]) -> None:
    """XQA_CPU_ISA holds back the floor and xqa, but no peer."""
    for result in results:
        for row in result.rows:
            if row.beats_floor and (row.library == "xqa" or not os.environ.get("XQA_CPU_ISA")):
                where = f"{row.name} reaches {row.floor_share:.0%} of it on {result.workload.name}"
                raise RuntimeError(f"a contender beats the floor, so a probe is too slow or a cache was warm: {where}")


def main(options: Namespace) -> None:
    device, own, threads = choose_device(options), own_workloads(options), options.threads or torch.get_num_threads()
    names = options.workload or ([] if own else SWEPT_WORKLOADS if options.sweep else GROUPS)
    grid = list(dict.fromkeys(each for name in names for each in GROUPS.get(name) or [WORKLOADS[name]]))
    if device.type == "cuda" and not options.sweep:
        grid += [workload.times_batch(8) for workload in grid if not workload.hot]
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{'sweep' if options.sweep else device.type}.json"

    @functools.cache
    def field(dtype: torch.dtype) -> tuple[list[Contender], dict[str, Probe]]:
        entrants = choose_contenders(options, device, dtype)
        torch.set_num_threads(threads)  # after importing the peers, which may change it
        return entrants, make_probes(device, dtype)

    torch.set_num_threads(threads)
    title, results = describe(device), []
    print(f"xqa {xqa.__version__}, torch {torch.__version__}, {title}")
    for workload in [*grid, *own]:
        name = options.dtype or ("fp32" if workload.hot and device.type == "cpu" else "bf16")
        dtype = xqa.KVFormat.of(name).dtype
        results.append(measure(Inputs(workload, device, dtype), *field(dtype), options.rounds))
        print(f"\n{workload}, {name}\n{report.table(results[-1])}", flush=True)
        write(title, results, path)

    # A sweep's means are over all that it ran. Otherwise they are over the workloads that every peer can run.
    if len(alike := [result for result in results if options.sweep or result.workload in GROUPS["dense"]]) > 1:
        print(f"\n{report.summary(alike)}")
    if device.type == "cuda" and (verdicts := aims.verdicts(aims.gpu_aims(results))):
        print("\naims", *verdicts, sep="\n  ")
    print(f"\nWrote {path}")
    if plotted := [result for result in results if result.find("xqa", "hnd") and not result.workload.hot]:
        try:
            report.plot(plotted, title, path.with_suffix(".png"))
            print(f"Wrote {path.with_suffix('.png')}")
        except ImportError:
            print("No plot: pip install matplotlib")
    require_floor(results)
