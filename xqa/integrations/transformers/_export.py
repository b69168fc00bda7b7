"""An `XQACache` as an input and an output of an exported program.

Its length goes in as a tensor, so one program serves every step. As with a static cache, the program writes the
cache's memory in place and cannot grow it. The cache that it returns is the one to go on with.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from xqa._torch.private import pytree

from ._cache import XQACache
from ._layer import InPlace, adopt
from ._store import Form, Store, Stored


class _Kind(NamedTuple):
    form: Form
    window: int | None


class _Traced(CacheLayerMixin):
    """A layer while the program is traced: attention is given every slot, and the mask hides those not filled."""

    is_compileable = True

    def __init__(self, kind: _Kind, store: Store, length: Tensor) -> None:
        super().__init__()
        self.kind, self.store, self.length = kind, store, length
        self.is_initialized, self.is_sliding = True, kind.window is not None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The store came filled."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.length = self.length + key_states.shape[2]
        self.store.write(key_states, value_states, self.length.repeat(self.store.rows))
        return Stored(self.store, 0, self.store.slots).states()

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.slots, 0

    def get_max_length(self) -> int:
        return self.store.slots


def _traced(layer: Any) -> _Traced:
    if isinstance(layer, _Traced):
        return layer
    if not (isinstance(layer, InPlace) and layer._stock in (DynamicLayer, DynamicSlidingWindowLayer)):
        raise ValueError(f"an exported program cannot take an XQACache with a {layer}")
    store = layer.lend_store()
    kind = _Kind(store.form, layer.sliding_window if layer.is_sliding else None)
    return _Traced(kind, store, torch.tensor(store.end, device=store.like["k"].device))


def _layer(kind: _Kind, parts: dict[str, Any]) -> Any:
    store, length = Store.from_parts(kind.form, parts["store"]), parts["length"]
    if type(length) is not Tensor:  # a tracer's stand-in
        return _Traced(kind, store, length)
    layer = DynamicLayer() if kind.window is None else DynamicSlidingWindowLayer(kind.window)
    layer.lazy_initialization(store.like["k"], store.like["v"])
    adopt(layer, kind.form)
    store.end = int(length)
    layer.take_store(store, 0 if kind.window is None else max(store.end - kind.window + 1, 0))
    if kind.window is not None:
        layer.cumulative_length = store.end
    return layer


def _flatten(cache: XQACache) -> tuple[list[dict[str, Any]], tuple[_Kind, ...]]:
    layers = list(map(_traced, cache.layers))
    parts = [{"store": layer.store.parts(), "length": layer.length} for layer in layers]
    return parts, tuple(layer.kind for layer in layers)


def _flatten_with_keys(cache: XQACache) -> tuple[list[tuple[Any, Any]], tuple[_Kind, ...]]:
    parts, kinds = _flatten(cache)
    return [(pytree.SequenceKey(index), each) for index, each in enumerate(parts)], kinds


def _unflatten(parts: Any, kinds: tuple[_Kind, ...]) -> XQACache:
    cache = object.__new__(XQACache)
    Cache.__init__(cache, layers=[_layer(kind, each) for kind, each in zip(kinds, parts, strict=True)])
    return cache


pytree.register_pytree_node(XQACache, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
