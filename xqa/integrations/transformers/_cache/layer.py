"""Makes any of transformers' growing cache layers append in place, and changes nothing else that a program can see.

A stock layer never writes to a tensor once it has made it, so whoever holds one may keep it. Here a store is written
only while nobody else can see it; otherwise the layer moves to a new one first, at the cost of one stock step.
"""

import warnings
from functools import cache, partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._lazy import PARTS, Part
from .changes import Change, after_stock, all_or_nothing, plan_stock
from .pool import Write
from .reading import Stored
from .rounding import ENOUGH_FOR_A_MEAN, FEWEST_FOR_A_MEAN, calibrate
from .store import Settings, Snapshot, Store, empty_snapshot, kind_of, map_tensors

DEFAULT = Settings()
_LEAST_SPARE = 128
_NOT_PLAIN = "a paged, narrow or budgeted XQACache"


def can_adopt(layer: object) -> bool:
    """Whether the layer keeps its keys in one of the two usual ways, whatever else it holds."""
    return getattr(type(layer), "update", None) in (DynamicLayer.update, DynamicSlidingWindowLayer.update)


def adopt(layer: Any, settings: Settings) -> None:
    """Converts the object itself, since a program may hold it."""
    tensors = {"k": vars(layer).pop("keys"), "v": vars(layer).pop("values")}
    stock: type = type(layer)
    layer.__class__ = _in_place(stock)
    vars(layer).update(_settings=settings, _tensors=tensors)


@cache
def _in_place(stock: type) -> type:
    return type(f"XQA{stock.__name__}", (InPlace, ChoosesRows, stock), {"_stock": stock, "_layer_type": None})


def _states(part: Part) -> property:
    def get(layer: "InPlace") -> Tensor:
        if layer._store is not None and part not in layer._tensors:
            layer._store.lent |= layer._store.is_plain
            layer._tensors = {**layer._tensors, part: layer._store.read(part, layer._start, layer._end)}
        return layer._tensors[part]

    def assign(layer: "InPlace", states: Tensor) -> None:
        layer._leave_store()
        layer._tensors = {**layer._tensors, part: states}

    return property(get, assign)


class ChoosesRows:
    """For a cache and for a layer: every layer gets its new rows, or none does."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._choose_rows("reorder_cache", beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._choose_rows("batch_select_indices", indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._choose_rows("batch_repeat_interleave", repeats)

    def _choose_rows(self, *call: Any) -> None:
        layers: list[Any] = getattr(self, "layers", [self])
        all_or_nothing(
            [partial(InPlace._plan_rows if isinstance(x, InPlace) else plan_stock, x, *call) for x in layers]
        )


class InPlace(DynamicLayer):
    """Mixed in before a stock layer's class.

    The layer's tokens are slots `_start` to `_end` of `_store`, and `_tensors` has what `keys` and `values` gave out.
    Without a store, as after an assignment, `_tensors` are its tokens and it is a stock layer until the next update.
    """

    _stock: type
    _settings: Settings
    _tensors: dict[Part, Tensor]
    _store: Store | None = None
    _start: int = 0
    _end: int = 0
    _peak: int = 0  # the most tokens that it has held since it last gave memory back
    _has_shrunk: bool = False  # then `capacity` no longer says how much it needs
    _calibration: dict[str, Tensor] | None = None  # of the store that it has left
    _calibrates_at: Any = None  # the length at which every row may have enough keys for a better one
    _attention_mask: Tensor | None = None  # of the forward pass under way

    keys = _states("k")
    values = _states("v")

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        kind = kind_of(key_states, value_states)
        if kind is None or torch.is_grad_enabled():
            if self._settings.is_plain:  # autograd may save a store's views even if they need no gradient
                return self._stock.update(self, key_states, value_states, *args, **kwargs)  # type: ignore[attr-defined]
            if kind is None:
                shapes = f"keys of shape {(*key_states.shape,)} with values of shape {(*value_states.shape,)}"
                raise RuntimeError(f"{_NOT_PLAIN} cannot hold {shapes}")
            if key_states.requires_grad or value_states.requires_grad:
                raise RuntimeError(f"{_NOT_PLAIN} carries no gradients: use it under torch.no_grad()")

        count = key_states.shape[2]
        store = self._store_with_room_for(key_states, value_states, kind, count)
        store.append(key_states, value_states)
        start, is_prompt, self._end = self._start, self._end == self._start, store.end
        if self.is_sliding:
            self.cumulative_length += count
            if self.record_past:
                start = max(start, self._end - count - self.sliding_window + 1)
            else:
                self._start = max(start, self._end - self.sliding_window + 1)

        if store.is_plain:
            tensors = store.pool.tensors
            return tensors["k"][:, :, start : store.end], tensors["v"][:, :, start : store.end]
        if not is_prompt:
            return Stored(self, store, start, self._end, count).states()
        if torch.compiler.is_compiling():
            return key_states, value_states
        if store.pool.table is not None and _has_equal_rows(key_states):  # as `generate` makes for beams and samples
            store = self._move(store, 1, share=True)
        return Stored(self, store, self._end - count, self._end, count, {"k": key_states, "v": value_states}).states()

    def get_seq_length(self) -> int:
        if self._store is None or self.is_sliding:
            return super().get_seq_length()
        return self._end - self._start

    def crop(self, *args: Any, **kwargs: Any) -> None:
        all_or_nothing([partial(self._plan_crop, *args, **kwargs)])

    def __copy__(self) -> "InPlace":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        if self._store is not None:
            self._store.lent = True
            twin._store = self._store.alias()
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        from .saving import reduced  # which builds on this module

        return reduced(self)

    def keep(self, tokens: Tensor) -> None:
        """Of each row and head, only these tokens, `[rows, heads, count]`."""
        keys, values = (x.gather(2, tokens[..., None].expand(-1, -1, -1, x.shape[3])) for x in (self.keys, self.values))
        self.keys, self.values, self._attention_mask = keys, values, None
        self._enter_store({"k": keys[:, :, :0], "v": values[:, :, :0]})

    def stock_state(self) -> dict[str, Any]:
        """The attributes that it would have without xqa, but for its keys and values."""
        return {name: state for name, state in vars(self).items() if name not in InPlace.__annotations__}

    def take_store(self, store: Store, start: int = 0) -> Store:
        self.__dict__.update(_store=store, _start=start, _end=store.end, _tensors={}, _calibration=None)
        return store

    def lend_store(self) -> Store:
        """A store that holds the whole sequence and that nobody else sees, for an exported program to append to."""
        store = self._settled_store()
        if store is None or self._end != self.get_seq_length():
            raise ValueError(
                "an exported program needs an XQACache that a forward pass has filled, within its capacity"
            )
        slots = max(store.pool.slots, self._settings.capacity)
        if not self._is_free(store) or store.pool.own is not None or store.pool.slots < slots:
            store = self.take_store(Store.holding(self._settings, store.snapshot(0, self._end), slots), self._start)
        store.lent = True
        return store

    def _leave_store(self) -> None:
        if self._store is not None:
            self._tensors = {"k": self.keys, "v": self.values}
            self._calibration, self._store = self._store.calibration, None

    def _settled_store(self) -> Store | None:
        """The store, unless a program has edited the copy that `keys` or `values` gave it."""
        store = self._store
        if store is None or not self._tensors:
            return store
        unedited = (torch.equal(x, store.read(part, self._start, self._end)) for part, x in self._tensors.items())
        if store.is_plain or (not torch.compiler.is_compiling() and all(unedited)):
            self._tensors = {}
        else:
            self._leave_store()
        return self._store

    def _store_with_room_for(self, k: Tensor, v: Tensor, kind: tuple[Any, ...], count: int) -> Store:
        store = self._settled_store() if self._tensors else self._store
        may_calibrate = self._calibrates_at is not None and not torch.compiler.is_compiling()
        calibrates = may_calibrate and self.get_seq_length() + count >= self._calibrates_at
        if store is None or self._end == self._start or store.kind != kind or calibrates:
            return self._enter_store({"k": k, "v": v})
        if store.missed_budget:
            store.missed_budget = False
            warnings.warn(
                "the budget has no effect on a step that xqa does not serve: see report_of(model)", stacklevel=2
            )
        end = self._end + count
        if self._end < store.end or end > store.pool.slots or not store.is_writable():  # != would break Inductor
            return self._move(store, count)
        if self._start and self._start > self._slots_for(end - self._start):  # mostly behind the window
            return self._move(store, count)
        return store

    def _enter_store(self, new: dict[Part, Tensor]) -> Store:
        """Starts a store from `keys` and `values`."""
        if not self.is_initialized:
            self.lazy_initialization(new["k"], new["v"])
        self._leave_store()
        held = {part: states for part, states in self._tensors.items() if states.dim() > 1 and states.shape[-2]}
        for part, states in held.items():
            if states.dim() != 4 or states[:, :, :0].shape != new[part][:, :, :0].shape:
                raise ValueError(f"the cache holds states of shape {(*states.shape,)}, but got {(*new[part].shape,)}")
        lengths = [held[part].shape[2] if part in held else 0 for part in PARTS]
        if lengths[0] != lengths[1]:
            raise ValueError(f"the cache holds {lengths[0]} keys but {lengths[1]} values")

        self._note_length(lengths[0])
        like = {part: torch.cat([held[part][:, :, :0], new[part][:, :, :0]], dim=2) for part in held} or new
        settings, total = self._settings, lengths[0] + new["k"].shape[2]
        shown: Any = self._shown(new["k"], total) if settings.key_dtype else None
        snapshot = empty_snapshot(settings, like, shown)
        if settings.key_dtype and not settings.latent and total:
            keys = torch.cat([held["k"], new["k"]], dim=2) if held else new["k"]
            snapshot["calibration"] = calibrate(keys, shown, settings.centred, self._calibration if held else None)
            fewest = total if torch.compiler.is_compiling() or keys.is_meta else int(shown.sum(dim=1).min())
            lacking = (FEWEST_FOR_A_MEAN if fewest < FEWEST_FOR_A_MEAN else ENOUGH_FOR_A_MEAN) - fewest
            self._calibrates_at = self.get_seq_length() + new["k"].shape[2] + lacking if lacking > 0 else None
        store = Store.holding(settings, snapshot, self._slots_for(total))
        if held:
            store.append(held["k"], held["v"])
        return self.take_store(store)

    def _shown(self, new_keys: Tensor, total: int) -> Tensor:
        """Which of the last `total` tokens are not padding, as far as the forward pass has said."""
        mask, (rows, _, count, _) = self._attention_mask, new_keys.shape
        length = self.get_seq_length() + count
        if mask is None or len(mask) != rows or mask.shape[-1] < length:
            return torch.ones(rows, total, dtype=torch.bool, device=new_keys.device)
        mask = mask[..., length - total : length].to(new_keys.device)
        if mask.dim() == 2:
            return mask != 0
        return (mask.amax(dim=(1, 2)) > -1e4) if mask.is_floating_point() else mask.any(dim=2).any(dim=1)

    def _note_length(self, tokens: int) -> bool:
        """Whether the layer now holds so few of the tokens that it had that it should give memory back."""
        self._peak = max(self._peak, self._end - self._start)
        shrinks = 2 * (tokens + _LEAST_SPARE) < self._peak
        self._peak = tokens if shrinks else self._peak
        self._has_shrunk = tokens > 0 and (shrinks or self._has_shrunk)
        return shrinks

    def _slots_for(self, tokens: int) -> int:
        """Growing by a thirty-second wastes little, and copies far less than attention reads."""
        capacity = 0 if self._has_shrunk else self._settings.capacity
        return capacity if 0 < tokens <= capacity else tokens + max(tokens // 32, _LEAST_SPARE)

    def _new_store(self, snapshot: Snapshot, spare: int, share: bool) -> Store:
        """Rows that share a prompt take room for their own tokens only as they need it."""
        rows, _, tokens, _ = snapshot["bits"]["k"].shape
        slots = self._slots_for(tokens + spare)
        shared_slots = min(slots, tokens + spare + max(tokens // 32 // max(rows, 1), _LEAST_SPARE // 4))
        return Store.holding(self._settings, snapshot, slots, shared_slots if share else 0)

    def _move(self, store: Store, spare: int, share: bool = False) -> Store:
        share = (share or store.pool.own is not None) and not torch.compiler.is_compiling()
        return self.take_store(self._new_store(store.snapshot(self._start, self._end), spare, share))

    def _is_free(self, store: Store) -> bool:
        """Whether the tokens that it holds may be overwritten."""
        return self._end == store.end and not store.is_seen_elsewhere() and store.is_writable()

    def _as_stock(self, keys: Tensor, values: Tensor, method: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """What a stock method makes of these keys and values, and of the layer's other states."""
        state = after_stock(self._stock, self.stock_state() | {"keys": keys, "values": values}, method, *args, **kwargs)
        return state.pop("keys"), state.pop("values"), state

    def _plan_without_store(self, method: str, *args: Any, **kwargs: Any) -> Change:
        keys, values, state = self._as_stock(self.keys, self.values, method, *args, **kwargs)
        return Change(self, state | {"_store": None, "_tensors": {"k": keys, "v": values}}, [])

    def _plan_crop(self, *args: Any, **kwargs: Any) -> Change:
        store, probe = self._settled_store(), torch.empty(1, 1, self._end - self._start, 1)
        if store is None:
            return self._plan_without_store("crop", *args, **kwargs)
        kept, _, state = self._as_stock(probe, probe, "crop", *args, **kwargs)
        start = self._start + int(kept.storage_offset())
        end = start + kept.shape[2]
        writes: list[Write] = []
        if self._note_length(end - start) or end // store.pool.size < store.pool.first_own:
            store = self._new_store(store.snapshot(start, end), 0, store.pool.own is not None)
            start, end = 0, store.end
        elif end < store.end and self._is_free(store):
            store, writes = store.rearranged(None, start, end)
        return Change(self, state | {"_store": store, "_start": start, "_end": end}, writes)

    def _plan_rows(self, method: str, argument: Any) -> Change:
        store = self._settled_store()
        if store is None or self._end == self._start:
            return self._plan_without_store(method, argument)
        numbers = torch.arange(store.rows, device=store.like["k"].device).view(-1, 1, 1, 1)
        parents, _, state = self._as_stock(numbers, numbers, method, argument)
        parents, pool = parents.flatten(), store.pool
        # The first reorder of beams leaves most blocks unused, which only a move gives back.
        may_free_blocks = pool.table is not None and pool.own is None and 2 * self._end > pool.slots
        if len(parents) == store.rows and self._is_free(store) and not may_free_blocks:
            store, writes = store.rearranged(parents, self._start, self._end)
            return Change(self, state | {"_store": store}, writes)
        store = self._new_store(map_tensors(lambda x: x[parents], store.snapshot(self._start, self._end)), 1, True)
        return Change(self, state | {"_store": store, "_start": 0, "_end": store.end}, [])

    def _change_device(self, method: str) -> None:
        store = self._settled_store()
        if store is None:
            return getattr(super(), method)()
        like, _, state = self._as_stock(store.like["k"], store.like["v"], method)
        if like.device != store.like["k"].device:
            snapshot = map_tensors(lambda each: each.to(like.device), store.snapshot(self._start, self._end))
            self.take_store(self._new_store(snapshot, 0, store.pool.own is not None))
        self.__dict__.update(state)

    offload = partialmethod(_change_device, "offload")
    prefetch = partialmethod(_change_device, "prefetch")


def _has_equal_rows(keys: Tensor) -> bool:
    middle = keys[:, :, keys.shape[2] // 2 :][:, :, :1].flatten(1)
    return len(keys) > 1 and not keys.is_meta and bool((middle[1:] == middle[:-1]).all(dim=1).any())
