"""FlashAttention 3's `flash_attn_with_kvcache`, served by xqa. See docs/compat.md."""

from typing import Any

import torch
from torch import Tensor

from xqa.compat._arguments import integer, owners, shape_of, widened
from xqa.compat._flash_attention import attend_with_cache, cache_of, counts_of, new_tokens_of, options_of

__all__ = ["flash_attn_with_kvcache", "get_scheduler_metadata"]


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> Tensor:
    """An empty schedule: xqa plans each call as it comes."""
    return torch.empty(0, dtype=torch.int32)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` after `cache_seqlens` tokens, if given, then attends from `q`.

    `q` is `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`. Returns the output, or
    `(output, lse, two empty tensors)` with `lse` as `[batch, heads, q_len]` or `[heads, tokens]`.
    """
    batch, q_len = counts_of("q", q, cu_seqlens_q, max_seqlen_q)
    options = options_of(q_len, softmax_scale, causal, window_size, softcap, num_splits)
    options |= {"seq_starts": cache_leftpad, "return_lse": return_softmax_lse}
    if cu_seqlens_q is not None:
        options |= {"cu_seqlens_q": cu_seqlens_q, "max_q_len": q_len}
    if (chunk := integer("attention_chunk", attention_chunk)) > 0:
        options["chunk"] = chunk
    kv = cache_of(k_cache, v_cache, page_table, cache_batch_idx)
    new = new_tokens_of(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    q, unscaled, on_values = widened(q), None, None

    if q_descale is not None or k_descale is not None or v_descale is not None:
        shape = batch, shape_of("k_cache", k_cache, "rows", "slots", "kv_heads", "dim")[2]
        on_queries, on_logits = _descale("q", q_descale, shape, q), _descale("k", k_descale, shape, q)
        on_values = _descale("v", v_descale, shape, q)
        if on_queries is not None:
            if qv is not None:
                raise NotImplementedError("q_descale does not go with qv, as in FlashAttention")
            on_logits = on_queries if on_logits is None else on_queries * on_logits
        if k is not None and k.dtype != k_cache.dtype:
            raise TypeError(f"with a descale k is stored as it is, so it must be {k_cache.dtype}, not {k.dtype}")
        scales = {f"{of}_scale": x for of, x in (("k", on_logits), ("v", on_values)) if x is not None and x.dim() == 1}
        unscaled, kv = kv, cache_of(k_cache, v_cache, page_table, cache_batch_idx, **scales)
        q = _by_request(q, on_logits, cu_seqlens_q)
    if qv is not None:
        shape_of("qv", qv)
        options["qv"] = _by_request(widened(qv), on_values, cu_seqlens_q)

    result = attend_with_cache(q, kv, batch, cache_seqlens, new, options, unscaled)
    if not return_softmax_lse:
        return _by_request(result, on_values, cu_seqlens_q)
    out, lse = result
    # The last two are FlashAttention's results for each split, which it leaves empty when it does not split.
    return _by_request(out, on_values, cu_seqlens_q), lse.mT.contiguous(), lse.new_empty(0), lse.new_empty(0)


def _descale(of: str, descale: Tensor | None, shape: tuple[int, int], q: Tensor) -> Tensor | None:
    """`[kv_heads]` if the requests share one row, as in an expanded view; otherwise `[batch, kv_heads]`."""
    if descale is None:
        return None
    if shape_of(f"{of}_descale", descale) != shape or descale.device != q.device:
        found = f"{[*descale.shape]} on {descale.device}"
        raise ValueError(f"{of}_descale must be [batch, kv_heads] = {[*shape]} on {q.device}, got {found}")
    return descale[0] if shape[0] == 1 or (shape[0] > 1 and descale.stride(0) == 0) else descale


def _by_request(rows: Tensor, descale: Tensor | None, offsets: Tensor | None) -> Tensor:
    """A cache has no scale for each request, so such a one goes on the queries or on the results."""
    if descale is None or descale.dim() == 1:
        return rows
    each = descale[:, None] if offsets is None else descale[owners(offsets, rows.shape[0])]
    return (rows.unflatten(-2, (descale.shape[1], -1)) * each[..., None, None]).flatten(-3, -2).to(rows.dtype)
