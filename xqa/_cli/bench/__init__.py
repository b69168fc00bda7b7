"""`xqa bench`: times xqa beside its peers and the hardware's floor. This file holds only the flags."""

import argparse
from pathlib import Path
from typing import Any

from xqa._cli.bench.workloads import CACHES, DEFAULT_CACHES, GROUPS, WORKLOADS

# The flags of a shape, with their defaults. A model's config stands in for the first set.
LAYER: dict[str, Any] = {"heads": 32, "kv_heads": 8, "head_dim": 128, "value_dim": None, "latent": False}
BATCH: dict[str, Any] = {"batch": 1, "length": [4096], "q_len": 1}
OPTIONS = {
    "window": "pass this window",
    "chunk": "pass this chunk, and time a window of its size too",
    "listed": "read so many tokens of each request, and time a dense call of as many too",
    "shared_prefix": "share so many tokens, and time the call that does not say so too",
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Times xqa beside its peers and the hardware's floor, and writes JSON and a plot."

    def add_names(flag: str, choices: list[str], default: str) -> None:
        text = f"any of {', '.join(choices)} (default: {default})"
        parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help=text)

    parser.add_argument("model", nargs="?", help="time its layers: a Hugging Face name, a config.json, or its folder")
    add_names("--workload", [*GROUPS, *WORKLOADS], "all")
    add_names("--cache", ["all", *CACHES], ", ".join(DEFAULT_CACHES))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: bf16; on a CPU, fp32 for `small`")
    parser.add_argument("--threads", type=positive, help="default: PyTorch's")
    parser.add_argument("--rounds", type=positive, default=21, help="samples of each contender (default: 21)")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--no-optional-peers", action="store_true", help="only PyTorch; FlashInfer compiles for minutes")
    peers.add_argument("--no-peers", action="store_true", help="only xqa")
    add_names("--kernel-type", ["auto", "ampere", "hopper"], "all that the GPU has")
    parser.add_argument("--sweep", action="store_true", help="time a GPU's kernel types with each of their tunings")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for the JSON and the plot")

    shape = parser.add_argument_group("a shape of your own", "Several lengths make a ragged batch.")
    for name, default in (LAYER | BATCH).items():
        flags = ["--dim"] * (name == "head_dim") + [f"--{name.replace('_', '-')}"]
        if name == "latent":
            shape.add_argument(*flags, action="store_const", const=True, help="values are the keys' leading channels")
        else:
            text = "default: --head-dim" if name == "value_dim" else f"default: {default}"
            count = "+" if name == "length" else None
            shape.add_argument(*flags, dest=name, type=positive, nargs=count, metavar="N", help=text)
    option = shape.add_mutually_exclusive_group()
    option.add_argument("--append", action="store_true", help="time append_kv of the --q-len new tokens")
    for name, text in OPTIONS.items():
        option.add_argument(f"--{name.replace('_', '-')}", type=positive, metavar="N", help=text)


def run(**options: Any) -> None:
    from xqa._cli.bench.command import main  # here, so that the other commands do not pay for it

    main(argparse.Namespace(**options))
