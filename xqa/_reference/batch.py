"""Each request's lengths: csrc/common/request.h for a whole batch at once."""

import torch
from torch import Tensor

from xqa._C import MAX_TOKENS
from xqa._reference.cache import Arguments, Cache


def _capped(tokens: int | None, default: int) -> int:
    return default if tokens is None else min(int(tokens), MAX_TOKENS)


class Batch:
    # One entry per request.
    first: Tensor  # of its new tokens
    count: Tensor
    start: Tensor
    length: Tensor
    faulty: Tensor

    def __init__(self, call: Arguments, cache: Cache) -> None:
        leader = call.k if call.q is None else call.q
        self.device = leader.device
        self.tokens = leader.shape[:-2].numel()
        self.window = _capped(call.window, MAX_TOKENS)
        self.sink_tokens = _capped(call.sink_tokens, 0)
        self.chunk = _capped(call.chunk, 0)
        self.lookahead = 0 if call.causal else _capped(call.lookahead, MAX_TOKENS)
        self._load_queries(call, leader)
        self._load_lengths(call, cache)
        # Each new token's request.
        self.owner = torch.searchsorted((self.first + self.count).cummax(0).values, self.range(self.tokens), right=True)
        self.count = self.count.masked_fill(self.faulty, 0)
        self.length = self.length.masked_fill(self.faulty, 0)
        self.start = self.start.clamp(min=0).minimum(self.length)
        self.prefix = self.length - self.count

        # [batch, max_q_len]: a new token's place after the prefix, which in a tree is its depth.
        side = self.max_q_len
        self.tree = None if call.draft_mask is None else call.draft_mask[: self.size, :side, :side]
        self.depth = self.range(side).expand(self.size, side) if self.tree is None else self.tree.tril(-1).sum(-1)

    def range(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def per_token(self, values: Tensor, padding: int) -> Tensor:
        """Each new token's entry of `values`; `padding` for a packed token that belongs to no request."""
        return torch.cat([values, values.new_full((1,), padding)])[self.owner]

    def token_numbers(self) -> Tensor:
        """Each new token's index in its request: negative for a query that only pads."""
        return self.range(self.tokens) + self.per_token(self.prefix - self.first, padding=-MAX_TOKENS)

    def chunk_begin(self, position: Tensor, start: Tensor) -> Tensor:
        return position - (position - start) % self.chunk if self.chunk else torch.full_like(position, -MAX_TOKENS)

    def positions(self) -> Tensor:
        """Of each new token, for RoPE."""
        place = self.range(self.tokens) - self.per_token(self.first, padding=0)
        if self.tree is not None and self.tree.numel() > 0:
            place = self.depth[self.owner.clamp(max=self.size - 1), place.clamp(0, self.max_q_len - 1)]
        return self.per_token(self.prefix, padding=0) + place

    def _load_queries(self, call: Arguments, leader: Tensor) -> None:
        if call.cu_seqlens_q is None:
            self.size, self.max_q_len = len(leader), leader.shape[1] if leader.dim() == 4 else 1
            self.first = self.range(self.size) * self.max_q_len
            self.count = torch.full_like(self.first, self.max_q_len)
            self.faulty = torch.zeros_like(self.first, dtype=torch.bool)
            return

        default = self.tokens if call.draft_mask is None else call.draft_mask.shape[1]
        self.max_q_len = min(default if call.max_q_len is None else int(call.max_q_len), self.tokens)
        begin, end = call.cu_seqlens_q[:-1].long(), call.cu_seqlens_q[1:].long()
        self.size = len(begin)
        # As `queryBoundary` in the core has it, for entries that decrease.
        stop = end.maximum(begin).clamp(0, self.tokens)
        stop[-1:].masked_fill_(end[-1:] < begin[-1:], self.tokens)
        self.first = torch.cat([stop.new_zeros(1), stop])[:-1]
        self.count = (stop - self.first).clamp(min=0)
        self.faulty = (begin != self.first) | (end != self.first + self.count) | (self.count > self.max_q_len)

    def _load_lengths(self, call: Arguments, cache: Cache) -> None:
        self.length = torch.zeros_like(self.first) if call.seq_lens is None else call.seq_lens.long()
        self.start = torch.zeros_like(self.first) if call.seq_starts is None else call.seq_starts.long()
        longest = 0 if cache.is_empty else cache.capacity if cache.cyclic_from is None else MAX_TOKENS
        self.faulty |= (self.start < 0) | (self.length < 0) | (self.length > longest)
        if call.rope_cos is not None and call.rope_positions is None:
            self.faulty |= (self.count > 0) & (self.length > len(call.rope_cos))
        if call.mask is not None:
            self.faulty |= (self.count > 0) & (self.length > call.mask.shape[-1])
        prefix = self.length - self.count
        if cache.shared_prefix > 0:
            earlier = prefix if call.causal or call.k is not None else self.length
            is_short = earlier.minimum(self.length[:1]) < cache.shared_prefix
            self.faulty |= is_short & (self.length > 0) & (self.count > 0)
        if cache.cyclic_from is None:
            return

        first_kept = self.length - (cache.capacity - cache.cyclic_from)
        lost = (prefix < first_kept) & (call.k is not None)
        if call.q is not None:
            begin = self.chunk_begin(prefix, self.start)
            sinks_lost = (self.start + self.sink_tokens > begin.clamp(min=cache.cyclic_from)) & (self.sink_tokens > 0)
            window_lost = prefix - self.window + 1 < first_kept
            lost |= (self.count > 0) & (self.start.maximum(begin) < first_kept) & (sinks_lost | window_lost)
        self.faulty |= lost & (self.length > cache.capacity)
