"""A model's perplexity on each type of XQACache.

python benchmarks/transformers_perplexity.py [--model NAME] [--text FILE] [--tokens 2048] [--passages 2]

Each passage starts a new cache with a prompt of 64 tokens. The rest is fed 32 tokens at a time, and scored: each of
those reads every key and value from the cache, its own too. The default text is the chapter on compound statements
of Python's language reference, as the running interpreter ships it.
"""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from xqa.integrations.transformers import XQACache, enable

PROMPT, STEP = 64, 32
DTYPES = [None, torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2]


@torch.no_grad()
def log_probabilities(model: Any, passage: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """`[scored tokens, vocabulary]`."""
    # transformers renamed this argument after 5.17.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {keyword: XQACache(model.config, len(passage), dtype=dtype)}
    model(passage[None, :PROMPT], **cache)
    steps = passage[None, PROMPT:-1].split(STEP, dim=1)
    return torch.cat([model(step, **cache).logits[0].float().log_softmax(dim=1) for step in steps])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048, help="in each passage")
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    text = args.text.read_text(encoding="utf-8") if args.text else topics["compound"]
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if args.tokens < PROMPT + 2 or len(ids) < args.passages * args.tokens:
        parser.error(f"a passage takes at least {PROMPT + 2} tokens, and the text has {len(ids)} for all of them")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    enable(model)

    scores: dict[torch.dtype | None, list[torch.Tensor]] = {dtype: [] for dtype in DTYPES}
    for passage in ids.to(args.device).split(args.tokens)[: args.passages]:
        full = log_probabilities(model, passage, None)
        for dtype in DTYPES:
            narrow = full if dtype is None else log_probabilities(model, passage, dtype)
            loss = -narrow.gather(1, passage[PROMPT + 1 :, None])[:, 0]
            divergence = (full.exp() * (full - narrow)).sum(dim=1)
            scores[dtype].append(torch.stack([loss, divergence, narrow.argmax(dim=1) == full.argmax(dim=1)]))

    print(f"{'cache':<24}{'perplexity':>11}{'mean KL':>9}{'worst KL':>10}{'same top token':>16}")
    for dtype, parts in scores.items():
        loss, divergence, same = torch.cat(parts, dim=1)
        row = f"{loss.mean().exp():>11.3f}{divergence.mean():>9.4f}{divergence.max():>10.3f}{same.mean():>16.1%}"
        print(f"{dtype or model.dtype!s:<24}{row}")


if __name__ == "__main__":
    main()
