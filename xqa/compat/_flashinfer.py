"""FlashInfer's forms of a cache, of a draft mask and of the results."""

import math
from typing import Any

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import Options, can_read, integer, shape_of, signed

Pair = Tensor | tuple[Tensor, Tensor]


def cache_of(
    kv_cache: Pair, kv_cache_sf: Pair | None, table: Tensor, layout: Any, backend: str, k_scale: Any, v_scale: Any
) -> Any:
    if layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {layout!r}")
    k, v = _split("kv_cache", kv_cache)
    if kv_cache_sf is None:
        if k.dtype is torch.uint8 or v.dtype is torch.uint8:
            raise ValueError("a uint8 kv_cache is NVFP4, and needs kv_cache_sf")
        return xqa.KVBlockArray(k, v, table, layout=layout, k_scale=k_scale, v_scale=v_scale, single_use=True)

    parts, nvfp4 = list[xqa.Encoded](), xqa.KVFormat.of("nvfp4")
    for values, scales in zip((k, v), _split("kv_cache_sf", kv_cache_sf), strict=True):
        if values.dtype not in (torch.uint8, nvfp4.dtype) or scales.dtype not in (torch.uint8, nvfp4.scale_dtype):
            raise TypeError(f"kv_cache_sf must be E4M3 and its kv_cache uint8, not {scales.dtype} and {values.dtype}")
        count, scale_dtype = nvfp4.parts(2 * values.shape[-1])["scales"]
        if scales.shape != (*values.shape[:-1], count):
            raise ValueError(f"kv_cache_sf must be shaped like kv_cache, with {count} scales in place of the channels")
        if parts and backend != "xqa":
            scales = _in_token_order(scales, layout, backend, table)
        parts.append(xqa.Encoded(values.view(nvfp4.dtype), scales.view(scale_dtype)))
    return nvfp4.cache(parts[0], parts[1], table, layout=layout, k_scale=k_scale, v_scale=v_scale, single_use=True)


def _split(name: str, pair: Any) -> tuple[Tensor, Tensor]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        shape_of(name, pair[0], "pages", "...", "...", "dim")
        shape_of(name, pair[1], "pages", "...", "...", "dim")
        return pair[0], pair[1]
    shape = shape_of(name, pair)
    if len(shape) != 5 or shape[1] not in (1, 2):
        raise ValueError(f"{name} must be a pair, or [pages, 1 or 2, ...] in 5 dimensions, got {[*shape]}")
    parts = pair.unbind(1)
    return parts[0], parts[-1]


def _in_token_order(scales: Tensor, layout: str, backend: str, block_tables: Tensor) -> Tensor:
    """TensorRT-LLM interleaves V's scales in fours of tokens, which no strides describe. Copies the pages in use."""
    if backend == "auto" and not (scales.is_cuda and torch.cuda.get_device_capability(scales.device)[0] == 10):
        raise ValueError("backend must name the order of V's scales: 'trtllm-gen' interleaves them, 'xqa' does not")
    if layout == "NHD":
        return _in_token_order(scales.transpose(1, 2), "HND", backend, block_tables).transpose(1, 2)
    pages, _, page_size, groups = scales.shape
    if page_size % 4:
        raise ValueError(f"kv_cache_sf interleaves V's scales in fours, so the page size cannot be {page_size}")
    stored, is_sparse = scales.view(torch.uint8), shape_of("block_tables", block_tables).numel() < pages
    used = block_tables.flatten().clamp(0, pages - 1) if is_sparse else slice(None)
    result, chosen = stored.new_empty(stored.shape), stored[used]
    result[used] = chosen.reshape(*chosen.shape[:2], page_size // 4, groups, 4).mT.reshape(chosen.shape)
    return result


def attend(
    q: Tensor, kv: Any, seq_lens: Tensor, q_len: int, offsets: Any, mask: Any, out: Any, options: Options
) -> Any:
    """From packed queries: `q_len` for each request, or as `offsets` says. It adds to `options`."""
    (batch,), tokens = shape_of("seq_lens", seq_lens, "batch"), q.shape[0]
    if q_len < 1 or (offsets is None and tokens != batch * q_len):
        raise ValueError(f"query has {tokens} tokens for {batch} requests and q_len_per_req={q_len}")
    if offsets is not None:
        if shape_of("the queries' offsets", offsets) != (batch + 1,):
            raise ValueError(f"the queries' offsets must be one longer than seq_lens, got {[*offsets.shape]}")
        options |= {"cu_seqlens_q": (offsets := signed(offsets)), "max_q_len": q_len}
    elif q_len > 1:
        if out is not None and shape_of("out", out)[:-1] == q.shape[:-1]:
            out = out.unflatten(0, (batch, q_len))
        q = q.unflatten(0, (batch, q_len))
    if q_len > 1 and mask is not None:
        options["draft_mask"], seq_lens = _unpacked_mask(mask, q_len, offsets, signed(seq_lens))
    return xqa.decode_attention(q, kv, seq_lens, out=out, **options)


def _unpacked_mask(mask: Tensor, q_len: int, offsets: Tensor | None, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """One row of bits a token, least significant first and padded to 32, to bool `[batch, q_len, q_len]`.

    Queries that only pad a graph need no rows. Also returns `lengths`, with a fault for a request that lacks its own.
    """
    row_bytes, size = 4 * -(-q_len // 32), shape_of("mask", mask).numel() * mask.element_size()
    count = size // row_bytes
    is_bits = not mask.is_floating_point() and mask.dtype != torch.bool
    has_rows = mask.dim() <= 1 or mask.shape[-1] * mask.element_size() == row_bytes or count == lengths.numel() * q_len
    if not is_bits or not has_rows or size % row_bytes or not count:
        raise ValueError(f"mask must hold {row_bytes // 2} uint16 words per token when q_len_per_req is {q_len}")
    rows = mask.contiguous().flatten().view(torch.uint8).view(count, row_bytes)
    bit = torch.arange(q_len, device=mask.device)
    seen = ((rows[:, bit // 8] >> (bit % 8)) & 1).bool()
    if offsets is None:
        if count == lengths.numel() * q_len:
            return seen.view(-1, q_len, q_len), lengths
        offsets = torch.arange(lengths.numel() + 1, device=mask.device) * q_len

    lacks_rows = (offsets[1:] > count) & (lengths > 0)
    if can_read(lacks_rows) and lacks_rows.any():
        raise ValueError(f"mask has {count} rows, but the queries need {int(offsets[1:][lacks_rows].max())}")
    # Rows past a request's own are never read.
    return seen[(offsets[:-1, None] + bit).clamp(0, count - 1)], lengths.masked_fill(lacks_rows, -1)


def logit_options(bmm1_scale: float | Tensor, window_left: Any, sinks: Any) -> tuple[Options, float | Tensor]:
    """Also returns the cache's `k_scale`, which is where a scale that lives on the device is read at launch."""
    on_device = type(bmm1_scale) is not float and isinstance(bmm1_scale, Tensor)
    options: Options = {"scale": 1.0 if on_device else bmm1_scale}
    if (left := integer("window_left", window_left)) >= 0:
        options["window"] = left + 1
    if sinks is not None:
        sinks = sinks[0] if isinstance(sinks, (list, tuple)) and len(sinks) == 1 else sinks
        options["sinks"] = sinks if len(shape_of("sinks", sinks)) == 1 else sinks.flatten()
    return options, bmm1_scale if on_device else 1.0


def require_lse(lse: Tensor, query: Tensor) -> None:
    """It is filled after `out`, when a refusal would come too late."""
    if shape_of("lse", lse) not in (query.shape[:-1], query.flatten(0, -3).shape[:-1]):
        raise ValueError(f"lse must be [tokens, heads] for a query of {[*query.shape]}, got {[*lse.shape]}")
    if lse.dtype != torch.float32:
        raise TypeError(f"lse must be float32, not {lse.dtype}")
    if lse.device != query.device:
        raise ValueError(f"lse is on device {lse.device}, but query is on {query.device}")
    lse.mul_(1)  # raises if it cannot be written, as a broadcast cannot


def lse_result(natural: Tensor, lse: Tensor | None, base: str | None = None) -> Tensor:
    """`[tokens, heads]`, or the caller's own `lse`, filled."""
    result = natural.flatten(0, -2) * (1.0 if base == "basee" else math.log2(math.e))
    return result if lse is None else lse.copy_(result.view(lse.shape))
