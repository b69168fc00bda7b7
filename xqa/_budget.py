"""Choosing the tokens that a decode step reads, from the mean and the spread of each small block of keys."""

import math

import torch
from torch import Tensor

from xqa._attention import attention_scores
from xqa._caches import KVLinearBuffer
from xqa._options import Impl

SUMMARY_BLOCK = 8
_PADDING = 8  # channels after the mean, which keep summaries aligned
_DEVIATIONS = 2.5  # how far a block's best key is taken to lie from the mean
_SOFTENING = 64  # keeps the exponential of any likely logit within float32


def summarize_keys(keys: Tensor) -> Tensor:
    """`[batch, kv_heads, tokens // SUMMARY_BLOCK, dim + 8]`: each full block's mean key, and then its spread."""
    if keys.dim() != 4 or keys.dtype.itemsize < 2 or not keys.is_floating_point():
        raise ValueError(f"keys must be floats [batch, kv_heads, tokens, dim], not {keys.dtype}{[*keys.shape]}")
    blocks = keys.shape[2] // SUMMARY_BLOCK
    by_block = keys[:, :, : blocks * SUMMARY_BLOCK].unflatten(2, (blocks, SUMMARY_BLOCK))
    means = by_block.mean(dim=3)
    spreads = (by_block - means[:, :, :, None]).flatten(3).norm(dim=3, keepdim=True, dtype=torch.float32)
    spreads = (spreads / math.sqrt(SUMMARY_BLOCK * keys.shape[3])).to(keys.dtype)
    return torch.cat([means, spreads.expand(-1, -1, -1, _PADDING)], dim=3)


def choose_tokens(
    q: Tensor,
    summaries: Tensor,
    seq_lens: Tensor,
    budget: int,
    *,
    seq_starts: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The `token_indices` of each query's first tokens, its newest, and the blocks that it is likely to weigh most.

    Args:
        q: `[batch, heads, dim]` or `[batch, q_len, heads, dim]`.
        summaries: From `summarize_keys`, in the dtype of `q`. They may lack the newest `budget // 8` tokens.
        budget: The length of a list. A query that sees a run of no more tokens gets them all.
        seq_lens, seq_starts, mask, causal, scale, impl: As in `decode_attention`.

    Returns:
        int64 `[*q.shape[:-2], kv_heads, budget]`, in which `decode_attention` skips what a query does not see.
    """
    if type(budget) is not int or budget < 2:
        raise ValueError(f"budget must be a number of tokens, 2 or more, not {budget!r}")
    if q.dim() not in (3, 4) or summaries.dim() != 4 or not len(q) == len(summaries) == len(seq_lens):
        raise ValueError(f"q {[*q.shape]}, summaries {[*summaries.shape]} and seq_lens are not of one batch")
    if summaries.shape[3] != q.shape[-1] + _PADDING or q.shape[-2] % summaries.shape[1]:
        raise ValueError(f"summaries {[*summaries.shape]} are not from summarize_keys for q {[*q.shape]}")
    is_single = q.dim() == 3
    if is_single:
        q, mask = q[:, None], None if mask is None else mask[:, None]
    numbers = torch.arange(max(budget, summaries.shape[2], q.shape[1]), device=q.device)
    ends = seq_lens.view(-1, 1, 1, 1) - (numbers[: q.shape[1]].flip(0).view(-1, 1, 1) if causal else 0)
    starts = numbers[:1] if seq_starts is None else seq_starts.view(-1, 1, 1, 1)
    if mask is not None:
        tokens = torch.arange(mask.shape[3], dtype=torch.int32, device=q.device)
        mask = mask.amax(dim=2, keepdim=True)
        mask = (mask > -1e4 if mask.is_floating_point() else mask) & (starts <= tokens) & (tokens < ends)
        starts, ends = mask.max(dim=3, keepdim=True).indices, (mask * tokens).amax(dim=3, keepdim=True) + 1

    first = min(SUMMARY_BLOCK, (budget + 2) // 4)
    blocks = min(max(budget - first - budget // 6 - SUMMARY_BLOCK, 0) // SUMMARY_BLOCK, summaries.shape[2])
    low, high = starts + first, ends - (budget - first - blocks * SUMMARY_BLOCK)
    leading = starts + numbers[:budget]
    listed = torch.where(numbers[:budget] < first, leading, ends - budget + numbers[:budget])
    listed = listed.expand(*q.shape[:2], summaries.shape[1], budget).contiguous()
    if blocks:
        block_starts = numbers[: summaries.shape[2]] * SUMMARY_BLOCK
        between = (block_starts > low - SUMMARY_BLOCK) & (block_starts < high)
        if mask is not None:
            padded = torch.nn.functional.pad(mask, (0, len(block_starts) * SUMMARY_BLOCK - mask.shape[3]))
            between = between & padded.unflatten(3, (-1, SUMMARY_BLOCK)).any(dim=4)
        weights = _best_logits(q, summaries, scale, impl).masked_fill_(~between[:, :, None], -math.inf).softmax(dim=4)
        best = weights.sum(dim=2).topk(blocks, sorted=False).indices
        chosen = (best[..., None] * SUMMARY_BLOCK + numbers[:SUMMARY_BLOCK]).flatten(3)
        listed[..., first : first + chosen.shape[3]] = torch.where((low <= chosen) & (chosen < high), chosen, -1)
    listed = torch.where(ends - starts <= budget, leading, listed)
    return listed[:, 0] if is_single else listed


def _best_logits(q: Tensor, summaries: Tensor, scale: float | None, impl: Impl) -> Tensor:
    """An estimate of each block's largest logit, `[batch, q_len, group, kv_heads, blocks]`."""
    (batch, kv_heads, blocks, _), dim = summaries.shape, q.shape[3]
    apart = q.unflatten(2, (kv_heads, -1)).transpose(2, 3).flatten(1, 2)  # as queries, heads are not summed
    means = KVLinearBuffer(summaries[..., :dim], summaries[..., :_PADDING], layout="HND", single_use=True)
    counts = q.new_full((batch,), blocks, dtype=torch.int32)
    zeros, scale = q.new_zeros(apart.shape[:3], dtype=torch.float32), scale or dim**-0.5
    scores = attention_scores(apart, means, counts, zeros, causal=False, scale=scale / _SOFTENING, impl=impl)
    norms, spreads = (
        apart.norm(dim=3, keepdim=True, dtype=torch.float32),
        summaries[:, None, :, :, dim].float().contiguous(),
    )
    logits = scores.log_().mul_(_SOFTENING).addcmul_(norms, spreads, value=_DEVIATIONS * scale)
    return logits.unflatten(1, (q.shape[1], -1))
