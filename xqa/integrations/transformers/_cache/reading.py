"""Attention over a store, in place."""

import math
from typing import Any

import torch
from torch import Tensor

import xqa

from .._lazy import PARTS, Part, lazy, lengths
from .._masks import joined
from .store import Store, for_each_query_head

_MOST_DRAFTS = 64  # a budget leaves longer calls exact: they are prompts


class Stored:
    """The tokens of a store that one call of `update` returns. A prompt attends to its own `unrounded` states."""

    def __init__(self, layer: Any, store: Store, start: int, end: int, queries: int, unrounded: Any = None) -> None:
        self.layer, self.store, self.start, self.end, self.unrounded = layer, store, start, end, unrounded
        self.reader = store.readers
        self.is_over_budget = 0 < (store.settings.budget or 0) < end - start and queries <= _MOST_DRAFTS
        self.narrow_dtypes = (None, None) if unrounded else (store.settings.key_dtype, store.settings.value_dtype)

    def states(self) -> tuple[Tensor, Tensor]:
        rows, heads, dims, dtypes, device = self.store.kind
        return lazy(self, (rows, heads, self.end - self.start), dims, dtypes, device)

    def dense(self, part: Part) -> Tensor:
        if self.unrounded:
            return self.unrounded[part]
        if not torch.compiler.is_compiling():
            self.store.missed_budget |= self.is_over_budget
        return self.store.read(part, self.start, self.end)

    def edit(self, part: Part, states: Tensor) -> None:
        """As in a stock layer, a write to what `update` returned stays, unless the layer has gone on since."""
        layer = self.layer
        if layer._store is self.store and layer._end == self.end:
            tokens = min(self.end - self.start, self.end - layer._start)
            getattr(layer, "keys" if part == "k" else "values")[:, :, -tokens:] = states[:, :, -tokens:]

    def attend(self, q: Tensor, parts: tuple[Part, Part], seq_lens: Tensor | None, options: Any) -> Tensor | None:
        """None where the call would see how the keys were calibrated."""
        store, settings = self.store, self.store.settings
        if self.unrounded or (store.calibration is not None and parts != PARTS):
            return None
        if store.calibration is not None and settings.centred and options.get("softcap") is not None:
            return None

        seq_lens = lengths(q, self.end) if seq_lens is None else seq_lens + self.start if self.start else seq_lens
        if self.start:
            options = options | self._shifted(q, options)
        stored_q = q if store.calibration is None else store.levelled(q)
        if self.is_over_budget:
            options = options | {"token_indices": self._chosen(stored_q, parts, seq_lens, options)}

        pool, recent = store.pool, store.recent
        if recent is not None and type(store.oldest) is int and store.oldest <= self.start:  # it holds every token
            pool, recent = recent, None
        kv, sinks = pool.kv_of(parts), options.get("sinks")
        if recent is None and (sinks is None or store.calibration is None):
            return xqa.decode_attention(stored_q, kv, seq_lens, **options)

        options = options | {"sinks": None, "return_lse": True}
        if recent is None:
            out, lse = xqa.decode_attention(stored_q, kv, seq_lens, **options)
        else:
            mask = options.pop("mask", None)
            here, elsewhere = recent.masks(store.oldest)
            if mask is not None:
                here, elsewhere = (joined(mask, share[..., : mask.shape[3]]) for share in (here, elsewhere))
            out, lse = xqa.decode_attention(stored_q, recent.kv_of(parts), seq_lens, mask=here, **options)
            older, older_lse = xqa.decode_attention(stored_q, kv, seq_lens, mask=elsewhere, **options)
            weight = (older_lse - lse).sigmoid_().nan_to_num_()  # NaN where a query sees nothing
            out = out.lerp_(older, weight.to(out.dtype).unsqueeze(3))
            lse = lse if sinks is None else lse.logaddexp(older_lse)
        if sinks is None:
            return out
        if store.calibration is not None:  # taking the mean out lowered every logit but the sink
            scale = options.get("scale") or q.shape[3] ** -0.5
            lse = lse + scale * (q.float() * for_each_query_head(store.calibration["mean"], q)).sum(dim=3)
        return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)

    def _shifted(self, q: Tensor, options: dict[str, Any]) -> dict[str, Tensor]:
        """The options that count tokens, for a store that holds others before these."""
        starts, listed, mask = (options.get(name) for name in ("seq_starts", "token_indices", "mask"))
        shifted = {"seq_starts": lengths(q, self.start) if starts is None else starts + self.start}
        if listed is not None:
            shifted["token_indices"] = listed + self.start  # one that was skipped stays before the start
        if mask is not None:
            hidden = -math.inf if mask.is_floating_point() else False
            shifted["mask"] = torch.nn.functional.pad(mask, (self.start, 0), value=hidden)
        return shifted

    def _chosen(self, q: Tensor, parts: tuple[Part, Part], seq_lens: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("token_indices") is not None:
            raise ValueError("budget and token_indices both choose this layer's tokens: give only one")
        store, qv = self.store, options.get("qv")
        if not torch.compiler.is_compiling():
            store.missed_budget = False
        q = q if qv is None else torch.cat([qv, q] if parts[0] == "v" else [q, qv], dim=3)
        shown = {name: options[name] for name in ("seq_starts", "mask", "causal", "scale", "impl") if name in options}
        return xqa.choose_tokens(q, store.summaries_up_to(self.end), seq_lens, **shown)
