"""What the latent calls have in common: DeepSeek's packed tokens, and lists of places in a pool."""

from typing import Any

import torch
from torch import Tensor

import xqa

_LATENT, _ROTARY = 512, 64
_QUERY_DIMS = {656: _LATENT + _ROTARY, 584: _LATENT, 528: _LATENT, 288: _LATENT}  # by the bytes of a token


def whole_pool(cache: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """A table and lengths that give every request all of the blocks, so that a token's index is its place."""
    blocks, block_size = cache.shape[:2]
    table = torch.arange(blocks, dtype=torch.int32, device=cache.device)
    return table.expand(batch, -1), table.new_full((batch,), blocks * block_size)


def shortened(lists: Tensor, lengths: Tensor) -> Tensor:
    """Keeps the first `lengths` entries of each list. `lengths` broadcasts to `lists.shape[:-1]`."""
    return lists.masked_fill(torch.arange(lists.shape[-1], device=lists.device) >= lengths[..., None], -1)


def attend_to_packed(
    name: str, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, out: Tensor, **options: Any
) -> Tensor:
    """Reads `cache` `[blocks, block_size, 1, bytes]` in place, and fills `out`. Returns the `lse`."""
    size, value_dim = cache.shape[-1], out.shape[-1]
    if cache.element_size() != 1 or cache.shape[2] != 1 or size not in _QUERY_DIMS:
        found = f"{cache.dtype}{[*cache.shape]}"
        raise ValueError(f"{name} must hold one head, in tokens of 656, 584, 528 or 288 bytes, got {found}")
    if q.shape[-1] != _QUERY_DIMS[size] or value_dim != _LATENT:
        wanted = f"queries of {_QUERY_DIMS[size]} channels and values of {_LATENT}"
        raise ValueError(f"{name} has tokens of {size} bytes, which need {wanted}, got {q.shape[-1]} and {value_dim}")
    tokens = cache.view(torch.uint8)

    def attend(q: Tensor, qv: Tensor | None, k: Tensor, v: Tensor, out: Tensor, **scales: Any) -> Tensor:
        kv = xqa.KVBlockArray(k, v, table, layout="NHD", **scales)
        return xqa.decode_attention(q, kv, lengths, qv=qv, out=out, return_lse=True, **options)[1]

    if size == 656:
        latent, scales, rotary = tokens.split([_LATENT, 16, 2 * _ROTARY], dim=-1)
        k, v = rotary.view(torch.bfloat16), latent.view(torch.float8_e4m3fn)
        return attend(q[..., _LATENT:], q[..., :_LATENT], k, v, out, v_token_scales=scales.view(torch.float32))

    if size == 584:
        narrow, wide, scales = _v4_parts(name, tokens)
        q_narrow, q_wide = q[..., :-_ROTARY], q[..., -_ROTARY:]
        # The values are of two types, and a call's are of one. Each part takes a turn as values, the other as keys.
        attend(q_narrow, q_wide, narrow, wide, out[..., -_ROTARY:], k_token_scales=scales)
        return attend(q_wide, q_narrow, wide, narrow, out[..., :-_ROTARY], v_token_scales=scales)

    if size == 528:
        latent, scales = tokens[..., :512].view(torch.float8_e4m3fn), tokens[..., 512:].view(torch.float8_e8m0fnu)
    else:
        latent, scales = tokens[..., :256].view(torch.float4_e2m1fn_x2), tokens[..., 256:].view(torch.float8_e4m3fn)
    return attend(q, None, latent, latent, out, k_token_scales=scales, v_token_scales=scales)


def _v4_parts(name: str, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A block holds each token's 448 E4M3 and 64 bfloat16 values, and then each token's 7 scales and a spare byte."""
    block_size = tokens.shape[1]
    if not tokens[:1].is_contiguous():
        raise ValueError(f"each block of {name} must be contiguous, but its strides are {tokens.stride()}")
    values, scales = tokens.flatten(1).split([576 * block_size, 8 * block_size], dim=1)
    narrow, wide = values.unflatten(1, (block_size, 1, 576)).split([_LATENT - _ROTARY, 2 * _ROTARY], dim=-1)
    scales = scales.unflatten(1, (block_size, 1, 8))[..., :7]
    return narrow.view(torch.float8_e4m3fn), wide.view(torch.bfloat16), scales.view(torch.float8_e8m0fnu)
