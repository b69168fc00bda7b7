"""FlashInfer's XQA and TensorRT-LLM decode calls, served by xqa. See docs/compat.md."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import FP8, Options, integer, shape_of
from xqa.compat._flashinfer import Pair, attend, cache_of, logit_options, lse_result, require_lse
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
    shape_of("query", query, "tokens", "heads", "dim")
    _require_unused_o_scale(o_scale, query if out is None else out)
    q_len = 1 if q_len_per_req is None else integer("q_len_per_req", q_len_per_req)
    if q_len > 1 and mask is None:
        raise ValueError(f"mask is required when q_len_per_req is {q_len}")
    options, k_scale = logit_options(bmm1_scale, window_left, sinks)
    kv = cache_of(kv_cache, kv_cache_sf, block_tables, kv_layout, "xqa", k_scale, bmm2_scale)
    result = attend(query, kv, seq_lens, q_len, q_cu_seq_lens, mask, out, options)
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
    shape_of("query", query, "tokens", "heads", "dim")
    if (cum_seq_lens_q is None) != (max_q_len is None):
        raise ValueError("cum_seq_lens_q and max_q_len must be given together")
    q_len = integer("q_len_per_req", q_len_per_req) if max_q_len is None else integer("max_q_len", max_q_len)
    out = _output(out, out_dtype, query)
    _require_unused_o_scale(o_scale, out)
    query, wants_lse = _widened_for(out, query), return_lse or lse is not None
    if lse is not None:
        require_lse(lse, query)

    options, k_scale = logit_options(bmm1_scale, window_left, sinks)
    if bmm1_scale_log2 is not None:
        options["scale"], k_scale = math.log(2), bmm1_scale_log2
    kv = cache_of(kv_cache, kv_cache_sf, block_tables, kv_layout, backend, k_scale, bmm2_scale)
    options["return_lse"] = wants_lse
    serve = _attend_by_head if enable_block_sparse_attention else attend
    result = serve(query, kv, seq_lens, q_len, cum_seq_lens_q, mask, out, options)
    lse = lse_result(result[1], lse) if wants_lse else None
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
    return_lse_base: Literal["basee", "base2"] | None = None,
) -> Any:
    """Attends from `query` over a latent cache, or with `sparse_mla_top_k` over the places that `block_tables` lists.

    `query` is `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cum_seq_lens_q`. Returns the output, or
    `(output, lse)` with `lse` as `[tokens, heads]`, by default in base 2.
    """
    _require_served(backend, ("auto", "xqa", "trtllm-gen", "cute-dsl", "sparse"), uses_shared_paged_kv_idx)
    if enable_dcp or cp_world != 1 or cp_rank != 0 or causal_seqlens_kv_global is not None:
        raise NotImplementedError("enable_dcp and its arguments are not supported: see xqa.distributed")
    wants_lse, offsets = return_lse or lse is not None, cum_seq_lens_q
    bases = ("base2", "basee") if wants_lse and backend == "cute-dsl" else ("base2", "basee", None)
    if return_lse_base not in bases:  # that backend alone gives natural logarithms unasked
        raise ValueError(f"return_lse_base must be one of {bases} with backend={backend!r}, got {return_lse_base!r}")
    shape = shape_of("query", query, *(("batch", "q_len") if offsets is None else ("tokens",)), "heads", "dim")
    pages, value_dim = shape_of("kv_cache", kv_cache), integer("kv_lora_rank", kv_lora_rank)
    if len(pages) != 3 and (len(pages) != 4 or pages[1] != 1):
        raise ValueError(f"kv_cache must be [pages, page_size, dim] or [pages, 1, ...], got {[*pages]}")
    if shape[-1] != value_dim + qk_rope_head_dim:
        raise ValueError(f"query has {shape[-1]} channels, not kv_lora_rank + qk_rope_head_dim")
    if lse is not None:
        require_lse(lse, query)
    cache = kv_cache.unsqueeze(2) if len(pages) == 3 else kv_cache.transpose(1, 2)

    options, k_scale = logit_options(bmm1_scale, -1, sinks)
    options |= {"out": out, "cu_seqlens_q": offsets, "max_q_len": max_q_len}
    if offsets is not None:
        shape_of("cum_seq_lens_q", offsets, "batch + 1")
    if sparse_mla_top_k > 0:
        if shape_of("block_tables", block_tables) != (*shape[:-2], sparse_mla_top_k):
            raise ValueError(f"block_tables must list sparse_mla_top_k places a query, got {[*block_tables.shape]}")
        batch = shape[0] if offsets is None else offsets.shape[0] - 1
        places = shortened("seq_lens", block_tables, seq_lens, batch, offsets)
        places = shortened("sparse_mla_top_k_lens", places, sparse_mla_top_k_lens, None)
        options |= {"causal": False, "token_indices": places}
        table, lengths = whole_pool("kv_cache", cache, batch)
    elif not isinstance(seq_lens, Tensor) or sparse_mla_top_k_lens is not None:
        raise ValueError("without sparse_mla_top_k, seq_lens must be a tensor and sparse_mla_top_k_lens has no meaning")
    else:
        table, lengths = block_tables, seq_lens

    query = _widened_for(out, query)
    if cache.dtype == torch.uint8:
        if isinstance(bmm1_scale, Tensor) or isinstance(bmm2_scale, Tensor) or bmm2_scale != 1:
            raise NotImplementedError("a uint8 kv_cache takes a float bmm1_scale and no bmm2_scale, as in FlashInfer")
        if pages[-1] != 656:
            raise ValueError(f"a uint8 kv_cache must hold tokens of 656 bytes, got {pages[-1]}")
        result = attend_to_packed("kv_cache", query, cache, None, value_dim, table, lengths, **options)
    else:
        kv = cache_of((cache, cache[..., :value_dim]), None, table, "NHD", backend, k_scale, bmm2_scale)
        result = xqa.decode_attention(query, kv, lengths, return_lse=wants_lse, **options)
    lse = lse_result(result[1], lse, return_lse_base) if wants_lse else None
    out = result[0] if isinstance(result, tuple) else result
    return (out, lse) if return_lse else out


def _require_served(backend: str, backends: tuple[str, ...], uses_shared_paged_kv_idx: bool) -> None:
    if backend not in backends:
        raise ValueError(f"backend must be one of {', '.join(map(repr, backends))}, got {backend!r}")
    if not uses_shared_paged_kv_idx:
        raise NotImplementedError("uses_shared_paged_kv_idx=False is not supported: K and V share one block table")


def _require_unused_o_scale(o_scale: float | None, out: Tensor) -> None:
    """For an FP8 result, `bmm2_scale` already holds `1 / o_scale`."""
    if o_scale not in (1.0, None) and out.dtype != torch.float8_e4m3fn:
        raise NotImplementedError("o_scale needs an FP8 out")


def _attend_by_head(
    q: Tensor, kv: xqa.KVBlockArray, seq_lens: Tensor, q_len: int, offsets: Any, mask: Any, out: Any, options: Options
) -> tuple[Tensor, Tensor]:
    """As `attend`, with a table and lengths for each KV head."""
    axis, sinks = kv.layout.index("H") + 1, options.get("sinks")
    heads, kv_heads, lses = q.shape[1], kv.k.shape[axis], []
    if "window" in options:
        raise ValueError("enable_block_sparse_attention does not go with window_left")
    if not kv.block_table.shape[:-2] == shape_of("seq_lens", seq_lens)[:-1] == (kv_heads,):
        raise ValueError(f"enable_block_sparse_attention needs block_tables and seq_lens for each of {kv_heads} heads")
    if heads % kv_heads or (sinks is not None and len(sinks) != heads):
        raise ValueError(f"query's {heads} heads must be a multiple of the cache's {kv_heads}, and match any sinks")
    staged, group = torch.empty_like(out), heads // kv_heads  # a later head may yet be refused
    for head, table in enumerate(kv.block_table):
        stored = kv.k, kv.k_token_scales, kv.v, kv.v_token_scales
        views: list[Any] = [x if x is None else x.narrow(axis, head, 1) for x in stored]
        keys, values, own = xqa.Encoded(*views[:2]), xqa.Encoded(*views[2:]), slice(head * group, (head + 1) * group)
        part = xqa.KVFormat.cache(keys, values, table, layout=kv.layout, k_scale=kv.k_scale, v_scale=kv.v_scale)
        options |= {"sinks": None if sinks is None else sinks[own], "return_lse": True}
        lses.append(attend(q[:, own], part, seq_lens[head], q_len, offsets, mask, staged[:, own], options)[1])
    return out.copy_(staged), torch.cat(lses, dim=-1)


def _output(out: Tensor | None, out_dtype: torch.dtype | str | None, query: Tensor) -> Tensor:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, got {out_dtype!r}")
    if out is None:
        return torch.empty_like(query, dtype=out_dtype, memory_format=torch.contiguous_format)
    if shape_of("out", out) != query.shape or out.device != query.device:
        raise ValueError(f"out must have the shape and device of query, got {[*out.shape]} on {out.device}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    return out


def _widened_for(out: Tensor | None, query: Tensor) -> Tensor:
    """As in FlashInfer, no gradient is recorded."""
    if query.dtype in FP8:
        query = query.to(torch.float16 if getattr(out, "dtype", None) == torch.float16 else torch.bfloat16)
    return query.detach() if query.requires_grad else query
