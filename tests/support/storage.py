"""Lays requests out in a cache whose every other slot, and every unused table entry, is poison."""

import torch

import xqa
from support.formats import bits, poison


class Storage:
    """`places[request]` is the (rows, slots) of its tokens, of which only the `used` are stored or mapped.

    `parts` are K, V and any token scales, by their names in a cache. Each is a view of one of the byte `pools`.
    """

    def __init__(self, spec, used, device):
        self.spec, self.device = spec, device
        self.table, self.cyclic_from = None, None
        if spec.cache == "paged":
            rows, slots = self._place_in_blocks(used)
        else:
            rows, slots = self._place_in_rows(used)
        self.outer = (rows, slots, spec.kv_heads) if spec.layout == "NHD" else (rows, spec.kv_heads, slots)

        shapes = {}
        for side, form, dim in zip("kv", spec.formats, spec.dims, strict=True):
            shapes[side] = form.storage, form.width(dim)
            if form.scale is not None:
                shapes[f"{side}_token_scales"] = form.scale, form.groups(dim)
        own = [name for name in shapes if not (spec.values_in_keys and name[0] == "v")]
        together = ["k", "v"] if spec.fused else []
        if spec.token_scales == "inline":
            together = ["v", "v_token_scales", "k", "k_token_scales"]
        self.pools, self.parts = [], {}
        for names in [[name for name in together if name in own], *([name] for name in own if name not in together)]:
            if names:
                self._allocate({name: shapes[name] for name in names})
        for name in shapes.keys() - own:
            self.parts[name] = self.parts["k" + name[1:]][..., : shapes[name][1]]

    def _allocate(self, shapes):
        """One pool, in which each token's parts follow each other."""
        (first, (dtype, width)), *_ = shapes.items()
        if "scales" in first and self.spec.token_scales == "strided":
            self.pools.append(torch.zeros(width, *self.outer, dtype.itemsize, dtype=torch.uint8, device=self.device))
            self.parts[first] = poison(self.pools[-1].view(dtype)[..., 0].movedim(0, -1))
            return
        end, spans = self.spec.misalign * dtype.itemsize, {}
        for name, (dtype, width) in shapes.items():
            begin = end + -end % dtype.itemsize
            spans[name] = slice(begin, end := begin + width * dtype.itemsize)
        end += -end % max(dtype.itemsize for dtype, _ in shapes.values())
        self.pools.append(torch.full((*self.outer, end), 255, dtype=torch.uint8, device=self.device))
        for name, (dtype, _) in shapes.items():
            self.parts[name] = poison(self.pools[-1][..., spans[name]].view(dtype))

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
            sink_end = spec.sink_tokens and max(spec.seq_starts or [0]) + spec.sink_tokens
            self.cyclic_from = max(sink_end, spec.shared_prefix)
            slots = self.cyclic_from + (spec.window or spec.chunk) + max(*spec.counts, 1) - 1 + spec.seed % 3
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

    def write(self, request, wanted, parts):
        """`wanted` is `[tokens, kv_heads or 1]`; `parts` hold all of the request's tokens."""
        tokens = wanted.any(dim=1)
        index, heads = self._index(request, tokens), wanted[tokens][..., None].to(self.device)
        for name, part in parts.items():
            target = bits(self.parts[name])
            target[index] = bits(part)[tokens].to(self.device).where(heads, target[index])

    def read(self, request, tokens):
        return {name: bits(x)[self._index(request, tokens)].cpu().view(x.dtype) for name, x in self.parts.items()}

    def cache(self, **scales):
        spec, table = self.spec, self.table
        if table is not None:
            table = torch.cat([table, table.new_full((spec.spare_rows, table.shape[1]), -1)])
            table = table.to(self.device, spec.index_dtype)
        options = {**self.parts, **scales, "layout": spec.layout}
        if spec.cache == "paged":
            return xqa.KVBlockArray(block_table=table, **options)
        return xqa.KVLinearBuffer(cyclic_from=self.cyclic_from, cache_indirection=table, **options)
