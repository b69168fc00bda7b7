"""Switching a model's layers to xqa and back. Whatever xqa patches in transformers or in a model is patched here."""

import sys
import warnings
from collections.abc import Iterator
from functools import partial, wraps
from types import MethodType
from typing import Any, get_args

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from ._attention import NAME, Impl, SwitchedConfig, attention
from ._batching import in_place
from ._cache import prepare
from ._indexer import defer_keys
from ._latent import expand_lazily, has_latent_cache
from ._report import Report, note
from ._rope import rope_of, rotate
from ._rules import home_of, judge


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
    switched = [(layer, rule) for _, layer, verdict, rule in judged if verdict]
    for layer, rule in switched:
        layer.config = SwitchedConfig(layer.config, rule, home_of(layer), impl, report)
        if has_latent_cache(layer):
            layer.expand_kv = partial(expand_lazily, layer)
        if (rope := rope_of(layer)) and "forward" not in vars(rope):  # unless a kernel has replaced it
            rope.forward = MethodType(rotate, rope)
        if type(layer).__name__ == "FalconAttention":  # it returns weights itself, where other models record them
            _hook(layer, _pass_request_on)
        indexer = getattr(layer, "indexer", None)
        if isinstance(indexer, nn.Module) and hasattr(sys.modules.get(home_of(indexer)), "select_indexer_tokens"):
            _hook(indexer, partial(defer_keys, impl))
    if switched:
        _hook(outermost, partial(_before_forward, switched[-1][0].config))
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
        if getattr(vars(module).get("expand_kv"), "func", None) is expand_lazily:
            del module.expand_kv
        if (rope := rope_of(module)) and getattr(rope.forward, "__func__", None) is rotate:
            del rope.forward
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
    owner = module if isinstance(module, PreTrainedModel) else owner
    inner = [
        found
        for child_name, child in module.named_children()
        for found in _attention_layers(child, f"{name}.{child_name}".lstrip("."), owner)
    ]
    yield from inner
    is_attention = hasattr(module, "is_causal") or type(module).__name__.endswith("Attention")
    if is_attention and not inner and module is not owner:
        yield name, module, owner


def _hook(module: Any, hook: Any) -> None:
    module._xqa_hook = module.register_forward_pre_hook(hook, with_kwargs=True)


def _pass_request_on(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (args, kwargs | {"attention_weights": True}) if kwargs.get("output_attentions") else None


def _before_forward(config: SwitchedConfig, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Has the cache of each forward pass written and read in place: copying it costs more than attending over it."""
    if config._attn_implementation != NAME:
        note(config.report, f"the model has been switched to {config._attn_implementation!r}", expected=False)
        return None
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot follow a switched model: use torch.export, or disable(model) first")
    keyword = "cache" if "cache" in kwargs else "past_key_values"
    cache = kwargs.get(keyword)
    mask_keyword = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    mask = kwargs.get(mask_keyword)
    prepare(cache, mask)
    paged = in_place(cache, mask)
    return None if paged is None else (args, kwargs | {keyword: paged[0], mask_keyword: paged[1]})


def _copy(name: str) -> str:
    return name.encode().decode()


# The name "xqa" cannot stay in a config: models build their masks by it, and `generate_batch` refuses a name that it
# does not know. It gives way to the model's default, in a string of our own whose identity keeps the request. That
# lasts through copies of the config, is never saved, and ends when another implementation is set.
_REQUESTED = {name: _copy(name) for name in ("sdpa", "eager")}
_stock_choice, _stock_post_init = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
_stock_setter = PreTrainedModel.set_attn_implementation


@wraps(_stock_choice)
def _choose(model: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
    if requested_attention != NAME:
        return _stock_choice(model, requested_attention, is_init_check)
    has_softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)  # which SDPA would drop
    default = _REQUESTED["eager" if has_softcap else _stock_choice(model, None, is_init_check)]
    _forget_the_name(model.config)
    model.config._attn_implementation_internal, model._xqa_was_named = default, True
    if next(model.children(), None) is not None:  # it is already built
        _enable_if_requested(model)
    return default


@wraps(_stock_post_init)
def _post_init(model: Any) -> None:
    _stock_post_init(model)
    _enable_if_requested(model)  # a subclass may add layers and come here again


@wraps(_stock_setter)
def _set(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    _stock_setter(model, attn_implementation, *args, **kwargs)
    names = attn_implementation if isinstance(attn_implementation, dict) else {"": attn_implementation}
    if NAME in names.values() or sys._getframe(1).f_globals["__name__"].startswith("transformers.generation"):
        return  # `generate_batch` sets an implementation for its own use, and then the old one again
    configs = [getattr(model.config, key, None) if key else model.config for key in names]
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(part.config is config for config in configs):
            disable(part)
            part.config._attn_implementation_internal = _copy(part.config._attn_implementation)


def _forget_the_name(config: PreTrainedConfig) -> None:
    """The parts of a composite model choose their own defaults, and are enabled with the whole."""
    if config._attn_implementation == NAME:
        config._attn_implementation_internal = None
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            _forget_the_name(getattr(config, key))


def _enable_if_requested(model: PreTrainedModel) -> None:
    name = model.config._attn_implementation
    if name is not None and name is _REQUESTED.get(name):
        report = enable(model)
        if vars(model).pop("_xqa_was_named", False) and not any(report.values()):
            warnings.warn(f"attn_implementation={NAME!r} has no effect: {report}", stacklevel=2)


AttentionInterface.register(NAME, attention)
PreTrainedModel.get_correct_attn_implementation = _choose
PreTrainedModel.post_init = _post_init
PreTrainedModel.set_attn_implementation = _set
