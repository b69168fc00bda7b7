"""FlashMLA's `flash_mla_with_kvcache`, dense and sparse, served by xqa. See docs/compat.md."""

from __future__ import annotations  # or each call would evaluate those of its inner function

from typing import Any

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import Options, integer, shape_of, widened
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
    *,
    cache_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from `q` `[batch, q_len, heads, dim]` over a latent cache, or over the places that `indices` lists.

    Tokens of 528 or 288 bytes are stored in several ways, of which `cache_format` must name one. Returns the output,
    and the `lse` as `[batch, heads, q_len]`.
    """
    batch, q_len, heads, dim = shape_of("q", q, "batch", "q_len", "heads", "dim")
    if attn_sink is not None and shape_of("attn_sink", attn_sink) != (heads,):
        raise ValueError(f"attn_sink must be [heads] = [{heads}], got {[*attn_sink.shape]}")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if extra_topk_length is not None and extra_k_cache is None:
        raise ValueError("extra_topk_length needs extra_k_cache")
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices, which are places in the pool and have no order")
        for name, lists in ("indices", indices), ("extra_indices_in_kvcache", extra_indices_in_kvcache):
            if lists is not None and shape_of(name, lists)[:-1] != (batch, q_len):
                raise ValueError(f"{name} must be [batch, q_len, topk] for a q of {[*q.shape]}, got {[*lists.shape]}")
    elif topk_length is not None or extra_k_cache is not None:
        raise ValueError("topk_length and extra_k_cache need indices")
    elif block_table is None or cache_seqlens is None:
        raise ValueError("without indices, block_table and cache_seqlens are required")
    q, value_dim = widened(q.detach() if q.requires_grad else q), integer("head_dim_v", head_dim_v)
    if not 0 < value_dim <= dim:
        raise ValueError(f"head_dim_v must be from 1 to the dim of q, {dim}, got {value_dim}")

    def attend(name: str, cache: Tensor, places: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
        size = shape_of(name, cache, "blocks", "block_size", "kv_heads", "dim")[3]
        table, lengths = (block_table, cache_seqlens) if places is None else whole_pool(name, cache, batch)
        options["scale"] = softmax_scale
        if places is not None or not (causal or q_len == 1):
            options |= {"causal": False, "token_indices": places}
        if is_fp8_kvcache:
            return attend_to_packed(name, q, cache, cache_format, value_dim, table, lengths, **options)
        if size != dim or cache_format is not None:
            raise ValueError(f"without is_fp8_kvcache, {name} must have the dim of q and no cache_format, got {size}")
        kv = xqa.KVBlockArray(cache, cache[..., :value_dim], table, layout="NHD", single_use=True)
        return xqa.decode_attention(q, kv, lengths, return_lse=True, **options)

    places = None if indices is None else shortened("topk_length", indices, topk_length, batch)
    if extra_k_cache is None and attn_sink is None:
        return attend("k_cache", k_cache, places, {"flash_lse": True})

    # Each cache and the sink is a part of one softmax. The parts are not rounded before they are merged.
    parts = 1 + (extra_k_cache is not None) + (attn_sink is not None)
    outs = q.new_zeros((parts, batch, q_len, heads, value_dim), dtype=torch.float32)
    lses = [attend("k_cache", k_cache, places, {"out": outs[0]})[1]]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra = shortened("extra_topk_length", extra_indices_in_kvcache, extra_topk_length, batch)
        lses.append(attend("extra_k_cache", extra_k_cache, extra, {"out": outs[1]})[1])
    lse = torch.stack(lses).logsumexp(dim=0)  # FlashMLA leaves the sink out of it
    if attn_sink is not None:
        lses.append(attn_sink.float().clamp(max=torch.finfo(torch.float32).max).expand_as(lse))  # +inf means empty
    out = xqa.merge_states(outs, torch.stack(lses))[0].to(q.dtype)
    return out, lse.masked_fill(lse.isneginf(), torch.inf).mT.contiguous()
