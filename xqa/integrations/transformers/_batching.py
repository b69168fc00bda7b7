"""`generate_batch`: reads transformers' own paged cache in place, where stock attention gathers a copy each step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

import xqa
from xqa._torch.private import counting_writes, pytree, writes_to

from ._lazy import Part, lazy
from ._rules import Step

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
    masks: list[tuple[Any, int]]  # the scheduler's, one for each type of layer, with their counts of writes

    def dense(self, part: Part) -> Tensor:
        pool = self.pools[0 if part == "k" else 1]
        return (pool if self.rows is None else pool[self.rows]).transpose(0, 1)[None]

    def stands_for(self, mask: Tensor | None, kwargs: dict[str, Any]) -> bool:
        """Whether `visibility` says all: the layer has kept the scheduler's mask, and adds nothing to it."""
        is_kept = any(mask is each and writes_to(mask) == writes for each, writes in self.masks)
        return is_kept and kwargs.get("position_bias") is None

    def narrowed(self, options: dict[str, Any]) -> dict[str, Any]:
        windows = [each["window"] for each in (self.visibility, options) if each.get("window")]
        return self.visibility | options | {"window": min(windows, default=None)}

    def step(self, q: Tensor, options: dict[str, Any], is_latent: bool) -> Step:
        """transformers keeps latents as keys and their rotary keys as values. To xqa they are the other way round."""
        pages = min(map(len, self.pools)) // self.page_size
        k, v = (pool[: pages * self.page_size].unflatten(0, (pages, -1)) for pool in self.pools)
        if is_latent:
            k, v, options = v, k, options | {"qv": options["qv"][0]}
        return Step(q[0], xqa.KVBlockArray(k, v, self.table, layout="NHD"), options.pop("seq_lens"), options)


def in_place(cache: Any, mask: Any) -> "tuple[_InPlacePagedCache, Any] | None":
    """What to pass in place of both, if the cache is that of `generate_batch`. Older ones are laid out otherwise."""
    is_known = type(cache) is PagedAttentionCache and hasattr(cache, "layer_to_allocator")
    if not is_known or torch.compiler.is_compiling():
        return None
    mask = pytree.tree_map_only(Tensor, counting_writes, mask)
    return _InPlacePagedCache(cache, mask), mask


class _InPlacePagedCache(PagedAttentionCache):
    """A `PagedAttentionCache` as one forward pass sees it."""

    def __init__(self, stock: PagedAttentionCache, mask: Any) -> None:
        self.__dict__.update(vars(stock))
        self._tables: dict[int, Tensor] = {}
        self._masks = [(each, writes_to(each)) for each in pytree.tree_leaves(mask)]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        allocator, indices = self.layer_to_allocator[layer_idx], kwargs["read_index"]
        index, pools = indices[allocator.index], _pools(allocator, layer_idx)
        is_pooled = pools is not None and len(index) > 0
        if is_pooled:
            kwargs["read_index"] = [each[:0] for each in indices]  # stock then writes, and gathers nothing
        keys, values = super().update(key_states, value_states, layer_idx, kwargs=kwargs)
        kwargs["read_index"] = indices

        starts, ends = kwargs["cu_seq_lens_k"][:-1], kwargs["cu_seq_lens_k"][1:]
        visibility = {
            "cu_seqlens_q": kwargs["cu_seq_lens_q"],
            "max_q_len": kwargs["max_length_q"],
            "window": getattr(allocator, "sliding_window", None),
        }
        if pools is not None and is_pooled:
            table = self._table(allocator, index, starts, kwargs["max_length_k"])
            visibility["seq_lens"] = ends - starts
            source = Packed(pools, index, allocator.tokens_per_page, table, visibility, self._masks)
        else:  # the requests lie end to end, in one page
            states = keys[0].transpose(0, 1), values[0].transpose(0, 1)
            visibility |= {"seq_starts": starts, "seq_lens": ends}
            source = Packed(states, None, keys.shape[2], torch.zeros_like(ends)[:, None], visibility, self._masks)

        tokens = 1, keys.shape[1], len(index) if is_pooled else keys.shape[2]
        return lazy(source, tokens, (keys.shape[3], values.shape[3]), (keys.dtype, values.dtype), keys.device)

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
