"""The time of a transformers model's decode step, switched to xqa, over stock's.

python benchmarks/transformers_decode.py [--model NAME] [--context 4096] [--batch 1 8] [--dtype bfloat16] [--holes]

A step is the model's whole forward pass and the choice of the next token. Each cache is filled with the same random
keys and values instead of by a prefill, which does not change a step's work. The contenders take turns, a step at a
time and in a new order each time. A ratio is the median over the turns of that between two steps of one turn, so a
machine's slow spells cancel. With --holes each also takes steps under the mask of questions of unequal length on
one document, whose padding lies in mid-sequence.
"""

import argparse
import copy
import inspect
import random
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from xqa.integrations.transformers import XQACache, enable

WARM_UP = 2
QUESTION = 24  # tokens in the longest

Turn = dict[str, list[float]]  # each contender's step in seconds, and then that with holes


def caches(config: Any, capacity: int) -> dict[str, Any]:
    return {
        "stock": DynamicCache(config=config),
        "stock, StaticCache": StaticCache(config, capacity),
        "xqa": DynamicCache(config=config),
        "xqa, StaticCache": StaticCache(config, capacity),
        "xqa, paged": XQACache(config, capacity, block_size=64),
        "xqa, INT8": XQACache(config, capacity, dtype=torch.int8),
        "xqa, FP4": XQACache(config, capacity, dtype=torch.float4_e2m1fn_x2),
    }


def fill(model: Any, cache: Any, batch: int, context: int) -> None:
    config = model.config.get_text_config()
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    torch.manual_seed(0)
    k, v = torch.randn(2, batch, config.num_key_value_heads, context, dim, device=model.device).to(model.dtype)
    for layer in range(config.num_hidden_layers):
        cache.update(k, v, layer)


def time_step(model: Any, cache: Any, mask: torch.Tensor) -> float:
    mask = mask[:, : int(cache.get_seq_length()) + 1]
    tokens = torch.ones_like(mask[:, :1])
    # transformers renamed this argument after 5.17.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    start = time.perf_counter()
    model(tokens, attention_mask=mask, **{keyword: cache}).logits.argmax(dim=-1).tolist()  # waits for a GPU
    return time.perf_counter() - start


@torch.no_grad()
def measure(stock: Any, switched: Any, batch: int, args: argparse.Namespace) -> list[Turn]:
    """One round, which starts from fresh caches."""
    capacity = args.context + (WARM_UP + args.steps) * (2 if args.holes else 1)
    masks = torch.ones(2 if args.holes else 1, batch, capacity, dtype=torch.long, device=stock.device)
    for row in range(batch if args.holes else 0):
        masks[1, row, args.context - QUESTION :][: (row + 1) * QUESTION // (batch + 1)] = 0

    racing = caches(stock.config, capacity)
    for cache in racing.values():
        fill(stock, cache, batch, args.context)
    turns: list[Turn] = [{name: [] for name in racing} for _ in range(WARM_UP + args.steps)]
    for turn in turns:
        for name in random.sample(list(racing), len(racing)):
            model = switched if name.startswith("xqa") else stock
            turn[name] += [time_step(model, racing[name], mask) for mask in masks]
    return turns[WARM_UP:]


def figures_of(name: str, turn: Turn) -> list[float]:
    step, *with_holes = turn[name]
    return [step * 1e3, step / turn["stock"][0], step / turn["stock, StaticCache"][0], *(t / step for t in with_holes)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=1, help="repeats from the same context, for more turns")
    parser.add_argument("--holes", action="store_true")
    args = parser.parse_args(argv)
    if min(args.steps, args.rounds) < 1 or args.context < (QUESTION if args.holes else 1):
        parser.error(f"--steps, --rounds and --context must be positive, and --holes needs a context of {QUESTION}")

    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(args.device)
    switched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})  # the same weights
    enable(switched)
    print(f"{args.model}, {args.dtype}, {args.context} tokens, {args.device}, {torch.get_num_threads()} threads")
    titles = ["ms/step", "over stock", "over static", *(["holes over none"] if args.holes else [])]
    print(f"{'batch':>5}  {'':<20}" + "".join(f"{title:>17}" for title in titles))
    for batch in args.batch:
        turns = [turn for _ in range(args.rounds) for turn in measure(stock, switched, batch, args)]
        for name in turns[0]:
            step, *ratios = map(statistics.median, zip(*(figures_of(name, turn) for turn in turns), strict=True))
            print(f"{batch:>5}  {name:<20}{step:>17.1f}" + "".join(f"{ratio:>17.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
