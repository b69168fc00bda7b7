"""FlashInfer's XQA and TensorRT-LLM decode calls, served by xqa. See docs/compat.md."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import integer, owners, require_axes, require_tensors, require_tensors_or_none, widened
from xqa.compat._flashinfer import (
    Pair,
    flat_sinks,
    in_base_two,
    in_token_order,
    logit_scales,
    require_lse,
    signed,
    stored_parts,
    unpacked_mask,
)
from xqa.compat._latent import attend_to_packed, shortened, whole_pool

__all__ = [
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache",
]


def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Pair,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: Literal["NHD", "HND"] = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: Pair | None = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Tensor:
    """Attends from `query` `[tokens, heads, dim]` over a paged cache. Drafts see what `mask` shows them."""
    require_axes("query", query, "tokens", "heads", "dim")
    require_tensors(block_tables=block_tables, seq_lens=seq_lens)
    require_tensors_or_none(out=out, mask=mask, q_cu_seq_lens=q_cu_seq_lens)
    _require_unused_o_scale(o_scale, query.dtype if out is None else out.dtype)
    q_len = 1 if q_len_per_req is None else integer("q_len_per_req", q_len_per_req)
    query, lengths, options = _drafts(query, seq_lens, q_len, q_cu_seq_lens, mask)
    if q_len > 1 and mask is None:
        raise ValueError(f"mask is required when q_len_per_req is {q_len}")
    scale, k_scale = logit_scales(bmm1_scale)
    parts: dict[str, Any] = stored_parts(kv_cache, kv_cache_sf, kv_layout)
    kv = xqa.KVBlockArray(block_table=block_tables, layout="HND", k_scale=k_scale, v_scale=bmm2_scale, **parts)
    options |= {"scale": scale, "window": _window(window_left), "sinks": flat_sinks(sinks)}
    result = xqa.decode_attention(query, kv, lengths, out=_in_form_of(query, out), **options)
    return result if out is None else out


def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: Pair,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Tensor | list[Tensor] | None = None,
    kv_layout: Literal["NHD", "HND"] = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: Pair | None = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    bf16q_fp8kv_transform_mode: Literal["k_only", "separate_kv"] | None = None,
) -> Any:
    """Attends from `query` `[tokens, heads, dim]` over a paged cache. Drafts are causal, unless `mask` is given.

    Returns the output, or `(output, lse)` with `lse` as `[tokens, heads]` in base 2.
    """
    _require_served(backend, ("auto", "xqa", "trtllm-gen"), uses_shared_paged_kv_idx)
    if out_dtype == "nvfp4" or o_sf_scale is not None or o_sf_vec_size is not None:
        raise NotImplementedError("an NVFP4 result (out_dtype='nvfp4', o_sf_scale, o_sf_vec_size) is not supported")
    require_axes("query", query, "tokens", "heads", "dim")
    require_tensors(block_tables=block_tables, seq_lens=seq_lens)
    require_tensors_or_none(out=out, lse=lse, mask=mask, cum_seq_lens_q=cum_seq_lens_q, bmm1_scale_log2=bmm1_scale_log2)
    require_lse(lse, query)
    if (cum_seq_lens_q is None) != (max_q_len is None):
        raise ValueError("cum_seq_lens_q and max_q_len must be given together")
    q_len = integer("q_len_per_req", q_len_per_req) if max_q_len is None else integer("max_q_len", max_q_len)

    parts: dict[str, Any] = stored_parts(kv_cache, kv_cache_sf, kv_layout)
    if kv_cache_sf is not None and backend != "xqa":
        parts["v_token_scales"] = in_token_order(parts["v_token_scales"], block_tables)
    out = _output(out, out_dtype, query)
    _require_unused_o_scale(o_scale, out.dtype)
    query = _widened_for(out, query)
    scale, k_scale = logit_scales(bmm1_scale) if bmm1_scale_log2 is None else (math.log(2), bmm1_scale_log2)
    sinks, wants_lse = flat_sinks(sinks), return_lse or lse is not None

    def attend(heads: slice, parts: dict[str, Any], table: Tensor, lengths: Tensor) -> Any:
        q, lengths, options = _drafts(query[:, heads], lengths, q_len, cum_seq_lens_q, mask)
        kv = xqa.KVBlockArray(block_table=table, layout="HND", k_scale=k_scale, v_scale=bmm2_scale, **parts)
        options |= {"scale": scale, "window": _window(window_left), "sinks": None if sinks is None else sinks[heads]}
        return xqa.decode_attention(q, kv, lengths, out=_in_form_of(q, out[:, heads]), return_lse=wants_lse, **options)

    if enable_block_sparse_attention:
        group = _require_a_table_per_head(query, parts["k"].shape[1], block_tables, seq_lens, sinks, window_left)
        results = [
            attend(slice(h * group, (h + 1) * group), {name: x[:, h : h + 1] for name, x in parts.items()}, *addressing)
            for h, addressing in enumerate(zip(block_tables, seq_lens, strict=True))
        ]
    else:
        results = [attend(slice(None), parts, block_tables, seq_lens)]
    if wants_lse:
        lse = in_base_two(torch.cat([natural for _, natural in results], dim=-1), lse)
    return (out, lse) if return_lse else out


def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    sinks: Tensor | list[Tensor] | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
) -> Any:
    """Attends from `query` over a latent cache, or with `sparse_mla_top_k` over the places that `block_tables` lists.

    `query` is `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cum_seq_lens_q`. Returns the output, or
    `(output, lse)` with `lse` as `[tokens, heads]` in base 2.
    """
    _require_served(backend, ("auto", "xqa", "trtllm-gen", "cute-dsl", "sparse"), uses_shared_paged_kv_idx)
    if enable_dcp or cp_world != 1 or cp_rank != 0 or causal_seqlens_kv_global is not None:
        raise NotImplementedError("enable_dcp and its arguments are not supported: see xqa.distributed")
    require_axes("query", query, *(("batch", "q_len") if cum_seq_lens_q is None else ("tokens",)), "heads", "dim")
    require_tensors(kv_cache=kv_cache, block_tables=block_tables)
    require_tensors_or_none(seq_lens=seq_lens, out=out, lse=lse, cum_seq_lens_q=cum_seq_lens_q)
    require_tensors_or_none(sparse_mla_top_k_lens=sparse_mla_top_k_lens)
    require_lse(lse, query)
    if kv_cache.dim() != 3 and (kv_cache.dim() != 4 or kv_cache.shape[1] != 1):
        raise ValueError(f"kv_cache must be [pages, page_size, dim] or [pages, 1, ...], got {[*kv_cache.shape]}")
    value_dim = integer("kv_lora_rank", kv_lora_rank)
    if query.shape[-1] != value_dim + qk_rope_head_dim:
        raise ValueError(f"query has {query.shape[-1]} channels, not kv_lora_rank + qk_rope_head_dim")
    cache = kv_cache[:, :, None] if kv_cache.dim() == 3 else kv_cache.transpose(1, 2)

    query = _widened_for(out, query)
    out = query.new_empty((*query.shape[:-1], value_dim)) if out is None else out
    scale, k_scale = logit_scales(bmm1_scale)
    offsets = None if cum_seq_lens_q is None else signed(cum_seq_lens_q)
    options: dict[str, Any] = {"scale": scale, "sinks": flat_sinks(sinks), "out": out}
    options |= {"cu_seqlens_q": offsets, "max_q_len": max_q_len}
    if sparse_mla_top_k > 0:
        if block_tables.shape != (*query.shape[:-2], sparse_mla_top_k):
            raise ValueError(f"block_tables must list sparse_mla_top_k places a query, got {[*block_tables.shape]}")
        batch = query.shape[0] if offsets is None else offsets.shape[0] - 1
        places = _shortened("seq_lens", block_tables, _for_each_query(seq_lens, query, batch, offsets))
        places = _shortened("sparse_mla_top_k_lens", places, sparse_mla_top_k_lens)
        options |= {"causal": False, "token_indices": places}
        table, lengths = whole_pool(cache, batch)
    elif seq_lens is None or sparse_mla_top_k_lens is not None:
        raise ValueError("without sparse_mla_top_k, seq_lens is required and sparse_mla_top_k_lens has no meaning")
    else:
        table, lengths = block_tables, signed(seq_lens)

    if cache.dtype == torch.uint8:
        if isinstance(bmm1_scale, Tensor) or isinstance(bmm2_scale, Tensor) or bmm2_scale != 1:
            raise NotImplementedError("a uint8 kv_cache takes a float bmm1_scale and no bmm2_scale, as in FlashInfer")
        if cache.shape[-1] != 656:
            raise ValueError(f"a uint8 kv_cache must hold tokens of 656 bytes, got {cache.shape[-1]}")
        natural = attend_to_packed("kv_cache", query, cache, table, lengths, **options)
    else:
        kv = xqa.KVBlockArray(cache, cache[..., :value_dim], table, layout="NHD", k_scale=k_scale, v_scale=bmm2_scale)
        _, natural = xqa.decode_attention(query, kv, lengths, return_lse=True, **options)
    if return_lse or lse is not None:
        lse = in_base_two(natural, lse)
    return (out, lse) if return_lse else out


def _require_served(backend: str, backends: tuple[str, ...], uses_shared_paged_kv_idx: bool) -> None:
    if backend not in backends:
        raise ValueError(f"backend must be one of {', '.join(map(repr, backends))}, got {backend!r}")
    if not uses_shared_paged_kv_idx:
        raise NotImplementedError("uses_shared_paged_kv_idx=False is not supported: K and V share one block table")


def _require_unused_o_scale(o_scale: float | None, out_dtype: torch.dtype) -> None:
    """For an FP8 result, `bmm2_scale` already holds `1 / o_scale`."""
    if o_scale not in (None, 1.0) and out_dtype != torch.float8_e4m3fn:
        raise NotImplementedError("o_scale needs an FP8 out")


def _require_a_table_per_head(
    query: Tensor, kv_heads: int, tables: Tensor, lengths: Tensor, sinks: Tensor | None, window_left: int
) -> int:
    """Checks what a call for one KV head cannot see. Returns how many query heads each has."""
    heads = query.shape[1]
    if _window(window_left) is not None:
        raise ValueError("enable_block_sparse_attention does not go with window_left")
    if tables.dim() != 3 or lengths.dim() != 2 or not tables.shape[0] == lengths.shape[0] == kv_heads:
        raise ValueError(f"enable_block_sparse_attention needs block_tables and seq_lens for each of {kv_heads} heads")
    if heads % kv_heads or (sinks is not None and len(sinks) != heads):
        raise ValueError(f"query's {heads} heads must be a multiple of the cache's {kv_heads}, and match any sinks")
    return heads // kv_heads


def _window(window_left: int) -> int | None:
    left = integer("window_left", window_left)
    return left + 1 if left >= 0 else None


def _drafts(
    query: Tensor, seq_lens: Tensor, q_len: int, offsets: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """`q`, `seq_lens` and the options that say whose each query is and which drafts it sees."""
    require_axes("seq_lens", seq_lens, "batch")
    if q_len < 1 or (offsets is None and query.shape[0] != seq_lens.numel() * q_len):
        raise ValueError(f"query has {len(query)} tokens for {len(seq_lens)} requests and q_len_per_req={q_len}")
    lengths = signed(seq_lens)
    options: dict[str, Any] = {}
    if offsets is not None:
        if offsets.shape != (seq_lens.numel() + 1,):
            raise ValueError(f"the queries' offsets must be one longer than seq_lens, got {[*offsets.shape]}")
        offsets = signed(offsets)
        options |= {"cu_seqlens_q": offsets, "max_q_len": q_len}
    elif q_len > 1:
        query = query.unflatten(0, (-1, q_len))
    if q_len > 1 and mask is not None:
        options["draft_mask"], lengths = unpacked_mask(mask, q_len, offsets, lengths)
    return query, lengths, options


def _output(out: Tensor | None, out_dtype: torch.dtype | str | None, query: Tensor) -> Tensor:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    if out is None:
        return query.new_empty(query.shape, dtype=out_dtype)
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    if out.shape != query.shape:
        raise ValueError(f"out must have the shape of query, got {tuple(out.shape)}")
    return out


def _widened_for(out: Tensor | None, query: Tensor) -> Tensor:
    """As in FlashInfer, no gradient is recorded."""
    return widened(query, torch.float16 if out is not None and out.dtype == torch.float16 else torch.bfloat16).detach()


def _in_form_of(query: Tensor, out: Tensor | None) -> Tensor | None:
    """`out` may be `[tokens, heads, dim]` beside uniform drafts."""
    if out is None or out.shape[:-1] == query.shape[:-1]:
        return out
    if out.shape[:-1] != query.flatten(0, -3).shape[:-1]:
        raise ValueError(f"out must have the shape of query, got {tuple(out.shape)}")
    return out.unflatten(0, query.shape[:2])


def _for_each_query(lengths: Tensor | None, query: Tensor, batch: int, offsets: Tensor | None) -> Tensor | None:
    """FlashInfer's backends give the lists' lengths by request, or by query."""
    if lengths is None or lengths.shape != (batch,):
        return lengths
    if offsets is None:
        return signed(lengths)[:, None].expand(query.shape[:2])
    return signed(lengths)[owners(offsets, query.shape[0])]


def _shortened(name: str, lists: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return lists
    if lengths.numel() != lists.flatten(0, -2).shape[0]:
        raise ValueError(f"{name} must have an entry for each list of block_tables, got {[*lengths.shape]}")
    return shortened(lists, signed(lengths).reshape(lists.shape[:-1]))
