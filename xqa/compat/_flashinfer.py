"""FlashInfer's forms of a cache, of a draft mask and of the results."""

import math
from typing import Any

import torch
from torch import Tensor

from xqa.compat._arguments import can_read, require_tensors

Pair = Tensor | tuple[Tensor, Tensor]


def stored_parts(kv_cache: Pair, kv_cache_sf: Pair | None, kv_layout: str) -> dict[str, Tensor]:
    """K, V and any NVFP4 scales, as "HND" views, by the names that a cache takes them under."""
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    k, v = _split("kv_cache", kv_cache, kv_layout)
    if kv_cache_sf is None:
        if torch.uint8 in (k.dtype, v.dtype):
            raise ValueError("a uint8 kv_cache is NVFP4, and needs kv_cache_sf")
        return {"k": k, "v": v}

    if any(part.dtype not in (torch.uint8, torch.float4_e2m1fn_x2) for part in (k, v)):
        raise TypeError(f"kv_cache_sf goes with an NVFP4 kv_cache, which is uint8, not {k.dtype} and {v.dtype}")
    parts = {}
    for name, values, scales in zip("kv", (k, v), _split("kv_cache_sf", kv_cache_sf, kv_layout), strict=True):
        if scales.dtype not in (torch.uint8, torch.float8_e4m3fn):
            raise TypeError(f"kv_cache_sf must be float8_e4m3fn or uint8, not {scales.dtype}")
        if (*scales.shape[:3], 8 * scales.shape[3]) != values.shape:
            raise ValueError("kv_cache_sf must be shaped like kv_cache, with one scale for each 16 channels")
        parts[name] = values.view(torch.float4_e2m1fn_x2)
        parts[f"{name}_token_scales"] = scales.view(torch.float8_e4m3fn)
    return parts


def _split(name: str, pair: Pair, layout: str) -> tuple[Tensor, Tensor]:
    if isinstance(pair, Tensor):
        if pair.dim() != 5 or pair.shape[1] not in (1, 2):
            raise ValueError(f"{name} must be a pair, or [pages, 1 or 2, ...] in 5 dimensions, got {[*pair.shape]}")
        pair = pair[:, 0], pair[:, -1]
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not all(isinstance(part, Tensor) for part in pair):
        raise TypeError(f"{name} must be a tensor or a pair of them, not this {type(pair).__name__}")
    k, v = pair
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"each of the pair {name} must have 4 dimensions, got {[*k.shape]} and {[*v.shape]}")
    return (k, v) if layout == "HND" else (k.transpose(1, 2), v.transpose(1, 2))


def in_token_order(scales: Tensor, block_tables: Tensor) -> Tensor:
    """TensorRT-LLM interleaves V's scales in fours of tokens, which no strides describe. Copies the pages in use."""
    pages, _, page_size, groups = scales.shape
    if page_size % 4:
        raise ValueError(f"kv_cache_sf interleaves V's scales in fours, so the page size cannot be {page_size}")

    def ordered(stored: Tensor) -> Tensor:
        return stored.reshape(*stored.shape[:2], page_size // 4, groups, 4).mT.reshape(stored.shape)

    stored = scales.view(torch.uint8)
    if block_tables.numel() >= pages:
        return ordered(stored).view(scales.dtype)
    used, result = block_tables.flatten().clamp(0, pages - 1), stored.new_empty(stored.shape)
    result[used] = ordered(stored[used])
    return result.view(scales.dtype)


def signed(lengths: Tensor) -> Tensor:
    return lengths.view(torch.int32) if lengths.dtype == torch.uint32 else lengths


def unpacked_mask(mask: Tensor, q_len: int, offsets: Tensor | None, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """One row of bits a token, least significant first and padded to 32, to bool `[batch, q_len, q_len]`.

    Queries that only pad a graph need no rows. Also returns `lengths`, with a fault for a request that lacks its own.
    """
    row_bytes, size = 4 * -(-q_len // 32), mask.numel() * mask.element_size()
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


def logit_scales(bmm1_scale: float | Tensor) -> tuple[float, float | Tensor]:
    """`scale` and `k_scale`. A scale that lives on the device is read at launch, as a cache's scale is."""
    return (1.0, bmm1_scale) if isinstance(bmm1_scale, Tensor) else (bmm1_scale, 1.0)


def flat_sinks(sinks: Any) -> Tensor | None:
    if sinks is None:
        return None
    sinks = sinks[0] if isinstance(sinks, (list, tuple)) and len(sinks) == 1 else sinks
    require_tensors(sinks=sinks)
    return sinks.flatten()


def require_lse(lse: Tensor | None, query: Tensor) -> None:
    if lse is None:
        return
    if lse.dtype != torch.float32:
        raise TypeError(f"lse must be float32, not {lse.dtype}")
    if lse.shape not in (query.shape[:-1], query.flatten(0, -3).shape[:-1]):
        raise ValueError(f"lse must be [tokens, heads] for a query of {[*query.shape]}, got {[*lse.shape]}")


def in_base_two(natural: Tensor, lse: Tensor | None) -> Tensor:
    """`[tokens, heads]`, or the caller's own `lse`, filled."""
    result = natural.flatten(0, -2) * math.log2(math.e)
    return result if lse is None else lse.copy_(result.view(lse.shape))
