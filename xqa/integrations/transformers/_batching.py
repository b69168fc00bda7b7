"""`generate_batch`: reads transformers' own paged cache in place, where stock attention gathers a copy each step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from ._lazy import Part, Place, lazy

# What the scheduler passes to every attention call, all of which `Packed` stands for.
SCHEDULER_KEYWORDS = {
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("read_index", "write_index", "block_table", "logits_indices", "logits_processor_args"),
}


class Packed(NamedTuple):
    """One layer's tokens for a step's requests: the rows of `pools`, `[rows, heads, dim]`, that `rows` lists."""

    pools: tuple[Tensor, Tensor]
    rows: Tensor | None  # None for all of them
    page_size: int
    table: Tensor
    visibility: dict[str, Any]

    def dense(self, part: Part) -> Tensor:
        pool = self.pools[0 if part == "k" else 1]
        return (pool if self.rows is None else pool[self.rows]).transpose(0, 1)[None]

    def place(self) -> Place:
        pages = min(map(len, self.pools)) // self.page_size
        k, v = (pool[: pages * self.page_size].unflatten(0, (pages, -1)).transpose(1, 2) for pool in self.pools)
        return Place({"k": k, "v": v}, self.table)


class InPlacePagedCache(PagedAttentionCache):
    """A `PagedAttentionCache` as one forward pass sees it."""

    def __init__(self, stock: PagedAttentionCache) -> None:
        self.__dict__.update(vars(stock))
        self._tables: dict[int, Tensor] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        allocator, indices = self.layer_to_allocator[layer_idx], kwargs["read_index"]
        index, pools = indices[allocator.index], _pools(allocator, layer_idx)
        in_place = pools is not None and len(index) > 0
        if in_place:
            kwargs["read_index"] = [each[:0] for each in indices]  # stock then writes, and gathers nothing
        keys, values = super().update(key_states, value_states, layer_idx, kwargs=kwargs)
        kwargs["read_index"] = indices

        starts, ends = kwargs["cu_seq_lens_k"][:-1], kwargs["cu_seq_lens_k"][1:]
        visibility = {
            "cu_seqlens_q": kwargs["cu_seq_lens_q"],
            "max_q_len": kwargs["max_length_q"],
            "window": getattr(allocator, "sliding_window", None),
        }
        if pools is not None and in_place:
            table = self._table(allocator, index, starts, kwargs["max_length_k"])
            source = Packed(pools, index, allocator.tokens_per_page, table, visibility | {"seq_lens": ends - starts})
        else:  # the requests lie end to end, in one page
            states = keys[0].transpose(0, 1), values[0].transpose(0, 1)
            visibility |= {"seq_starts": starts, "seq_lens": ends}
            source = Packed(states, None, keys.shape[2], torch.zeros_like(ends)[:, None], visibility)

        tokens = len(index) if in_place else keys.shape[2]
        return (
            lazy(source, "k", (1, keys.shape[1], tokens, keys.shape[3]), keys.dtype, keys.device),
            lazy(source, "v", (1, values.shape[1], tokens, values.shape[3]), values.dtype, values.device),
        )

    def _table(self, allocator: Any, index: Tensor, starts: Tensor, longest: int) -> Tensor:
        """The page of every request's first token, of the token a page later, and so on."""
        if allocator.index not in self._tables:
            firsts = starts[:, None] + torch.arange(0, longest, allocator.tokens_per_page, device=starts.device)
            self._tables[allocator.index] = index[firsts.clamp(max=len(index) - 1)] // allocator.tokens_per_page
        return self._tables[allocator.index]


def _pools(allocator: Any, layer: int) -> tuple[Tensor, Tensor] | None:
    """None for a sliding layer's ring, where a step's writes land on tokens that the same step reads."""
    if allocator.supports_block_table:
        k, v = allocator.get_cache_for_block_table(layer)
        return k.flatten(0, 1), v.flatten(0, 1)
    if hasattr(allocator, "_latent_token_views"):
        latent, rotary = allocator._latent_token_views[layer]
        return latent[:, None], rotary[:, None]
    return None
