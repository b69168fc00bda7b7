"""Rotating and storing the new tokens."""

import torch
from torch import Tensor

from xqa._reference.batch import Batch
from xqa._reference.cache import Arguments, Cache


def is_past_rope_tables(call: Arguments) -> Tensor | bool:
    """For each new token, whether its entry of `rope_positions` is out of range."""
    if call.rope_positions is None:
        return False
    rows = call.rope_positions.flatten()
    return (rows < 0) | (rows >= len(call.rope_cos))


def rotated(call: Arguments, batch: Batch, vectors: Tensor) -> Tensor:
    """`vectors` as float32 `[tokens, heads, dim]`, after RoPE if there is any."""
    vectors = vectors.flatten(0, -3).float()
    if call.rope_cos is None or len(call.rope_cos) == 0:
        return vectors
    positions = batch.positions() if call.rope_positions is None else call.rope_positions.flatten()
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
    return result.where((positions == rows)[:, None, None], vectors)  # padding has no position


def append(call: Arguments, cache: Cache, batch: Batch) -> None:
    if batch.tokens == 0 or batch.size == 0 or cache.is_empty or (call.slots is None and cache.capacity == 0):
        return
    kept = ~(batch.per_token(batch.faulty, padding=True) | is_past_rope_tables(call))
    if call.slots is not None:
        flat = call.slots.flatten().long()
        row, slot = flat // cache.slots, flat % cache.slots
    else:
        token = batch.token_numbers()
        row, slot = cache.locate(batch.owner.clamp(max=batch.size - 1), token, writing=True)
        kept &= token >= 0
    kept &= cache.has_row(row)

    # Selecting the kept tokens would synchronise. Each skipped one repeats a kept one's write instead.
    source = torch.where(kept, batch.range(batch.tokens), kept.int().argmax())
    row, slot = row[source].clamp(0, cache.rows - 1), slot[source]
    cache.k.write(row, slot, rotated(call, batch, call.k)[source], only_if=kept.any())
    if call.v is not None and call.v_cache.data_ptr() != call.k_cache.data_ptr():
        cache.v.write(row, slot, call.v.flatten(0, -3)[source].float(), only_if=kept.any())
