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

from .cache import XQACache
from .layer import InPlace, adopt
from .reading import Stored
from .rounding import Recent
from .store import Settings, Store


class _Kind(NamedTuple):
    settings: Settings
    window: int | None


class _Traced(CacheLayerMixin):
    """A layer while the program is traced: attention is given every slot, and the mask hides those not filled."""

    is_compileable = True

    def __init__(self, kind: _Kind, parts: dict[str, Any]) -> None:
        super().__init__()
        self.kind, self.parts = kind, dict(parts)
        self.is_initialized, self.is_sliding = True, kind.window is not None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The store came filled."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        parts, count = self.parts, key_states.shape[2]
        parts["length"] = parts["length"] + count
        parts["oldest"] = parts["oldest"].maximum(Recent.oldest_at(parts["length"]))
        store = Store(self.kind.settings, parts, oldest=parts["oldest"])
        store.write(key_states, value_states, parts["length"].repeat(store.rows))
        return Stored(self, store, 0, store.pool.slots, count).states()

    def get_seq_length(self) -> Tensor:
        return self.parts["length"]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return self.parts["tensors"]["k"].shape[2] * (self.parts["table"].shape[1] if "table" in self.parts else 1)


def _kind_and_parts(layer: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(layer, _Traced):
        return layer.kind, layer.parts
    if type(layer).__name__ == "DummyLayer":  # it reads another layer's keys, or has no attention
        return type(layer), {}
    if not (isinstance(layer, InPlace) and layer._stock in (DynamicLayer, DynamicSlidingWindowLayer)):
        raise ValueError(f"an exported program cannot take an XQACache with a {layer}")
    if layer._settings.budget is not None:
        raise ValueError("an exported program cannot take an XQACache with a budget")
    store = layer.lend_store()
    length, oldest = (torch.tensor(x, device=store.like["k"].device) for x in (store.end, store.oldest))
    kind = _Kind(store.settings, layer.sliding_window if layer.is_sliding else None)
    return kind, store.parts() | {"length": length, "oldest": oldest}


def _layer(kind: Any, parts: dict[str, Any]) -> Any:
    if not isinstance(kind, _Kind):
        return kind()
    if type(parts["length"]) is not Tensor:  # a tracer's stand-in
        return _Traced(kind, parts)
    store = Store(kind.settings, parts, int(parts["length"]), int(parts["oldest"])).alias()
    store.lent = True
    layer = DynamicLayer() if kind.window is None else DynamicSlidingWindowLayer(kind.window)
    layer.lazy_initialization(store.like["k"], store.like["v"])
    adopt(layer, kind.settings)
    layer.take_store(store, 0 if kind.window is None else max(store.end - kind.window + 1, 0))
    if kind.window is not None:
        layer.cumulative_length = store.end
    return layer


def _flatten(cache: XQACache) -> tuple[list[dict[str, Any]], tuple[Any, ...]]:
    kinds, parts = zip(*map(_kind_and_parts, cache.layers), strict=True)
    return list(parts), kinds


def _flatten_with_keys(cache: XQACache) -> tuple[list[tuple[Any, Any]], tuple[_Kind, ...]]:
    parts, kinds = _flatten(cache)
    return [(pytree.SequenceKey(index), each) for index, each in enumerate(parts)], kinds


def _unflatten(parts: Any, kinds: tuple[_Kind, ...]) -> XQACache:
    cache = object.__new__(XQACache)
    Cache.__init__(cache, layers=[_layer(kind, each) for kind, each in zip(kinds, parts, strict=True)])
    return cache


pytree.register_pytree_node(XQACache, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
