"""The ramp: K = 0 and V[t] = t. Each output is then the mean of the tokens that its query sees, so length 5 gives 2."""

import math

import torch

import xqa

HEADS, KV_HEADS, DIM = 8, 2, 64


def zero_queries(*leading, heads=HEADS, dim=DIM, dtype=torch.float16, device="cpu"):
    return torch.zeros(*leading, heads, dim, dtype=dtype, device=device)


def ramp_cache(seq_lens, cache="paged", *, kv_heads=KV_HEADS, dim=DIM, dtype=torch.float16, device="cpu", **options):
    """NHD, with NaN past each length. Blocks have 16 slots; request `r` owns those of its row of the table."""
    batch, blocks = len(seq_lens), max(seq_lens) // 16 + 1
    token = torch.arange(blocks * 16.0)
    v = torch.where(token < torch.tensor(seq_lens)[:, None], token, math.nan)
    v = v[..., None, None].repeat(1, 1, kv_heads, dim)
    k, v = (v * 0).to(device, dtype), v.to(device, dtype)
    if cache == "linear":
        return xqa.KVLinearBuffer(k, v, layout="NHD", **options)
    table = torch.arange(batch * blocks, dtype=torch.int32, device=device).flip(0).view(batch, blocks)
    k, v = (x.view(-1, 16, kv_heads, dim).flip(0) for x in (k, v))
    return xqa.KVBlockArray(k, v, table, layout="NHD", **options)


def mean(*runs):
    tokens = [token for run in runs for token in run]
    return sum(tokens) / len(tokens)


def assert_means(out, means):
    """One value for each token, in every head and channel, to within the rounding of its dtype. NaN expects NaN."""
    out = torch.as_tensor(out).flatten(0, -3).cpu()
    want = torch.tensor(means, dtype=torch.float64).view(-1, 1, 1).expand(len(means), *out.shape[1:])
    rtol = max(torch.finfo(out.dtype).eps, 1e-6)
    torch.testing.assert_close(out.double(), want, rtol=rtol, atol=0, equal_nan=True)
