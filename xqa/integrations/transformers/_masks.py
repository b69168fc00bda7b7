"""Reads the mask that a model built for its own attention, and proves the reading before it is used."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from xqa._torch.private import assert_async

Visibility = dict[str, Any]  # `seq_lens`, and the options of `xqa.decode_attention` that hide tokens


class _Reading(NamedTuple):
    visibility: Visibility | None
    kind: tuple[int, bool]
    first_layer: int


_readings = WeakTensorKeyDictionary()


def read_once(mask: Tensor, batch: int, causal: bool, config: Any, layer: object) -> Visibility | None:
    """`read`, once per forward pass. A layer that meets a mask again rereads it, as it may have been edited."""
    reading, kind = _readings.get(mask), (id(config), causal)
    if reading is None or reading.kind != kind or reading.first_layer == id(layer):
        chunk = getattr(config, "attention_chunk_size", None)
        reading = _readings[mask] = _Reading(read(mask, batch, causal, chunk), kind, id(layer))
    return reading.visibility


def read(mask: Tensor, batch: int, causal: bool, chunk: int | None) -> Visibility | None:
    """What gives exactly this `[batch or 1, 1, queries, keys]` mask, or None. It waits for a GPU."""
    visible, is_unbiased = _visible(mask, batch)
    span = _span(visible, causal)
    widest = visible.sum(dim=2).amax()
    facts = [is_unbiased, _gives(visible, span, widest).all(), widest, (span["seq_lens"] - span["seq_starts"]).amax()]
    unbiased, exact, window, longest = torch.stack(facts).tolist()
    if not unbiased or window == 0:
        return None
    if exact:
        return span | {"window": window if window < longest else None}
    # A sliding cache always keeps the start of the first query's chunk, which is then the first visible token.
    return span | {"chunk": chunk} if chunk is not None and _gives(visible, span, None, chunk).all() else None


def read_in_graph(mask: Tensor, batch: int, causal: bool, window: int | None) -> tuple[Visibility, Visibility]:
    """A graph cannot branch on a mask. So there are two readings, and each request is empty in one of them.

    The first is a start, a length and the layer's window. The second lists tokens, for a request that is not that.
    """
    visible, is_unbiased = _visible(mask, batch)
    if mask.is_floating_point():
        assert_async(is_unbiased, "xqa cannot add a mask's bias inside a graph: call disable(model)")
    window = window if causal and visible.shape[1] > 1 else None  # a single query's start says it all
    span, keys = _span(visible, causal), visible.shape[2]
    exact = _gives(visible, span, window)
    span |= {"seq_lens": span["seq_lens"] * exact, "seq_starts": span["seq_starts"] * exact, "window": window}
    listed = torch.where(visible, torch.arange(keys, dtype=torch.int32, device=mask.device), -1)
    return span, {"seq_lens": ~exact * keys, "causal": False, "token_indices": listed}


def whole(batch: int, length: int, causal: bool, device: torch.device) -> Visibility:
    seq_lens = torch.full((batch,), length, dtype=torch.int32, device=device)
    return {"seq_lens": seq_lens} if causal else {"seq_lens": seq_lens, "causal": False}


def shifted(visibility: Visibility, first: int) -> Visibility:
    """The same tokens, in a cache that holds `first` others before them."""
    if first == 0:
        return visibility
    seq_lens = visibility["seq_lens"]
    starts = visibility["seq_starts"] if "seq_starts" in visibility else torch.zeros_like(seq_lens)
    moved = {"seq_lens": seq_lens + first, "seq_starts": starts + first}
    if "token_indices" in visibility:
        moved["token_indices"] = visibility["token_indices"] + first  # a skipped one stays before the start
    return visibility | moved


def _visible(mask: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Which keys each query sees, and whether the mask says nothing else."""
    mask = mask[:, 0].expand(batch, -1, -1)
    if not mask.is_floating_point():
        return mask, mask.new_ones(())
    visible = mask == 0
    return visible, (visible | (mask <= torch.finfo(mask.dtype).min)).all()


def _span(visible: Tensor, causal: bool) -> Visibility:
    slot = torch.arange(visible.shape[2], device=visible.device)
    lens = ((slot + 1) * visible[:, -1]).amax(dim=1)
    span = {"seq_lens": lens, "seq_starts": visible.any(dim=1).to(torch.uint8).argmax(dim=1).minimum(lens)}
    return span if causal else span | {"causal": False}


def _gives(visible: Tensor, span: Visibility, window: Tensor | int | None, chunk: int | None = None) -> Tensor:
    """For each request, whether it sees just what these options show."""
    _, queries, keys = visible.shape
    slot = torch.arange(keys, device=visible.device)
    starts, ends = span["seq_starts"][:, None, None], span["seq_lens"][:, None, None]
    if span.get("causal", True):
        ends = ends + torch.arange(1 - queries, 1, device=visible.device)[:, None]
        starts = starts if window is None else torch.maximum(starts, ends - window)
        starts = starts if chunk is None else starts + (ends - 1 - starts).clamp(min=0) // chunk * chunk
    return (((slot >= starts) & (slot < ends)) == visible).flatten(1).all(dim=1)
