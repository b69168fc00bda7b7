"""The cache that users pass to a model."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

import xqa

from .layer import DEFAULT, ChoosesRows, InPlace, adopt, can_adopt
from .pool import FP4
from .saving import FORMAT_VERSION, restored, saved
from .store import Settings

_DTYPES = (torch.int8, torch.float8_e4m3fn, FP4, None)


class XQACache(ChoosesRows, DynamicCache):
    """A preallocated KV cache: linear or paged, in the model's type, 8 bits or 4.

    Args:
        config: The model's config.
        capacity: Tokens per request to allocate at first use. The cache grows if they run out.
        block_size: Makes the cache paged, with this many tokens a block. Rows then share their common blocks.
        dtype: `torch.int8`, `torch.float8_e4m3fn` or `torch.float4_e2m1fn_x2`, or a pair for keys and values.
        budget: A decode step attends to at most so many tokens for each KV head. That is approximate.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        capacity: int = 0,
        block_size: int | None = None,
        dtype: torch.dtype | tuple[torch.dtype | None, torch.dtype | None] | None = None,
        budget: int | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's config, got {type(config).__name__}")
        options = {"capacity": capacity, "block_size": block_size, "dtype": dtype, "budget": budget}
        for name, least in ("capacity", 0), ("block_size", 1), ("budget", 2):
            if least == 0 or options[name] is not None:
                _check_count(name, options[name], least)
        dtypes = tuple(dtype) if isinstance(dtype, (tuple, list)) else (dtype, dtype)
        if len(dtypes) != 2 or any(each not in _DTYPES for each in dtypes):
            raise ValueError(f"dtype must be one of {_DTYPES} (None is the model's) or a pair of them, got {dtype!r}")

        super().__init__(config=config)
        decoder = config.get_text_config(decoder=True)
        latent, softcap = (bool(_setting(decoder, name)) for name in ("kv_lora_rank", "attn_logit_softcapping"))
        settings = Settings(capacity, block_size, *dtypes, budget, latent, centred=not softcap)  # it sees a shift
        if any(options.values()):
            _check_that_options_apply(", ".join(filter(options.get, options)), settings, self.layers, decoder)
        for layer in filter(can_adopt, self.layers):
            is_within_budget = budget and layer.is_sliding and layer.sliding_window <= budget
            adopt(layer, replace(settings, budget=None) if is_within_budget else settings)

    def keep(self, tokens: Tensor, layer_idx: int | None = None) -> None:
        """Keeps these tokens, in this order, and frees the rest.

        Args:
            tokens: Their numbers: `[count]`, `[batch, count]` or `[batch, kv_heads, count]`.
            layer_idx: By default every layer that holds keys. All must end with the same count.
        """
        with_keys = [layer for layer in self.layers if isinstance(layer, CacheLayerMixin)]
        layers = with_keys if layer_idx is None else [self.layers[layer_idx]]
        if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64) or not 0 < tokens.dim() < 4:
            raise TypeError("tokens must be integers: [count], [batch, count] or [batch, kv_heads, count]")
        listed, lists = tokens[:, None] if tokens.dim() == 2 else tokens, []
        for layer in layers:
            if getattr(layer, "_stock", None) is not DynamicLayer:
                raise ValueError(f"tokens cannot be chosen in a {layer}: name each layer of full attention")
            length = layer.get_seq_length()
            if not tokens.numel() or not 0 <= tokens.min() <= tokens.max() < length:
                raise ValueError(f"tokens must name at least one of the layer's {length} tokens, and no other")
            like = layer.keys if layer._store is None else layer._store.like["k"]
            if any(size not in (1, full) for size, full in zip(listed.shape[:-1], like.shape, strict=False)):
                raise ValueError(f"tokens has shape {[*tokens.shape]}, but batch and kv_heads are {[*like.shape[:2]]}")
            lists.append(listed.to(like.device, torch.int64).expand(*like.shape[:2], -1))
        for layer, each in zip(layers, lists, strict=True):
            layer.keep(each)

    def __copy__(self) -> "XQACache":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format_version": FORMAT_VERSION, "layers": [saved(layer) for layer in self.layers]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("format_version")  # without one, the layers were pickled as objects
        if version not in (None, FORMAT_VERSION):
            raise ValueError(f"this cache was saved in format {version}, which needs a newer xqa")
        self.__dict__.update(state, layers=[restored(each) if version else each for each in state["layers"]])
        self.__dict__.pop("format_version", None)


XQACache.__module__ = "xqa.integrations.transformers"
torch.serialization.add_safe_globals([XQACache])


def prepare(cache: Any, attention_mask: Any) -> None:
    """Before each forward pass, makes a default cache append in place, and shows a narrow one its padding."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is DynamicCache and not cache.offloading and not torch.compiler.is_compiling():
        for layer in filter(can_adopt, cache.layers):
            adopt(layer, DEFAULT)
    elif isinstance(cache, XQACache):
        mask = attention_mask if isinstance(attention_mask, Tensor) and attention_mask.dim() in (2, 4) else None
        for layer in cache.layers:
            if isinstance(layer, InPlace) and layer._settings.key_dtype is not None:
                layer._attention_mask = mask


def _check_count(name: str, count: Any, least: int) -> None:
    if type(count) is not int or count < least:
        raise ValueError(f"{name} must be a number of tokens, {least} or more, got {count!r}")
    if count and not torch.compiler.is_compiling():
        keys = torch.zeros(8, device="cpu").expand(1, 1, min(count, 2**48), 8)  # the core knows the limit
        try:
            xqa.explain(keys[:, :, 0], xqa.KVLinearBuffer(keys, keys, layout="HND"), torch.tensor([1], device="cpu"))
        except ValueError as error:
            raise ValueError(f"{name} is past the limit: {error}") from None


def _setting(config: PreTrainedConfig, name: str) -> set[Any]:
    """The values that are set, over all layers."""
    return {getattr(layer, name, None) for layer in config.per_layer_config} - {None, 0}


def _check_that_options_apply(options: str, settings: Settings, layers: list[Any], config: PreTrainedConfig) -> None:
    with_keys = {index: layer for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)}
    if not with_keys:
        raise ValueError(f"{options} cannot take effect: no layer of this model holds keys")
    for index, layer in with_keys.items():
        if not can_adopt(layer):
            raise ValueError(f"{options} cannot take effect: layer {index}, a {layer}, stores keys in its own way")

    latent, widths, heads = (_setting(config, name) for name in ("kv_lora_rank", "hidden_size", "num_attention_heads"))
    dims = _setting(config, "head_dim") or {width // count for width in widths for count in heads}
    for dim in latent | _setting(config, "qk_rope_head_dim") if latent else dims:
        if dim % 2 and FP4 in (settings.key_dtype, settings.value_dtype):
            raise ValueError(f"dtype={FP4} holds pairs of channels, but a head has {dim}")
    compressed = [i for i, layer in with_keys.items() if {"compressed_states", "indexer_keys"} & vars(layer).keys()]
    if compressed and settings.budget:
        raise ValueError(f"budget cannot take effect: layers {compressed} choose or compress their own tokens")
    if compressed:
        warnings.warn(
            f"{options} cannot take effect on the compressed or indexer states of layers {compressed}, "
            "only on their keys and values",
            stacklevel=3,
        )
