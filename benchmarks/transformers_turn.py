"""Seconds for a whole chat turn of a transformers model, stock against xqa.

python benchmarks/transformers_turn.py [--model NAME] [--prompt 4096] [--new 128] [--dtype bfloat16] [--drafts 0]

A turn is one call of `generate`, from a prompt of random tokens to the last new one. With --drafts it is assisted
decoding: a one-layer random assistant proposes that many tokens, so nearly every step ends by cropping the cache.
The contenders take turns, and the median turn counts.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from xqa.integrations.transformers import disable, enable

CONTENDERS = {"stock": disable, "xqa": enable}


class Clock(BaseStreamer):
    """`generate` hands it the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def assistant_for(model: Any, drafts: int) -> Any:
    config = copy.deepcopy(model.config)
    config.update({"num_hidden_layers": 1, "intermediate_size": 8})
    assistant = AutoModelForCausalLM.from_config(config).to(model.device).eval()
    assistant.generation_config.update(
        num_assistant_tokens=drafts, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
    )
    return assistant


def time_turn(model: Any, prompt: torch.Tensor, new: int, assistant: Any) -> tuple[float, float, float]:
    """Seconds to the first token, from there to the last, and for both."""
    clock = Clock()
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, **lengths, do_sample=False, assistant_model=assistant, streamer=clock)
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    return first - start, last - first, last - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--drafts", type=int, default=0)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).to(args.device)
    assistant = assistant_for(model, args.drafts) if args.drafts else None
    prompt = torch.randint(model.config.get_text_config().vocab_size, (1, args.prompt), device=args.device)
    turns: dict[str, list[tuple[float, ...]]] = {name: [] for name in CONTENDERS}
    for _ in range(args.turns):
        for name, switch in CONTENDERS.items():
            switch(model)
            time_turn(model, prompt[:, :80], 2, assistant)  # warms up
            turns[name].append(time_turn(model, prompt, args.new, assistant))

    threads = torch.get_num_threads()
    print(f"{args.model}, {args.dtype}, {args.prompt} + {args.new} tokens, {args.device}, {threads} threads")
    print(f"{'seconds':<8}{'prefill':>9}{'decode':>9}{'turn':>9}")
    medians = {name: list(map(statistics.median, zip(*times, strict=True))) for name, times in turns.items()}
    for name, seconds in medians.items():
        print(f"{name:<8}" + "".join(f"{each:>9.2f}" for each in seconds))
    print(f"{'speed-up':<8}" + "".join(f"{stock / ours:>8.2f}x" for stock, ours in zip(*medians.values(), strict=True)))


if __name__ == "__main__":
    main()
