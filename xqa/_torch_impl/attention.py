"""Online softmax over tiles of requests, queries and tokens, so that memory does not grow with the context."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from xqa._torch_impl.batch import Arguments, Batch, Cache

TILE_ELEMENTS = 1 << 23  # of the largest float32 temporary
TILE_TOKENS = 1024


def attend(call: Arguments, cache: Cache, batch: Batch, q: Tensor) -> tuple[Tensor, Tensor]:
    """float32 `out` and `lse` for q `[tokens, heads, dim]`. Adds requests with a bad table entry to `batch.faulty`."""
    tokens, heads, dim = q.shape
    # The extra row takes the results of the queries that only pad a tile.
    out, lse = q.new_zeros(tokens + 1, heads, cache.v.shape[-1]), q.new_full((tokens + 1, heads), -math.inf)
    attention = _Attention(call, cache, batch, dim)
    for requests, queries, span in attention.tiles(heads, dim):
        exists = queries < batch.count[requests, None]
        index = batch.first[requests, None] + queries
        target = index.where(exists, tokens)
        out[target], lse[target] = attention.run(q[index.where(exists, 0)], requests, queries, span)
    return out[:tokens], lse[:tokens]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Attention:
    def __init__(self, call: Arguments, cache: Cache, batch: Batch, dim: int) -> None:
        self.call, self.cache, self.batch = call, cache, batch
        self.scale = dim**-0.5 if call.scale is None else float(call.scale)
        # A request reaches `sink_count` tokens from its start and then those from `begin` on: `span` in all.
        self.begin = (batch.prefix - batch.window + 1).clamp(batch.start, batch.length)
        self.sink_count = (self.begin - batch.start).clamp(max=batch.sink_tokens)
        self.span = (self.sink_count + batch.length - self.begin).masked_fill(batch.count == 0, 0)

    def tiles(self, heads: int, dim: int) -> Iterator[tuple[slice, Tensor, int]]:
        """Runs of requests with equally many queries, a range of those queries, and the longest span."""
        batch, cache = self.batch, self.cache
        if _is_capturing(batch.device):  # the lengths cannot be read
            counts, spans = [batch.max_q_len] * batch.size, [0 if cache.is_empty else cache.capacity] * batch.size
        else:
            counts, spans = torch.stack([batch.count, self.span]).tolist()

        query_step = max(1, TILE_ELEMENTS // (heads * TILE_TOKENS))
        last = 0
        while (first := last) < batch.size:
            count, span, last = counts[first], spans[first], first + 1
            width = count * heads + cache.heads * dim
            while last < batch.size and counts[last] == count and not self.call.batch_invariant:
                longest = max(span, spans[last])
                if (last + 1 - first) * width * min(max(longest, 16), TILE_TOKENS) > TILE_ELEMENTS:
                    break
                span, last = longest, last + 1
            for query in range(0, count, query_step):
                yield slice(first, last), batch.range(query, min(query + query_step, count)), span

    def run(self, q: Tensor, requests: slice, queries: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """q is `[requests, queries, heads, dim]`; inside, rows are `[requests, kv_heads, queries, group]`."""
        call, cache = self.call, self.cache
        q = q.unflatten(2, (cache.heads, -1)).transpose(1, 2).contiguous()
        peak, total = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min), q.new_zeros(*q.shape[:-1], 1)
        out = q.new_zeros(*q.shape[:-1], cache.v.shape[-1])

        for first in range(0, span, TILE_TOKENS):
            token, seen, distance = self._visibility(requests, queries, first, min(first + TILE_TOKENS, span))
            k, v = self._gather(requests, token, seen.any(dim=1))
            logits = (q.flatten(2, 3) @ k.mT).view(*q.shape[:-1], -1) * (self.scale * cache.k_scale[..., None, None])
            if call.softcap is not None:
                logits = (logits / float(call.softcap)).tanh_().mul_(float(call.softcap))
            if call.alibi_slopes is not None:
                logits -= self._per_row(call.alibi_slopes) * distance.abs()[:, None, :, None]
            logits.masked_fill_(~seen[:, None, :, None], -math.inf)

            previous, peak = peak, peak.maximum(logits.amax(dim=-1, keepdim=True))
            weights, decay = logits.sub_(peak).exp_(), (previous - peak).exp()
            total = total * decay + weights.sum(dim=-1, keepdim=True)
            out = out * decay + (weights.flatten(2, 3) @ v).view(out.shape)

        if call.sinks is not None:
            previous, peak = peak, peak.maximum(self._per_row(call.sinks))
            decay = (previous - peak).exp()
            out, total = out * decay, total * decay + (self._per_row(call.sinks) - peak).exp()
        out = out * (cache.v_scale[..., None, None] / total.masked_fill(total == 0, 1))
        return out.transpose(1, 2).flatten(2, 3), (peak + total.log()).transpose(1, 2).flatten(2)

    def _per_row(self, per_head: Tensor) -> Tensor:
        return per_head.float().reshape(self.cache.heads, 1, -1, 1)

    def _visibility(self, requests: slice, queries: Tensor, first: int, last: int) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens `[requests, tokens]`, and whether and from how far each is seen `[requests, queries, tokens]`."""
        batch = self.batch
        start, prefix, count, begin, sink_count, span = (
            values[requests, None]
            for values in (batch.start, batch.prefix, batch.count, self.begin, self.sink_count, self.span)
        )
        step = batch.range(first, last)
        token = step + torch.where(step < sink_count, start, begin - sink_count)
        draft = token - prefix
        column, depth = draft.clamp(0, batch.max_q_len - 1), batch.depth[requests]
        distance = depth[:, queries, None] - torch.where(draft < 0, draft, depth.gather(1, column))[:, None]

        if batch.mask is None:
            seen = draft[:, None] <= queries[:, None]
        else:
            seen = (
                batch.mask[requests][:, queries].gather(2, column[:, None].expand_as(distance)) | (draft < 0)[:, None]
            )
        seen &= (distance < batch.window) | (token < start + batch.sink_tokens)[:, None]
        return token, seen & (step < span)[:, None] & (queries < count)[..., None], distance

    def _gather(self, requests: slice, token: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
        """Stored keys and values `[requests, kv_heads, tokens, dim]`. An unneeded value is zeroed: 0 x NaN is NaN."""
        cache = self.cache
        row, slot = cache.locate(self.batch.range(requests.start, requests.stop)[:, None], token)
        self.batch.faulty[requests] |= (needed & ~cache.has_row(row)).any(dim=1)
        place = row.clamp(0, cache.rows - 1)[:, None], self.batch.range(cache.heads)[:, None], slot[:, None]

        def read(stored: Tensor) -> Tensor:
            bits = stored.view(torch.int8) if stored.element_size() == 1 else stored
            return bits.transpose(1, 2)[place].view(stored.dtype).float()

        return read(cache.k), read(cache.v).masked_fill_(~needed[:, None, :, None], 0)
