"""The time of an XQACache's beam reorder, and of a step with and without a budget of an eighth.

python benchmarks/transformers_cache_costs.py [--layer 32768 131072] [--whole 8192 16384 32768] [--model NAME]

A layer has 32 query heads and 8 KV heads of dim 128 in bf16, and its step appends, chooses and attends. A whole step
is the model's forward pass in fp32. The states are random, the contenders take turns, and the median counts.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from xqa.integrations.transformers import XQACache, enable
from xqa.integrations.transformers._lazy import attend


def race(contenders: list[Callable[[], Any]], turns: int) -> list[float]:
    """Milliseconds, without the first turn."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + turns):
        for contender, taken in zip(contenders, seconds, strict=True):
            start = time.perf_counter()
            contender()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken[1:]) for taken in seconds]


def filled(config: Any, states: torch.Tensor, **options: Any) -> XQACache:
    cache = XQACache(config, **options)
    for layer in range(config.num_hidden_layers):
        cache.update(states, states, layer)
    return cache


def compare_budget(name: str, config: Any, states: torch.Tensor, step: Callable[[XQACache], Any], turns: int) -> None:
    tokens = states.shape[2]
    caches = [filled(config, states, budget=budget) for budget in (None, tokens // 8)]
    exact, budgeted = race([partial(step, cache) for cache in caches], turns)
    print(f"{name}, {tokens} tokens: {exact:.2f} ms, and {budgeted:.2f} with the budget ({exact / budgeted:.2f}x)")


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", type=int, nargs="*", default=[32768, 131072])
    parser.add_argument("--whole", type=int, nargs="*", default=[8192, 16384, 32768])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    random = partial(torch.randn, dtype=torch.bfloat16, device=args.device)
    config, parents = LlamaConfig(num_hidden_layers=1), torch.tensor([1, 1, 0, 3], device=args.device)
    for name, size in ("linear", None), ("paged", 16):
        caches = [filled(config, random(4, 8, 100, 128), capacity=slots, block_size=size) for slots in (128, 32768)]
        small, large = race([partial(cache.reorder_cache, parents) for cache in caches], args.turns)
        print(f"{name} reorder of 4 x 100 tokens: {small:.2f} ms at a capacity of 128, and {large:.2f} at 32,768")

    def layer_step(cache: XQACache) -> Any:
        return attend(q, *cache.update(new, new, 0))

    q, new = random(1, 1, 32, 128), random(1, 8, 1, 128)
    for tokens in args.layer:
        compare_budget("layer", config, random(1, 8, tokens, 128), layer_step, args.turns)

    def whole_step(cache: XQACache) -> Any:
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # to 5.17
        return model(parents[None, :1], **{keyword: cache})

    if args.whole:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
        enable(model)
    for tokens in args.whole:
        states = random(1, model.config.num_key_value_heads, tokens, model.config.head_dim).float()
        compare_budget("whole step", model.config, states, whole_step, args.turns)


if __name__ == "__main__":
    main()
