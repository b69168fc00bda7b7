"""Between the mask that a model gives its attention and the options of `xqa.decode_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

import xqa

MASK_TYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)
VISIBILITY = {"seq_lens", "seq_starts", "causal", "lookahead", "window", "sink_tokens", "chunk", "token_indices"}
_LONG = 1024  # a mask with fewer entries for each request costs less to apply than to bound


def mask_options(mask: Tensor | None, bias: Tensor | None, query: Tensor, needs_positions: bool) -> dict[str, Any]:
    """Passes on a mask and a position bias, each `[batch, heads, queries, keys]` or with axes of 1.

    Nothing is remembered, since a model may edit a mask between layers, and nothing waits for the device.
    """
    options: dict[str, Any] = {} if query.shape[2] == 1 else {"causal": False}
    if mask is not None and (needs_positions or torch.compiler.is_compiling() or mask.numel() > _LONG * mask.shape[0]):
        if mask.is_floating_point():  # the kernels skip what -inf hides, but eager masks hide with a finite number
            mask = torch.threshold(mask, torch.finfo(mask.dtype).min, -math.inf)
        options |= _bounds(mask, query.shape[0], query.shape[2] if needs_positions else None)
    mask = joined(mask, bias)
    if mask is not None:
        options["mask"] = (mask if mask.dtype in (torch.bool, query.dtype) else mask.float()).transpose(1, 2)
    return options


def joined(mask: Tensor | None, other: Tensor | None) -> Any:
    """One mask with the effect of both."""
    if mask is None or other is None:
        return other if mask is None else mask
    if mask.is_floating_point() == other.is_floating_point():
        return mask + other if mask.is_floating_point() else mask & other
    return torch.where(other, mask, -math.inf) if mask.is_floating_point() else torch.where(mask, other, -math.inf)


def mask_for_stock(mask: Tensor | None, query: Tensor, keys: int, options: dict[str, Any], more: Any) -> Tensor:
    """`mask`, narrowed by these options of VISIBILITY and by a `mask` option. The core says what they mean."""
    batch, heads, queries, _ = query.shape
    lists = options.get("token_indices")
    kv_heads = lists.shape[2] if lists is not None and lists.dim() == 4 else 1
    q, k = (torch.zeros(batch, count, kv_heads, 1, device=query.device) for count in (queries, keys))
    shown: dict[str, Any] = {"seq_lens": torch.full((batch,), keys, device=query.device), "impl": "torch"}
    shown |= {name: setting for name, setting in options.items() if name in VISIBILITY}
    seen = xqa.index_scores(q, xqa.KVLinearBuffer(k, k, layout="NHD"), head_weights=q[..., 0], **shown).isfinite()
    seen = joined(seen if kv_heads == 1 else seen.repeat_interleave(heads // kv_heads, dim=2), more).transpose(1, 2)
    return joined(joined(mask, seen), query.new_zeros(())).to(query.dtype).clamp(min=torch.finfo(query.dtype).min)


def _bounds(mask: Tensor, batch: int, queries: int | None) -> dict[str, Tensor]:
    """Each request's first visible token and its end, so that the kernels share out only the tokens between."""
    seen = mask.amax(dim=(1, 2))
    seen = seen > -math.inf if seen.is_floating_point() else seen
    counts = torch.arange(1, mask.shape[3] + 1, dtype=torch.int32, device=mask.device)
    ends = (seen * counts).amax(dim=1)
    if queries is not None:  # a window counts back from a query's own slot, which right padding hides
        first_row = mask[:, :, 0] > -math.inf if mask.is_floating_point() else mask[:, :, 0]
        ends = ends.amax().maximum((first_row * counts).amax() + queries - 1).clamp(max=mask.shape[3])
    return {"seq_starts": seen.max(dim=1).indices.expand(batch), "seq_lens": ends.expand(batch)}
