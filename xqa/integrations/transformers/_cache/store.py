"""One cache layer's tokens: how they are written and read, and how they pass to new memory."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import xqa
from xqa._torch.private import has_other_views, pytree

from .._lazy import PARTS, Part, lengths
from .pool import FP4, Pool, Tensors, Write
from .rounding import Recent, format_of

# Tokens as they were stored, without spare room: "like" (empty states), "bits", and where they apply "calibration",
# "recent" and "first". The first axis of every tensor is the batch.
Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """What an XQACache asks of a layer. Keys are `centred` only where attention cannot tell."""

    capacity: int = 0
    block_size: int | None = None
    key_dtype: torch.dtype | None = None
    value_dtype: torch.dtype | None = None
    budget: int | None = None
    latent: bool = False
    centred: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether attention is given views of the stored states themselves."""
        return self.block_size is self.key_dtype is self.value_dtype is self.budget is None


class Store:
    """Slots for every row of a batch, filled up to `end`. With `lent` set, somebody else may see them."""

    def __init__(self, settings: Settings, parts: dict[str, Any], end: int = 0, oldest: Any = 0) -> None:
        """`parts` are every tensor of the store, as `parts()` gives them."""
        self.settings, self.is_plain, self.end, self.lent = settings, settings.is_plain, end, False
        self.like: dict[Part, Tensor] = parts["like"]
        self.pool = Pool(parts["tensors"], parts.get("table"))
        self.recent = Recent(parts["recent"], parts["first"], self.pool.slots) if "recent" in parts else None
        self.oldest = oldest  # of the tokens that `recent` holds
        self.calibration: Any
        self._query_scale: Tensor | None
        self._calibrate(parts.get("calibration"))
        self.summaries: xqa.KeySummaries | None = None  # of the leading blocks, made when a budget first needs them
        self.missed_budget = False
        self.marker = parts["marker"]  # each alias has a view of it
        self.readers: list[None] = []  # each of the lazy states refers to it
        k, v = self.like["k"], self.like["v"]
        self.rows, self.kind = k.shape[0], kind_of(k, v)

    @staticmethod
    def holding(settings: Settings, snapshot: Snapshot, slots: int, shared_slots: int = 0) -> "Store":
        """New memory that begins with these tokens, bit for bit."""
        bits, dtypes, end = snapshot["bits"], {}, snapshot["bits"]["k"].shape[2]
        for name, each in bits.items():
            narrow = {"k": settings.key_dtype, "v": settings.value_dtype}.get(name, torch.float8_e4m3fn)
            dtypes[name] = narrow if each.dtype == torch.uint8 else each.dtype
        pool = Pool.holding(bits, dtypes, slots, settings.block_size, shared_slots)
        parts: dict[str, Any] = {name: snapshot[name] for name in ("like", "calibration") if name in snapshot}
        parts |= {"tensors": pool.tensors, "table": pool.table, "marker": torch.empty(1, device="cpu")}
        store = Store(settings, parts, end)
        store.pool = pool
        if "recent" in snapshot:
            store.recent = Recent.of_bits(snapshot["recent"], snapshot["first"], end, pool.slots)
            store.oldest = min(end + 1 - snapshot["recent"]["k"].shape[2], end)
        return store

    def snapshot(self, start: int, end: int) -> Snapshot:
        snapshot = {"like": self.like, "bits": {name: self.pool.bits(name, start, end) for name in self.pool.tensors}}
        if self.calibration is not None:
            snapshot["calibration"] = self.calibration
        if self.recent is not None:
            snapshot["recent"], snapshot["first"] = self.recent.between(start, min(self.oldest, end), end)
        return snapshot

    def parts(self) -> dict[str, Any]:
        """Every tensor, for a program that is given them apart."""
        parts = {"like": self.like, "tensors": self.pool.tensors, "table": self.pool.table, "marker": self.marker}
        if self.recent is not None:
            parts |= {"recent": self.recent.tensors, "first": self.recent.first}
        return {name: part for name, part in (parts | {"calibration": self.calibration}).items() if part is not None}

    def alias(self) -> "Store":
        """The same memory, which `is_seen_elsewhere` counts for as long as the alias lives."""
        alias = object.__new__(Store)
        vars(alias).update(vars(self), marker=self.marker.detach())
        return alias

    def is_seen_elsewhere(self) -> bool:
        """Whether an alias, a view or lazy states are alive. A graph cannot ask, and must assume so."""
        if torch.compiler.is_compiling() or sys.getrefcount(self.readers) > 2:
            return True
        return any(map(has_other_views, [self.marker, *(self.pool.tensors.values() if self.is_plain else ())]))

    def is_writable(self) -> bool:
        """Whether tokens may be appended."""
        self.lent = self.lent and self.is_seen_elsewhere()
        if self.lent or torch.compiler.is_compiling():
            return not self.lent
        return not self.marker.is_inference() or torch.is_inference_mode_enabled()

    def append(self, k: Tensor, v: Tensor) -> None:
        end = self.end + k.shape[2]
        if self.is_plain:
            tensors = self.pool.tensors
            tensors["k"][:, :, self.end : end] = k
            tensors["v"][:, :, self.end : end] = v
        else:
            if self.recent is not None:
                self.oldest = max(self.oldest, Recent.oldest_at(end))
            self.write(k, v, lengths(k, end))
        self.end = end

    def write(self, k: Tensor, v: Tensor, seq_lens: Tensor) -> None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if self.calibration is not None:
            k = torch.addcmul(self._shift, k, self._factor)
        if k.dtype != v.dtype:  # as autocast gives them, but xqa appends only one
            k, v = (states.to(torch.promote_types(k.dtype, v.dtype)) for states in (k, v))
        self.pool.append(k, v, seq_lens)
        if self.recent is not None:
            self.recent.append_from(self.oldest, k, v, seq_lens)

    def read(self, part: Part, start: int, end: int) -> Tensor:
        """Real values, `[rows, heads, end - start, dim]`: a view if the store is plain, and else a copy."""
        if self.is_plain:
            return self.pool.tensors[part][:, :, start:end]
        states = self.read_as_stored(part, start, end)
        if part == "k" and self.calibration is not None:
            states = states * self.calibration["scale"] + self.calibration["mean"]
        return states.to(self.like[part].dtype, copy=True, memory_format=torch.contiguous_format)

    def read_as_stored(self, part: Part, start: int, end: int) -> Tensor:
        states = self.pool.read(part, start, end)
        if self.recent is None:
            return states
        is_recent = self.recent.masks(self.oldest)[0][..., start:end].transpose(2, 3)
        return torch.where(is_recent, self.recent.read(part, start, end), states)

    def levelled(self, q: Tensor) -> Tensor:
        """Queries that give the stored keys the logits of the real ones, less that of their mean."""
        scale = None if torch.compiler.is_compiling() else self._query_scale
        if scale is None or scale.shape[2] != q.shape[2]:
            scale = for_each_query_head(self.calibration["scale"], q)
            if not torch.compiler.is_compiling():
                self._query_scale = scale
        return q * scale

    def summaries_up_to(self, end: int) -> xqa.KeySummaries:
        """Brought up to date only now and then, since the newest tokens are read anyway."""
        done = 0 if self.summaries is None else self.summaries.tokens
        if self.summaries is None or end - done >= self.summaries.window:
            parts = [self.read_as_stored(part, done, end) for part in (PARTS if self.settings.latent else PARTS[:1])]
            self.summaries = xqa.summarize_keys(torch.cat(parts, dim=3), self.settings.budget or 0, self.summaries)
        return self.summaries

    def rearranged(self, parents: Tensor | None, start: int, end: int) -> tuple["Store", list[Write]]:
        """A store on this memory that ends at `end` and whose rows have their parents' tokens, after those writes."""
        store, rows = copy.copy(self), slice(None) if parents is None else parents
        store.end, store.oldest = end, min(self.oldest, end)
        if self.summaries is not None:
            store.summaries = self.summaries.select(rows, end)
        if parents is None and self.pool.own is None:
            return store, []
        if self.calibration is not None:
            store._calibrate({name: each[rows] for name, each in self.calibration.items()})
        if self.recent is not None:
            tensors = {
                name: x.unflatten(0, (self.rows, -1))[rows].flatten(0, 1) for name, x in self.recent.tensors.items()
            }
            store.recent = Recent(tensors, self.recent.first[rows], self.pool.slots)
        return store, self.pool.writes_to_rearrange(rows, start, end, self.end)

    def _calibrate(self, calibration: Tensors | None) -> None:
        self.calibration, self._query_scale = calibration, None
        if calibration is not None:
            self._factor = 1 / calibration["scale"].transpose(1, 2)
            self._shift = -calibration["mean"].transpose(1, 2) * self._factor


def empty_snapshot(settings: Settings, like: dict[Part, Tensor], shown: Any) -> Snapshot:
    """Of a store for such states, of which those not `shown` are padding."""
    like = {part: states.new_empty(*states.shape[:2], 0, states.shape[3]) for part, states in like.items()}
    dtypes = [settings.key_dtype, settings.value_dtype]

    def no_tokens(dtypes: list[Any]) -> Tensors:
        tensors: Tensors = {}
        for (part, states), dtype in zip(like.items(), dtypes, strict=True):
            if dtype is None or not states.shape[3]:
                wide = states.dtype if settings.is_plain else torch.promote_types(like["k"].dtype, like["v"].dtype)
                tensors[part] = states.to(wide)
                continue
            for name, (width, _) in format_of(dtype, states.shape[3]).parts(states.shape[3]).items():
                key, stored = (part, torch.uint8) if name == "data" else (f"{part}_token_scales", torch.float32)
                tensors[key] = states.new_empty(*states.shape[:3], width, dtype=stored)
        return tensors

    snapshot = {"like": like, "bits": no_tokens(dtypes)}
    if settings.key_dtype == FP4:
        recent = no_tokens([dtype and torch.int8 for dtype in dtypes])
        snapshot["recent"] = {name: x.to(torch.int8) if x.dtype == torch.uint8 else x for name, x in recent.items()}
        snapshot["first"] = (shown.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
    return snapshot


def map_tensors(function: Any, snapshot: Snapshot) -> Snapshot:
    return pytree.tree_map_only(Tensor, function, snapshot)


def kind_of(k: Tensor, v: Tensor) -> Any:
    """What the states in one store have in common, or None if no store can hold these."""
    (*keys, dim), (*values, value_dim) = k.shape, v.shape
    if len(keys) != 3 or keys != values:
        return None
    return keys[0], keys[1], (dim, value_dim), (k.dtype, v.dtype), k.device


def for_each_query_head(by_kv_head: Tensor, q: Tensor) -> Tensor:
    return by_kv_head.transpose(1, 2).repeat_interleave(q.shape[2] // by_kv_head.shape[1], dim=2)
