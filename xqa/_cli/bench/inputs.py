"""A workload's tensors in any contender's layout, and the answer that each owes."""

from collections.abc import Callable
from copy import copy
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

import xqa
from xqa._caches import Layout
from xqa._cli.bench.formats import EIGHT_BIT_SCALE, FP8, Format, Stored
from xqa._cli.bench.workloads import Workload

DISTINCT_VECTORS = 16384
LARGEST_LINEAR_BUFFER = 16 << 30
REFERENCE_LOGITS = 1 << 25  # at once

Gather = Callable[[Tensor, int], Tensor]  # from a table of vectors, and 0 for K or 1 for V, to a tensor of the cache


class Inputs:
    """Roughly normal keys and values that FP8, INT8 and the wider types all hold exactly, so those owe one answer.

    Any other format owes the answer for the values that it stores. Caches are gathered from a small table of vectors.
    Contenders share the paged ones, to fit a GPU's memory.
    """

    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.dtype = workload, device, dtype
        self.wide = Format(dtype)
        self._q_starts = [0, *accumulate(workload.q_lens)]
        self.q = (1.5 * torch.randn(self._q_starts[-1], workload.heads, workload.dim)).to(device, dtype)
        self.seq_lens = self.indices(workload.lengths)
        self.cu_seqlens_q = self.indices(self._q_starts)

        codes = (24 * torch.randn(DISTINCT_VECTORS, max(workload.dim, workload.out_dim))).round().clamp(-120, 120)
        self._vectors = codes.to(FP8.dtype).float() * EIGHT_BIT_SCALE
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
        lists_per_cache = min(work.lengths) // work.listed if work.listed else 1
        twin._cache_number, twin._list_number = divmod(number, lists_per_cache)
        return twin

    def token_lists(self) -> Tensor:
        """[batch, listed]"""
        work = self.workload
        orders = self._once(("orders",), lambda: [torch.randperm(length) for length in work.lengths])
        return self.indices(torch.stack([order.split(work.listed)[self._list_number] for order in orders]))

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def queries(self, requests: slice = slice(None)) -> Tensor:
        """[requests, q_len, heads, dim], of requests that are alike."""
        first, end, _ = requests.indices(self.workload.batch)
        return self.q[self._q_starts[first] : self._q_starts[end]].unflatten(0, (end - first, -1))

    def new_tokens(self) -> tuple[Tensor, Tensor]:
        """The K and V of the new tokens, in the form of `q`."""
        newest = [choices[:, -q_len:] for choices, q_len in zip(self._choices, self.workload.q_lens, strict=True)]
        k, v = self._wide_tensors(self._gather(torch.cat(newest, dim=1)[:, None], "NHD"))
        return k[0], v[0]

    def dense(self, requests: slice, layout: str) -> tuple[Tensor, Tensor]:
        """Requests of one length, a row each, in the queries' type."""
        return self._wide_tensors(self._gather(torch.stack(self._choices[requests], dim=1), layout))

    def linear(self, format: Format) -> xqa.KVLinearBuffer:
        """HND, with rows as long as the longest request. The slots past a request's end are never touched."""
        work = self.workload
        rows, slots = work.batch + work.padding, max(work.lengths)
        if rows * slots * format.token_bytes(work) > LARGEST_LINEAR_BUFFER:
            raise MemoryError("the padded buffer would be too large")

        def gather(vectors: Tensor, part: int) -> Tensor:
            buffer = vectors.new_empty(rows, work.kv_heads, slots, vectors.shape[1])
            for row, choices in enumerate(self._cached_choices()):
                buffer[row, :, : choices.shape[1]] = self._gather(choices[:, None], "HND")(vectors, part)[0]
            return buffer

        return xqa.KVLinearBuffer(layout="HND", **self._cache_arguments(format, gather))

    def paged(self, format: Format, layout: str, block_size: int) -> xqa.KVBlockArray:
        """With its blocks in shuffled order. One that is appended to is nobody else's."""

        def make() -> xqa.KVBlockArray:
            blocks, table = self._shuffled_blocks(block_size)
            arguments = self._cache_arguments(format, self._gather(blocks, layout))
            return xqa.KVBlockArray(block_table=table, layout=cast(Layout, layout), **arguments)

        return make() if self.workload.appends else self._once((self._cache_number, format, layout, block_size), make)

    def error_of(self, out: Tensor, format: Format) -> float:
        """The largest relative L2 error of any one token's head. Rows of padding may follow the tokens'."""
        work = self.workload
        keys = self._stored(format, work.dim).real
        values = keys[:, : work.out_dim] if work.latent else self._stored(format, work.out_dim).real
        is_exact = torch.equal(keys, self._vectors[:, : work.dim])
        expected = self._once(("expected", is_exact or format), lambda: self._reference(keys, values))
        difference = out.reshape(-1, *expected.shape[1:])[: len(expected)].float() - expected
        return (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()

    def _reference(self, keys: Tensor, values: Tensor) -> Tensor:
        """Attention as it is defined, in float32, over these tables of vectors."""
        work, keys, values, outs = self.workload, keys.to(self.device), values.contiguous().to(self.device), []
        lists = self.token_lists().long() if work.listed else None
        for request, (length, q_len) in enumerate(zip(work.lengths, work.q_lens, strict=True)):
            positions = range(length - q_len, length)
            bounds = self.indices([(work.first_seen(position), position) for position in positions])
            tokens = torch.arange(work.first_seen(positions[0]), length) if lists is None else lists[request].cpu()
            gather, tokens = self._gather(self._choices[request][:, None, tokens], "HND"), tokens.to(self.device)
            k, v = gather(keys, 0)[0], gather(values, 1)[0]
            queries = self.queries(slice(request, request + 1))[0].float().unflatten(1, (work.kv_heads, -1))
            at_once = max(1, REFERENCE_LOGITS // (work.heads * len(tokens)))
            for q, bound in zip(queries.split(at_once), bounds.split(at_once), strict=True):
                logits = torch.einsum("qhgd,htd->hgqt", q, k) * work.dim**-0.5
                weights = logits.masked_fill((tokens < bound[:, :1]) | (tokens > bound[:, 1:]), -torch.inf).softmax(-1)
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

    def _wide_tensors(self, gather: Gather) -> tuple[Tensor, Tensor]:
        arguments = self._cache_arguments(self.wide, gather)
        return arguments["k"], arguments["v"]

    def _cache_arguments(self, format: Format, gather: Gather) -> dict[str, Any]:
        def gathered(dim: int, part: int) -> list[Any]:
            stored = self._stored(format, dim)
            return [
                table if table is None else gather(table.to(self.device), part)
                for table in (stored.data, stored.scales)
            ]

        work, v_dim = self.workload, self.workload.out_dim
        k, k_scales = gathered(work.dim, 0)
        if format.rotary:
            v, v_scales, k = k.tensor_split([v_dim, format.vector_bytes(v_dim)], dim=-1)
            v, v_scales, k = v.view(format.dtype), v_scales.view(format.scale_type), k.view(self.dtype)
        elif work.latent:
            v = k[..., : format.elements(v_dim)]
            v_scales = k_scales[..., : format.groups(v_dim)] if format.scale_type else None
        else:
            v, v_scales = gathered(v_dim, 1)
        scales = {"k_scale": format.scale, "v_scale": format.scale}
        return {"k": k, "v": v, "k_token_scales": k_scales, "v_token_scales": v_scales, **scales}

    def _stored(self, format: Format, dim: int) -> Stored:
        def make() -> Stored:
            vectors = self._vectors[:, : dim - format.rotary]
            stored, rotary = format.store(vectors.contiguous()), self._vectors[:, dim - format.rotary : dim]
            if not format.rotary or stored.scales is None:
                return stored
            parts = [part.view(torch.uint8) for part in (stored.data, stored.scales, rotary.to(self.dtype))]
            return Stored(torch.cat(parts, dim=1), None, torch.cat([stored.real, rotary], dim=1))

        return self._once((format, dim), make)

    def _gather(self, choices: Tensor, layout: str) -> Gather:
        """`choices` is [K or V, rows, slots, kv_heads]."""
        choices = (choices.transpose(2, 3) if layout == "HND" else choices).to(self.device)

        def gather(vectors: Tensor, part: int) -> Tensor:
            gathered = vectors.view(torch.uint8).index_select(0, choices[part].flatten())
            return gathered.view(vectors.dtype).unflatten(0, choices.shape[1:])

        return gather

    def _once(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]
