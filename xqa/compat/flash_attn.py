"""FlashAttention 2's `flash_attn_with_kvcache`, served by xqa."""

import math
from typing import Any

import torch

import xqa
from xqa.compat._arguments import require_tensors, require_tensors_or_none

__all__ = ["flash_attn_with_kvcache"]


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` after `cache_seqlens` tokens, if given, then attends from `q` `[batch, q_len, heads, dim]`.

    Returns the output, or `(output, lse)` with `lse` as `[batch, heads, q_len]`. See docs/compat.md.
    """
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    require_tensors_or_none(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, alibi_slopes=alibi_slopes)
    require_tensors_or_none(cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    if softcap is None:
        raise TypeError("softcap must be a float: 0.0 turns it off")
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache must be [rows, slots, kv_heads, dim], got {tuple(k_cache.shape)}")
    if q.dim() != 4:
        raise ValueError(f"q must be [batch, q_len, heads, dim], got {tuple(q.shape)}")
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if k is not None and (k.dim() != 4 or cache_seqlens is None):
        raise ValueError("k must be [batch, new_len, kv_heads, dim], and needs cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and need k and v")
    if num_splits < 0:
        raise ValueError(f"num_splits must not be negative, got {num_splits}")

    batch, q_len = q.shape[:2]
    kv = _cache(k_cache, v_cache, block_table, cache_batch_idx)
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    cache_seqlens = _cached_lengths(capacity if cache_seqlens is None else cache_seqlens, q)
    seq_lens = cache_seqlens if k is None else cache_seqlens + k.shape[1]

    # A side that spans the whole cache counts as unlimited, which matters to where the queries are rotated.
    left, right = (side if 0 <= side < capacity else None for side in window_size)
    right = 0 if causal else right
    options: dict[str, Any] = {
        "seq_starts": cache_leftpad,
        "draft_mask": _band_mask(q, right),
        "scale": softmax_scale,
        "window": None if left is None else left + 1,
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": _shared_slopes(alibi_slopes, batch),
        "batch_invariant": num_splits > 0,
    }
    rope = None
    if rotary_cos is not None and rotary_sin is not None:
        rope = xqa.Rope(rotary_cos, rotary_sin, interleaved=rotary_interleaved)

    queries_advance = q_len == 1 or left is not None or right is not None
    if k is None or v is None or (k.shape[1] == q_len and (rope is None or queries_advance)):
        options |= {"k": k, "v": v, "rope": rope}
    else:
        if not torch.compiler.is_compiling():
            xqa.explain(q, kv, seq_lens, **options)  # a wrong argument must raise before the cache is written
        if rope is not None:
            steps = torch.arange(q_len if queries_advance else 1, device=q.device)
            q = _rotate(q, rope, cache_seqlens[:, None] + steps)
        xqa.append_kv(kv, k, v, seq_lens, rope=rope)

    if not return_softmax_lse:
        return xqa.decode_attention(q, kv, seq_lens, **options)
    out, lse = xqa.decode_attention(q, kv, seq_lens, return_lse=True, **options)
    return out, lse.masked_fill(lse == -math.inf, math.inf).transpose(1, 2).contiguous()


def _cache(
    k: torch.Tensor, v: torch.Tensor, block_table: torch.Tensor | None, rows: torch.Tensor | None
) -> xqa.KVLinearBuffer | xqa.KVBlockArray:
    if rows is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx cannot be used with block_table")
        block_table = rows[:, None]  # a row is one large block
    if block_table is None:
        return xqa.KVLinearBuffer(k, v, layout="NHD")
    return xqa.KVBlockArray(k, v, block_table, layout="NHD")


def _can_read(tensor: torch.Tensor) -> bool:
    """Whether its values can be checked without a synchronisation or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def _cached_lengths(lengths: Any, q: torch.Tensor) -> torch.Tensor:
    if not isinstance(lengths, torch.Tensor):
        if not (isinstance(lengths, int) or hasattr(lengths, "__index__")):
            raise TypeError(f"cache_seqlens must be an int or a tensor, not {type(lengths).__name__}")
        if lengths < 0:
            raise ValueError(f"cache_seqlens must not be negative, got {lengths}")
        return torch.full(q.shape[:1], lengths, device=q.device)
    if _can_read(lengths) and (lengths < 0).any():  # the new tokens would hide it
        raise ValueError(f"cache_seqlens must not be negative, got {int(lengths.min())}")
    return lengths


def _band_mask(q: torch.Tensor, ahead: int | None) -> torch.Tensor | None:
    """Lets each query see `ahead` of the later ones, or all of them."""
    batch, q_len = q.shape[:2]
    if q_len == 1 or ahead == 0:
        return None
    mask = torch.ones(q_len, q_len, dtype=torch.bool, device=q.device)
    return mask.tril_(q_len if ahead is None else ahead).expand(batch, -1, -1)


def _shared_slopes(slopes: torch.Tensor | None, batch: int) -> torch.Tensor | None:
    if slopes is None or slopes.dim() != 2:
        return slopes
    if slopes.shape[0] != batch:
        raise ValueError(f"alibi_slopes must be [heads] or [batch, heads], got {tuple(slopes.shape)}")
    if batch > 1 and slopes.stride(0) != 0:
        raise NotImplementedError("alibi_slopes per request are not supported: pass [heads], or an expanded view of it")
    return slopes[0]


def _rotate(q: torch.Tensor, rope: xqa.Rope, positions: torch.Tensor) -> torch.Tensor:
    """As in the core, a position outside the tables raises on the CPU, and gives NaN on a GPU."""
    if rope.cos.dim() != 2 or rope.sin.shape != rope.cos.shape or 2 * rope.cos.shape[1] > q.shape[-1]:
        raise ValueError("rotary_cos and rotary_sin must be [positions, rotated_dim / 2], within the head dim")
    inside = positions.clamp(0, len(rope.cos) - 1)
    outside = (inside != positions)[..., None]
    if _can_read(outside) and outside.any():
        raise ValueError(f"rotary_cos has {len(rope.cos)} positions, too few for a query at {int(positions.max())}")
    cos, sin = (table[inside].float().masked_fill(outside, math.nan)[:, :, None] for table in (rope.cos, rope.sin))
    half = cos.shape[-1]
    if rope.interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    rotated = q.clone()
    rotated[..., first] = q[..., first] * cos - q[..., second] * sin
    rotated[..., second] = q[..., second] * cos + q[..., first] * sin
    return rotated
