"""FlashAttention 2's forward calls, served by xqa. See docs/compat.md."""

from typing import Any

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import Options, can_read, shape_of
from xqa.compat._flash_attention import Cache, attend_with_cache, cache_of, counts_of, new_tokens_of, options_of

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
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot be used with block_table")
    batch, q_len = counts_of("q", q)
    options = options_of(q_len, softmax_scale, causal, window_size, softcap, num_splits)
    options |= {"seq_starts": cache_leftpad, "alibi_slopes": alibi_slopes, "flash_lse": bool(return_softmax_lse)}
    kv = cache_of(k_cache, v_cache, block_table, cache_batch_idx)
    new = new_tokens_of(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    return attend_with_cache(q, kv, batch, cache_seqlens, new, options, None)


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
    (batch, q_len), (rows, length) = counts_of("q", q), counts_of("k", k)
    if not batch == rows == counts_of("v", v)[0]:
        raise ValueError(f"k and v must hold the {batch} requests of q, got {len(k)} and {len(v)}")
    options = options_of(q_len, softmax_scale, causal, window_size, softcap, 0)
    kv = xqa.KVLinearBuffer(_channels_adjacent(k), _channels_adjacent(v), layout="NHD", single_use=True)
    lengths = torch.full((batch,), length, device=q.device)
    return _attend(q, kv, lengths, dropout_p, alibi_slopes, return_attn_probs, options)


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
    shape_of("cu_seqlens_q", cu_seqlens_q)
    batch, q_len = counts_of("q", q, cu_seqlens_q, max_seqlen_q)
    if shape_of("cu_seqlens_k", cu_seqlens_k) != (batch + 1,):
        raise ValueError(f"cu_seqlens_k must have the {batch + 1} entries of cu_seqlens_q, got {[*cu_seqlens_k.shape]}")
    if can_read(cu_seqlens_k) and (entries := cu_seqlens_k.tolist()) != sorted(entries):
        raise ValueError("cu_seqlens_k must never decrease")
    options = options_of(q_len, softmax_scale, causal, window_size, softcap, 0)
    options |= {"cu_seqlens_q": cu_seqlens_q, "max_q_len": q_len}
    for name, tensor in ("k", k), ("v", v):
        shape_of(name, tensor, *(("tokens",) if block_table is None else ("blocks", "block_size")), "kv_heads", "dim")
    if block_table is None:
        # All requests share one block, in which the tokens of the earlier ones are left padding.
        k, v, block_table = k[None], v[None], cu_seqlens_k.new_zeros(batch, 1)
        lengths, options["seq_starts"] = cu_seqlens_k[1:], cu_seqlens_k[:-1]
    else:
        lengths = cu_seqlens_k.diff()
    kv = xqa.KVBlockArray(_channels_adjacent(k), _channels_adjacent(v), block_table, layout="NHD", single_use=True)
    return _attend(q, kv, lengths, dropout_p, alibi_slopes, return_attn_probs, options)


def _channels_adjacent(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def _attend(q: Tensor, kv: Cache, lengths: Tensor, dropout: float, slopes: Any, probs: bool, options: Options) -> Any:
    if dropout != 0:
        raise NotImplementedError(f"dropout_p must be 0, because xqa is for inference, got {dropout}")
    result = xqa.decode_attention(q, kv, lengths, alibi_slopes=slopes, flash_lse=bool(probs), **options)
    return (*result, q.new_empty(0)) if probs else result  # FlashAttention fills the last only with dropout
