"""A cache layer in a form that only xqa reads in place: paged, 8-bit or both."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import CacheLayerMixin

import xqa

from ._in_place_layer import with_room

KVCache = xqa.KVLinearBuffer | xqa.KVBlockArray

# The stored value that the largest state seen so far maps to. The rest of the range is for later, larger states:
# FP8 can spare much of it, while each bit that INT8 spares is a bit of precision.
CALIBRATED_PEAK = {torch.float8_e4m3fn: 56.0, torch.int8: 96.0}
_CALIBRATION_TOKENS = 64


def _stored(kv: KVCache, part: str, length: int) -> torch.Tensor:
    """The first `length` tokens of "k" or "v" as stored, `[batch, heads, length, dim]`."""
    data = getattr(kv, part)
    if isinstance(kv, xqa.KVBlockArray):
        blocks = kv.block_table[:, : -(-length // data.shape[2])]
        data = data.view(torch.uint8)[blocks].transpose(1, 2).flatten(2, 3).view(data.dtype)
    return data[:, :, :length]


class LazyStates(torch.Tensor):
    """Keys or values that stay in their cache for xqa, and become an ordinary tensor for any other reader."""

    kv: KVCache
    part: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, kv: KVCache, part: str, batch: int, length: int, dtype: torch.dtype) -> "LazyStates":
        data = getattr(kv, part)
        shape = (batch, data.shape[1], length, data.shape[3])
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=data.device)
        self.kv, self.part = kv, part
        return self

    def dense(self) -> torch.Tensor:
        data = _stored(self.kv, self.part, self.shape[2])
        if data.dtype == self.dtype:
            return data
        return (data.float() * getattr(self.kv, f"{self.part}_scale").view(-1, 1, 1)).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda states: states.dense().contiguous(), (args, kwargs or {}))
        return func(*args, **kwargs)


class StoredLayer(CacheLayerMixin):
    """In the paged form, row r writes its j-th block to block `j * batch + r` alone, so no allocator is needed.

    Beams share full blocks through the table. Blocks from the one being written onwards are always the row's own.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, capacity: int, block_size: int | None, storage_dtype: torch.dtype | None) -> None:
        # The base class's initialiser would assign `keys` and `values`, which are read-only here.
        self.capacity, self.block_size, self.storage_dtype = capacity, block_size, storage_dtype
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self._length = 0

    @property
    def keys(self) -> torch.Tensor | None:
        return self._lazy("k").dense() if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:
        return self._lazy("v").dense() if self.is_initialized else None

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    @torch.inference_mode(False)  # a cache that was filled in inference mode may be continued outside it
    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        empty = [states[:, :, :0].to(self.storage_dtype or self.dtype) for states in (key_states, value_states)]
        heads = key_states.shape[1]
        self._scales: dict[str, Any] = {
            name: torch.zeros(heads, dtype=torch.float32, device=self.device)
            for name in (("k_scale", "v_scale") if self.storage_dtype else ())
        }
        self._allocate(empty[0], empty[1], key_states.shape[2])
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise RuntimeError("a paged or 8-bit XQACache carries no gradients: use it under torch.no_grad()")
        past, count = self._length, key_states.shape[2]
        if past == 0:
            self.lazy_initialization(key_states, value_states)
        elif key_states.shape[0] != self._batch:
            raise ValueError(f"the cache holds a batch of {self._batch}, but got one of {key_states.shape[0]}")
        elif past + count > self._slots:
            self._allocate(_stored(self._kv, "k", past), _stored(self._kv, "v", past), past + count)

        k, v = key_states, value_states
        if self.storage_dtype and past < _CALIBRATION_TOKENS:
            k, v = self._calibrate(self.storage_dtype, k, v)
        seq_lens = torch.full((self._batch,), past + count, dtype=torch.int32, device=self.device)
        xqa.append_kv(self._kv, k.transpose(1, 2), v.transpose(1, 2), seq_lens)
        self._length += count
        return (self._lazy("k"), self._lazy("v")) if past else (key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove must be negative or zero, got {tokens_to_remove}")
        if tokens_to_remove and self.is_initialized:
            self._length = max(self._length + int(tokens_to_remove), 0)
            self._unshare_tail()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self._length and isinstance(self._kv, xqa.KVBlockArray) and len(beam_idx) == self._batch:
            self._kv.block_table.copy_(self._kv.block_table[beam_idx.to(self.device)])
            self._unshare_tail()
        else:
            self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._length:
            rows = torch.as_tensor(indices, device=self.device)
            k, v = (_stored(self._kv, part, self._length) for part in "kv")
            k, v = (data.view(torch.uint8)[rows].view(data.dtype) for data in (k, v))
            self._allocate(k, v, self._length)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._length:
            self.batch_select_indices(torch.arange(self._batch).repeat_interleave(repeats))

    def _lazy(self, part: str) -> LazyStates:
        return LazyStates(self._kv, part, self._batch, self._length, self.dtype)

    @torch.inference_mode(False)
    def _allocate(self, k: torch.Tensor, v: torch.Tensor, needed: int) -> None:
        """Starts new storage for at least `needed` tokens, holding the stored values `k` and `v`."""
        self._batch, self._slots = len(k), with_room(needed, self.capacity)
        if self.block_size is None:
            self._kv: KVCache = xqa.KVLinearBuffer(self._padded(k), self._padded(v), layout="HND", **self._scales)
            return
        columns = -(-self._slots // self.block_size)
        self._slots = columns * self.block_size
        k, v = (
            self._padded(data).unflatten(2, (columns, -1)).permute(2, 0, 1, 3, 4).flatten(0, 1).contiguous()
            for data in (k, v)
        )
        self._own_blocks = torch.arange(len(k), dtype=torch.int32, device=self.device).view(columns, -1).T.contiguous()
        self._kv = xqa.KVBlockArray(k, v, self._own_blocks.clone(), layout="HND", **self._scales)

    def _padded(self, data: torch.Tensor) -> torch.Tensor:
        batch, heads, length, dim = data.shape
        padded = data.new_empty(batch, heads, self._slots, dim)
        padded[:, :, :length] = data
        return padded

    def _unshare_tail(self) -> None:
        """Copy on write: gives each row its own copy of the block that it writes next."""
        if self.block_size is None or not isinstance(self._kv, xqa.KVBlockArray):
            return
        column, used = divmod(self._length, self.block_size)
        table = self._kv.block_table
        if used:
            for pool in (self._kv.k.view(torch.uint8), self._kv.v.view(torch.uint8)):
                pool[column * self._batch : (column + 1) * self._batch] = pool[table[:, column]]
        table[:, column:] = self._own_blocks[:, column:]

    def _calibrate(self, dtype: torch.dtype, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Widens each head's scales to cover the new states, and returns all states, to be stored afresh."""
        everything = []
        for part, new in (("k", k), ("v", v)):
            everything.append(torch.cat([self._lazy(part).dense(), new], dim=2))
            needed = new.abs().amax(dim=(0, 2, 3)).float() / CALIBRATED_PEAK[dtype]
            self._scales[f"{part}_scale"].clamp_(min=needed.clamp(min=torch.finfo(torch.float32).eps))
        return everything[0], everything[1]
