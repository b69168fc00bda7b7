"""What FlashAttention 2 and 3 have in common: their masks, their caches, and how new tokens are turned and stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import can_read, integer, owners, require_axes, require_tensors_or_none, widened

Cache = xqa.KVLinearBuffer | xqa.KVBlockArray


class Window(NamedTuple):
    """How many positions a query sees before and after its own. None is all of them."""

    left: int | None
    right: int | None

    @classmethod
    def of(cls, window_size: Any, causal: bool) -> "Window":
        sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
        if not isinstance(sides, (tuple, list)) or len(sides) != 2:
            raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
        left, right = (integer("each side of window_size", side) for side in sides)
        return cls(None if left < 0 else left, 0 if causal else None if right < 0 else right)


class NewTokens(NamedTuple):
    """What a call appends. `offsets` packs them, and `rotary_starts` is each request's first row of `rope`."""

    k: Tensor
    v: Tensor
    rope: xqa.Rope | None
    offsets: Tensor | None = None
    rotary_starts: Tensor | None = None


def batch_of(name: str, tokens: Tensor, offsets_name: str, offsets: Tensor | None) -> int:
    if offsets is None:
        require_axes(name, tokens, "batch", "length", "heads", "dim")
        return tokens.shape[0]
    require_axes(name, tokens, "tokens", "heads", "dim")
    require_axes(offsets_name, offsets, "batch + 1")
    return offsets.shape[0] - 1


def options_of(
    q: Tensor,
    window: Window,
    softmax_scale: float | None,
    softcap: float,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    num_splits: int = 0,
) -> dict[str, Any]:
    """The options of `decode_attention` that every FlashAttention call has."""
    batch = batch_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    if softcap is None:
        raise TypeError("softcap must be a float: 0.0 turns it off")
    if num_splits < 0:
        raise ValueError(f"num_splits must not be negative, got {num_splits}")
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "window": None if window.left is None else window.left + 1,
        "softcap": softcap if softcap > 0 else None,
        "batch_invariant": bool(num_splits > 0),
    }
    q_len = q.shape[1]
    if cu_seqlens_q is not None:
        q_len = integer("max_seqlen_q", max_seqlen_q)
        options |= {"cu_seqlens_q": cu_seqlens_q, "max_q_len": q_len}

    if q_len <= 1 or window.right == 0:
        return options
    if window.right is None or window.right >= q_len - 1:
        return options | {"causal": False}
    band = torch.ones(q_len, q_len, dtype=torch.bool, device=q.device).tril_(window.right)
    return options | {"draft_mask": band.expand(batch, -1, -1)}


def cache_of(k_cache: Tensor, v_cache: Tensor, table: Tensor | None, rows: Tensor | None, **scales: Any) -> Cache:
    require_axes("k_cache", k_cache, "rows", "slots", "kv_heads", "dim")
    require_axes("v_cache", v_cache, "rows", "slots", "kv_heads", "dim")
    if rows is not None:
        require_axes("cache_batch_idx", rows, "batch")
        if table is not None and can_read(rows) and ((rows < 0) | (rows >= len(table))).any():
            raise ValueError(f"cache_batch_idx must name rows of page_table, which has {len(table)}")
        table = rows[:, None] if table is None else table.index_select(0, rows)  # a row is one large block
    if table is None:
        return xqa.KVLinearBuffer(k_cache, v_cache, layout="NHD", **scales)
    return xqa.KVBlockArray(k_cache, v_cache, table, layout="NHD", **scales)


def new_tokens_of(
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    interleaved: bool,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
) -> NewTokens | None:
    require_tensors_or_none(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and need k and v")
    if k is None or v is None:
        return None
    if rotary_cos is None or rotary_sin is None:
        return NewTokens(widened(k), widened(v), None, cu_seqlens_k_new)
    if rotary_cos.dim() != 2 or rotary_sin.shape != rotary_cos.shape or 2 * rotary_cos.shape[1] > k.shape[-1]:
        raise ValueError("rotary_cos and rotary_sin must be [positions, rotated_dim / 2], within the head dim")
    rope = xqa.Rope(widened(rotary_cos), widened(rotary_sin), interleaved=interleaved)
    return NewTokens(widened(k), widened(v), rope, cu_seqlens_k_new, rotary_seqlens)


def append_and_attend(
    q: Tensor,
    kv: Cache,
    cache_seqlens: Any,
    new: NewTokens | None,
    window: Window,
    options: dict[str, Any],
    *,
    unscaled: Cache | None = None,
) -> Any:
    """Stores `new` after `cache_seqlens` tokens, through `unscaled` if that is given, and attends over `kv`."""
    offsets = options.get("cu_seqlens_q")
    batch = batch_of("q", q, "cu_seqlens_q", offsets)
    capacity = kv.k.shape[1] * (kv.block_table.shape[-1] if isinstance(kv, xqa.KVBlockArray) else 1)
    if new is None:
        lengths = _per_request("cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, batch, q)
        return xqa.decode_attention(q, kv, lengths, **options)

    if cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens")
    if batch_of("k", new.k, "cu_seqlens_k_new", new.offsets) != batch:
        raise ValueError(f"k must hold the {batch} requests of q")
    cached = _per_request("cache_seqlens", cache_seqlens, batch, q)
    if can_read(cached) and (cached < 0).any():  # the new tokens would hide it
        raise ValueError(f"cache_seqlens must not be negative, got {int(cached.min())}")
    lengths = cached + (new.k.shape[1] if new.offsets is None else new.offsets.diff())

    starts, key_positions = cached, None
    if new.rotary_starts is not None:
        starts = _per_request("rotary_seqlens", new.rotary_starts, batch, q)
        key_positions = _positions(new.k, new.offsets, starts, advance=True)
    appended: dict[str, Any] = {"k": new.k, "v": new.v, "rope": new.rope, "rope_positions": key_positions}

    # With no mask, FlashAttention turns every query as it does the first. A side that spans the cache is no mask.
    is_masked = options.get("chunk") is not None or any(side is not None and side < capacity for side in window)
    advance = is_masked or options.get("max_q_len", q.shape[1]) == 1
    are_the_queries = new.offsets is offsets and new.k.shape[:-2] == q.shape[:-2]
    if are_the_queries and unscaled is None and (new.rope is None or advance):
        return xqa.decode_attention(q, kv, lengths, **appended, **options)

    if not torch.compiler.is_compiling():
        xqa.explain(q, kv, lengths, **options)  # a wrong argument must raise before the cache is written
    if new.rope is not None:
        q = _rotated(q, new.rope, _positions(q, offsets, starts, advance=advance))
    xqa.append_kv(unscaled or kv, seq_lens=lengths, cu_seqlens_q=new.offsets, **appended)
    return xqa.decode_attention(q, kv, lengths, **options)


def _per_request(name: str, value: Any, batch: int, q: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((batch,), integer(name, value), device=q.device)
    if value.shape not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must be an integer or [batch] = [{batch}], got {tuple(value.shape)}")
    return value if value.shape == (batch,) else value.to(q.device).expand(batch)


def _positions(tokens: Tensor, offsets: Tensor | None, starts: Tensor, *, advance: bool) -> Tensor:
    """Each token's row of the rotary tables, shaped `tokens.shape[:-2]`."""
    places = torch.arange(tokens.shape[-3], device=tokens.device)
    if offsets is None:
        return starts[:, None] + places * advance
    request = owners(offsets, tokens.shape[0])
    positions = starts[request] + (places - offsets[request]) * advance
    return positions.masked_fill(places >= offsets[-1], 0)


def _rotated(q: Tensor, rope: xqa.Rope, positions: Tensor) -> Tensor:
    """xqa turns a query only as it does that query's key, so these are appended, as keys, to a cache of their own."""
    if can_read(positions) and (positions >= len(rope.cos)).any():
        raise ValueError(f"rotary_cos has {len(rope.cos)} positions, too few for a query at {int(positions.max())}")
    queries = q.detach().flatten(0, -3)
    turned = queries.new_full((1, *queries.shape), torch.nan)  # a GPU skips a position outside the tables
    slots = torch.arange(queries.shape[0], device=q.device)
    scratch = xqa.KVLinearBuffer(turned, turned[..., :1], layout="NHD")
    xqa.append_kv(scratch, queries, None, slots=slots, rope=rope, rope_positions=positions.flatten())
    return turned.view(q.shape)
