"""Times xqa beside its peers and the hardware's floor, prints tables, and writes JSON and a plot."""

import argparse
import json
import platform
import re
from dataclasses import asdict
from pathlib import Path

import torch

import xqa
from xqa._bench import DTYPES, SHAPE, contenders, peers, report, scaling, targets
from xqa._bench.floor import BANDWIDTH, Probe, make_probes
from xqa._bench.measure import measure
from xqa._bench.workloads import WORKLOADS, Inputs, Workload

SWEPT_WORKLOADS = ["llama-8b", "ragged", "short"]


def resolve(options: argparse.Namespace) -> argparse.Namespace:
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    if options.sweep and options.device != "cuda":
        raise ValueError("--sweep tunes the GPU kernels, and needs --device cuda")
    names = options.workload or (SWEPT_WORKLOADS if options.sweep else WORKLOADS)
    given = {name: value for name in SHAPE if (value := getattr(options, name)) is not None}
    options.whole_grid = not given and not options.workload
    options.workloads = [WORKLOADS[name] for name in names] if options.workload or not given else []
    if options.device == "cuda" and not options.sweep:
        options.workloads += [workload.times_batch(8) for workload in options.workloads]
    if given:
        own = argparse.Namespace(**SHAPE | given)
        if own.heads % own.kv_heads or own.q_len > min(own.length):
            raise ValueError("--heads must be a multiple of --kv-heads, and --q-len at most --length")
        lengths = tuple(length for length in own.length for _ in range(own.batch))
        options.workloads.append(Workload("custom", own.heads, own.kv_heads, own.dim, lengths, own.q_len))
    return options


def describe(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    call = contenders.xqa_contenders(dtype)[0].prepare(Inputs(scaling.TINY, device, dtype)).call
    path = xqa.explain(*call.args).kernel
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, {path}"


def choose_contenders(options: argparse.Namespace, dtype: torch.dtype) -> list[contenders.Contender]:
    ours, optional = contenders.xqa_contenders(dtype), not options.no_optional_peers
    if options.device == "cpu":
        return [*ours, *peers.cpu_peers(dtype, optional)]
    kernels = contenders.GPU_KERNELS if torch.cuda.get_device_capability() == (9, 0) else ("ampere",)
    if options.sweep:
        return [ours[0], *contenders.sweep_contenders(dtype, kernels)]
    return [*ours, *contenders.kernel_contenders(dtype, kernels), *peers.gpu_peers(dtype, optional)]


def measure_scaling(dtype: torch.dtype, bandwidth: Probe, rounds: int) -> dict[str, dict]:
    speedups = {name: scaling.thread_speedup(WORKLOADS[name], dtype, bandwidth, rounds) for name in ("long", "ragged")}
    return {
        "thread_speedup": speedups,
        "ten_times_the_length": scaling.length_scaling(WORKLOADS["long"], dtype, rounds),
        "tiny_call_seconds": scaling.tiny_call(dtype, rounds),
    }


def main(options: argparse.Namespace) -> None:
    options = resolve(options)
    device, dtype = torch.device(options.device), DTYPES[options.dtype]
    options.out.mkdir(parents=True, exist_ok=True)
    threads = options.threads or torch.get_num_threads()
    entrants = choose_contenders(options, dtype)
    torch.set_num_threads(threads)  # after importing the peers, which may change it
    title = f"{describe(device, dtype)}, {options.dtype}"
    print(f"xqa {xqa.__version__}, torch {torch.__version__}, {title}")

    probes, results = make_probes(device, dtype), []
    for workload in options.workloads:
        results.append(measure(Inputs(workload, device, dtype), entrants, probes, options.rounds))
        print(f"\n{report.table(results[-1])}", flush=True)

    record = {"hardware": title, "torch": torch.__version__, "results": [asdict(result) for result in results]}
    held = list(targets.gpu_targets(results) if device.type == "cuda" else targets.cpu_targets(results))
    if device.type == "cpu" and options.whole_grid:
        record["scaling"] = measure_scaling(dtype, probes[BANDWIDTH], options.rounds)
        held += targets.scaling_targets(record["scaling"], torch.get_num_threads())
    record["targets"] = [asdict(target) | {"reached": target.reached} for target in held]
    print(f"\ntargets\n{report.verdicts(held)}")

    stem = options.out / ("sweep" if options.sweep else device.type)
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1))
    print(f"\nWrote {stem}.json")
    try:
        report.plot(results, title, stem.with_suffix(".png"))
        print(f"Wrote {stem}.png")
    except ImportError:
        print("No plot: pip install matplotlib")
