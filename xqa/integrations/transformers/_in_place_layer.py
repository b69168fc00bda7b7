"""A linear cache layer in the model's own type."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


def with_room(length: int, capacity: int) -> int:
    """How many slots to allocate. Growing by an eighth makes copies rare and wastes little."""
    return capacity if 0 < length <= capacity else length + max(length // 8, 256)


class InPlaceLayer(DynamicLayer):
    """A `DynamicLayer` whose `keys` and `values` are the leading slots of larger buffers.

    Whatever replaces those two attributes (beam search, offloading, a user's eviction policy) keeps working: the next
    update sees that they have left the buffers, and moves them into new ones.
    """

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, capacity: int = 0) -> None:
        super().__init__()
        self.capacity = capacity
        self._buffers: list[torch.Tensor | None] = [None, None]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if torch.is_grad_enabled() or torch.compiler.is_compiling():  # neither can follow writes through views
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = self._extend(0, self.keys, key_states)
        self.values = self._extend(1, self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._buffers = [None, None]  # or beam search would hold every layer twice

    def reset(self) -> None:
        super().reset()
        self._buffers = [None, None]

    def _extend(self, which: int, held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        batch, heads, count, dim = new.shape
        length = held.shape[2] if held.dim() == 4 else 0
        if length and held.shape != (batch, heads, length, dim):
            raise ValueError(f"the cache holds states of shape {tuple(held.shape)}, but got {tuple(new.shape)}")

        buffer = self._buffers[which]
        if buffer is None or not (length and _can_grow_in(buffer, held, count)):
            buffer = self._buffers[which] = new.new_empty(batch, heads, with_room(length + count, self.capacity), dim)
            if length:
                buffer[:, :, :length] = held
        buffer[:, :, length : length + count] = new
        return buffer[:, :, : length + count]


def _can_grow_in(buffer: torch.Tensor, held: torch.Tensor, count: int) -> bool:
    return (
        held.data_ptr() == buffer.data_ptr()
        and held.stride() == buffer.stride()
        and held.shape[0] == buffer.shape[0]
        and held.shape[2] + count <= buffer.shape[2]
        and (torch.is_inference_mode_enabled() or not buffer.is_inference())
    )
