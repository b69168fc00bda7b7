"""Serves SmolLM2 with continuous batching: requests join and leave at any step, and share one pool of blocks.

python examples/serve.py ["A question" ...] [--tokens 32] [--blocks 24] [--model NAME]

Each step packs part of a new request's prompt and one token of each other request into a single forward pass. The
questions take turns under two system prompts, whose blocks the later ones reuse. When the pool is full the youngest
request gives up its blocks, and starts again later from those that are still remembered.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from itertools import chain, cycle
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import xqa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Name three fruits.", "What is the capital of France?", "Who wrote Hamlet?"]
SYSTEM_PROMPTS = [
    "You are a patient teacher of young children. Answer every question in one short and friendly sentence, use only "
    "simple words, and never make up a fact of which you are not sure.",
    "You are the editor of an encyclopedia. Answer every question in one exact and formal sentence, leave out "
    "greetings and opinions, and prefer the terms that an expert in the field would use.",
]
BLOCK_SIZE = 16
PROMPT_CHUNK = 64  # tokens of a prompt in one step


def windows_of(config: Any) -> list[int | None]:
    """For each layer."""
    window = getattr(config, "sliding_window", None)
    kinds = {"full_attention": None, "sliding_attention": window}
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(layer_types) - set(kinds):
        raise ValueError(f"this example serves only full and sliding attention, not {', '.join(others)}")
    return [kinds[layer_type] for layer_type in layer_types]


def paged_attention(module: Any, q: Any, k: Any, v: Any, mask: None, *, layers: Any, batch: Any, **others: Any) -> Any:
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    (pool, window), (table, seq_lens, cu_seqlens_q) = layers[module.layer_idx], batch
    kv = xqa.KVBlockArray(pool[0], pool[1], table, layout="NHD")
    options = dict[str, Any](scale=others.get("scaling"), softcap=others.get("softcap"), sinks=others.get("s_aux"))
    out = xqa.decode_attention(q, kv, seq_lens, k=k, v=v, cu_seqlens_q=cu_seqlens_q, window=window, **options)
    return out[None], None


AttentionInterface.register("paged_xqa", paged_attention)


@torch.no_grad()
def serve(
    model: Any, prompts: list[list[int]], new_tokens: int, pool_blocks: int, reused: dict[int, int] | None = None
) -> Iterator[tuple[int, list[int]]]:
    """Yields each request's number and answer as it ends. `reused` gets how many prompt tokens each was spared."""
    config, windows, reused = model.config, windows_of(model.config), {} if reused is None else reused
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = len(windows), 2, pool_blocks, BLOCK_SIZE, kv_heads, head_dim
    pool = torch.empty(shape, dtype=model.dtype, device=model.device)
    blocks = xqa.BlockManager(pool.flatten(0, 1), layout="NHD")
    eos = model.generation_config.eos_token_id
    texts, waiting = [list(prompt) for prompt in prompts], deque(range(len(prompts)))
    running: dict[int, int] = {}  # how many of its tokens each request has in the cache

    def fresh(request: int) -> range:
        return range(running.get(request, 0), len(texts[request]))[:PROMPT_CHUNK]

    while waiting or running:
        # One prompt at a time, so that the next finds its blocks.
        if waiting and all(len(fresh(request)) == 1 for request in running):
            needed = blocks.blocks_needed(waiting[0], len(fresh(waiting[0]))) + len(running)
            if not running or needed <= blocks.free_blocks:
                request = waiting.popleft()
                running[request] = blocks.reuse(request, texts[request])
                reused.setdefault(request, running[request])

        for request in list(running):
            while request in running:
                try:
                    blocks.allocate(request, len(fresh(request)))
                    break
                except xqa.OutOfBlocksError:
                    if len(running) == 1:
                        raise
                    youngest, _ = running.popitem()
                    blocks.free(youngest)
                    waiting.appendleft(youngest)

        spans = {request: fresh(request) for request in running}
        ids = [texts[request][position] for request, span in spans.items() for position in span]
        ends = torch.tensor([0, *map(len, spans.values())], device=model.device).cumsum(0)
        logits = model(
            torch.tensor([ids], device=model.device),
            position_ids=torch.tensor([[*chain(*spans.values())]], device=model.device),
            use_cache=False,
            logits_to_keep=ends[1:] - 1,
            layers=list(zip(pool, windows, strict=True)),
            batch=(blocks.block_table(running), blocks.seq_lens(running), ends),
        ).logits

        for (request, span), token in zip(spans.items(), logits[0].argmax(dim=1).tolist(), strict=True):
            running[request] = span.stop
            blocks.remember(request, texts[request][: span.stop])
            if all(windows):  # the layers share one table
                blocks.free_behind(request, config.sliding_window)
            if span.stop < len(texts[request]):
                continue
            texts[request].append(token)
            answer = texts[request][len(prompts[request]) :]
            if token in (eos if isinstance(eos, list) else [eos]) or len(answer) == new_tokens:
                del running[request]
                blocks.free(request)
                yield request, answer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=32, help="at most this many for each answer")
    parser.add_argument("--blocks", type=int, default=24, help=f"in the pool, of {BLOCK_SIZE} tokens each")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, attn_implementation="paged_xqa").to(
        args.device
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": question}]
        for system, question in zip(cycle(SYSTEM_PROMPTS), args.questions)
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    reused: dict[int, int] = {}
    for request, answer in serve(model, prompts, args.tokens, args.blocks, reused):
        print(f"{args.questions[request]} ({reused[request]} of {len(prompts[request])} prompt tokens reused)")
        print(f"  {tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
