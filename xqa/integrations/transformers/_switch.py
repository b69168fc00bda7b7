"""Switching a model's layers to xqa and back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.generation.continuous_batching import PagedAttentionCache

from ._attention import Impl, SwitchedConfig
from ._batching import InPlacePagedCache
from ._latent import LazyExpansion, has_latent_cache
from ._layer import DEFAULT, adopt, can_adopt
from ._report import Report, note
from ._rules import READABLE_IMPLEMENTATIONS, eager_attention, judge, uses_attention_interface


def enable(model: nn.Module, *, impl: Impl = "auto") -> Report:
    """Switches every attention layer that xqa can replace, and makes `generate` append to its cache in place.

    `model` is a transformers model or a wrapper of one, such as PEFT's. `impl` is as in `xqa.decode_attention`.
    """
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, got {impl!r}")
    outermost = _outermost_model(model)
    judged = [(name, layer, *judge(layer, owner)) for name, layer, owner in _attention_layers(model, "", outermost)]

    disable(model)
    report = outermost._xqa_report = Report((name, verdict) for name, _, verdict, _ in judged)
    for _, layer, verdict, rule in judged:
        if verdict:
            layer.config = SwitchedConfig(layer.config, rule, eager_attention(layer), impl, report)
            if has_latent_cache(layer):
                layer.expand_kv = LazyExpansion(layer)
    if any(report.values()):
        outermost._xqa_hook = outermost.register_forward_pre_hook(_BeforeForward(report), with_kwargs=True)
    return report


def report_of(model: nn.Module) -> Report:
    """The report of a model that was enabled, or loaded with `attn_implementation="xqa"`."""
    for module in _outermost_model(model).modules():
        if "_xqa_report" in vars(module):
            return vars(module)["_xqa_report"]
    raise ValueError("this model does not use xqa: call enable(model)")


def disable(model: nn.Module) -> None:
    """Undoes `enable`."""
    _outermost_model(model)
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, SwitchedConfig):
            module.config = config.stock
        if isinstance(vars(module).get("expand_kv"), LazyExpansion):
            del module.expand_kv
        vars(module).pop("_xqa_report", None)
        if "_xqa_hook" in vars(module):
            vars(module).pop("_xqa_hook").remove()


def _outermost_model(model: nn.Module) -> PreTrainedModel:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be, or contain, a transformers PreTrainedModel, got {type(model).__name__}")


def _attention_layers(module: nn.Module, name: str, owner: PreTrainedModel) -> Iterator[tuple[str, Any, Any]]:
    """Each innermost attention layer, with its name and the model that it belongs to."""
    if uses_attention_interface(module):
        yield name, module, owner
        return
    owner = module if isinstance(module, PreTrainedModel) else owner
    inner = [
        found
        for child_name, child in module.named_children()
        for found in _attention_layers(child, f"{name}.{child_name}".lstrip("."), owner)
    ]
    yield from inner
    if not inner and type(module).__name__.endswith("Attention"):
        yield name, module, owner


@dataclass
class _BeforeForward:
    """Has the cache of each forward pass written and read in place: copying it costs more than attending over it."""

    report: Report

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        implementation = model.config.get_text_config(decoder=True)._attn_implementation
        if implementation not in READABLE_IMPLEMENTATIONS:
            note(self.report, f"the model has been switched to {implementation!r}", expected=False)
            return None
        if torch.compiler.is_compiling():
            return None
        keyword = "cache" if "cache" in kwargs else "past_key_values"
        cache: Any = kwargs.get(keyword)
        if type(cache) is PagedAttentionCache and hasattr(
            cache, "layer_to_allocator"
        ):  # older ones are laid out otherwise
            return args, kwargs | {keyword: InPlacePagedCache(cache)}
        cache = getattr(cache, "self_attention_cache", cache)
        if type(cache) is DynamicCache and not cache.offloading:
            for layer in filter(can_adopt, cache.layers):
                adopt(layer, DEFAULT)
        return None
