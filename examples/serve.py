"""Serves SmolLM2 with continuous batching: requests join and leave at any step, and share one pool of blocks.

python examples/serve.py ["A question" ...] [--tokens 32] [--blocks 16]

Each step packs the prompts of new requests and one token of each running request into a single forward pass. When the
pool is full the youngest request gives up its blocks, and starts again later from the tokens that it has.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import xqa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Name three fruits.", "What is the capital of France?", "Who wrote Hamlet?"]
BLOCK_SIZE = 16


def paged_attention(module: Any, q: Any, k: Any, v: Any, mask: None, *, pool: Any, batch: Any, **others: Any) -> Any:
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    table, seq_lens, cu_seqlens_q = batch
    kv = xqa.KVBlockArray(*pool[module.layer_idx], table, layout="NHD")
    return xqa.decode_attention(q, kv, seq_lens, k=k, v=v, cu_seqlens_q=cu_seqlens_q)[None], None


AttentionInterface.register("paged_xqa", paged_attention)


@torch.no_grad()
def serve(model: Any, prompts: list[list[int]], new_tokens: int, pool_blocks: int) -> Iterator[tuple[int, list[int]]]:
    """Yields each request's number and answer as it ends."""
    config = model.config
    shape = config.num_hidden_layers, 2, pool_blocks, BLOCK_SIZE, config.num_key_value_heads, config.head_dim
    pool = torch.empty(shape, dtype=model.dtype, device=model.device)
    blocks = xqa.BlockManager(pool.flatten(0, 1), layout="NHD")
    texts, waiting = [list(prompt) for prompt in prompts], deque(range(len(prompts)))
    running: dict[int, int] = {}  # how many of its tokens each request has in the cache

    while waiting or running:
        while waiting and (not running or len(texts[waiting[0]]) < (blocks.free_blocks - len(running)) * BLOCK_SIZE):
            request = waiting.popleft()
            blocks.allocate(request, len(texts[request]))
            running[request] = 0

        fresh = [range(cached, len(texts[request])) for request, cached in running.items()]
        ids = [texts[request][position] for request, span in zip(running, fresh, strict=True) for position in span]
        ends = torch.tensor([0, *map(len, fresh)], device=model.device).cumsum(0)
        logits = model(
            torch.tensor([ids], device=model.device),
            position_ids=torch.tensor([[position for span in fresh for position in span]], device=model.device),
            use_cache=False,
            logits_to_keep=ends[1:] - 1,
            pool=pool,
            batch=(blocks.block_table(running), blocks.seq_lens(running), ends),
        ).logits

        for request, token in zip(list(running), logits[0].argmax(dim=1).tolist(), strict=True):
            running[request] = len(texts[request])
            texts[request].append(token)
            answer = texts[request][len(prompts[request]) :]
            if token == config.eos_token_id or len(answer) == new_tokens:
                del running[request]
                blocks.free(request)
                yield request, answer

        for request in list(running):
            while request in running:
                try:
                    blocks.allocate(request, 1)
                    break
                except xqa.OutOfBlocksError:
                    youngest, _ = running.popitem()
                    blocks.free(youngest)
                    waiting.appendleft(youngest)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=32, help="at most this many for each answer")
    parser.add_argument("--blocks", type=int, default=16, help=f"in the pool, of {BLOCK_SIZE} tokens each")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="paged_xqa").to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in args.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for request, answer in serve(model, prompts, args.tokens, args.blocks):
        print(f"{args.questions[request]}\n  {tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
