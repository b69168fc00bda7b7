"""Which tokens a run of queries reads, and which of them each query sees: csrc/common/tokens.h on tensors."""

import torch
from torch import Tensor

from xqa._reference.arguments import MAX_TOKENS, Arguments
from xqa._reference.batch import Batch


def most_places(call: Arguments, batch: Batch, queries: int) -> int:
    """A bound on the size of the TokenSet of so many queries, whatever the lengths are."""
    if call.token_indices is not None:
        return call.token_indices.shape[-1]
    if batch.mask is not None:
        queries = batch.max_q_len
    by_window = batch.window + batch.sink_tokens if call.causal else MAX_TOKENS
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
        lowest = prefix + (queries.start if batch.mask is None else 0)
        highest = prefix + count.clamp(max=queries.stop) - 1
        end = highest + 1 if call.causal and batch.mask is None else length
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
        at = token if batch.mask is None else token.where(draft < 0, self.prefix + batch.depth[request, column])

        seen = (position - at < batch.window) | (token < self.start + batch.sink_tokens)
        seen &= (place < self.size) & (token >= self.start) & (token < self.length) & (query < self.count)
        if batch.mask is not None:
            seen &= batch.mask[request, query, column] | (draft < 0)
        elif self.call.causal:
            seen &= draft <= query
        if batch.chunk:
            seen &= batch.chunk_begin(at, self.start) == batch.chunk_begin(position, self.start)
        return token, seen, position - at

    def _listed(self, first: int, last: int) -> Tensor:
        call, batch = self.call, self.batch
        index = (batch.first[self.requests] + self.queries.start).clamp(max=batch.tokens - 1)
        place = (index,) if call.q.dim() == 3 else (index // batch.max_q_len, index % batch.max_q_len)
        entries = call.token_indices[..., first:last][place].long().clamp(-1, MAX_TOKENS)
        return entries.reshape(len(index), -1, 1, last - first)
