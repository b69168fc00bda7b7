"""`xqa bench`: times xqa beside its peers and the hardware's floor. This file holds only the flags."""

import argparse
from pathlib import Path

import torch

from xqa._bench.workloads import WORKLOADS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SHAPE = {"heads": 32, "kv_heads": 8, "dim": 128, "batch": 1, "length": [4096], "q_len": 1}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, help="default: all, and on a CPU the scaling too")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--dtype", default="bf16", choices=DTYPES, help="of queries and of the wide caches")
    parser.add_argument("--threads", type=positive, help="default: PyTorch's")
    parser.add_argument("--rounds", type=positive, default=21, help="samples of each contender (default: 21)")
    parser.add_argument("--no-optional-peers", action="store_true", help="only SDPA; FlashInfer compiles for minutes")
    parser.add_argument("--sweep", action="store_true", help="time a GPU's stages, tile sizes and blocks per SM")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for the JSON and the plot")
    shape = parser.add_argument_group("a shape of your own", "Several lengths make a ragged batch.")
    for name, default in SHAPE.items():
        nargs = "+" if name == "length" else None
        shape.add_argument(f"--{name.replace('_', '-')}", type=positive, nargs=nargs, help=f"default: {default}")


def run(arguments: argparse.Namespace) -> None:
    from xqa._bench.command import main  # here, so that the other commands do not pay for it

    main(arguments)
