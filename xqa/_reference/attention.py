"""Online softmax over tiles of requests, queries and tokens, so that memory does not grow with the context."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from xqa._reference.arguments import Arguments
from xqa._reference.batch import Batch
from xqa._reference.cache import Cache
from xqa._reference.tokens import TokenSet, most_places

TILE_ELEMENTS = 1 << 23  # of the largest float32 temporary
TILE_TOKENS = 1024
TILE_QUERIES = 256  # few enough that a tile reads little more than its window or chunk


def attend(call: Arguments, cache: Cache, batch: Batch, q: Tensor) -> tuple[Tensor, Tensor]:
    """float32 `out` and `lse` for q `[tokens, heads, dim]`. Adds requests with a bad table entry to `batch.faulty`."""
    tokens, heads, _ = q.shape
    if call.qv is not None:
        q = torch.cat([q, call.qv.flatten(0, -3).float()], dim=-1)
    # The extra row takes the results of the queries that only pad a tile.
    out, lse = q.new_zeros(tokens + 1, heads, cache.v.dim), q.new_full((tokens + 1, heads), -math.inf)
    attention = _Attention(call, cache, batch, q.shape[-1])
    for requests, queries, span in attention.tiles(heads):
        query = batch.range(queries.start, queries.stop)
        exists = query < batch.count[requests, None]
        index = batch.first[requests, None] + query
        target = index.where(exists, tokens)
        out[target], lse[target] = attention.run(q[index.where(exists, 0)], requests, queries, span)
    return out[:tokens], lse[:tokens]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Attention:
    def __init__(self, call: Arguments, cache: Cache, batch: Batch, dim: int) -> None:
        self.call, self.cache, self.batch = call, cache, batch
        self.scale = dim**-0.5 if call.scale is None else float(call.scale)

    def tiles(self, heads: int) -> Iterator[tuple[slice, range, int]]:
        """Runs of requests with equally many queries, a range of those queries, and a bound on their places."""
        call, batch, cache = self.call, self.batch, self.cache
        has_lists = call.token_indices is not None
        if _is_capturing(batch.device):  # the lengths cannot be read
            span = (
                0
                if cache.is_empty or cache.capacity == 0
                else most_places(call, batch, 1)
                if has_lists
                else cache.capacity
            )
            counts, spans = [batch.max_q_len] * batch.size, [span] * batch.size
        else:
            sizes = TokenSet(call, batch, slice(0, batch.size), range(batch.max_q_len)).size
            counts, spans = torch.stack([batch.count, sizes.flatten()]).tolist()

        query_step = 1 if has_lists else min(max(1, TILE_ELEMENTS // (heads * TILE_TOKENS)), TILE_QUERIES)
        last = 0
        while (first := last) < batch.size:
            count, span, last = counts[first], spans[first], first + 1
            width = count * heads + cache.heads * max(cache.k.dim, cache.v.dim)
            while last < batch.size and counts[last] == count and not call.batch_invariant:
                longest = max(span, spans[last])
                if (last + 1 - first) * width * min(max(longest, 16), TILE_TOKENS) > TILE_ELEMENTS:
                    break
                span, last = longest, last + 1
            for query in range(0, count, query_step):
                queries = range(query, min(query + query_step, count))
                yield slice(first, last), queries, min(span, most_places(call, batch, len(queries)))

    def run(self, q: Tensor, requests: slice, queries: range, span: int) -> tuple[Tensor, Tensor]:
        """q is `[requests, queries, heads, dim]`, with any qv; rows are `[requests, kv_heads, queries, group]`."""
        call, cache = self.call, self.cache
        q = q.unflatten(2, (cache.heads, -1)).transpose(1, 2).contiguous()
        rows, tokens = q.shape[:-1], TokenSet(call, self.batch, requests, queries)
        qk = q[..., : cache.k.dim].flatten(2, 3) * cache.k.factor[:, None]
        qv = None if call.qv is None else q[..., cache.k.dim :].flatten(2, 3) * cache.v.factor[:, None]
        peak, total = q.new_full((*rows, 1), torch.finfo(q.dtype).min), q.new_zeros(*rows, 1)
        out = q.new_zeros(*rows, cache.v.dim)

        for first in range(0, span, TILE_TOKENS):
            token, seen, distance = tokens.at(first, min(first + TILE_TOKENS, span))
            k, v = self._gather(requests, token[:, :, 0], seen.any(dim=2))
            logits = (qk @ k.mT if qv is None else qk @ k.mT + qv @ v.mT).view(*rows, -1).mul_(self.scale)
            if call.softcap is not None:
                logits = (logits / float(call.softcap)).tanh_().mul_(float(call.softcap))
            if call.alibi_slopes is not None:
                slopes = call.alibi_slopes[requests] if call.alibi_slopes.dim() == 2 else call.alibi_slopes
                logits -= self._per_row(slopes) * distance.abs()[:, :, :, None]
            logits.masked_fill_(~seen[:, :, :, None], -math.inf)

            previous, peak = peak, peak.maximum(logits.amax(dim=-1, keepdim=True))
            weights, decay = logits.sub_(peak).exp_(), (previous - peak).exp()
            total = total * decay + weights.sum(dim=-1, keepdim=True)
            out = out * decay + (weights.flatten(2, 3) @ v).view(out.shape)

        if call.sinks is not None:
            previous, peak = peak, peak.maximum(self._per_row(call.sinks))
            decay = (previous - peak).exp()
            out, total = out * decay, total * decay + (self._per_row(call.sinks) - peak).exp()
        out = out * (cache.v.factor[:, None, None] / total.masked_fill(total == 0, 1))
        return out.transpose(1, 2).flatten(2, 3), (peak + total.log()).transpose(1, 2).flatten(2)

    def _per_row(self, per_head: Tensor) -> Tensor:
        return per_head.float().unflatten(-1, (self.cache.heads, 1, -1, 1))

    def _gather(self, requests: slice, token: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values `[requests, kv_heads, tokens, dim]`. An unneeded value is zeroed: 0 x NaN is NaN."""
        cache, batch = self.cache, self.batch
        row, slot = cache.locate(batch.range(requests.start, requests.stop)[:, None, None], token)
        batch.faulty[requests] |= (needed & ~cache.has_row(row)).flatten(1).any(dim=1)
        place = row.clamp(0, cache.rows - 1), slot, batch.range(cache.heads)[:, None]
        return cache.k.read(*place), cache.v.read(*place).masked_fill_(~needed[..., None], 0)
