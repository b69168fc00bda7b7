"""What masks and scores cost on a simulated H100. As a script it prints their table in docs/gpu-kernels.md."""

import functools

import pytest
import torch
from counting import LLAMA, count
from support.formats import FP8_PER_TOKEN

import xqa

H100 = ("ampere", "sm_90")
LLAMA_8B = {"seq_lens": [4096] * 16, **LLAMA}
DRAFTS = {"seq_lens": [4096] * 8, "q_lens": [4] * 8, **LLAMA}
TOKEN_BYTES = 8 * 2 * 128 * 2


def indexer(batch, length, heads=64, queries=1):
    call = {"seq_lens": [length] * batch, "q_lens": [queries] * batch, "heads": heads, "form": FP8_PER_TOKEN}
    weights = torch.ones(batch * queries, heads)
    return {**call, "v_dim": 128, "distinct": True, "function": xqa.index_scores, "head_weights": weights}


def showing(run, length, dtype=torch.bool):
    mask = torch.isin(torch.arange(length), torch.tensor(run))[None, None]
    return mask if dtype == torch.bool else mask.log().to(dtype)


def scoring(call):
    tokens = sum(call.get("q_lens") or [1] * len(call["seq_lens"]))
    return {**call, "function": xqa.attention_scores, "lse": torch.zeros(tokens, 32)}


def calls():
    """For each name: a call, the call that it is held against, and the most bytes and instructions over that one's."""
    torch.manual_seed(0)
    bias, two_k = torch.randn(16, 32, 4096), {**LLAMA_8B, "seq_lens": [2048] * 16}
    static = {**LLAMA_8B, "seq_lens": [32768] * 16, "mask": showing(range(2048), 32768)}
    return {
        "bool": ({**LLAMA_8B, "mask": bias[:, :1] > -1}, "llama-8b", 1.1, 1.1),
        "bias": ({**LLAMA_8B, "mask": bias}, "llama-8b", 1.2, 1.2),
        "bf16 bias": ({**LLAMA_8B, "mask": bias.bfloat16()}, "llama-8b", 1.2, 1.2),
        "2k of 32k": (static, "2k", 1.3, 1.3),
        "attention_scores": (scoring(LLAMA_8B), "llama-8b", 0.7, 0.75),
        "attention_scores of drafts": (scoring(DRAFTS), "drafts", 0.7, 0.7),
    }, {"llama-8b": LLAMA_8B, "2k": two_k, "drafts": DRAFTS}


CALLS, BASELINES = calls()


@functools.cache
def baseline(name):
    return count(H100, BASELINES[name])[0]


def costs(name):
    """Bytes read and written, instructions, and the busiest block's bytes, each over the baseline's."""
    call, other, *_ = CALLS[name]

    def measures(counts):
        traffic = counts.total("global_read_bytes") + counts.total("global_write_bytes")
        return traffic, counts.instructions, max(counts.attention["block_read_bytes"])

    return [a / b for a, b in zip(measures(*count(H100, call)), measures(baseline(other)), strict=True)]


@pytest.mark.parametrize("name", CALLS)
def test_cost_over_the_plain_call(name):
    (traffic, instructions, busiest), (most_bytes, most_instructions) = costs(name), CALLS[name][2:]
    assert max(traffic, busiest) <= most_bytes
    assert instructions <= most_instructions


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
def test_exactly_the_tiles_that_show_a_token_are_copied(dtype):
    """Wherever in memory the mask's row begins, and with gaps between its entries."""
    length, tiles = 1000, [0, 7, 8, 30, 61]
    mask = showing([15, 7 * 16, 8 * 16 + 15, 30 * 16 + 9, 61 * 16], length, dtype)
    views = [
        torch.cat([mask.roll(-15)[..., :1].repeat(1, 1, skew), mask], dim=-1)[..., skew:] for skew in (0, 1, 3, 15)
    ]
    views.append(mask.repeat_interleave(2, dim=-1)[..., ::2])
    for counts in count(H100, *({"seq_lens": [length], **LLAMA, "mask": view} for view in views)):
        assert sum(counts.attention["block_copied_bytes"]) == 16 * len(tiles) * TOKEN_BYTES


def test_an_indexer_reads_its_keys_once_for_64_rows_on_the_whole_gpu():
    """Each block also reads the queries, but finds them in L2."""
    for counts in count(H100, indexer(1, 1 << 17), indexer(1, 1 << 15, heads=32, queries=2)):
        assert sum(counts.attention["block_copied_bytes"]) == counts.kv_bytes
        assert counts.dram_bytes_per_kv_byte <= 1.1
        assert counts.blocks_at_work >= 120


def main():
    for name in CALLS:
        traffic, instructions, busiest = costs(name)
        print(f"{name}: {traffic:.3f} x the bytes, {instructions:.3f} x the instructions, busiest {busiest:.3f} x")
    for batch in 1, 4:
        (counts,) = count(H100, indexer(batch, 1 << 17))
        read, missed = counts.bytes_read_per_kv_byte, counts.dram_bytes_per_kv_byte
        print(f"indexer, {batch} x 128k: {read:.3f} x read, {missed:.3f} from DRAM; {counts.blocks_at_work} blocks")


if __name__ == "__main__":
    main()
