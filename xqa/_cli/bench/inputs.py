"""A workload's tensors in any contender's layout, and the answer that each owes."""

from collections.abc import Callable
from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import xqa
from xqa import Encoded, KVFormat
from xqa._caches import Layout
from xqa._cli.bench.workloads import Workload

FP8, INT8 = KVFormat.of("fp8"), KVFormat.of("int8")
DISTINCT_VECTORS = 16384
LARGEST_LINEAR_BUFFER = 16 << 30
REFERENCE_LOGITS = 1 << 25  # at once


def scale_of(format: KVFormat) -> float:
    """Of a whole cache."""
    return 1 / 32 if format.is_narrow and not format.scale_dtype else 1.0


def look_up(table: Tensor, choices: Tensor) -> Tensor:
    """`table[choices]` for any dtype, and sooner."""
    rows = table.view(torch.uint8).index_select(0, choices.flatten().to(table.device))
    return rows.view(table.dtype).unflatten(0, choices.shape)


class Inputs:
    """Roughly normal keys and values that FP8, INT8 and the wider types all hold exactly, so those owe one answer.

    Any other format owes the answer for the values that it stores. Caches are gathered from a small table of vectors.
    Contenders share the paged ones, to fit a GPU's memory.
    """

    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.dtype = workload, device, dtype
        self.wide = KVFormat(dtype)
        self._q_starts = [0, *accumulate(workload.q_lens)]
        self.q = (1.5 * torch.randn(self._q_starts[-1], workload.heads, workload.dim)).to(device, dtype)
        self.seq_lens = self.indices(workload.lengths)
        self.cu_seqlens_q = self.indices(self._q_starts)
        self.head_weights = torch.rand(self.q.shape[:-1]).to(device)

        codes = (24 * torch.randn(DISTINCT_VECTORS, max(workload.dim, workload.out_dim))).round().clamp(-120, 120)
        self._vectors = codes.to(FP8.dtype).float() * scale_of(FP8)
        # Per request: [K or V, tokens, kv_heads].
        self._choices = [torch.randint(DISTINCT_VECTORS, (2, n, workload.kv_heads)) for n in workload.lengths]
        for choices in self._choices[1:]:
            choices[:, : workload.shared_prefix] = self._choices[0][:, : workload.shared_prefix]
        if workload.latent:
            self._choices = [choices[:1].expand(2, -1, -1) for choices in self._choices]
        self._kept: dict[tuple, Any] = {}
        self._cache_number = self._list_number = 0

    def numbered_copy(self, number: int) -> "Inputs":
        """The same values, in memory that no other number reads: another list of a cache's tokens, or another cache."""
        twin, work = copy(self), self.workload
        lists_per_cache = min(work.lengths) // work.chosen if work.chosen else 1
        twin._cache_number, twin._list_number = divmod(number, lists_per_cache)
        return twin

    def token_lists(self) -> Tensor:
        """[batch, chosen]"""
        work, order_of = self.workload, torch.randperm if self.workload.listed else torch.arange
        orders = self._once(("orders",), lambda: [order_of(length) for length in work.lengths])
        return self.indices(torch.stack([order.split(work.chosen)[self._list_number] for order in orders]))

    def mask(self) -> Tensor | None:
        """[batch, 1, heads or 1, tokens]"""
        work, drawn = self.workload, torch.Generator().manual_seed(0)
        shape = work.batch, 1, work.heads if work.mask == "bias" else 1, max(work.lengths)
        if work.shown:
            shown = self.token_lists()[:, None, None].long()
            return self.q.new_zeros(shape, dtype=torch.bool).scatter_(-1, shown, True)
        if work.mask == "bias":
            return torch.randn(shape, generator=drawn).to(self.q)
        return (torch.rand(shape, generator=drawn) > 1 / 8).to(self.device) if work.mask else None

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def queries(self, requests: slice = slice(None)) -> Tensor:
        """[requests, q_len, heads, dim], of requests that are alike."""
        first, end, _ = requests.indices(self.workload.batch)
        return self.q[self._q_starts[first] : self._q_starts[end]].unflatten(0, (end - first, -1))

    def new_tokens(self) -> tuple[Tensor, Tensor]:
        """The K and V of the new tokens, in the form of `q`."""
        newest = [choices[:, -q_len:] for choices, q_len in zip(self._choices, self.workload.q_lens, strict=True)]
        return self._wide(torch.cat(newest, dim=1), "NHD")

    def dense(self, requests: slice, layout: Layout) -> tuple[Tensor, Tensor]:
        """Requests of one length, a row each, in the queries' type."""
        choices = torch.stack(self._choices[requests], dim=1)
        return self._once((self._cache_number, requests.start, layout), lambda: self._wide(choices, layout))

    def linear(self) -> xqa.KVLinearBuffer:
        """HND, with rows as long as the longest request. The slots past a request's end are never touched."""
        work = self.workload
        rows, slots = work.batch + work.padding, max(work.lengths)
        if rows * slots * work.token_bytes(self.wide) > LARGEST_LINEAR_BUFFER:
            raise MemoryError("the padded buffer would be too large")
        k = self.q.new_empty(rows, work.kv_heads, slots, work.dim)
        v = k[..., : work.out_dim] if work.latent else k.new_empty(*k.shape[:-1], work.out_dim)
        for row, (length, choices) in enumerate(zip(work.lengths, self._cached_choices(), strict=True)):
            k[row, :, :length], v[row, :, :length] = self._wide(choices, "HND")
        return xqa.KVLinearBuffer(k, v, layout="HND")

    def paged(self, format: KVFormat, layout: Layout, block_size: int) -> xqa.KVBlockArray:
        """With its blocks in shuffled order. One that is appended to is nobody else's."""

        def make() -> Any:
            (blocks, table), scale = self._shuffled_blocks(block_size), scale_of(format)
            return format.cache(
                *self._stored(format, blocks, layout), table, layout=layout, k_scale=scale, v_scale=scale
            )

        return make() if self.workload.appends else self._once((self._cache_number, format, layout, block_size), make)

    def ragged_table(self, table: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
        """Where each request begins in a list of the blocks in use, and that list."""
        counts = (self.seq_lens + block_size - 1) // block_size
        used = torch.arange(table.shape[1], device=self.device) < counts[:, None]
        return pad(counts.cumsum(0), (1, 0)).int(), table[used]

    def error_of(self, out: Tensor, format: KVFormat) -> float:
        """The largest relative L2 error of any one token's head. Rows of padding may follow the tokens'."""
        work = self.workload
        dims = work.dim, work.dim if work.latent else work.out_dim
        keys, values = (format.decode(*self._encoded(format, dim)) * scale_of(format) for dim in dims)
        is_exact = torch.equal(keys, self._vectors[:, : work.dim])
        expected = self._once(
            ("expected", is_exact or format), lambda: self._reference(keys, values[:, : work.out_dim])
        )
        out = out[..., : expected.shape[-1]].nan_to_num(torch.nan, neginf=0) if work.scores else out
        difference = out.reshape(-1, *expected.shape[1:])[: len(expected)].float() - expected
        return (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()

    def _reference(self, keys: Tensor, values: Tensor) -> Tensor:
        """Attention or the scores as they are defined, in float32, over these tables of vectors."""
        work, keys, values, outs = self.workload, keys.to(self.device), values.contiguous().to(self.device), []
        lists, mask = self.token_lists().long() if work.chosen else None, self.mask() if work.mask else None
        bias = mask if mask is None or mask.is_floating_point() else mask.float().log()
        for request, (length, q_len) in enumerate(zip(work.lengths, work.q_lens, strict=True)):
            positions = range(length - q_len, length)
            bounds = self.indices([(work.first_seen(position), position) for position in positions])
            tokens = torch.arange(work.first_seen(positions[0]), length) if lists is None else lists[request].cpu()
            (k, v), tokens = map(look_up, (keys, values), self._choices[request][:, tokens].mT), tokens.to(self.device)
            queries = self.queries(slice(request, request + 1))[0].float().unflatten(1, (work.kv_heads, -1))
            at_once = max(1, REFERENCE_LOGITS // (work.heads * len(tokens)))
            for q, bound in zip(queries.split(at_once), bounds.split(at_once), strict=True):
                logits = torch.einsum("qhgd,htd->hgqt", q, k) * work.dim**-0.5
                if bias is not None:
                    logits += bias[request, 0][:, tokens].expand(work.heads, -1).reshape(*q.shape[1:3], 1, -1)
                logits.masked_fill_((tokens < bound[:, :1]) | (tokens > bound[:, 1:]), -torch.inf)
                if work.scores == "index":
                    weights = logits.relu() * self.head_weights[request].view(work.kv_heads, -1, 1, 1)
                else:
                    weights = logits.softmax(-1)
                if work.scores:
                    outs.append(pad(weights.sum(1).transpose(0, 1), (0, max(work.lengths) - length)))
                else:
                    outs.append(torch.einsum("hgqt,htd->qhgd", weights, v).flatten(1, 2))
        return torch.cat(outs)

    def _cached_choices(self) -> list[Tensor]:
        """Before an append, the new tokens' slots hold other vectors."""
        if not self.workload.appends:
            return self._choices
        requests = zip(self._choices, self.workload.q_lens, strict=True)
        return [torch.cat([choices[:, :-new], choices[:, -new:] ^ 1], dim=1) for choices, new in requests]

    def _shuffled_blocks(self, block_size: int) -> tuple[Tensor, Tensor]:
        """The choices of each block, and the block table."""
        shared = self.workload.shared_prefix // block_size
        padded = [pad(choices, (0, 0, 0, -choices.shape[1] % block_size)) for choices in self._cached_choices()]
        own = [padded[0], *(choices[:, shared * block_size :] for choices in padded[1:])]
        counts = [choices.shape[1] // block_size for choices in own]
        blocks = torch.cat(own, dim=1).unflatten(1, (-1, block_size))
        places = torch.randperm(sum(counts))
        first, *others = places.split(counts)
        rows = [first, *(torch.cat([first[:shared], row]) for row in others)]
        return blocks[:, places.argsort()], self.indices(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))

    def _stored(self, format: KVFormat, choices: Tensor, layout: Layout) -> tuple[Encoded, Encoded]:
        """The keys and values of `choices`, which are [K or V, ..., tokens, kv_heads]."""

        def gathered(dim: int, choices: Tensor) -> Encoded:
            parts = [part.to(self.device) for part in self._encoded(format, dim) if part is not None]
            if format.rotary_dtype:  # DeepSeek's tokens are packed records
                return format.view(look_up(torch.cat([part.view(torch.uint8) for part in parts], dim=1), choices), dim)
            return Encoded(*(look_up(part, choices) for part in parts))

        work, choices = self.workload, choices.mT if layout == "HND" else choices
        keys = gathered(work.dim, choices[0])
        return keys, format.latent_values(keys, work.out_dim) if work.latent else gathered(work.out_dim, choices[1])

    def _wide(self, choices: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        keys, values = self._stored(self.wide, choices, layout)
        return keys.data, values.data

    def _encoded(self, format: KVFormat, dim: int) -> Encoded:
        return self._once((format, dim), lambda: format.encode(self._vectors[:, :dim] / scale_of(format)))

    def _once(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]
