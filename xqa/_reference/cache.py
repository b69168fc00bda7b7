"""Where each token is stored, and how its keys and values are read and written."""

from types import SimpleNamespace

import torch
from torch import Tensor

from xqa._C import MAX_TOKENS
from xqa._dispatch.call import channels_of
from xqa._numbers import choose_scales, indexable, narrowed, widened, with_scales

Arguments = SimpleNamespace  # every field of a call, given or not, as an attribute


def scale_tensor(number: float, tensor: Tensor | None, device: torch.device) -> Tensor:
    """Always a tensor, because a GPU divides by a Python number through its reciprocal."""
    return torch.full((), float(number), dtype=torch.float32, device=device) if tensor is None else tensor


class CacheTensor:
    """The keys or the values. Real value = stored x token scale x `factor`, which is `[kv_heads or 1, dim or 1]`."""

    def __init__(self, stored: Tensor, token_scales: Tensor | None, factor: Tensor, layout: str) -> None:
        slot_axis = 2 if layout == "HND" else 1
        self.stored = stored.transpose(1, slot_axis)
        self.token_scales = None if token_scales is None else token_scales.transpose(1, slot_axis)
        self.factor = factor if factor.dim() == 2 else factor.reshape(-1, 1)
        self.dim = channels_of(stored)

    def read(self, row: Tensor, slot: Tensor, head: Tensor) -> Tensor:
        """As float32, without the factor."""

        def gather(source: Tensor) -> Tensor:
            return indexable(source)[row, slot, head].view(source.dtype)

        values = widened(gather(self.stored))
        return values if self.token_scales is None else with_scales(values, gather(self.token_scales))

    def write(self, row: Tensor, slot: Tensor, values: Tensor, *, only_if: Tensor) -> None:
        """`values` are real, float32 `[tokens, kv_heads, dim]`."""

        def scatter(target: Tensor, source: Tensor) -> None:
            target = indexable(target)
            target[row, slot] = torch.where(only_if, indexable(source), target[row, slot])

        values = (values / self.factor).masked_fill_(self.factor == 0, 0)
        if (held := self.token_scales) is not None:
            values, scales = choose_scales(values, self.stored.dtype, held.shape[-1], held.dtype)
            scatter(held, scales)
        scatter(self.stored, narrowed(values, self.stored.dtype))


class Cache:
    def __init__(self, call: Arguments) -> None:
        k_factor = scale_tensor(call.k_scale, call.k_scales, call.k_cache.device)
        v_factor = scale_tensor(call.v_scale, call.v_scales, call.k_cache.device)
        self.k = CacheTensor(call.k_cache, call.k_token_scales, k_factor, call.layout)
        self.v = CacheTensor(call.v_cache, call.v_token_scales, v_factor, call.layout)
        self.rows, self.slots, self.heads, _ = self.k.stored.shape
        self.block_table, self.indirection = call.block_table, call.cache_indirection
        self.cyclic_from = None if call.cyclic_from is None else int(call.cyclic_from)
        self.shared_prefix = int(call.shared_prefix or 0)
        self.capacity = min(self.slots * (1 if self.block_table is None else self.block_table.shape[1]), MAX_TOKENS)
        self.is_empty = self.rows == 0 or self.slots == 0

    def locate(self, request: Tensor, token: Tensor, *, writing: bool = False) -> tuple[Tensor, Tensor]:
        """The row, which may be out of range, and the slot. A beam writes to its own row."""
        request = request.where(token >= self.shared_prefix, 0)
        if self.cyclic_from is not None:
            wrapped = self.cyclic_from + (token - self.cyclic_from) % (self.slots - self.cyclic_from)
            token = torch.where(token < self.slots, token, wrapped)
        token = token.clamp(0, self.capacity - 1)
        if self.block_table is not None:
            return self.block_table[request, token // self.slots].long(), token % self.slots
        if self.indirection is not None and not writing:
            return self.indirection[request, token].long(), token
        return request, token

    def has_row(self, row: Tensor) -> Tensor:
        return (row >= 0) & (row < self.rows)
