"""FlashMLA's `flash_mla_with_kvcache`, dense and sparse, served by xqa. See docs/compat.md."""

import math
from typing import Any

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import heads_first, integer, require_axes, require_tensors_or_none, widened
from xqa.compat._latent import attend_to_packed, shortened, whole_pool

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """An empty schedule: xqa plans each call as it comes."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`, for any shapes and lengths."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from `q` `[batch, q_len, heads, dim]` over a latent cache, or over the places that `indices` lists.

    Returns the output, and the `lse` as `[batch, heads, q_len]`.
    """
    require_axes("q", q, "batch", "q_len", "heads", "dim")
    require_tensors_or_none(attn_sink=attn_sink, topk_length=topk_length, extra_topk_length=extra_topk_length)
    if attn_sink is not None and attn_sink.shape != q.shape[2:3]:
        raise ValueError(f"attn_sink must be [heads] = [{q.shape[2]}], got {[*attn_sink.shape]}")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if extra_topk_length is not None and extra_k_cache is None:
        raise ValueError("extra_topk_length needs extra_k_cache")
    if indices is None and (topk_length is not None or extra_k_cache is not None):
        raise ValueError("topk_length and extra_k_cache need indices")
    if indices is not None and causal:
        raise ValueError("causal must be False with indices, which are places in the pool and have no order")
    q, value_dim = widened(q).detach(), integer("head_dim_v", head_dim_v)
    if not 0 < value_dim <= q.shape[-1]:
        raise ValueError(f"head_dim_v must be from 1 to the dim of q, {q.shape[-1]}, got {value_dim}")

    # Each cache and the sink is a part of one softmax. Parts that will be merged are not rounded first.
    parts = 1 + (extra_k_cache is not None) + (attn_sink is not None)
    outs = q.new_empty((parts, *q.shape[:-1], value_dim), dtype=q.dtype if parts == 1 else torch.float32)

    def attend(out: Tensor, name: str, cache: Tensor, places: Tensor | None) -> Tensor:
        require_axes(name, cache, "blocks", "block_size", "kv_heads", "dim")
        table, lengths = _dense(block_table, cache_seqlens) if places is None else whole_pool(cache, q.shape[0])
        is_causal = places is None and bool(causal or q.shape[1] == 1)
        options: dict[str, Any] = {"scale": softmax_scale, "causal": is_causal, "token_indices": places}
        if is_fp8_kvcache:
            return attend_to_packed(name, q, cache, table, lengths, out, **options)
        if cache.shape[-1] != q.shape[-1]:
            raise ValueError(f"without is_fp8_kvcache, {name} must have the dim of q, got {[*cache.shape]}")
        kv = xqa.KVBlockArray(cache, cache[..., :value_dim], table, layout="NHD")
        return xqa.decode_attention(q, kv, lengths, out=out, return_lse=True, **options)[1]

    lses = [attend(outs[0], "k_cache", k_cache, _places(q, "indices", indices, "topk_length", topk_length))]
    if parts == 1:
        return outs[0], heads_first(lses[0], empty=math.inf)
    if extra_k_cache is not None:
        places = _places(
            q, "extra_indices_in_kvcache", extra_indices_in_kvcache, "extra_topk_length", extra_topk_length
        )
        lses.append(attend(outs[1], "extra_k_cache", extra_k_cache, places))
    lse = torch.stack(lses).logsumexp(dim=0)  # FlashMLA leaves the sink out of it
    if attn_sink is not None:
        outs[-1] = 0
        lses.append(attn_sink.float().clamp(max=torch.finfo(torch.float32).max).expand_as(lse))  # +inf means empty
    out, _ = xqa.merge_states(outs, torch.stack(lses))
    return out.to(q.dtype), heads_first(lse, empty=math.inf)


def _dense(block_table: Tensor | None, cache_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    if block_table is None or cache_seqlens is None:
        raise ValueError("without indices, block_table and cache_seqlens are required")
    return block_table, cache_seqlens


def _places(q: Tensor, name: str, indices: Tensor | None, lengths_name: str, lengths: Tensor | None) -> Tensor | None:
    if indices is None:
        return None
    require_axes(name, indices, "batch", "q_len", "topk")
    if indices.shape[:2] != q.shape[:2]:
        raise ValueError(f"{name} must be [batch, q_len, topk] for a q of {[*q.shape]}, got {[*indices.shape]}")
    if lengths is None:
        return indices
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"{lengths_name} must be [batch] = [{len(q)}], got {[*lengths.shape]}")
    return shortened(indices, lengths[:, None])
