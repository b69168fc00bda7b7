"""The meaning of each option in float64, for one request. It shares no code with the product."""

import math

import torch


def positions(length, mask):
    """Of the queries and of the request's tokens. `mask` is the square draft mask."""
    count = len(mask)
    of_queries = length - count + torch.tensor([int(mask[i, :i].sum()) for i in range(count)], dtype=torch.long)
    stored = min(count, length)
    return of_queries, torch.cat([torch.arange(length - stored), of_queries[count - stored :]])


def visibility(length, mask, start=0, window=None, sink_tokens=0, chunk=None, causal=True, lookahead=None):
    """Whether each query sees each token, and the query's position minus the token's."""
    count, token = len(mask), torch.arange(length)
    stored = min(count, length)
    seen = torch.cat([torch.ones(count, length - stored, dtype=torch.bool), mask[:, count - stored :]], dim=1)
    seen |= not causal
    of_queries, of_tokens = positions(length, mask)
    distance = of_queries[:, None] - of_tokens
    if window is not None:
        seen &= (distance < window) | (token < start + sink_tokens)
    if lookahead is not None:
        seen &= distance >= -lookahead
    if chunk is not None:
        seen &= (of_queries[:, None] - start) // chunk == (of_tokens - start) // chunk
    return seen & (token >= start), distance


def listings(lists, length):
    """How often each token is in each list: `[..., n]` gives `[..., length]`."""
    return (lists[..., None] == torch.arange(length)).sum(dim=-2)


def for_each_head(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def logits_of(q, k, distance, *, scale=None, softcap=None, alibi_slopes=None, bias=0):
    """`[queries, heads, tokens]`, for q `[queries, heads, dim]` and k `[tokens, kv_heads, dim]`."""
    logits = torch.einsum("qhd,thd->qht", q.double(), for_each_head(k, q)) * (
        q.shape[2] ** -0.5 if scale is None else scale
    )
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.double()[:, None] * distance.abs()[:, None]
    return logits + bias


def attention(q, k, v, seen, distance, *, sinks=None, **options):
    """Returns out and lse. `seen` is `[queries, tokens]` or `[queries, kv_heads, tokens]`: how often each counts."""
    v, seen = for_each_head(v, q), for_each_head(seen[:, None] if seen.dim() == 2 else seen, q)
    logits = (logits_of(q, k, distance, **options) + seen.log()).masked_fill(seen == 0, -math.inf)
    lse = logits.logsumexp(dim=2)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double())
    weights = (logits - lse[..., None]).exp().masked_fill(logits == -math.inf, 0)
    return torch.einsum("qht,thd->qhd", weights, v), lse


def scores(q, k, seen, distance, *, head_weights=None, lse=None, **options):
    """`[queries, kv_heads, tokens]`: index scores or attention scores, and the size of their terms."""
    logits = logits_of(q, k, distance, **options).masked_fill(for_each_head(seen, q) == 0, -math.inf)
    hidden = logits == -math.inf
    terms = (logits - lse[..., None]).exp() if head_weights is None else head_weights[..., None] * logits.relu()
    sizes = terms if head_weights is None else head_weights[..., None].abs().expand_as(terms)
    sums, sizes = (x.masked_fill(hidden, 0).unflatten(1, (k.shape[1], -1)).sum(dim=2) for x in (terms, sizes))
    unseen = hidden.unflatten(1, (k.shape[1], -1)).all(dim=2)
    return sums.masked_fill(unseen, 0 if head_weights is None else -math.inf), sizes


def rotate(x, cos, sin, interleaved):
    """x is `[tokens, heads, dim]`; cos and sin have a row for each of its tokens."""
    pair = torch.arange(cos.shape[1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    x = x.double().clone()
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos.double(), sin.double())[:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
