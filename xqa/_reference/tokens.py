"""Which tokens a run of queries reads, and which of them each query sees: csrc/common/tokens.h on tensors."""

import torch
from torch import Tensor

from xqa._C import MAX_TOKENS
from xqa._reference.batch import Batch
from xqa._reference.cache import Arguments


def most_places(call: Arguments, batch: Batch, queries: int) -> int:
    """A bound on the size of the TokenSet of so many queries, whatever the lengths are."""
    if call.token_indices is not None:
        return call.token_indices.shape[-1]
    if batch.tree is not None:
        queries = batch.max_q_len
    by_window = batch.window + batch.sink_tokens + batch.lookahead
    by_chunk = batch.chunk * (1 if call.causal else 2) or MAX_TOKENS
    return min(by_window, by_chunk) + queries


class TokenSet:
    """Each request has `size` places: `sink_count` tokens from `sink_begin` and those from `begin` on, or its list.

    Tensors are `[requests, 1 or kv_heads, queries, places]`. With lists there is one query.
    """

    def __init__(self, call: Arguments, batch: Batch, requests: slice, queries: range) -> None:
        self.call, self.batch, self.requests, self.queries = call, batch, requests, queries
        start, length, prefix, count = self.start, self.length, self.prefix, self.count = tuple(
            values[requests, None, None, None] for values in (batch.start, batch.length, batch.prefix, batch.count)
        )
        if call.token_indices is not None:
            self.size = (length > start) * (count > 0) * call.token_indices.shape[-1]
            return

        # In a tree any draft may be a root, and may see a later one.
        lowest = prefix + (queries.start if batch.tree is None else 0)
        highest = prefix + count.clamp(max=queries.stop) - 1
        end = length.minimum(highest + 1 + batch.lookahead) if batch.tree is None else length
        if batch.chunk and not call.causal:
            end = end.minimum(batch.chunk_begin(highest, start) + batch.chunk)
        end = end.maximum(start)
        self.sink_begin = batch.chunk_begin(lowest, start).clamp(start, end)
        self.begin = (lowest - batch.window + 1).clamp(self.sink_begin, end)
        self.sink_count = (start + batch.sink_tokens).clamp(self.sink_begin, self.begin) - self.sink_begin
        self.size = (self.sink_count + end - self.begin) * (count > 0)

    def at(self, first: int, last: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens at these places, and whether and from how far each query sees each."""
        batch, place = self.batch, self.batch.range(first, last)
        if self.call.token_indices is None:
            token = place + torch.where(place < self.sink_count, self.sink_begin, self.begin - self.sink_count)
        else:
            token = self._listed(first, last)

        request = batch.range(self.requests.start, self.requests.stop)[:, None, None, None]
        query = batch.range(self.queries.start, self.queries.stop)[:, None]
        draft = token - self.prefix
        column = draft.clamp(0, batch.max_q_len - 1)
        position = self.prefix + batch.depth[request, query]
        at = token if batch.tree is None else token.where(draft < 0, self.prefix + batch.depth[request, column])

        seen = (position - at < batch.window) | (token < self.start + batch.sink_tokens)
        seen &= (place < self.size) & (token >= self.start) & (token < self.length) & (query < self.count)
        if batch.tree is not None:
            seen &= batch.tree[request, query, column] | (draft < 0)
        else:
            seen &= draft <= query + batch.lookahead
        if batch.chunk:
            seen &= batch.chunk_begin(at, self.start) == batch.chunk_begin(position, self.start)
        return token, seen, position - at

    def new_tokens(self) -> Tensor:
        """`[requests, queries]`, each query's index among the call's new tokens. One that only pads gets another's."""
        batch, queries = self.batch, self.queries
        return (batch.first[self.requests, None] + batch.range(queries.start, queries.stop)).clamp(max=batch.tokens - 1)

    def place_in(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """The same as indices of the leading axes of `tensor`, which has the form of `q` or broadcasts to it."""
        index, length = self.new_tokens(), self.batch.max_q_len
        place = (index,) if self.call.q.dim() == 3 else (index // length, index % length)
        return tuple(axis.clamp(max=size - 1) for axis, size in zip(place, tensor.shape, strict=False))

    def _listed(self, first: int, last: int) -> Tensor:
        lists = self.call.token_indices
        entries = lists[..., first:last][self.place_in(lists)].long().clamp(-1, MAX_TOKENS)
        return entries.reshape(len(entries), -1, 1, last - first)
