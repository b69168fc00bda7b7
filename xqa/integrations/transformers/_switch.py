"""Switching a model's layers to xqa and back."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ._attention import Impl, SwitchedConfig
from ._in_place_layer import InPlaceLayer
from ._rules import Verdict, eager_attention, judge, uses_attention_interface


class Report(dict[str, Verdict]):
    """What `enable` did: each attention layer's verdict, by its name in the model."""

    def __str__(self) -> str:
        names = defaultdict(list)
        for name, verdict in self.items():
            names[verdict].append(name)
        lines = [f"xqa serves {sum(map(bool, self.values()))} of {len(self)} attention layers"]
        for verdict, (first, *others) in names.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  {'switched' if verdict else 'left'} {first}{more}: {verdict.reason}")
        return "\n".join(lines)


def enable(model: nn.Module, *, impl: Impl = "auto") -> Report:
    """Switches every attention layer that xqa can replace, and makes `generate` append to its cache in place.

    `model` is a transformers model or a wrapper of one, such as PEFT's. `impl` is as in `xqa.decode_attention`.
    """
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, got {impl!r}")
    outermost = _outermost_model(model)
    judged = [(name, layer, *judge(layer, owner)) for name, layer, owner in _attention_layers(model, "", outermost)]

    disable(model)
    for _, layer, verdict, rule in judged:
        if verdict:
            layer.config = SwitchedConfig(layer.config, rule, eager_attention(layer), impl)
    report = Report((name, verdict) for name, _, verdict, _ in judged)
    if any(report.values()):
        outermost._xqa_hook = outermost.register_forward_pre_hook(_append_in_place, with_kwargs=True)
    return report


def disable(model: nn.Module) -> None:
    """Undoes `enable`."""
    _outermost_model(model)
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, SwitchedConfig):
            module.config = config.stock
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


def _append_in_place(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Concatenating the stock cache at every step costs more than attending over it."""
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    if type(cache) is DynamicCache and not cache.offloading and not torch.compiler.is_compiling():
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer and not layer.is_initialized:
                cache.layers[index] = InPlaceLayer()
