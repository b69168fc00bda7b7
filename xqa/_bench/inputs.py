"""A workload's tensors in any contender's layout, and the answer that each owes."""

from collections.abc import Callable
from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import xqa
from xqa._bench.formats import EIGHT_BIT_SCALE, FP8, Format, Stored
from xqa._bench.workloads import Workload

DISTINCT_VECTORS = 16384
LARGEST_LINEAR_BUFFER = 16 << 30
REFERENCE_LOGITS = 1 << 25  # at once

Gather = Callable[[Tensor, int], Tensor]  # from a table of vectors, and 0 for K or 1 for V, to a tensor of the cache


class Inputs:
    """Roughly normal keys and values that FP8, INT8 and the wider types all hold exactly, so those owe one answer.

    Caches are gathered from a small table of vectors. Contenders share the paged ones, to fit a GPU's memory.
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
        if workload.latent:
            self._choices = [choices[:1].expand(2, -1, -1) for choices in self._choices]
        self._kept: dict[tuple, Any] = {}
        self._copy_number = 0

    def numbered_copy(self, number: int) -> "Inputs":
        """The same values, with caches in memory that no other number uses."""
        twin = copy(self)
        twin._copy_number = number
        return twin

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def queries(self, requests: slice = slice(None)) -> Tensor:
        """[requests, q_len, heads, dim], of requests that are alike."""
        first, end, _ = requests.indices(self.workload.batch)
        return self.q[self._q_starts[first] : self._q_starts[end]].unflatten(0, (end - first, -1))

    def new_tokens(self) -> tuple[Tensor, Tensor]:
        """The K and V that an append is to store, in the form of `q`."""
        newest = [choices[:, -q_len:] for choices, q_len in zip(self._choices, self.workload.q_lens, strict=True)]
        return self._tensors(self.wide, self._gather(torch.stack(newest, dim=1), "NHD"))

    def dense(self, requests: slice, layout: str) -> tuple[Tensor, Tensor]:
        """Requests of one length, a row each, in the queries' type."""
        return self._tensors(self.wide, self._gather(torch.stack(self._choices[requests], dim=1), layout))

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

        k, v = self._tensors(format, gather)
        return xqa.KVLinearBuffer(k, v, layout="HND", k_scale=format.scale, v_scale=format.scale)

    def paged(self, format: Format, layout: Any, block_size: int) -> xqa.KVBlockArray:
        """With its blocks in shuffled order. One that is appended to is nobody else's."""

        def make() -> xqa.KVBlockArray:
            blocks, table = self._shuffled_blocks(block_size)
            k, v = self._tensors(format, self._gather(blocks, layout))
            return xqa.KVBlockArray(k, v, table, layout=layout, k_scale=format.scale, v_scale=format.scale)

        return make() if self.workload.appends else self._once((self._copy_number, format, layout, block_size), make)

    def error_of(self, out: Tensor, format: Format) -> float:
        """The largest relative L2 error of any one token's head. Rows of padding may follow the tokens'."""
        expected = self._once(("expected",), self._reference)
        difference = out.reshape(-1, *expected.shape[1:])[: len(expected)].float() - expected
        return (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()

    def _reference(self) -> Tensor:
        """Attention as it is defined, in float32."""
        work, vectors, outs = self.workload, self._vectors.to(self.device), []
        for request, choices in enumerate(self._choices):
            gather, tokens = self._gather(choices[:, None], "HND"), torch.arange(choices.shape[1], device=self.device)
            k, v = gather(vectors[:, : work.dim], 0)[0], gather(vectors[:, : work.out_dim], 1)[0]
            queries = self.queries(slice(request, request + 1))[0].float().unflatten(1, (work.kv_heads, -1))
            at_once = max(1, REFERENCE_LOGITS // (work.heads * len(tokens)))
            for q, positions in zip(queries.split(at_once), tokens[-len(queries) :].split(at_once), strict=True):
                logits = torch.einsum("qhgd,htd->hgqt", q, k) * work.dim**-0.5
                weights = logits.masked_fill(tokens > positions[:, None], -torch.inf).softmax(-1)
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
        padded = [pad(choices, (0, 0, 0, -choices.shape[1] % block_size)) for choices in self._cached_choices()]
        counts = [choices.shape[1] // block_size for choices in padded]
        blocks = torch.cat(padded, dim=1).unflatten(1, (-1, block_size))
        places = torch.randperm(sum(counts))
        table = torch.nn.utils.rnn.pad_sequence(list(places.split(counts)), batch_first=True)
        return blocks[:, places.argsort()], self.indices(table)

    def _tensors(self, format: Format, gather: Gather) -> tuple[Tensor, Tensor]:
        work = self.workload
        k = gather(self._stored(format, work.dim).data.to(self.device), 0)
        if work.latent:
            return k, k[..., : work.out_dim]
        return k, gather(self._stored(format, work.out_dim).data.to(self.device), 1)

    def _stored(self, format: Format, dim: int) -> Stored:
        return self._once((format, dim), lambda: format.store(self._vectors[:, :dim].contiguous()))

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
