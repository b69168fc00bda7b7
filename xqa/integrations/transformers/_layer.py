"""Makes any of transformers' growing cache layers append in place, and changes nothing else that a program can see.

A stock layer never writes to a tensor once it has made it, so whoever holds one may keep it. Here a store is written
only while nobody else can see it; otherwise the layer moves to a new one first, at the cost of one stock step.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ._lazy import PARTS, Part
from ._store import Form, Saved, Store, Stored, compact, mean_of

DEFAULT = Form()
_ENOUGH_FOR_A_MEAN = 64
_OWN_ATTRIBUTES = ("_form", "_store", "_start", "_end", "_tensors", "_mean")


def can_adopt(layer: object) -> bool:
    """Whether the layer keeps its keys in one of the two usual ways, whatever else it holds."""
    return getattr(type(layer), "update", None) in (DynamicLayer.update, DynamicSlidingWindowLayer.update)


def adopt(layer: Any, form: Form) -> None:
    """Converts the object itself, since a program may hold it."""
    tensors = {"k": vars(layer).pop("keys"), "v": vars(layer).pop("values")}
    stock: type = type(layer)
    layer.__class__ = _in_place(stock)
    vars(layer).update(_form=form, _store=None, _start=0, _end=0, _tensors=tensors, _mean=None)


@cache
def _in_place(stock: type) -> type:
    return type(f"XQA{stock.__name__}", (InPlace, stock), {"_stock": stock, "_layer_type": None})


def _states(part: Part) -> property:
    def get(layer: "InPlace") -> Tensor:
        if layer._store is not None and part not in layer._tensors:
            layer._store.lent |= layer._form.is_plain
            layer._tensors = {**layer._tensors, part: layer._store.read(part, layer._start, layer._end)}
        return layer._tensors[part]

    def assign(layer: "InPlace", states: Tensor) -> None:
        layer._leave_store()
        layer._tensors = {**layer._tensors, part: states}

    return property(get, assign)


class InPlace(DynamicLayer):
    """Mixed in before a stock layer's class.

    The layer's tokens are slots `_start` to `_end` of `_store`, and `_tensors` has what `keys` and `values` gave out.
    Without a store, as after an assignment, `_tensors` are its tokens and it is a stock layer until the next update.
    """

    _stock: type
    _form: Form
    _store: Store | None
    _start: int
    _end: int
    _tensors: dict[Part, Tensor]
    _mean: Tensor | None

    keys = _states("k")
    values = _states("v")

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new: dict[Part, Tensor] = {"k": key_states, "v": value_states}
        obstacle = _obstacle(key_states, value_states, self._form)
        if obstacle and not self._form.is_plain:
            raise RuntimeError(f"a paged or narrow XQACache {obstacle}")
        if obstacle:
            return self._stock.update(self, key_states, value_states, *args, **kwargs)  # type: ignore[attr-defined]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)

        store = self._store_with_room_for(new)
        store.append(key_states, value_states)
        start, past, self._end = self._start, self._end - self._start, store.end
        if self.is_sliding:
            self.cumulative_length += key_states.shape[2]
            if self.record_past:
                start = max(start, self._end - key_states.shape[2] - self.sliding_window + 1)
            else:
                self._start = max(start, self._end - self.sliding_window + 1)

        if past or self._form.is_plain:
            return Stored(store, start, self._end).states()
        return key_states, value_states  # a prompt attends to itself unrounded

    def get_seq_length(self) -> int:
        if self._store is None or self.is_sliding:
            return super().get_seq_length()
        return self._end - self._start

    def crop(self, *args: Any, **kwargs: Any) -> None:
        store = self._settled_store()
        if store is None:
            return super().crop(*args, **kwargs)
        was_last = self._end == store.end
        kept = self._rehearse(torch.empty(1, 1, self._end - self._start, 1), super().crop, *args, **kwargs)
        self._start += int(kept.storage_offset())
        self._end = self._start + kept.shape[2]
        if was_last and self._end < store.end:
            store.rewind(self._end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._choose_rows(super().reorder_cache, beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._choose_rows(super().batch_select_indices, indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._choose_rows(super().batch_repeat_interleave, repeats)

    def offload(self) -> None:
        self._change_device(super().offload)

    def prefetch(self) -> None:
        self._change_device(super().prefetch)

    def __copy__(self) -> "InPlace":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        if self._store is not None:
            self._store.lent = True
            twin._store = self._store.alias()
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the spare room. A layer of the default cache becomes a stock one, which loads without xqa."""
        state = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        store, saved = self._settled_store(), None
        if store is None:
            state["keys"], state["values"] = self.keys, self.values
        elif self._form.is_plain:
            state["keys"], state["values"] = (compact(store.read(part, self._start, self._end)) for part in PARTS)
        else:
            state["keys"], state["values"], saved = None, None, store.saved(self._start, self._end)
        if self._form is DEFAULT and self._stock in (DynamicLayer, DynamicSlidingWindowLayer):
            return self._stock, (self.sliding_window,) if self.is_sliding else (), state
        return _load, (self._stock, state, self._form, saved)

    def take_store(self, store: Store, start: int = 0) -> Store:
        self._store, self._start, self._end, self._tensors, self._mean = store, start, store.end, {}, None
        return store

    def lend_store(self) -> Store:
        """A store that holds the whole sequence and that nobody else sees, for an exported program to append to."""
        store = self._settled_store()
        if store is None or self._end != self.get_seq_length():
            raise ValueError(
                "an exported program needs an XQACache that a forward pass has filled, within its capacity"
            )
        if store.shares_blocks or self._end != store.end or store.is_seen_elsewhere() or not store.is_writable():
            store = self.take_store(store.moved(0, self._end, 0), self._start)
        store.lent = True
        return store

    def _leave_store(self) -> None:
        if self._store is not None:
            self._tensors, self._mean, self._store = {"k": self.keys, "v": self.values}, self._store.mean, None

    def _settled_store(self) -> Store | None:
        """The store, unless a program has edited the copy that `keys` or `values` gave it."""
        store = self._store
        if store is None or not self._tensors:
            return store
        if not self._form.is_plain and (
            torch.compiler.is_compiling()
            or not all(
                torch.equal(given, store.read(part, self._start, self._end)) for part, given in self._tensors.items()
            )
        ):
            self._leave_store()
        else:
            self._tensors = {}
        return self._store

    def _store_with_room_for(self, new: dict[Part, Tensor]) -> Store:
        store, count = self._settled_store(), new["k"].shape[2]
        if store is not None and all(_is_like(store.like[part], new[part]) for part in PARTS):
            held = self._end - self._start
            has_better_mean = self._form.centred and self._end < _ENOUGH_FOR_A_MEAN <= self._end + count
            if held and not (has_better_mean and not torch.compiler.is_compiling()):
                mostly_behind_the_window = self._start > self._form.slots_for(held + count)
                fits = self._end == store.end and self._end + count <= store.slots
                return (
                    store if fits and not mostly_behind_the_window and store.is_writable() else self._move(store, count)
                )
        return self._enter_store(new)

    def _enter_store(self, new: dict[Part, Tensor]) -> Store:
        """Starts a store from `keys` and `values`."""
        self._leave_store()
        held = {part: states for part, states in self._tensors.items() if states.numel()}
        for part, states in held.items():
            if states.dim() != 4 or states[:, :, :0].shape != new[part][:, :, :0].shape:
                raise ValueError(f"the cache holds states of shape {(*states.shape,)}, but got {(*new[part].shape,)}")
        lengths = [held[part].shape[2] if part in held else 0 for part in PARTS]
        if lengths[0] != lengths[1]:
            raise ValueError(f"the cache holds {lengths[0]} keys but {lengths[1]} values")

        like = {part: torch.cat([held[part][:, :, :0], new[part][:, :, :0]], dim=2) for part in held} or new
        mean = None
        if self._form.centred:
            mean = mean_of(torch.cat([held["k"], new["k"]], dim=2), self._mean) if held else mean_of(new["k"], None)
        store = Store(self._form, like, lengths[0] + new["k"].shape[2], mean)
        if held:
            store.append(held["k"], held["v"])
        return self.take_store(store)

    def _move(self, store: Store, spare: int, rows: Tensor | None = None) -> Store:
        return self.take_store(store.moved(self._start, self._end, spare, rows))

    def _rehearse(self, stand_in: Tensor, method: Callable[..., None], *args: Any, **kwargs: Any) -> Tensor:
        """Runs a stock method, which also sees to the layer's other states, and returns what it does to the keys."""
        store, self._store, self._tensors = self._store, None, {"k": stand_in, "v": stand_in}
        try:
            method(*args, **kwargs)
            return self.keys
        finally:
            self._store, self._tensors = store, {}

    def _choose_rows(self, method: Callable[[Any], None], argument: Any) -> None:
        store = self._settled_store()
        if store is None or self._end == self._start:
            return method(argument)
        numbers = torch.arange(store.rows, device=store.like["k"].device)
        rows = self._rehearse(numbers.view(-1, 1, 1, 1), method, argument).flatten()
        can_share = store.table is not None and len(rows) == store.rows and self._end == store.end
        if can_share and not store.is_seen_elsewhere() and store.is_writable():
            store.share(rows.tolist())
        else:
            self._move(store, 1, rows)

    def _change_device(self, method: Callable[[], None]) -> None:
        store = self._settled_store()
        if store is None:
            return method()
        self._store = store.to(self._rehearse(store.like["k"], method).device)


def _load(stock: type, state: dict[str, Any], form: Form, saved: Saved | None) -> InPlace:
    layer: Any = object.__new__(stock)
    vars(layer).update(state)
    adopt(layer, form)
    if saved is not None:
        layer.take_store(saved.restored())
    return layer


def _is_like(held: Tensor, new: Tensor) -> bool:
    return (held.shape[:2], held.shape[3], held.dtype, held.device) == (
        new.shape[:2],
        new.shape[3],
        new.dtype,
        new.device,
    )


def _obstacle(keys: Tensor, values: Tensor, form: Form) -> str | None:
    """Why these states cannot go into a store. Autograd may save a plain one's views even if they need no gradient."""
    if torch.is_grad_enabled() and (form.is_plain or keys.requires_grad or values.requires_grad):
        return "carries no gradients: use it under torch.no_grad()"
    if keys.dim() != 4 or values.dim() != 4 or keys.shape[:3] != values.shape[:3] or not values.shape[3]:
        return f"cannot hold keys of shape {(*keys.shape,)} with values of shape {(*values.shape,)}"
    return None
