"""Which attention layers xqa can replace, and what their arguments mean to it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

# Their masks spell out every visible token, so they can be read and checked.
READABLE_IMPLEMENTATIONS = ("sdpa", "eager", "paged|eager")

_OPTION_NAMES = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks", "indices": "token_indices"}
_ALREADY_IN_THE_MASK = {"sliding_window", "is_causal", "position_ids", "cache_position", "token_type_ids"}
_NOT_ABOUT_ATTENTION = {"use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"}
_PASSED_THROUGH = _ALREADY_IN_THE_MASK | _NOT_ABOUT_ATTENTION
_OFF_WHEN_FALSE = {"dropout", "output_attentions"}


@dataclass(frozen=True)
class Verdict:
    """Whether a layer can be replaced, and why. True if it can."""

    replace: bool
    reason: str

    def __bool__(self) -> bool:
        return self.replace


class LayerRule:
    """The rule for ordinary decoder layers. Subclass it and `register_rule` it to teach xqa about others."""

    def can_replace_layer(self, layer: nn.Module, model: PreTrainedModel) -> Verdict | None:
        """A verdict on `layer` of `model`, or None to leave it to the rules registered earlier."""
        if not getattr(layer, "is_causal", False) and not is_cross_attention(layer):
            return Verdict(False, "it is neither causal nor a decoder's cross attention")
        if not (model._supports_sdpa or model._supports_attention_backend):
            return Verdict(False, "its model has attention arithmetic of its own")
        if hasattr(layer, "indexer") and "build_attention_mask_from_topk" not in _globals_of_forward(layer):
            return Verdict(False, "it chooses sparse tokens in a way of its own")
        if "position_bias" in _local_names_of_forward(layer):
            return Verdict(False, "it adds a learned position bias to its logits")
        head_dim = getattr(layer, "head_dim", None)
        if isinstance(head_dim, int) and (head_dim > 512 or (head_dim % 8 and model.device.type == "cuda")):
            return Verdict(False, f"xqa has no {model.device.type} kernel for its head dim, {head_dim}")
        return Verdict(True, "cross attention" if is_cross_attention(layer) else "causal self-attention")

    def options(self, layer: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Turns one call's keywords into those of `xqa.decode_attention`; None leaves the call to stock attention."""
        options = {}
        for name, value in kwargs.items():
            if value is None or name in _PASSED_THROUGH:
                continue
            if name in _OPTION_NAMES:
                options[_OPTION_NAMES[name]] = value
            elif name not in _OFF_WHEN_FALSE or value:
                return None
        return options


_rules = [LayerRule()]


def register_rule(rule: type[LayerRule]) -> type[LayerRule]:
    """Adds a rule, asked before all earlier ones. Usable as a class decorator."""
    if not (isinstance(rule, type) and issubclass(rule, LayerRule)):
        raise TypeError(f"rule must be a subclass of LayerRule, got {rule!r}")
    _rules.insert(0, rule())
    return rule


def can_replace_layer(layer: nn.Module, model: PreTrainedModel) -> Verdict:
    """Whether `enable` would switch this attention layer of `model`, and why."""
    return judge(layer, model)[0]


def judge(layer: nn.Module, model: PreTrainedModel) -> tuple[Verdict, LayerRule]:
    """The verdict, and the rule that gave it."""
    obstacle = _obstacle(layer)
    if obstacle:
        return Verdict(False, obstacle), _rules[-1]
    verdicts = ((rule.can_replace_layer(layer, model), rule) for rule in _rules)
    return next((verdict, rule) for verdict, rule in verdicts if verdict is not None)


def _obstacle(layer: Any) -> str | None:
    """What no rule can overcome."""
    if not uses_attention_interface(layer) or not hasattr(layer, "config") or eager_attention(layer) is None:
        return "it does not go through transformers' attention interface"
    implementation = getattr(layer.config, "stock", layer.config)._attn_implementation
    if implementation not in READABLE_IMPLEMENTATIONS:
        return f"it runs on {implementation!r}; load the model with attn_implementation='sdpa' or 'eager'"
    return None


def is_cross_attention(layer: nn.Module) -> bool:
    marked = getattr(layer, "is_cross_attention", False)
    return bool(marked or (getattr(layer, "is_decoder", False) and not getattr(layer, "is_causal", True)))


def uses_attention_interface(layer: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _globals_of_forward(layer)


def eager_attention(layer: nn.Module) -> Callable[..., Any] | None:
    """Eager attention is not registered anywhere: each model's file has its own."""
    named = _globals_of_forward(layer).items()
    return next((value for name, value in named if name.endswith("eager_attention_forward")), None)


def _globals_of_forward(layer: nn.Module) -> dict[str, Any]:
    forward = inspect.unwrap(type(layer).forward)
    if not inspect.isfunction(forward):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def _local_names_of_forward(layer: nn.Module) -> tuple[str, ...]:
    forward = inspect.unwrap(type(layer).forward)
    return forward.__code__.co_varnames if inspect.isfunction(forward) else ()
