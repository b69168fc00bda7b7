"""Memory for the keys and values of a batch: linear, or paged so that rows can share blocks."""

from typing import Any

import torch
from torch import Tensor

import xqa

from .._lazy import PARTS, Part

Tensors = dict[str, Tensor]  # by their names in xqa's caches
Write = tuple[Tensor, Any, Tensor]  # where, at what index, and what

FP4: Any = getattr(torch, "float4_e2m1fn_x2", "float4_e2m1fn_x2 (from torch 2.8)")


class Pool:
    """`tensors` are `[rows or blocks, heads, slots or block size, width]`.

    In a paged pool a full block never changes, so any row may list it. From column `first_own` on, each row has blocks
    that only it writes, which `own` lists. That takes no counts of owners, and so no waiting for a GPU.
    """

    def __init__(self, tensors: Tensors, table: Tensor | None = None) -> None:
        self.tensors, self.table = tensors, table
        self.own: Tensor | None = None  # until rows share blocks, it is the table
        self.first_own = 0
        self.size = tensors["k"].shape[2]
        self.slots = self.size * (1 if table is None else table.shape[1])
        self.has_values = tensors["v"].shape[3] > 0
        self.kv = self._cache_of("k", "v" if self.has_values else "k")

    @staticmethod
    def holding(bits: Tensors, dtypes: Any, slots: int, block_size: int | None, shared_slots: int = 0) -> "Pool":
        """A pool that begins with these tokens. Given `shared_slots`, rows share their equal blocks if that pays."""
        (rows, _, length, _), size = bits["k"].shape, block_size or slots
        full, common = length // size if shared_slots and block_size else 0, None
        table: Any = None
        if full and rows > 1:
            blocks = {name: _in_blocks(each[:, :, : full * size], full, size) for name, each in bits.items()}
            is_new = torch.ones(rows, full, dtype=torch.bool, device=bits["k"].device)
            is_new[1:] = torch.stack([(x[1:] != x[:-1]).flatten(2).any(dim=2) for x in blocks.values()]).any(dim=0)
            if 4 * int(is_new.sum()) <= 3 * rows * full:
                common, slots = {name: each[is_new] for name, each in blocks.items()}, shared_slots
                table = (is_new.flatten().cumsum(0).view(rows, full) * is_new).cummax(dim=0).values.int() - 1
        first = 0 if common is None else full
        columns = (slots + size - 1) // size - first
        tensors = {name: _in_blocks(x[:, :, first * size :], columns, size).flatten(0, 1) for name, x in bits.items()}
        if block_size is not None:
            own = torch.arange(rows * columns, dtype=torch.int32, device=bits["k"].device).view(rows, columns)
            table = own if common is None else torch.cat([table, own + len(common["k"])], dim=1)
        if common is not None:
            tensors = {name: torch.cat([common[name], each]) for name, each in tensors.items()}
        # Detached, a view lets its base go, which would count as somebody who sees it.
        pool = Pool({name: _retyped(each.detach(), dtypes[name]) for name, each in tensors.items()}, table)
        if table is not None and shared_slots:
            pool.own, pool.first_own = table.clone(), first
        return pool

    def kv_of(self, parts: tuple[Part, Part]) -> xqa.KVLinearBuffer | xqa.KVBlockArray:
        """Either part may play either role: transformers keeps latents as keys, and xqa reads them as values."""
        return self.kv if parts == PARTS else self._cache_of(*parts)

    def _cache_of(self, keys: Part, values: Part) -> xqa.KVLinearBuffer | xqa.KVBlockArray:
        k, v = (xqa.Encoded(self.tensors[x], self.tensors.get(f"{x}_token_scales")) for x in (keys, values))
        return xqa.KVFormat.cache(k, v, self.table, layout="HND")

    def append(self, k: Tensor, v: Tensor, seq_lens: Any = None, slots: Tensor | None = None) -> None:
        try:
            xqa.append_kv(self.kv, k, v if self.has_values else None, seq_lens, slots=slots)
        except ValueError as error:  # heads wider than the kernels take, which attention reads from a copy
            if "head dim" not in str(error):
                raise
            if slots is None:
                index = self.index_of(seq_lens[:, None] + torch.arange(-k.shape[1], 0, device=k.device))
            else:
                k, v, slots = k[slots >= 0], v[slots >= 0], slots[slots >= 0]
                index = slots // self.size, slice(None), slots % self.size
            self._put("k", index, k)
            self._put("v", index, v)

    def _put(self, part: Part, index: Any, states: Tensor) -> None:
        data, scales = self.tensors[part], self.tensors.get(f"{part}_token_scales")
        if scales is not None:
            encoded: Any = xqa.KVFormat(data.dtype, scales.dtype, states.shape[-1] // scales.shape[3]).encode(states)
            states, bits_of(scales)[index] = encoded.data, bits_of(encoded.scales)
        bits_of(data)[index] = bits_of(states)

    def bits(self, name: str, start: int, end: int) -> Tensor:
        """`[rows, heads, end - start, width]`, as stored. It is a view if the pool is linear."""
        tensor = bits_of(self.tensors[name])
        if self.table is None:
            return tensor[:, :, start:end]
        return tensor[self.index_of(torch.arange(start, end, device=tensor.device)[None])].transpose(1, 2)

    def index_of(self, tokens: Tensor) -> Any:
        """Selects `[rows, count, heads, width]` from a tensor, for `[rows or 1, count]` tokens."""
        if self.table is None:
            return torch.arange(len(self.tensors["k"]), device=tokens.device)[:, None], slice(None), tokens
        blocks = self.table.gather(1, (tokens // self.size).expand(len(self.table), -1))
        return blocks, slice(None), tokens % self.size

    def read(self, part: Part, start: int, end: int) -> Tensor:
        """The values that these tokens stand for, in float32 if they are narrow."""
        data, scales = self.bits(part, start, end), f"{part}_token_scales"
        if scales not in self.tensors:
            return data
        scale_bits = self.bits(scales, start, end).view(self.tensors[scales].dtype)
        return xqa.KVFormat.decode(data.view(self.tensors[part].dtype), scale_bits)

    def writes_to_rearrange(self, parents: Any, start: int, end: int, old_end: int) -> list[Write]:
        """What gives each row its parent's tokens up to `end`, and slots of its own from there on."""
        tensors = [bits_of(each) for each in self.tensors.values()]
        if self.table is None:
            return [(each[:, :, start:end], ..., each[:, :, start:end][parents]) for each in tensors]
        if self.own is None:
            self.own = self.table.clone()
        full, used = end // self.size, (old_end + self.size - 1) // self.size
        columns = torch.cat([self.table[:, :full][parents], self.own[:, full:used]], dim=1)
        writes: list[Write] = [(self.table[:, :used], ..., columns)]
        if end % self.size:
            sources = self.table[:, full][parents]
            writes += [(each, self.own[:, full], each[sources]) for each in tensors]
        return writes


def bits_of(tensor: Tensor) -> Tensor:
    """torch can neither index nor fill all of its narrow types."""
    return _retyped(tensor, torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def _in_blocks(bits: Tensor, columns: int, size: int) -> Tensor:
    """`[rows, columns, heads, size, width]`. Spare slots are zeros: a saved view shows them, as does a mask alone."""
    padded = torch.nn.functional.pad(bits, (0, 0, 0, columns * size - bits.shape[2]))
    return padded.unflatten(2, (columns, size)).transpose(1, 2).contiguous()


def _retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return _copy_as(tensor, dtype) if torch.compiler.is_compiling() else tensor.view(dtype)


@torch.library.custom_op("xqa::_copy_as", mutates_args=())  # Inductor can neither make nor read a 4-bit tensor
def _copy_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    copy = tensor.new_empty(tensor.shape, dtype=dtype)
    copy.view(torch.uint8).copy_(tensor.view(torch.uint8))
    return copy


_copy_as.register_fake(lambda tensor, dtype: tensor.new_empty(tensor.shape, dtype=dtype))
