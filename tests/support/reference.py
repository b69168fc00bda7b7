"""The meaning of each option in float64, for one request. It shares no code with the product."""

import math

import torch


def positions(length, mask):
    """Of the queries and of the request's tokens. `mask` is the square draft mask."""
    count = len(mask)
    of_queries = length - count + torch.tensor([int(mask[i, :i].sum()) for i in range(count)], dtype=torch.long)
    stored = min(count, length)
    return of_queries, torch.cat([torch.arange(length - stored), of_queries[count - stored :]])


def visibility(length, mask, start=0, window=None, sink_tokens=0, chunk=None, causal=True):
    """Whether each query sees each token, and the query's position minus the token's."""
    count, token = len(mask), torch.arange(length)
    stored = min(count, length)
    seen = torch.cat([torch.ones(count, length - stored, dtype=torch.bool), mask[:, count - stored :]], dim=1)
    seen |= not causal
    of_queries, of_tokens = positions(length, mask)
    distance = of_queries[:, None] - of_tokens
    if window is not None:
        seen &= (distance < window) | (token < start + sink_tokens)
    if chunk is not None:
        seen &= (of_queries[:, None] - start) // chunk == (of_tokens - start) // chunk
    return seen & (token >= start), distance


def listings(lists, length):
    """How often each token is in each list: `[..., n]` gives `[..., length]`."""
    return (lists[..., None] == torch.arange(length)).sum(dim=-2)


def attention(q, k, v, seen, distance, *, scale=None, softcap=None, sinks=None, alibi_slopes=None):
    """q is `[queries, heads, dim]`, k and v `[tokens, kv_heads, dim]`. Returns out and lse.

    `seen` is `[queries, tokens]`, or `[queries, kv_heads, tokens]`: how many times each token counts.
    """
    seen = seen[:, None] if seen.dim() == 2 else seen
    k, v, seen = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v, seen))
    logits = torch.einsum("qhd,thd->qht", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.double()[:, None] * distance.abs()[:, None]
    logits = (logits + seen.log()).masked_fill(seen == 0, -math.inf)
    lse = logits.logsumexp(dim=2)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double())
    weights = (logits - lse[..., None]).exp().masked_fill(seen == 0, 0)
    return torch.einsum("qht,thd->qhd", weights, v), lse


def rotate(x, cos, sin, interleaved):
    """x is `[tokens, heads, dim]`; cos and sin have a row for each of its tokens."""
    pair = torch.arange(cos.shape[1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    x = x.double().clone()
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos.double(), sin.double())[:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
