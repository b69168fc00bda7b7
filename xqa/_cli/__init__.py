"""The `xqa` command."""

import argparse
import logging
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import xqa
from xqa import _C
from xqa._cli import bench
from xqa._jit import toolchain
from xqa._jit.sample_calls import FEATURES

# An entry, or what a killed writer left of one. XQA_CACHE_DIR may hold the user's other files.
_CACHE_FILE = re.compile(r"\w+\.sm_\w+\.[0-9a-f]{32}\.cubin(\.\w{6})?")
_NO_GPU = "All is well: xqa sees no GPU here and runs on the CPU, which needs no warm-up."


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"xqa: warning: {message}", file=sys.stderr)
            command(**options)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"xqa: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xqa", description="Decode attention that reads the KV cache once.")
    parser.add_argument("--version", action="version", version=f"xqa {xqa.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    warmup = commands.add_parser("warmup", help="compile a model's CUDA kernels into the JIT cache; needs no GPU")
    warmup.set_defaults(command=_warmup)
    warmup.add_argument("model", nargs="?", help="a Hugging Face model name, a config.json, or its folder")
    warmup.add_argument("--arch", action="append", help="such as sm_90, or sm_80,sm_90 (default: this machine's GPUs)")
    warmup.add_argument("--dtype", help="of the queries: bf16 or fp16 (default: the model's, or else both)")
    warmup.add_argument("--cache-dtype", help=f"{', '.join(xqa.KVFormat.NAMED)} or a dtype (default: --dtype)")
    warmup.add_argument("--value-cache-dtype", help="the values', where it is not the keys'")
    warmup.add_argument("--token-scale-dtype", help="fp32, e4m3 or e8m0, if the cache has token scales")
    warmup.add_argument("--token-scale-group", type=int, metavar="N", help="channels for each scale (default: a head)")
    warmup.add_argument("--features", action="append", default=[], help=f"what the calls use, of {', '.join(FEATURES)}")
    warmup.add_argument("--draft-len", type=int, default=0, metavar="N", help="cover tree masks of up to N drafts")
    warmup.add_argument("--tensor-parallel-size", "--tp", type=int, default=1, metavar="N", help="devices per layer")
    warmup.add_argument("--dry-run", "--list", action="store_true", help="list the kernels, and compile none")
    warmup.add_argument("-v", "--verbose", action="store_true", help="log each compilation in place of the bar")
    shapes = warmup.add_argument_group("shapes, in place of a model")
    shapes.add_argument("--heads", type=int, metavar="N")
    shapes.add_argument("--kv-heads", type=int, metavar="N", help="default: --heads")
    shapes.add_argument("--head-dim", "--dim", type=int, metavar="N")
    shapes.add_argument("--value-dim", type=int, metavar="N", help="default: --head-dim")
    shapes.add_argument("--softcap", action="store_true", help="the calls pass softcap")
    shapes.add_argument("--alibi", action="store_true", help="the calls pass alibi_slopes")

    timing = commands.add_parser("bench", help="time xqa beside its peers and the hardware's floor")
    timing.set_defaults(command=bench.run)
    bench.add_arguments(timing)

    commands.add_parser("info", help="show devices, driver, NVRTC, kernels and cache").set_defaults(command=_info)

    cache = commands.add_parser("cache", help="manage the JIT cache").add_subparsers(required=True, metavar="ACTION")
    cache.add_parser("clear", help="remove every cached kernel").set_defaults(command=_clear_cache)
    return parser


def _warmup(verbose: bool, **options: Any) -> None:
    if verbose:
        logging.basicConfig(format="%(message)s")
        toolchain.logger.setLevel(logging.INFO)
    start = time.perf_counter()
    kernels = xqa.warmup(**options, progress=not verbose)
    compiled, seconds = sum(kernels.values()), time.perf_counter() - start
    if not kernels:
        print(f"{_NO_GPU} For a GPU on another machine, name it, as in --arch sm_90.")
    elif options["dry_run"]:
        print(*kernels, sep="\n")
    else:
        print(
            f"{compiled} compiled, {len(kernels) - compiled} already cached, in {seconds:.1f} s: {_C.jit_cache_dir()}"
        )


def _info() -> None:
    gpus = _driver_rows()
    rows = [
        ("xqa", f"{xqa.__version__} ({Path(_C.__file__).parent})"),
        ("torch", torch.__version__),
        ("CPU", describe_cpu_path()),
        *(gpus or [("GPU", "none")]),
        ("NVRTC", _describe_nvrtc()),
        ("precompiled", _describe_precompiled()),
        ("JIT cache", _describe_cache()),
    ]
    for label, text in rows:
        print(f"{label:<13}{text}")
    if not gpus:
        print(_NO_GPU)


def describe_cpu_path() -> str:
    cache = torch.zeros(1, 1, 1, 8)
    kv = xqa.KVLinearBuffer(cache, cache, layout="HND")
    return f"{xqa.explain(cache[0], kv, torch.tensor([1])).kernel}, {torch.get_num_threads()} threads"


def _driver_rows() -> list[tuple[str, str]]:
    try:
        devices = enumerate(_C.cuda_devices())
    except _C.UnsupportedError as error:
        return [("driver", str(error))]
    rows = [(f"device {index}", f"{name}, sm_{arch}, {sms} SMs") for index, (name, arch, sms) in devices]
    return rows and [("driver", f"CUDA {_C.driver_version()}"), *rows]


def _describe_nvrtc() -> str:
    found = {}
    for library in toolchain.nvrtc_candidates():
        try:
            if nvrtc := _C.describe_nvrtc(library):
                version, path = nvrtc
                found[Path(path).resolve()] = f"{version} ({path})"
        except _C.UnsupportedError as error:
            found[Path(library)] = f"unusable ({error})"
    return ", ".join(found.values()) or "none; the JIT for a GPU needs `pip install nvidia-cuda-nvrtc`"


def _describe_precompiled() -> str:
    targets = Counter(path.name.split(".")[1] for path in toolchain.CUBIN_DIR.glob("*.cubin"))
    if not targets:
        return "none: this build is CPU-only, and a GPU needs the JIT"
    in_order = sorted(targets.items(), key=lambda item: (len(item[0].rstrip("a")), item[0]))
    return f"{targets.total()} kernels: " + ", ".join(f"{count} for {target}" for target, count in in_order)


def _cache_files() -> list[Path]:
    folder = _C.jit_cache_dir()
    if folder is None or not folder.is_dir():
        return []
    return [path for path in folder.iterdir() if _CACHE_FILE.fullmatch(path.name)]


def _describe_cache() -> str:
    if _C.jit_cache_dir() is None:
        return "in memory only: set XQA_CACHE_DIR"
    try:
        sizes = [path.stat().st_size for path in _cache_files()]
    except OSError as error:
        return f"unreadable ({error})"
    return f"{len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB ({_C.jit_cache_dir()})"


def _clear_cache() -> None:
    files = _cache_files()
    for path in files:
        path.unlink(missing_ok=True)
    print(f"removed {len(files)} kernels from {_C.jit_cache_dir() or 'no cache folder'}")
