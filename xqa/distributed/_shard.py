"""Drafts and windows over one shard of a cache, for `xqa.distributed`.

To a shard, the queries lie some way past its end, which `decode_attention` has no word for. But all of a request's
queries see one run of tokens, which a call without causality reads once. The few others that each sees (sink tokens,
the window's trailing edge and the drafts) go to a second call, as lists.
"""

from typing import Any

import torch
from torch import Tensor

import xqa

_NO_WINDOW = 2**31


def attend(
    q: Tensor,
    kv: xqa.KVLinearBuffer | xqa.KVBlockArray,
    seq_lens: Tensor,
    tokens_before: Tensor,
    tokens_after: Tensor,
    *,
    seq_starts: Tensor | None = None,
    causal: bool = True,
    draft_mask: Tensor | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The shard's `out` and `lse`. Tokens are numbered from the shard's first, so some are negative or past its end."""
    count, most, request, query = _queries(q, options.get("cu_seqlens_q"), options.get("max_q_len"), draft_mask)
    seq_lens = seq_lens.long()  # torch has no arithmetic for uint32
    width = _NO_WINDOW if window is None else min(int(window), _NO_WINDOW)
    start = torch.zeros_like(seq_lens) if seq_starts is None else seq_starts.long()
    total = seq_lens + tokens_after
    prefix = total - count
    begin, end = total - width, prefix + (draft_mask is None) if causal else total

    # A negative length or start stays as it is, for the call to refuse.
    common = xqa.decode_attention(
        q,
        kv,
        seq_lens.minimum(end.clamp(min=0)),
        seq_starts=start.where(start < 0, start.maximum(begin)),
        causal=False,
        sinks=sinks,
        return_lse=True,
        **options,
    )

    sink_end, edge = start - tokens_before + min(int(sink_tokens or 0), _NO_WINDOW), prefix - width + 1
    runs = [(end, total, most - (draft_mask is None) if causal else 0)]  # the first token, the end, and the most
    if window is not None:
        runs += [(start, sink_end.minimum(edge), min(int(sink_tokens or 0), _capacity(kv)))]
        runs += [(edge, begin.minimum(end), most - 1)]
    runs = [run for run in runs if run[2] > 0]
    if not runs or len(seq_lens) == 0 or q.numel() == 0:
        return common

    token = torch.cat([_run(*run) for run in runs], dim=1)[request]
    draft = token - prefix[request, None]
    if draft_mask is None:
        seen, distance = (draft <= query[:, None]) | (not causal), query[:, None] - draft
    else:
        column, depth = draft.clamp(0, most - 1), draft_mask.tril(-1).sum(dim=-1)
        seen = draft_mask[request[:, None], query[:, None], column] | (draft < 0)
        distance = depth[request, query, None] - draft.where(draft < 0, depth[request[:, None], column])
    seen &= (distance < width) | (token < sink_end[request, None])
    listed = token.where(seen, -1).unflatten(0, q.shape[:-2])
    rest = xqa.decode_attention(
        q, kv, seq_lens, seq_starts=seq_starts, causal=False, token_indices=listed, return_lse=True, **options
    )
    return xqa.merge_states(*(torch.stack(parts).float() for parts in zip(common, rest, strict=True)))


def _queries(
    q: Tensor, offsets: Tensor | None, max_q_len: int | None, mask: Tensor | None
) -> tuple[Tensor | int, int, Tensor, Tensor]:
    """Each request's count of queries and a bound on it; then each query's request, and its number there."""
    index = torch.arange(q.shape[:-2].numel(), device=q.device)
    if offsets is None:
        count = q.shape[1] if q.dim() == 4 else 1
        return count, count, index // max(count, 1), index % max(count, 1)
    offsets = offsets.long()
    most = min(len(q), int(max_q_len) if max_q_len is not None else len(q) if mask is None else mask.shape[1])
    request = torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
    return offsets.diff(), most, request, (index - offsets[request]).clamp(0, max(most - 1, 0))


def _run(first: Tensor, end: Tensor, most: int) -> Tensor:
    """Each request's tokens from `first` to `end`, filled up with -1."""
    token = first[:, None] + torch.arange(most, device=first.device)
    return token.where(token < end[:, None], -1)


def _capacity(kv: xqa.KVLinearBuffer | xqa.KVBlockArray) -> int:
    blocks = kv.block_table.shape[1] if isinstance(kv, xqa.KVBlockArray) else 1
    return blocks * kv.k.shape[2 if kv.layout == "HND" else 1]
