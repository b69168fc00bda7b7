"""What the latent calls have in common: DeepSeek's packed tokens, and lists of places in a pool."""

from __future__ import annotations  # or each call would evaluate those of its inner function

from typing import Any

import torch
from torch import Tensor

import xqa
from xqa import Encoded, KVFormat
from xqa.compat._arguments import owners, shape_of, signed

_LATENT = 512

# By a token's bytes and `cache_format`: its format, its channels, and whether its scales follow the block's tokens.
_TOKENS: dict[tuple[int, str | None], tuple[KVFormat | str, int, bool]] = {
    (656, None): ("deepseek", 576, False),
    (528, "v3.2-no-rope"): (KVFormat(torch.float8_e4m3fn, torch.float32, 128), 512, False),
    (528, "v4.1-interleaved"): ("mxfp8", 512, False),
    (288, "v4.1-interleaved"): ("nvfp4", 512, False),
    (528, "v4.1-split"): ("mxfp8", 512, True),
    (288, "v4.1-split"): ("nvfp4", 512, True),
}
if hasattr(torch, "float8_e8m0fnu"):
    _TOKENS[584, None] = KVFormat(torch.float8_e4m3fn, torch.float8_e8m0fnu, 64, torch.bfloat16), 512, True


def whole_pool(name: str, cache: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """A table and lengths that give every request all of the blocks, so that a token's index is its place."""
    blocks, block_size = cache.shape[:2]
    if blocks * max(block_size, 1) > xqa.MAX_TOKENS:
        raise ValueError(f"{name} has {blocks} blocks of {block_size}, but lists reach {xqa.MAX_TOKENS} tokens at most")
    table = torch.arange(blocks, dtype=torch.int32, device=cache.device)
    return table.expand(batch, -1), table.new_full((batch,), blocks * block_size)


def shortened(name: str, lists: Tensor, lengths: Tensor | None, batch: int | None, offsets: Any = None) -> Tensor:
    """Keeps the first `lengths` entries of each list. They are given by query, or by request if there is a `batch`."""
    if lengths is None:
        return lists
    shape, lengths = shape_of(name, lengths), signed(lengths)
    if shape == (batch,):
        lengths = lengths[:, None] if offsets is None else lengths[owners(offsets, lists.shape[0])]
    elif lengths.numel() == lists.flatten(0, -2).shape[0]:
        lengths = lengths.reshape(lists.shape[:-1])
    else:
        raise ValueError(f"{name} must have an entry for each request or query of {[*lists.shape]}, got {[*shape]}")
    return lists.masked_fill(torch.arange(lists.shape[-1], device=lists.device) >= lengths[..., None], -1)


def attend_to_packed(
    name: str, q: Tensor, cache: Tensor, named: str | None, value_dim: int, table: Any, lengths: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """Reads `cache` `[blocks, block_size, 1, bytes]` in place. Returns the output and the `lse`."""
    size = cache.shape[-1]
    names = [known for known_size, known in _TOKENS if known_size == size]
    if cache.element_size() != 1 or cache.shape[2] != 1 or not names:
        found = f"{cache.dtype}{[*cache.shape]}"
        raise ValueError(f"{name} must hold one head, in tokens of 656, 584, 528 or 288 bytes, got {found}")
    if named not in names:
        raise ValueError(f"{name} has tokens of {size} bytes, so cache_format must be one of {names}, not {named!r}")
    format, dim, is_split = _TOKENS[size, named]
    if q.shape[-1] != dim or value_dim != _LATENT:
        wanted = f"queries of {dim} channels and values of {_LATENT}"
        raise ValueError(f"{name} has tokens of {size} bytes, which need {wanted}, got {q.shape[-1]} and {value_dim}")
    format = KVFormat.of(format)
    keys = _split_blocks(name, cache, format, dim) if is_split else format.view(cache, dim)
    narrow = Encoded(keys.data, keys.scales)

    def attend(q: Tensor, k: Encoded, v: Encoded, **more: Any) -> tuple[Tensor, Tensor]:
        kv = KVFormat.cache(k, v, table, layout="NHD", single_use=True)
        return xqa.decode_attention(q, kv, lengths, return_lse=True, **options | more)

    if keys.rotary is None:
        return attend(q, narrow, narrow)
    wide, edge = Encoded(keys.rotary), keys.data.shape[-1]
    if edge == value_dim:
        return attend(q[..., edge:], wide, narrow, qv=q[..., :edge])
    # The values are of two types, and a call's are of one. Each part takes a turn as values, the other as keys.
    out = q.new_empty(q.shape) if options.get("out") is None else options["out"]
    attend(q[..., :edge], narrow, wide, qv=q[..., edge:], out=out[..., edge:])
    return out, attend(q[..., edge:], wide, narrow, qv=q[..., :edge], out=out[..., :edge])[1]


def _split_blocks(name: str, cache: Tensor, format: KVFormat, dim: int) -> Encoded:
    """A block holds each token's channels, and then each token's scales with any bytes that pad them."""
    if not cache[:1].is_contiguous():
        raise ValueError(f"each block of {name} must be contiguous, but its strides are {cache.stride()}")
    unscaled, (_, block_size, _, size) = KVFormat(format.dtype, rotary_dtype=format.rotary_dtype), cache.shape
    row, (count, dtype) = unscaled.vector_bytes(dim), format.parts(dim)["scales"]
    rows, scales = cache.view(torch.uint8).flatten(1).split([row * block_size, (size - row) * block_size], dim=1)
    data, _, rotary = unscaled.view(rows.unflatten(1, (block_size, 1, row)), dim)
    return Encoded(data, scales.unflatten(1, (block_size, 1, size - row))[..., :count].view(dtype), rotary)
