"""Online softmax over tiles of requests, queries and tokens, so that memory does not grow with the context."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from xqa._reference.batch import Batch
from xqa._reference.cache import Arguments, Cache
from xqa._reference.tokens import TokenSet, most_places

TILE_ELEMENTS = 1 << 23  # of the largest float32 temporary
TILE_TOKENS = 1024
TILE_QUERIES = 256  # few enough that a tile reads little more than its window or chunk


def attend(call: Arguments, cache: Cache, batch: Batch, q: Tensor) -> tuple[Tensor, Tensor]:
    """float32 `out` and `lse` for q `[tokens, heads, dim]`. Adds requests with a bad table entry to `batch.faulty`."""
    tokens, heads, _ = q.shape
    # The extra row takes the results of the queries that only pad a tile.
    out, lse = q.new_zeros(tokens + 1, heads, cache.v.dim), q.new_full((tokens + 1, heads), -math.inf)
    attention = _Attention(call, cache, batch, q)
    for seen, span in attention.tiles(heads):
        target = attention.targets(seen)
        out[target], lse[target] = attention.run(seen, span)
    return out[:tokens], lse[:tokens]


def score(call: Arguments, cache: Cache, batch: Batch, q: Tensor) -> Tensor:
    """`[tokens, kv_heads, slots]`: index scores if the call has head weights, and else attention scores."""
    (tokens, heads, _), is_index = q.shape, call.head_weights is not None
    per_head = (call.head_weights if is_index else call.lse).reshape(tokens, heads, 1)
    # The extra row and column take the results of padding queries and unseen tokens.
    scores = q.new_full((tokens + 1, cache.heads, cache.capacity + 1), -math.inf if is_index else 0)
    attention = _Attention(call, cache, batch, q)
    for seen, span in attention.tiles(heads):
        given, target = attention.rows_of(per_head, seen), attention.targets(seen)
        for token, logits, _ in attention.logits(seen, span):
            hidden = logits == -math.inf
            sums = (given * logits.relu() if is_index else (logits - given).exp()).masked_fill_(hidden, 0).sum(dim=3)
            column = token.where(~hidden.all(dim=3), cache.capacity)
            scores[target[:, None, :, None], batch.range(cache.heads)[:, None, None], column] = sums
    return scores[:tokens, :, :-1]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Attention:
    def __init__(self, call: Arguments, cache: Cache, batch: Batch, q: Tensor) -> None:
        self.call, self.cache, self.batch = call, cache, batch
        self.q = q if call.qv is None else torch.cat([q, call.qv.flatten(0, -3).float()], dim=-1)
        self.scale = self.q.shape[-1] ** -0.5 if call.scale is None else float(call.scale)

    def tiles(self, heads: int) -> Iterator[tuple[TokenSet, int]]:
        """A range of the queries of requests that have equally many, and a bound on their places."""
        call, batch, cache = self.call, self.batch, self.cache
        has_lists = call.token_indices is not None
        if is_capturing(batch.device):  # the lengths cannot be read
            span = most_places(call, batch, 1) if has_lists else cache.capacity
            span = 0 if cache.is_empty or cache.capacity == 0 else span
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
                tokens = TokenSet(call, batch, slice(first, last), queries)
                yield tokens, min(span, most_places(call, batch, len(queries)))

    def targets(self, tokens: TokenSet) -> Tensor:
        """`[requests, queries]`, each query's new token, or one past the last for a query that only pads."""
        exists = self.batch.range(tokens.queries.start, tokens.queries.stop) < tokens.count[:, 0, 0]
        return tokens.new_tokens().where(exists, self.batch.tokens)

    def rows_of(self, vectors: Tensor, tokens: TokenSet) -> Tensor:
        """From `[new tokens, heads, width]` to `[requests, kv_heads, queries, group, width]`."""
        return vectors[tokens.new_tokens()].float().unflatten(2, (self.cache.heads, -1)).transpose(1, 2).contiguous()

    def logits(self, tokens: TokenSet, span: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each tile: its tokens, each row's logits with -inf for those that it does not see, and its values."""
        call, cache, q = self.call, self.cache, self.rows_of(self.q, tokens)
        qk = q[..., : cache.k.dim].flatten(2, 3) * cache.k.factor[:, None]
        qv = None if call.qv is None else q[..., cache.k.dim :].flatten(2, 3) * cache.v.factor[:, None]
        for first in range(0, span, TILE_TOKENS):
            token, seen, distance = tokens.at(first, min(first + TILE_TOKENS, span))
            k, v = self._gather(tokens.requests, token[:, :, 0], seen.any(dim=2))
            logits = (qk @ k.mT if qv is None else qk @ k.mT + qv @ v.mT).view(*q.shape[:-1], -1).mul_(self.scale)
            if call.softcap is not None:
                logits = (logits / float(call.softcap)).tanh_().mul_(float(call.softcap))
            if call.alibi_slopes is not None:
                slopes = call.alibi_slopes[tokens.requests] if call.alibi_slopes.dim() == 2 else call.alibi_slopes
                logits -= self._per_row(slopes) * distance.abs()[:, :, :, None]
            if call.mask is not None and call.mask.shape[-1] > 0:
                logits += self._bias(tokens, token)
            yield token, logits.masked_fill_(~seen[:, :, :, None], -math.inf), v

    def run(self, tokens: TokenSet, span: int) -> tuple[Tensor, Tensor]:
        """`out` and `lse` of these queries, as `[requests, queries, heads, ...]`."""
        call, cache = self.call, self.cache
        rows = len(tokens.count), cache.heads, len(tokens.queries), self.q.shape[1] // cache.heads
        peak, total = self.q.new_full((*rows, 1), torch.finfo(torch.float32).min), self.q.new_zeros(*rows, 1)
        out = self.q.new_zeros(*rows, cache.v.dim)
        for _, logits, v in self.logits(tokens, span):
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

    def _bias(self, tokens: TokenSet, token: Tensor) -> Tensor:
        mask, heads = self.call.mask, self.q.shape[1]
        place = [index[:, None, :, None, None] for index in tokens.place_in(mask)]
        head = self.batch.range(heads).view(self.cache.heads, 1, -1, 1) if mask.shape[-2] > 1 else 0
        entries = mask[(*place, head, token.clamp(0, mask.shape[-1] - 1)[:, :, :, None])]
        return torch.where(entries, 0.0, -math.inf) if mask.dtype == torch.bool else entries.float()

    def _per_row(self, per_head: Tensor) -> Tensor:
        return per_head.float().unflatten(-1, (self.cache.heads, 1, -1, 1))

    def _gather(self, requests: slice, token: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values `[requests, kv_heads, tokens, dim]`. An unneeded value is zeroed: 0 x NaN is NaN."""
        cache, batch = self.cache, self.batch
        row, slot = cache.locate(batch.range(requests.start, requests.stop)[:, None, None], token)
        batch.faulty[requests] |= (needed & ~cache.has_row(row)).flatten(1).any(dim=1)
        place = row.clamp(0, cache.rows - 1), slot, batch.range(cache.heads)[:, None]
        return cache.k.read(*place), cache.v.read(*place).masked_fill_(~needed[..., None], 0)
