"""Tokens per second of a transformers model's decode steps, stock against xqa.

python benchmarks/transformers_decode.py [--model NAME] [--context 4096] [--batch 1 8] [--dtype bfloat16]

A step is the model's whole forward pass and the choice of the next token. Each cache is filled with the same random
keys and values instead of by a prefill, which does not change a step's work. The contenders take turns, a few steps
at a time, and the median step counts.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from xqa.integrations.transformers import XQACache, disable, enable

STEPS_PER_TURN = 4


@dataclass
class Contender:
    name: str
    switch: Callable[[Any], Any]
    cache: Any
    seconds: list[float] = field(default_factory=list)


def contenders(config: Any, capacity: int, dtype: torch.dtype) -> list[Contender]:
    racing = [
        Contender("stock", disable, DynamicCache(config=config)),
        Contender("stock, StaticCache", disable, StaticCache(config, capacity)),
        Contender("xqa", enable, XQACache(config)),  # the cache layers that `enable` alone gives `generate`
        Contender("xqa, paged", enable, XQACache(config, capacity, block_size=64)),
    ]
    if dtype != torch.float32:
        racing.append(Contender("xqa, INT8", enable, XQACache(config, capacity, dtype=torch.int8)))
    return racing


def fill(model: Any, caches: list[Any], batch: int, context: int) -> None:
    config = model.config.get_text_config()
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    k, v = torch.randn(2, batch, config.num_key_value_heads, context, dim, device=model.device).to(model.dtype)
    for cache in caches:
        for layer in range(config.num_hidden_layers):
            cache.update(k, v, layer)


def time_steps(model: Any, cache: Any, batch: int, steps: int) -> list[float]:
    tokens = torch.ones(batch, 1, dtype=torch.long, device=model.device)
    # transformers renamed this argument after 5.17.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        tokens = model(tokens, **{keyword: cache}).logits.argmax(dim=-1)
        tokens.tolist()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return seconds


@torch.no_grad()
def measure(model: Any, batch: int, context: int, turns: int) -> dict[str, float]:
    """The median step of each contender, in seconds."""
    racing = contenders(model.config, context + turns * STEPS_PER_TURN, model.dtype)
    fill(model, [contender.cache for contender in racing], batch, context)
    for _ in range(turns):
        for contender in racing:
            contender.switch(model)
            contender.seconds += time_steps(model, contender.cache, batch, STEPS_PER_TURN)[1:]  # the first warms up
    return {contender.name: statistics.median(contender.seconds) for contender in racing}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(args.device)
    print(f"{args.model}, {args.dtype}, {args.context} tokens, {args.device}, {torch.get_num_threads()} threads")
    print(f"{'batch':>5}  {'':<20}{'ms/step':>9}{'tokens/s':>10}{'vs stock':>10}")
    for batch in args.batch:
        steps = measure(model, batch, args.context, args.turns)
        for name, step in steps.items():
            print(f"{batch:>5}  {name:<20}{step * 1e3:>9.1f}{batch / step:>10.1f}{steps['stock'] / step:>9.2f}x")


if __name__ == "__main__":
    main()
