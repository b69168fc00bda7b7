"""Lays requests out in a cache whose every other slot, and every unused table entry, is poison."""

import math

import torch

import xqa


def poison(shape, dtype):
    return torch.full(shape, -128 if dtype == torch.int8 else math.nan).to(dtype)


def bits(tensor):
    """A view that compares and indexes alike for every dtype, NaN included."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


class Storage:
    """`places[request]` is the (rows, slots) of its tokens, of which only the `used` are stored or mapped."""

    def __init__(self, spec, used, device):
        self.spec, self.device = spec, device
        self.table, self.cyclic_from = None, None
        if spec.cache == "paged":
            rows, slots = self._place_in_blocks(used)
        else:
            rows, slots = self._place_in_rows(used)

        v_dim, pad = spec.v_dim or spec.dim, spec.misalign
        middle = (slots, spec.kv_heads) if spec.layout == "NHD" else (spec.kv_heads, slots)
        widths = [spec.dim] if spec.values_in_keys else [spec.dim + v_dim] if spec.fused else [spec.dim, v_dim]
        self.pools = [poison((rows, *middle, pad + width), spec.kv_dtype or spec.dtype).to(device) for width in widths]
        self.k = self.pools[0][..., pad : pad + spec.dim]
        self.v = self.k[..., :v_dim] if spec.values_in_keys else self.pools[-1][..., -v_dim:]

    def _place_in_blocks(self, used):
        size = self.spec.block_size
        columns = -(-max(self.spec.seq_lens, default=0) // size) + self.spec.seed % 2
        blocks = len(used) * columns + 1
        owned = (torch.randperm(blocks - 1) + 1).view(len(used), columns)
        self.table = torch.tensor([-1, 0, blocks, 2**31 - 1])[torch.randint(4, owned.shape)]
        self.places = []
        for request, mask in enumerate(used):
            token = torch.arange(len(mask))
            self.table[request, token[mask] // size] = owned[request, token[mask] // size]
            self.places.append((owned[request, token // size], token % size))
        return blocks, size

    def _place_in_rows(self, used):
        spec, batch = self.spec, len(used)
        slots = max(spec.seq_lens, default=0) + spec.seed % 3
        if "cyclic" in spec.cache:
            self.cyclic_from = spec.sink_tokens and max(spec.seq_starts or [0]) + spec.sink_tokens
            slots = self.cyclic_from + spec.window + max(*spec.counts, 1) - 1 + spec.seed % 3
        if "beams" in spec.cache:
            self.table = torch.tensor([-1, batch + 1])[torch.randint(2, (batch, slots))]

        self.places = []
        for request, mask in enumerate(used):
            slot = torch.arange(len(mask))
            if self.cyclic_from is not None:
                slot[self.cyclic_from :] = self.cyclic_from + slot[: -self.cyclic_from or None] % (
                    slots - self.cyclic_from
                )
            self.places.append((torch.full_like(slot, request), slot))
        if self.table is not None:
            self._shuffle_rows(used, slots)
        return batch + 1, slots

    def _shuffle_rows(self, used, slots):
        """Each slot gets its own permutation of the rows, but where a beam writes, which is to its own row."""
        rows = torch.rand(len(used) + 1, slots).argsort(dim=0)
        for (_, slot), count in zip(self.places, self.spec.counts, strict=True):
            if self.spec.append or self.spec.rope:
                rows[:, slot[max(0, len(slot) - count) :]] = torch.arange(len(rows))[:, None]
        for request, ((row, slot), mask) in enumerate(zip(self.places, used, strict=True)):
            row[:] = rows[request, slot]
            self.table[request, slot[mask]] = row[mask]

    def _index(self, request, tokens):
        row, slot = (x[tokens].to(self.device) for x in self.places[request])
        return (row, slot) if self.spec.layout == "NHD" else (row, slice(None), slot)

    def write(self, request, tokens, k, v):
        index = self._index(request, tokens)
        bits(self.v)[index] = bits(v)[tokens].to(self.device)
        bits(self.k)[index] = bits(k)[tokens].to(self.device)

    def read(self, request, tokens):
        return tuple(bits(x)[self._index(request, tokens)].view(x.dtype).cpu() for x in (self.k, self.v))

    def cache(self, **scales):
        table = None if self.table is None else self.table.to(self.device, self.spec.index_dtype)
        if self.spec.cache == "paged":
            return xqa.KVBlockArray(self.k, self.v, table, layout=self.spec.layout, **scales)
        return xqa.KVLinearBuffer(
            self.k, self.v, layout=self.spec.layout, cyclic_from=self.cyclic_from, cache_indirection=table, **scales
        )
