"""Generates text with SmolLM2 on SDPA, then through xqa over each cache, and compares the tokens.

python examples/generate.py ["Your question"] [--tokens 48]

It needs transformers, and downloads 270 MB once. A CPU runs in fp32, where the tokens must be the same. A GPU runs in
bf16, where two correct kernels may round their way to different texts.
"""

import argparse
import inspect
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from xqa.integrations.transformers import XQACache, enable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa").to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(args.device)
    prompt_length = prompt["input_ids"].shape[1]
    # transformers renamed this argument after 5.17.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def answer(cache: XQACache | None) -> list[int]:
        tokens = model.generate(**prompt, **{keyword: cache}, max_new_tokens=args.tokens, do_sample=False)
        return tokens[0, prompt_length:].tolist()

    expected = answer(None)
    print(f"SDPA: {tokenizer.decode(expected, skip_special_tokens=True)}\n")

    print(enable(model))
    all_same = True
    for name, block_size in (("linear", None), ("paged", 16)):
        tokens = answer(XQACache(model.config, prompt_length + args.tokens, block_size=block_size))
        all_same &= tokens == expected
        print(f"\nxqa, {name} cache: {tokenizer.decode(tokens, skip_special_tokens=True)}")
        print("(the same tokens as SDPA)" if tokens == expected else "(not the same tokens as SDPA)")
    return 0 if all_same or dtype != torch.float32 else 1


if __name__ == "__main__":
    sys.exit(main())
