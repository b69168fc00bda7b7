"""The bytes that a layer's step with a budget of an eighth moves on a simulated H100. As a script it prints them.

The simulator counts xqa's kernels. Torch's own operators run on the host, so theirs are arithmetic: each reads every
operand once and writes its result once, but for `topk`.
"""

import torch
from counting import LLAMA, count
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xqa

H100 = ("ampere", "sm_90")
TOPK_PASSES = 5  # allows for a radix select that reads float32 once for each byte, and once more to gather


def summaries_of(length):
    one_head = xqa.summarize_keys(torch.randn(1, 1, length, 128), length // 8)
    return xqa.KeySummaries(*(part.repeat_interleave(LLAMA["kv_heads"], 1) for part in one_head[:4]), one_head.budget)


def budgeted_attention(q, kv, seq_lens, impl):
    length = int(seq_lens)
    listed = xqa.choose_tokens(q, summaries_of(length), seq_lens, impl=impl)
    return xqa.decode_attention(q, kv, seq_lens, token_indices=listed, impl=impl)


class TorchBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and not func.is_view and "empty" not in func.__name__:
            read, written = (sum(x.nbytes for x in tree_leaves(each) if torch.is_tensor(x)) for each in (args, result))
            self.total += read * (TOPK_PASSES if "topk" in func.__name__ else 1) + written
        return result


def shares(length):
    """What each launch, and then torch, reads and writes, over the keys and values that a dense step must read."""
    (counts,) = count(H100, {"seq_lens": [length], "layout": "HND", "function": budgeted_attention, **LLAMA})
    parts = [(each["kernel"], each["global_read_bytes"] + each["global_write_bytes"]) for each in counts.launches]
    q, summaries = torch.randn(1, LLAMA["heads"], 128, dtype=torch.bfloat16), summaries_of(length)
    with TorchBytes() as operators:
        xqa.choose_tokens(q, summaries, torch.tensor([length], dtype=torch.int32))
    return [(name, moved / counts.kv_bytes) for name, moved in [*parts, ("torch, by arithmetic", operators.total)]]


def test_a_step_moves_a_quarter_of_the_bytes():
    listed_and_summaries = 1 / 8 + 1 / 12
    assert listed_and_summaries < sum(share for _, share in shares(32768)) <= 0.25


def main():
    for length in 32768, 131072:
        parts = shares(length)
        print(f"{length} tokens: {sum(share for _, share in parts):.3f} x the bytes")
        for name, share in parts:
            print(f"  {share:.4f} {name}")


if __name__ == "__main__":
    main()
