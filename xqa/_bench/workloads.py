"""The shapes to time, and their inputs in any contender's layout."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
EIGHT_BIT_SCALE = 1 / 32
DISTINCT_VECTORS = 16384


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    dim: int
    lengths: tuple[int, ...]
    q_len: int = 1

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def operations(self) -> int:
        return 4 * self.q_len * self.heads * self.dim * sum(self.lengths)

    def kv_bytes(self, storage: torch.dtype) -> int:
        return 2 * self.kv_heads * self.dim * sum(self.lengths) * storage.itemsize

    def times_batch(self, factor: int) -> "Workload":
        lengths = tuple(length for length in self.lengths for _ in range(factor))
        return self if factor == 1 else replace(self, name=f"{self.name} x{factor}", lengths=lengths)

    def equal_lengths(self) -> list[slice]:
        """The batch, cut wherever the length changes."""
        runs = [list(run) for _, run in groupby(range(self.batch), self.lengths.__getitem__)]
        return [slice(run[0], run[-1] + 1) for run in runs]

    def __str__(self) -> str:
        lengths = " + ".join(f"{run.stop - run.start} x {self.lengths[run.start]}" for run in self.equal_lengths())
        drafts = f", {self.q_len} query tokens" if self.q_len > 1 else ""
        return f"{self.name}: {self.heads}/{self.kv_heads} heads x {self.dim}, {lengths} tokens{drafts}"


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("llama-8b", 32, 8, 128, (4096,) * 16),
        Workload("long", 32, 8, 128, (32768,)),
        Workload("llama-70b", 64, 8, 128, (4096,) * 8),
        Workload("qwen-7b", 28, 4, 128, (4096,) * 16),
        Workload("mha", 32, 32, 128, (2048,) * 4),
        Workload("mqa", 16, 1, 128, (32768,) * 8),
        Workload("gpt-oss", 64, 8, 64, (4096,) * 16),
        Workload("drafts", 32, 8, 128, (4096,) * 8, q_len=4),
        Workload("ragged", 32, 8, 128, (65536,) + (1024,) * 31),
        Workload("short", 32, 8, 128, (1024,)),
    ]
}


def scale_of(storage: torch.dtype) -> float:
    return EIGHT_BIT_SCALE if storage.itemsize == 1 else 1.0


class Inputs:
    """Roughly normal keys and values that every storage type holds exactly, so all contenders owe the same answer.

    Caches are gathered from a small table of vectors. Contenders share the paged ones, to fit a GPU's memory.
    """

    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.dtype = workload, device, dtype
        self.q = (1.5 * torch.randn(workload.batch, workload.q_len, workload.heads, workload.dim)).to(device, dtype)
        self.seq_lens = torch.tensor(workload.lengths, dtype=torch.int32, device=device)
        codes = (24 * torch.randn(DISTINCT_VECTORS, workload.dim)).round().clamp(-120, 120).to(FP8).float()
        self._vectors = {
            storage: (codes * EIGHT_BIT_SCALE / scale_of(storage)).to(storage).to(device)
            for storage in (torch.float32, dtype, FP8, torch.int8)
        }
        # Per request: [K or V, tokens, kv_heads].
        self._choices = [torch.randint(DISTINCT_VECTORS, (2, n, workload.kv_heads)) for n in workload.lengths]
        self._paged: dict[tuple, tuple[Tensor, Tensor, Tensor]] = {}
        self._copy_number = 0

    def numbered_copy(self, number: int) -> "Inputs":
        """The same values, with caches in memory that no other number uses."""
        twin = copy(self)
        twin._copy_number = number
        return twin

    def dense(self, requests: slice, storage: torch.dtype, layout: str) -> tuple[Tensor, Tensor]:
        """Requests of one length, a row each."""
        return self._gather(torch.stack(self._choices[requests], dim=1), storage, layout)

    def linear(self, storage: torch.dtype) -> tuple[Tensor, Tensor]:
        """HND, with rows as long as the longest request."""
        work = self.workload
        shape = (work.batch, work.kv_heads, max(work.lengths), work.dim)
        k, v = (torch.empty(shape, dtype=storage, device=self.device) for _ in "kv")
        for row, length in enumerate(work.lengths):
            k[row : row + 1, :, :length], v[row : row + 1, :, :length] = self.dense(slice(row, row + 1), storage, "HND")
        return k, v

    def paged(self, storage: torch.dtype, layout: str, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """K, V and the block table. The blocks are in shuffled order."""
        key = (self._copy_number, storage, layout, block_size)
        if key not in self._paged:
            self._paged[key] = self._shuffled_blocks(storage, layout, block_size)
        return self._paged[key]

    def _shuffled_blocks(self, storage: torch.dtype, layout: str, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
        padded = [pad(choices, (0, 0, 0, -choices.shape[1] % block_size)) for choices in self._choices]
        counts = [choices.shape[1] // block_size for choices in padded]
        blocks = torch.cat(padded, dim=1).unflatten(1, (-1, block_size))
        places = torch.randperm(sum(counts))
        table = torch.nn.utils.rnn.pad_sequence(list(places.split(counts)), batch_first=True)
        return *self._gather(blocks[:, places.argsort()], storage, layout), table.to(self.device, torch.int32)

    def folded_queries(self) -> Tensor:
        """[batch, kv_heads, q_len x group, dim]: each KV head's queries as one sequence."""
        return self.q.unflatten(2, (self.workload.kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()

    def unfold(self, out: Tensor) -> Tensor:
        return out.unflatten(2, (self.workload.q_len, -1)).transpose(1, 2).flatten(2, 3)

    def folded_mask(self, length: int) -> Tensor:
        """Which tokens each folded query sees."""
        work = self.workload
        last = torch.arange(length - work.q_len, length).repeat_interleave(work.heads // work.kv_heads)
        return (torch.arange(length) <= last[:, None]).to(self.device)

    @cached_property
    def expected(self) -> Tensor:
        rows, queries = [], self.folded_queries().float()
        for row, length in enumerate(self.workload.lengths):
            k, v = self.dense(slice(row, row + 1), torch.float32, "HND")
            logits = queries[row] @ k.mT * self.workload.dim**-0.5
            rows.append(logits.masked_fill(~self.folded_mask(length), -torch.inf).softmax(-1) @ v)
        return self.unfold(torch.cat(rows))

    def error_of(self, out: Tensor) -> float:
        """The largest relative L2 error of any one token's head."""
        difference = out.reshape(self.expected.shape).float() - self.expected
        return (difference.norm(dim=-1) / self.expected.norm(dim=-1)).max().item()

    def _gather(self, choices: Tensor, storage: torch.dtype, layout: str) -> tuple[Tensor, Tensor]:
        choices = (choices.transpose(2, 3) if layout == "HND" else choices).to(self.device)
        vectors = self._vectors[storage].view(torch.uint8)
        k, v = (vectors.index_select(0, part.flatten()).view(storage).unflatten(0, part.shape) for part in choices)
        return k, v
