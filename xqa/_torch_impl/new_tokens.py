"""Rotating, quantising and storing the new tokens."""

import torch
from torch import Tensor

from xqa._torch_impl.batch import Arguments, Batch, Cache


def rotated(call: Arguments, batch: Batch, vectors: Tensor) -> Tensor:
    """`vectors` as float32 `[tokens, heads, dim]`, after RoPE if there is any."""
    vectors = vectors.flatten(0, -3).float()
    if call.rope_cos is None or call.rope_sin is None or len(call.rope_cos) == 0:
        return vectors
    positions = batch.positions()
    rows = positions.clamp(0, len(call.rope_cos) - 1)
    cos, sin = (table[rows, None].float() for table in (call.rope_cos, call.rope_sin))
    pairs = cos.shape[-1]
    if call.rope_interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    x, y, result = vectors[..., first], vectors[..., second], vectors.clone()
    result[..., first] = x * cos - y * sin
    result[..., second] = x * sin + y * cos
    return result.where(positions[:, None, None] >= 0, vectors)  # padding has no position


def append(call: Arguments, cache: Cache, batch: Batch) -> None:
    assert call.k is not None
    if batch.tokens == 0 or batch.size == 0 or cache.is_empty or (call.slots is None and cache.capacity == 0):
        return
    kept = ~batch.per_token(batch.faulty, padding=True)
    if call.slots is not None:
        flat = call.slots.flatten().long()
        row, slot = flat // cache.slots, flat % cache.slots
    else:
        token = batch.range(batch.tokens) + batch.per_token(batch.prefix - batch.first, padding=0)
        row, slot = cache.locate(batch.owner.clamp(max=batch.size - 1), token, writing=True)
        kept &= token >= 0
    kept &= cache.has_row(row)

    # Selecting the kept tokens would synchronise. Each skipped one repeats a kept one's write instead.
    source = torch.where(kept, batch.range(batch.tokens), kept.int().argmax())
    place = row[source].clamp(0, cache.rows - 1), slot[source]

    def store(target: Tensor, vectors: Tensor, scale: Tensor) -> None:
        stored = _quantised(vectors[source] / scale, target.dtype)
        if target.element_size() == 1:  # float8 lacks indexing on some devices
            target, stored = target.view(torch.int8), stored.view(torch.int8)
        target[place] = torch.where(kept.any(), stored, target[place])

    store(cache.k, rotated(call, batch, call.k), cache.k_scale)
    if call.v is not None and cache.v.data_ptr() != cache.k.data_ptr():
        store(cache.v, call.v.flatten(0, -3).float(), cache.v_scale)


def _quantised(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return values.nan_to_num(0).clamp(-127, 127).round().to(dtype)
    return (values.clamp(-448, 448) if dtype == torch.float8_e4m3fn else values).to(dtype)
