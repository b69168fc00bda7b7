"""Masks on each path of the CPU implementation: the tiles that it skips, and the ends that it trims."""

import math
import random

import pytest
import torch
from support import ANYTHING, Problem, assert_rows_close, draw_spec
from support.cpus import beside_a_guard_page

import xqa


def draw_mask(problem, seed):
    """Random entries, with runs of tokens that are all hidden and all shown, in any strides and broadcast."""
    rng, length = random.Random(seed), max(problem.spec.seq_lens) + 1
    shape = [rng.choice([1, size]) for size in problem.q.shape[:-1]]
    dtype = rng.choice([torch.bool, torch.bool, torch.float32, problem.q.dtype])
    mask = torch.randn(*shape, length).masked_fill_(torch.rand(*shape, length) < 0.3, -math.inf)
    for value in (0, -math.inf, 0, -math.inf):
        first = rng.choice([0, rng.randrange(length)])
        mask[..., first : first + rng.choice([5, 70, 140])] = value
    mask = mask > -math.inf if dtype == torch.bool else mask.to(dtype)
    return mask.mT.contiguous().mT if seed % 3 == 0 else mask


@pytest.mark.parametrize("seed", range(6000, 6060))
def test_a_mask_beside_any_options(isa, seed):
    problem = Problem(draw_spec(seed, **{**ANYTHING, "fp8_out": False}, append=False, rope=None))
    problem.options["mask"] = draw_mask(problem, seed)
    want, want_lse = (x.clone() for x in problem.run("torch"))
    out, lse = problem.run("cpu")
    assert_rows_close(out, want.double(), floor=want.double().norm(dim=-1).max())
    torch.testing.assert_close(lse, want_lse, atol=5e-2 if out.dtype == torch.bfloat16 else 1e-3, rtol=1e-5)


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16], ids=str)
def test_tiles_that_the_mask_hides_are_not_read(isa, dtype, heads):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 8, 64).bfloat16(), torch.randn(2, 1, 4000, 2, 64).bfloat16()
    shown = torch.zeros(4000, dtype=torch.bool)
    shown[1024:1100] = shown[3000:3008] = True
    mask = (shown if dtype == torch.bool else torch.where(shown, 0, -math.inf).to(dtype)).repeat(1, heads, 1)
    want = xqa.decode_attention(q, xqa.KVLinearBuffer(k[:, shown], v[:, shown], layout="NHD"), torch.tensor([84]))
    for hidden in (slice(0, 1024), slice(1152, 2944), slice(3008, None)):
        v[:, hidden] = math.nan
    for at_end in (False, True):
        kv, guarded = xqa.KVLinearBuffer(k, v, layout="NHD"), beside_a_guard_page(mask, at_end)
        assert_rows_close(xqa.decode_attention(q, kv, torch.tensor([4000]), mask=guarded, impl="cpu"), want.double())


@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
def test_a_very_low_bias_is_finite(isa, low):
    """Beside it a logit is lost in the rounding, so a row that has it everywhere takes the mean of the values."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 3, 4, 64), torch.randn(2, 1, 5000, 1, 64)
    mask = torch.full((1, 3, 1, 5000), low)
    mask[0, 0, 0, 4000], mask[0, 2, 0, 7] = 0, 0
    want = torch.stack([v[0, 4000], v[0].double().mean(0), v[0, 7]]).expand(1, 3, 4, 64)
    kv, lens = xqa.KVLinearBuffer(k, v, layout="NHD"), torch.tensor([5000])
    assert_rows_close(xqa.decode_attention(q, kv, lens, mask=mask, causal=False, impl="cpu"), want)
    for row in range(3):
        out = xqa.decode_attention(q[:, row], kv, lens, mask=mask[:, row], impl="cpu")
        assert_rows_close(out, want[:, row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_lowest_bias_hides_only_beside_a_higher_one_that_is_seen(isa, dtype):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 4, 64).to(dtype), torch.randn(2, 1, 1000, 1, 64).to(dtype)
    mask = torch.full((1, 1, 1000), torch.finfo(dtype).min, dtype=dtype)
    mask[..., 100] = 0
    kv, lens = xqa.KVLinearBuffer(k, v, layout="NHD"), torch.tensor([1000])
    out = xqa.decode_attention(q, kv, lens, mask=mask, window=500, impl="cpu")
    assert_rows_close(out, v[:, 500:].double().mean(1).expand(1, 4, 64))
    v[:, 200:] = math.nan
    assert_rows_close(xqa.decode_attention(q, kv, lens, mask=mask, impl="cpu"), v[:, 100].double().expand(1, 4, 64))
