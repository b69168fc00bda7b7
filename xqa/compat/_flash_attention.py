"""What FlashAttention 2 and 3 have in common: their masks, their caches, and how new tokens are turned and stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import xqa
from xqa.compat._arguments import Options, can_read, integer, owners, shape_of, widened

Cache = xqa.KVLinearBuffer | xqa.KVBlockArray


class NewTokens(NamedTuple):
    """What a call appends. `offsets` packs them, and `rotary_starts` is each request's first row of `rope`."""

    k: Tensor
    v: Tensor
    rope: xqa.Rope | None
    offsets: Tensor | None = None
    rotary_starts: Tensor | None = None


def counts_of(name: str, tokens: Tensor, offsets: Tensor | None = None, longest: Any = None) -> tuple[int, int]:
    """The requests, and the most tokens that one has."""
    if offsets is None:
        batch, length, _, _ = shape_of(name, tokens, "batch", "length", "heads", "dim")
        return batch, length
    shape_of(name, tokens, "tokens", "heads", "dim")
    return shape_of(f"cu_seqlens_{name}", offsets, "batch + 1")[0] - 1, integer(f"max_seqlen_{name}", longest)


def options_of(q_len: int, scale: float | None, causal: bool, window_size: Any, softcap: float, splits: int) -> Options:
    """What every FlashAttention call has. A negative side of the window is unbounded."""
    sides = window_size.tolist() if type(window_size) is Tensor else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = integer("window_size[0]", sides[0]), integer("window_size[1]", sides[1])
    if softcap is None:
        raise TypeError("softcap must be a float: 0.0 turns it off")
    if splits < 0:
        raise ValueError(f"num_splits must not be negative, got {splits}")
    options: Options = {"scale": scale}
    if left >= 0:
        options["window"] = left + 1
    if q_len > 1 and right != 0 and not causal:
        options |= {"causal": False, "lookahead": right if right > 0 else None}
    if softcap > 0:
        options["softcap"] = softcap
    if splits > 0:
        options["batch_invariant"] = True
    return options


def cache_of(k_cache: Tensor, v_cache: Tensor, table: Tensor | None, rows: Tensor | None, **scales: Any) -> Cache:
    if rows is not None:
        shape_of("cache_batch_idx", rows, "batch")
        if table is not None and can_read(rows) and ((rows < 0) | (rows >= len(table))).any():
            raise ValueError(f"cache_batch_idx must name rows of page_table, which has {len(table)}")
        table = rows[:, None] if table is None else table.index_select(0, rows)  # a row is one large block
    if table is None:
        return xqa.KVLinearBuffer(k_cache, v_cache, layout="NHD", single_use=True, **scales)
    return xqa.KVBlockArray(k_cache, v_cache, table, layout="NHD", single_use=True, **scales)


def new_tokens_of(k: Any, v: Any, cos: Any, sin: Any, interleaved: bool, *packing: Tensor | None) -> NewTokens | None:
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and need k and v")
    if k is None:
        return None
    dim, rope = shape_of("k", k)[-1:].numel(), None
    shape_of("v", v)
    if cos is not None:
        tables = shape_of("rotary_cos", cos, "positions", "rotated_dim / 2")
        if shape_of("rotary_sin", sin) != tables or 2 * tables[1] > dim:
            raise ValueError("rotary_cos and rotary_sin must be [positions, rotated_dim / 2], within the head dim")
        rope = xqa.Rope(widened(cos), widened(sin), interleaved=interleaved)
    return NewTokens(widened(k), widened(v), rope, *packing)


def attend_with_cache(
    q: Tensor, kv: Cache, batch: int, cached: Any, new: NewTokens | None, options: Options, unscaled: Cache | None
) -> Any:
    """Stores `new` after `cached` tokens, through `unscaled` if that is given, and attends over `kv`."""
    if new is None:
        lengths = _per_request("cache_seqlens", _capacity(kv) if cached is None else cached, batch, q)
        return xqa.decode_attention(q, kv, lengths, **options)

    if cached is None:
        raise ValueError("k and v need cache_seqlens")
    requests, count = counts_of("k", new.k, new.offsets, 0)
    if requests != batch:
        raise ValueError(f"k must hold the {batch} requests of q")
    starts = cached = _per_request("cache_seqlens", cached, batch, q)
    if can_read(cached) and min(cached.tolist(), default=0) < 0:  # the new tokens would hide it
        raise ValueError(f"cache_seqlens must not be negative, got {int(cached.min())}")
    lengths = cached + (count if new.offsets is None else new.offsets.diff())

    appended: Options = {"k": new.k, "v": new.v, "rope": new.rope}
    if new.rope is not None and new.rotary_starts is not None:
        starts = _per_request("rotary_seqlens", new.rotary_starts, batch, q)
        appended["rope_positions"] = _positions(new.k, new.offsets, starts, advance=True)
    offsets, advance = options.get("cu_seqlens_q"), new.rope is None or _is_masked(kv, options)
    if advance and unscaled is None and new.offsets is offsets and new.k.shape[-3] == q.shape[-3]:
        return xqa.decode_attention(q, kv, lengths, **appended, **options)

    lengths = _once_accepted(q, kv, lengths, options)
    if new.rope is not None:
        q = _rotated(q, new.rope, _positions(q, offsets, starts, advance=advance))
    xqa.append_kv(unscaled or kv, seq_lens=lengths, cu_seqlens_q=new.offsets, **appended)
    return xqa.decode_attention(q, kv, lengths, **options)


def _capacity(kv: Cache) -> int:
    slots = shape_of("k_cache", kv.k, "rows", "slots", "kv_heads", "dim")[1]
    return slots * kv.block_table.shape[-1] if isinstance(kv, xqa.KVBlockArray) else slots


def _is_masked(kv: Cache, options: Options) -> bool:
    """With no mask, FlashAttention turns every query as it does the first. A side that spans the cache is no mask."""
    if options.get("causal", True) or "chunk" in options:
        return True
    capacity = _capacity(kv)
    return options.get("window", capacity + 1) <= capacity or (options["lookahead"] or capacity) < capacity


def _once_accepted(q: Tensor, kv: Cache, lengths: Tensor, options: Options) -> Tensor:
    """Tries the attention with nothing to see, so that whatever it refuses is refused before the cache is written.

    Only a CPU raises for the contents of a tensor, so elsewhere the trial needs no tokens.
    """
    hidden = q.new_zeros((), dtype=torch.bool).expand(*[1] * (q.dim() - 1), _capacity(kv)) if q.is_cpu else None
    options = {**options, "return_lse": False, "flash_lse": False, "mask": hidden}
    trial = xqa.decode_attention(q, kv, lengths if q.is_cpu else torch.zeros_like(lengths), **options)
    return lengths + trial.isinf().sum()  # adds 0, but a compiler can now neither drop the trial nor run it later


def _per_request(name: str, value: Any, batch: int, q: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((batch,), integer(name, value), device=q.device)
    if value.shape == (batch,):
        return value
    if value.shape not in ((), (1,)):
        raise ValueError(f"{name} must be an integer or [batch] = [{batch}], got {tuple(value.shape)}")
    return value.to(q.device).expand(batch)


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
    scratch = xqa.KVLinearBuffer(turned, torch.empty_like(turned), layout="NHD", single_use=True)
    xqa.append_kv(scratch, queries, queries, slots=slots, rope=rope, rope_positions=positions.flatten())
    return turned.view(q.shape)
