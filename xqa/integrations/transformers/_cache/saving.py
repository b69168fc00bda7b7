"""A cache as tensors, numbers and strings, which `torch.load` takes with `weights_only=True`."""

import importlib
import sys
from collections import defaultdict, namedtuple
from dataclasses import asdict
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .layer import DEFAULT, InPlace, adopt
from .rounding import ENOUGH_FOR_A_MEAN
from .store import Settings, map_tensors

FORMAT_VERSION = 1


def saved(layer: Any) -> dict[str, Any]:
    """Its tokens as they are stored, without the spare room."""
    stock, state = getattr(layer, "_stock", type(layer)), vars(layer)
    name = f"{stock.__module__}:{stock.__name__}" if stock.__module__.startswith("transformers.") else stock
    record = {"class": name}
    if isinstance(layer, InPlace):
        store, state = layer._settled_store(), layer.stock_state() | {"keys": None, "values": None}
        record |= {"settings": asdict(layer._settings), "calibrates_at": layer._calibrates_at}
        record["has_shrunk"] = layer._has_shrunk
        if store is None:
            state |= {"keys": layer.keys, "values": layer.values}
        else:
            record["tokens"] = map_tensors(_compact, store.snapshot(layer._start, layer._end))
            record["shares_blocks"] = store.pool.own is not None
    record["lists"] = {name: dict(each) for name, each in state.items() if isinstance(each, defaultdict)}
    return record | {"state": {name: each for name, each in state.items() if name not in record["lists"]}}


def restored(record: dict[str, Any]) -> Any:
    stock = record["class"]
    if isinstance(stock, str):
        module, _, name = stock.partition(":")
        stock = getattr(importlib.import_module(module), name, None) if module.startswith("transformers.") else None
        if not (isinstance(stock, type) and hasattr(stock, "reorder_cache")):
            raise ValueError(f"this cache has a {record['class']}, which is no cache layer of this transformers")
    layer: Any = object.__new__(stock)
    vars(layer).update(record["state"], **{name: defaultdict(list, x) for name, x in record.get("lists", {}).items()})
    if "settings" in record:
        adopt(layer, Settings(**record["settings"]))
        layer._calibrates_at, layer._has_shrunk = record.get("calibrates_at"), record.get("has_shrunk", False)
    if "tokens" in record:
        layer.take_store(layer._new_store(record["tokens"], 0, record.get("shares_blocks", False)))
    return layer


def reduced(layer: InPlace) -> tuple[Any, ...]:
    """A layer by itself. One of the default cache becomes a stock one, which loads without xqa."""
    if layer._settings is not DEFAULT or layer._stock not in (DynamicLayer, DynamicSlidingWindowLayer):
        return restored, (saved(layer),)
    state = layer.stock_state() | map_tensors(_compact, {"keys": layer.keys, "values": layer.values})
    return layer._stock, (layer.sliding_window,) if layer.is_sliding else (), state


def _compact(tensor: Tensor) -> Tensor:
    """Saving a view would save its whole buffer."""
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _layer_of_version_0(stock: type, state: dict[str, Any], form: Any, tokens: Any) -> Any:
    """Its four-bit tokens stay NVFP4. One whose keys kept their mean may be latent, so it stays uncalibrated."""
    is_latent = form.dtype is not None and not form.centred
    settings = Settings(form.capacity, form.block_size, form.dtype, form.dtype, None, is_latent, form.centred)
    record: dict[str, Any] = {"class": stock, "state": state, "settings": asdict(settings)}
    if tokens is not None:
        record["tokens"] = {"like": tokens.like, "bits": tokens.bits}
    if tokens is not None and tokens.mean is not None:
        record["tokens"]["calibration"] = {"mean": tokens.mean, "scale": torch.ones_like(tokens.mean)}
        record["calibrates_at"] = ENOUGH_FOR_A_MEAN if tokens.bits["k"].shape[2] < ENOUGH_FOR_A_MEAN else None
    return restored(record)


_Saved = namedtuple("_Saved", ["form", "like", "bits", "mean"])
_VERSION_0 = ModuleType("version_0", "What caches without a format version name.")
vars(_VERSION_0).update(_load=_layer_of_version_0, Form=SimpleNamespace, Saved=_Saved)
sys.modules.update({f"xqa.integrations.transformers.{name}": _VERSION_0 for name in ("_layer", "_store")})
