"""FlashInfer's `xqa_batch_decode_with_kv_cache`, served by xqa."""

from typing import Any, Literal

import torch

import xqa
from xqa.compat._arguments import require_tensors, require_tensors_or_none

__all__ = ["xqa_batch_decode_with_kv_cache"]


def xqa_batch_decode_with_kv_cache(
    query: torch.Tensor,
    kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    workspace_buffer: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    max_seq_len: int,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    window_left: int = -1,
    out: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    kv_layout: Literal["NHD", "HND"] = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: torch.Tensor | None = None,
    kv_cache_sf: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
    q_cu_seq_lens: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attends from `query` `[tokens, heads, dim]` over a paged cache. See docs/compat.md.

    `workspace_buffer`, `max_seq_len` and `enable_pdl` only tune FlashInfer's launch; xqa plans its own.
    """
    require_tensors(query=query, block_tables=block_tables, seq_lens=seq_lens)
    require_tensors_or_none(out=out, sinks=sinks, mask=mask, q_cu_seq_lens=q_cu_seq_lens)
    q_len = 1 if q_len_per_req is None else q_len_per_req
    fp8_out = out is not None and out.dtype == torch.float8_e4m3fn
    if kv_cache_sf is not None:
        raise NotImplementedError("kv_cache_sf: NVFP4 caches are not supported")
    if o_scale not in (None, 1.0) and not fp8_out:
        raise NotImplementedError("o_scale needs an FP8 out")
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    if query.dim() != 3:
        raise ValueError(f"query must be [tokens, heads, dim], got {tuple(query.shape)}")
    if q_len < 1 or (q_cu_seq_lens is None and query.shape[0] != seq_lens.numel() * q_len):
        raise ValueError(f"query has {len(query)} tokens for {len(seq_lens)} requests and q_len_per_req={q_len}")

    options: dict[str, Any] = {}
    if q_cu_seq_lens is not None:
        q_cu_seq_lens = _signed(q_cu_seq_lens)
        options |= {"cu_seqlens_q": q_cu_seq_lens, "max_q_len": q_len}
    elif q_len > 1:
        query = query.unflatten(0, (-1, q_len))
    if q_len > 1:
        options["draft_mask"] = _unpack(mask, q_len, query.flatten(0, -3).shape[0], q_cu_seq_lens)

    # A scale that lives on the device is read at launch, as a cache's scale is.
    scale, k_scale = (1.0, bmm1_scale) if isinstance(bmm1_scale, torch.Tensor) else (bmm1_scale, 1.0)
    k, v = _split(kv_cache)
    if out is not None and out.shape not in ((*query.shape[:-1], v.shape[-1]), (*query.flatten(0, -3).shape,)):
        raise ValueError(f"out must have the shape of query, got {tuple(out.shape)}")
    result = xqa.decode_attention(
        query,
        xqa.KVBlockArray(k, v, block_tables, layout=kv_layout, k_scale=k_scale, v_scale=bmm2_scale),
        _signed(seq_lens),
        scale=scale,
        window=window_left + 1 if window_left >= 0 else None,
        sinks=None if sinks is None else sinks.flatten(),
        out=None if out is None or fp8_out else out.view(*query.shape[:-1], out.shape[-1]),
        **options,
    )
    if out is None:
        return result
    if fp8_out:  # bmm2_scale already holds 1 / o_scale
        limit = torch.finfo(out.dtype).max
        out.copy_(result.clamp_(-limit, limit).view(out.shape))
    return out


def _split(kv_cache: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(kv_cache, (tuple, list)) and len(kv_cache) == 2:
        return kv_cache
    if not isinstance(kv_cache, torch.Tensor):
        raise TypeError(f"kv_cache must be a tensor or a pair of them, not this {type(kv_cache).__name__}")
    if kv_cache.dim() != 5 or kv_cache.shape[1] not in (1, 2):
        raise ValueError(f"kv_cache must be a pair, or [pages, 1 or 2, ...] in 5 dimensions, got {kv_cache.shape}")
    return kv_cache[:, 0], kv_cache[:, -1]


def _signed(lengths: torch.Tensor) -> torch.Tensor:
    return lengths.view(torch.int32) if lengths.dtype == torch.uint32 else lengths


def _unpack(mask: torch.Tensor | None, q_len: int, tokens: int, offsets: torch.Tensor | None) -> torch.Tensor:
    """One row of bits per token, least significant first and padded to 32, to bool `[batch, q_len, q_len]`."""
    row_bytes = 4 * -(-q_len // 32)
    is_bits = mask is not None and not mask.is_floating_point() and mask.dtype != torch.bool
    if mask is None or not is_bits or mask.numel() * mask.element_size() != tokens * row_bytes:
        raise ValueError(f"mask must hold {row_bytes // 2} uint16 words per token when q_len_per_req is {q_len}")
    rows = mask.contiguous().view(torch.uint8).view(tokens, row_bytes)
    bit = torch.arange(q_len, device=mask.device)
    seen = ((rows[:, bit // 8] >> (bit % 8)) & 1).bool()
    if offsets is None:
        return seen.view(-1, q_len, q_len)
    return seen[(offsets[:-1, None] + bit).clamp(max=tokens - 1)]  # rows past a request's own are never read
