"""Reads the mask that a model built for its own attention, and proves the reading before it is used."""

from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary


class Span(NamedTuple):
    """A mask, in xqa's terms."""

    seq_lens: torch.Tensor
    seq_starts: torch.Tensor | None = None
    window: int | None = None


class _Reading(NamedTuple):
    span: Span | None
    model: int
    first_layer: int


_readings = WeakTensorKeyDictionary()


def shared_span(mask: torch.Tensor, batch: int, model: object, layer: object) -> Span | None:
    """`read_span`, once per forward pass. A layer that meets a mask again rereads it, as it may have been edited."""
    reading = _readings.get(mask)
    if reading is None or reading.model != id(model) or reading.first_layer == id(layer):
        reading = _readings[mask] = _Reading(read_span(mask, batch), id(model), id(layer))
    return reading.span


def read_span(mask: torch.Tensor, batch: int) -> Span | None:
    """The span that gives exactly this `[batch or 1, 1, queries, keys]` mask, or None if there is none."""
    mask = mask[:, 0].expand(batch, -1, -1)
    visible = mask == 0 if mask.is_floating_point() else mask
    _, queries, keys = visible.shape
    slot = torch.arange(keys, device=mask.device)

    lens = ((slot + 1) * visible[:, -1]).amax(dim=1)
    starts = visible.any(dim=1).to(torch.uint8).argmax(dim=1)
    widest = visible.sum(dim=2).amax()

    ends = (lens[:, None] + torch.arange(1 - queries, 1, device=mask.device))[..., None]
    rebuilt = (slot < ends) & (slot >= torch.maximum(starts[:, None, None], ends - widest))
    right = rebuilt == visible
    if mask.is_floating_point():
        right &= visible | (mask <= torch.finfo(mask.dtype).min)  # any other value is a bias

    exact, window, longest = torch.stack([right.all(), widest, (lens - starts).amax()]).tolist()
    if not exact or window == 0:
        return None
    return Span(lens, starts, window if window < longest else None)
