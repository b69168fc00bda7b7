"""Shapes that reach each branch of the CUDA kernels' schedule, pipelines and epilogue. They hold for any `--impl`."""

import pytest
import torch
from support import FP8, Problem, assert_means, ramp_cache, zero_queries

import xqa

HALF = torch.float16
LATENT = {"kv_heads": 1, "dim": 576, "v_dim": 512, "values_in_keys": True}

CASES = {
    "a unit in more parts than the merge has in flight": {"seq_lens": (9000,), "heads": 2, "kv_heads": 1},
    "blocks that end one unit and begin another": {"seq_lens": (700, 1, 0, 530, 16, 900)},
    "more requests than a block has threads": {"seq_lens": (3, 0, 18) * 100 + (600,), "heads": 1, "kv_heads": 1},
    "requests without queries between the others": {"seq_lens": (600, 9, 9, 9, 700), "q_lens": (1, 0, 0, 0, 2)},
    "a split between the sink tokens and the window": {"seq_lens": (2000,), "window": 300, "sink_tokens": 500},
    "blocks that cut across tiles": {"seq_lens": (900, 41), "block_size": 24},
    "a cyclic buffer that wraps inside a split": {"seq_lens": (1700,), "cache": "cyclic", "window": 900},
    "more rows of the widest separate values than a small shared memory holds": {
        **{**LATENT, "values_in_keys": False, "heads": 64, "seq_lens": (90, 300), "q_lens": (1, 2)}
    },
    "fixed cuts": {"seq_lens": (1100, 20, 1600), "q_lens": (1, 3, 3), "batch_invariant": True},
    "more tiles than one look at the table finds": {
        **{"seq_lens": (2300,), "q_lens": 9, "heads": 1, "kv_heads": 1, "batch_invariant": True}
    },
    "64 rows, split": {"seq_lens": (2100, 70), "q_lens": 8, "heads": 8, "kv_heads": 1, "dim": 128},
    "64 rows with a window": {"seq_lens": (500,), "q_lens": 13, "dim": 128, "window": 90, "sink_tokens": 3},
    "a prefill beside decodes": {"seq_lens": (300, 150, 40), "q_lens": (1, 70, 1), "dim": 128},
    "a tree of 64 rows": {"seq_lens": (150, 16), "q_lens": 16, "dtype": HALF, "draft_mask": "any", "window": 40},
    "wide rows in many parts": {"seq_lens": (2700,), "heads": 16, "kv_heads": 1, "dim": 256, "sinks": True},
    "rows that leave in several rounds": {"seq_lens": (90,), "heads": 30, **LATENT},
    "long units that stay whole, on a grid of just so many blocks": {
        "seq_lens": (300,),
        "q_lens": 9,
        "batch_invariant": True,
    },
    "rounds of padding around the work": {"seq_lens": (0,) * 70 + (400, 33) + (0,) * 70 + (90,) + (0,) * 40},
    "more rounds than a warp has lanes": {"seq_lens": (0, 0, 0, 0, 2) * 220 + (300,), "heads": 1, "kv_heads": 1},
    "a prefill whose units are cut": {"seq_lens": (700,), "q_lens": 300, "heads": 1, "kv_heads": 1},
    "drafts beside a chunk": {"seq_lens": (300, 150, 40, 99), "q_lens": (3, 3, 40, 3), "dim": 128, "padding_tokens": 2},
    "64 latent rows, split": {"seq_lens": (37, 600), "heads": 128, **LATENT},
    "three siblings, the last of them short": {"seq_lens": (400, 0, 90), "q_lens": 5, "heads": 64, "kv_heads": 2},
    "sets of siblings in a prefill": {"seq_lens": (500, 70), "q_lens": (3, 1), "heads": 128, "kv_heads": 1},
    "siblings with fixed cuts": {"seq_lens": (40, 1100), "heads": 96, "kv_heads": 1, "batch_invariant": True},
    "siblings with lists": {"seq_lens": (300, 50), "q_lens": 2, "heads": 96, "kv_heads": 1, "listed": 200},
    "fixed cuts, in waves on few SMs": {
        **{"seq_lens": (1100,) + (0,) * 70 + (30, 2600, 0, 1100), "heads": 64, "kv_heads": 1, "dim": 128},
        "batch_invariant": True,
    },
    "64 rows into an 8-bit output": {"seq_lens": (90, 20), "q_lens": 16, "fp8_out": True, "out_scale": "float"},
    "64 latent rows with sinks and scales": {
        **{"seq_lens": (40, 3), "heads": 60, "sinks": True, "kv_scales": "per_head", "fused": True, **LATENT}
    },
    "256 packed requests": {"seq_lens": (20, 0, 3, 40) * 64, "q_lens": (1, 0, 2, 1) * 64, "append": True},
    "latent rows that do not fill their tile": {"seq_lens": (300, 50), "q_lens": (1, 3), "heads": 16, **LATENT},
    "32 latent rows with a window": {"seq_lens": (400,), "heads": 32, "dtype": HALF, "window": 200, **LATENT},
    "64 latent rows over 8 bits": {"seq_lens": (200,), "heads": 64, "kv_dtype": FP8, **LATENT},
    "more query channels than 32 rows have registers for": {"seq_lens": (70,), "heads": 64, "qv": True, **LATENT},
    "a slice past the last channel": {"seq_lens": (100,), "dim": 328, "v_dim": 264},
    "an 8-bit cache, split": {"seq_lens": (2500,), "kv_heads": 1, "dim": 128, "kv_dtype": FP8},
}


@pytest.mark.parametrize("case", CASES)
def test_shape(target, case):
    Problem(device=target.device, **CASES[case]).check(target.impl)


def test_logits_that_keep_rising_are_rescaled(target):
    """Every tile's logits pass the last one's by more than the softmax lets its reference lag."""
    length = 600
    kv = ramp_cache([length], "linear", device=target.device)
    kv = xqa.KVLinearBuffer(kv.v, kv.v, layout="NHD")
    out = target.decode(zero_queries(1) + 1, kv, [length], scale=1 / 64)
    tokens = torch.arange(length, dtype=torch.float64)
    assert_means(out, [float(tokens.softmax(0) @ tokens)])


def test_many_faint_tokens_count_beside_a_bright_one(target):
    """Each of them has a weight of 2^-26, which float16 rounds to zero."""
    length, faint = 4096, 2.0**-26
    k = torch.zeros(1, length, 2, 64, dtype=HALF)
    v = torch.full_like(k, 1024)
    k[:, ::16, :, 0], v[:, ::16] = 26, 0
    kv = xqa.KVLinearBuffer(target.put(k), target.put(v), layout="NHD")
    q = zero_queries(1)
    q[..., 0] = 1
    out = target.decode(q, kv, [length], scale=torch.log(torch.tensor(2.0)).item())
    assert_means(out, [1024 * 15 * faint / (1 + 15 * faint)])


@pytest.mark.parametrize("magnitude", [2.0**-100, 2.0**100])
def test_bfloat16_queries_keep_their_range_over_an_8_bit_cache(target, magnitude):
    problem = Problem(seq_lens=(70,), dim=128, kv_dtype=FP8, device=target.device)
    usual = target.decode(problem.q, problem.kv, problem.seq_lens, scale=0.125)
    scaled = target.decode(problem.q * magnitude, problem.kv, problem.seq_lens, scale=0.125 / magnitude)
    assert torch.equal(scaled, usual)


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_every_8_bit_code_is_read_exactly(target, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0).to(dtype).view(4, 1, 1, 64)
    kv = xqa.KVLinearBuffer(target.put(codes), target.put(codes.clone()), layout="NHD")
    q = torch.eye(64, dtype=HALF).view(1, 64, 64).expand(4, -1, -1)
    out, lse = target.decode(q, kv, [1] * 4, scale=1.0, return_lse=True)
    assert torch.equal(out.cpu().float(), codes.float().view(4, 1, 64).expand(-1, 64, -1))
    torch.testing.assert_close(lse.cpu(), codes.float().view(4, 64), rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("side", ["k", "v"])
def test_a_stored_fp8_nan_shows_in_its_own_head_alone(target, side, code):
    cache = {name: torch.full((1, 40, 2, 64), 448.0).to(FP8) for name in "kv"}
    cache[side].view(torch.uint8)[0, 21, 1, 37] = code
    kv = xqa.KVLinearBuffer(target.put(cache["k"]), target.put(cache["v"]), layout="NHD")
    out = target.decode(torch.zeros(1, 2, 64, dtype=HALF), kv, [40]).cpu()
    assert (out[0, 0] == 448).all() and out[0, 1, 37].isnan()
