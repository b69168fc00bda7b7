"""Which attention layers xqa can replace, and what their arguments mean to it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel, masking_utils

import xqa

# Their masks spell out every visible token, so they can be passed on.
SERVED_IMPLEMENTATIONS = ("sdpa", "eager", "paged|eager")

_OPTION_NAMES = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks", "indices": "token_indices"}
_IN_THE_MASK = {"sliding_window", "is_causal", "position_bias", "block_indices", "cache_position", "token_type_ids"}
_NOT_ABOUT_ATTENTION = {"use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"}
FLAGS = {"dropout", "output_attentions"}  # harmless while they are off
_KNOWN = {*_OPTION_NAMES, *_IN_THE_MASK, *_NOT_ABOUT_ATTENTION, "position_ids"}
USUAL = _KNOWN - {*_OPTION_NAMES, "position_bias"} | {"scaling", "dropout"}  # they give no option but `scale`

# Layers whose `is_causal` is missing or misleading.
_ROLES = {
    "DogeAttention": "causal self-attention",
    "MllamaTextCrossAttention": "cross attention",
    "Phi4MultimodalAudioAttention": None,
    "Phi4MultimodalVisionAttention": None,
}


@dataclass(frozen=True)
class Verdict:
    """Whether a layer can be replaced, and why. True if it can."""

    replace: bool
    reason: str

    def __bool__(self) -> bool:
        return self.replace


class Step(NamedTuple):
    """One attention call, as `xqa.decode_attention(step.q, step.kv, step.seq_lens, **step.options)` would make it."""

    q: Tensor
    kv: xqa.KVLinearBuffer | xqa.KVBlockArray
    seq_lens: Tensor
    options: dict[str, Any]


class LayerRule:
    """The rule for ordinary decoder layers. Subclass it and `register_rule` it to teach xqa about others."""

    def can_replace_layer(self, layer: nn.Module, model: PreTrainedModel) -> Verdict | None:
        """A verdict on `layer` of `model`, or None to leave it to the rules registered earlier."""
        role = _role(layer)
        if role is None:
            return Verdict(False, "it is neither causal nor a decoder's cross attention")
        if not (model._supports_sdpa or model._supports_attention_backend):
            return Verdict(False, "its model has attention arithmetic of its own")
        if hasattr(layer, "indexer") and not hasattr(masking_utils, "build_attention_mask_from_topk"):
            return Verdict(False, "this version of transformers puts its sparse tokens in the mask only for stock")
        return Verdict(True, role)

    def options(self, layer: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Turns one call's keywords into those of `xqa.decode_attention`; None leaves the call to stock attention."""
        if unknown_keywords(kwargs):
            return None
        return {option: kwargs[name] for name, option in _OPTION_NAMES.items() if kwargs.get(name) is not None}

    def step_options(self, layer: nn.Module, step: Step) -> dict[str, Any]:
        """Further options that depend on the call's queries and cache, such as `token_indices` for each KV head."""
        return {}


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


def judge(layer: Any, model: PreTrainedModel) -> tuple[Verdict, LayerRule]:
    """The verdict, and the rule that gave it."""
    if not hasattr(layer, "config") or eager_attention(home_of(layer)) is None:
        return Verdict(False, "it does not go through transformers' attention interface"), _rules[-1]
    implementation = getattr(layer.config, "stock", layer.config)._attn_implementation
    if implementation not in SERVED_IMPLEMENTATIONS:
        advice = "load the model with attn_implementation='sdpa' or 'eager'"
        return Verdict(False, f"it runs on {implementation!r}; {advice}"), _rules[-1]
    verdicts = ((rule.can_replace_layer(layer, model), rule) for rule in _rules)
    return next((verdict, rule) for verdict, rule in verdicts if verdict is not None)


def unknown_keywords(kwargs: Mapping[str, Any]) -> list[str]:
    """Those of a call's keywords that keep the default rule from serving it."""
    return [
        key for key, value in kwargs.items() if key not in _KNOWN and (value if key in FLAGS else value is not None)
    ]


def added_options(options: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What a rule's options ask for beyond the call's own keywords."""
    usual = {option: kwargs.get(name) for name, option in _OPTION_NAMES.items()}
    return {name: value for name, value in options.items() if value is not usual.get(name)}


def home_of(layer: nn.Module) -> str:
    """The name of the Python module that defines the layer's `forward`."""
    return getattr(inspect.unwrap(type(layer).forward), "__module__", "")


def eager_attention(home: str) -> Callable[..., Any] | None:
    """Eager attention is not registered anywhere: each file that uses the interface has its own."""
    module = sys.modules.get(home)
    return getattr(module, "eager_attention_forward", None) if hasattr(module, "ALL_ATTENTION_FUNCTIONS") else None


def _role(layer: nn.Module) -> str | None:
    is_causal = getattr(layer, "is_causal", None)
    if getattr(layer, "is_cross_attention", False) or (getattr(layer, "is_decoder", False) and is_causal is False):
        return "cross attention"
    return _ROLES.get(type(layer).__name__, "causal self-attention" if is_causal else None)
