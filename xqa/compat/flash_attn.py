"""FlashAttention 2's forward calls, served by xqa. See docs/compat.md."""

import math
from typing import Any

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import can_read, heads_first, require_axes, require_tensors_or_none
from xqa.compat._flash_attention import Cache, Window, append_and_attend, batch_of, cache_of, new_tokens_of, options_of

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` after `cache_seqlens` tokens, if given, then attends from `q` `[batch, q_len, heads, dim]`.

    Returns the output, or `(output, lse)` with `lse` as `[batch, heads, q_len]`.
    """
    require_tensors_or_none(cache_leftpad=cache_leftpad, block_table=block_table, alibi_slopes=alibi_slopes)
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot be used with block_table")
    window = Window.of(window_size, causal)
    options = options_of(q, window, softmax_scale, softcap, num_splits=num_splits)
    options |= {"seq_starts": cache_leftpad, "alibi_slopes": alibi_slopes, "return_lse": return_softmax_lse}
    kv = cache_of(k_cache, v_cache, block_table, cache_batch_idx)
    new = new_tokens_of(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    result = append_and_attend(q, kv, cache_seqlens, new, window, options)
    return (result[0], heads_first(result[1], empty=math.inf)) if return_softmax_lse else result


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends from `q` `[batch, q_len, heads, dim]` over `k` and `v` `[batch, length, kv_heads, dim]`.

    Returns the output, or `(output, lse, an empty tensor)` with `lse` as `[batch, heads, q_len]`.
    """
    options = options_of(q, Window.of(window_size, causal), softmax_scale, softcap)
    if not q.shape[0] == batch_of("k", k, "", None) == batch_of("v", v, "", None):
        raise ValueError(f"k and v must hold the {len(q)} requests of q, got {len(k)} and {len(v)}")
    kv = xqa.KVLinearBuffer(_channels_adjacent(k), _channels_adjacent(v), layout="NHD")
    lengths = torch.full(q.shape[:1], k.shape[1], device=q.device)
    return _attend(q, kv, lengths, dropout_p, return_attn_probs, alibi_slopes=alibi_slopes, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attends from `q` `[tokens, heads, dim]` over `k` and `v`, which are packed likewise or are pages.

    Returns the output, or `(output, lse, an empty tensor)` with `lse` as `[heads, tokens]`.
    """
    require_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    require_axes("cu_seqlens_k", cu_seqlens_k, "batch + 1")
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(f"cu_seqlens_k has {len(cu_seqlens_k)} entries, but cu_seqlens_q has {len(cu_seqlens_q)}")
    if can_read(cu_seqlens_k) and (cu_seqlens_k.diff() < 0).any():
        raise ValueError("cu_seqlens_k must never decrease")
    options = options_of(q, Window.of(window_size, causal), softmax_scale, softcap, cu_seqlens_q, max_seqlen_q)
    if block_table is None:
        require_axes("k", k, "tokens", "kv_heads", "dim")
        require_axes("v", v, "tokens", "kv_heads", "dim")
        # All requests share one block, in which the tokens of the earlier ones are left padding.
        k, v, block_table = k[None], v[None], cu_seqlens_k.new_zeros(cu_seqlens_k.shape[0] - 1, 1)
        lengths, options["seq_starts"] = cu_seqlens_k[1:], cu_seqlens_k[:-1]
    else:
        require_axes("k", k, "blocks", "block_size", "kv_heads", "dim")
        require_axes("v", v, "blocks", "block_size", "kv_heads", "dim")
        lengths = cu_seqlens_k.diff()
    kv = xqa.KVBlockArray(_channels_adjacent(k), _channels_adjacent(v), block_table, layout="NHD")
    return _attend(q, kv, lengths, dropout_p, return_attn_probs, alibi_slopes=alibi_slopes, **options)


def _channels_adjacent(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _attend(q: Tensor, kv: Cache, lengths: Tensor, dropout_p: float, return_attn_probs: bool, **options: Any) -> Any:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p must be 0, because xqa is for inference, got {dropout_p}")
    if not return_attn_probs:
        return xqa.decode_attention(q, kv, lengths, **options)
    out, lse = xqa.decode_attention(q, kv, lengths, return_lse=True, **options)
    return out, heads_first(lse, empty=math.inf), q.new_empty(0)  # FlashAttention fills the last only with dropout
