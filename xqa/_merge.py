"""Attention over a whole cache, from attention over its parts."""

import math

import torch
from torch import Tensor

from xqa._caches import Array, require_array
from xqa._dispatch import dlpack


def merge_states(outs: Array, lses: Array) -> tuple[Array, Array]:
    """Merges the results of attention over disjoint sets of tokens.

    Args:
        outs: `[parts, ..., dim]`. A part whose `lse` is infinite is left out, whatever it holds: xqa marks an empty
            one with `-inf`, and FlashAttention with `+inf`.
        lses: float32 `[parts, ...]`.

    Returns:
        `(out, lse)` over the union of the parts: zeros and `-inf` where all are empty.
    """
    require_array("outs", outs)
    require_array("lses", lses)
    if isinstance(outs, Tensor) and isinstance(lses, Tensor):
        return _merge(outs, lses)
    with dlpack.on_stream_of(outs):
        out, lse = _merge(dlpack.to_torch("outs", outs), dlpack.to_torch("lses", lses))
        return dlpack.like(outs, out), dlpack.like(outs, lse)


def _merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    if outs.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        raise TypeError(f"outs must have dtype float32, float16, bfloat16 or float8_e4m3fn, not {outs.dtype}")
    if lses.dtype != torch.float32:
        raise TypeError(f"lses must have dtype float32, not {lses.dtype}")
    if outs.dim() < 2 or lses.shape != outs.shape[:-1]:
        raise ValueError(
            f"outs must be [parts, ..., dim] and lses [parts, ...], not {[*outs.shape]} and {[*lses.shape]}"
        )
    if lses.device != outs.device:
        raise ValueError(f"lses is on device {lses.device}, but outs is on {outs.device}")

    lses = lses.masked_fill(lses == math.inf, -math.inf)
    # softmax, unlike exp(lses - lse), loses nothing to the rounding of a large lse.
    weighted = outs.to(torch.float32, copy=True).mul_(lses.softmax(dim=0).unsqueeze(-1))
    weighted.masked_fill_((lses == -math.inf).unsqueeze(-1), 0)
    return weighted.sum(dim=0).to(outs.dtype), lses.logsumexp(dim=0)
