"""The cache that users pass to a model."""

import warnings
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from ._layer import DEFAULT, adopt, can_adopt
from ._store import NARROW_TYPES, Form


class XQACache(DynamicCache):
    """A preallocated KV cache: linear or paged, in the model's type, 8 bits or 4.

    Args:
        config: The model's config.
        capacity: Tokens per request to allocate at first use. The cache grows if they run out.
        block_size: Makes the cache paged, with this many tokens a block. Beams then share their common blocks.
        dtype: `torch.int8`, `torch.float8_e4m3fn` or `torch.float4_e2m1fn_x2`. Each token has scales of its own.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        capacity: int = 0,
        *,
        block_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's config, got {type(config).__name__}")
        if type(capacity) is not int or capacity < 0:
            raise ValueError(f"capacity must be a number of tokens, got {capacity!r}")
        if block_size is not None and (type(block_size) is not int or block_size < 1):
            raise ValueError(f"block_size must be a positive integer or None, got {block_size!r}")
        if dtype is not None and dtype not in NARROW_TYPES:
            raise ValueError(f"dtype must be one of {NARROW_TYPES} or None (the model's), got {dtype!r}")

        super().__init__(config=config)
        decoder = config.get_text_config(decoder=True)
        # Softcap sees a shift of the logits, and a latent cache's keys are its values too.
        sees_the_mean = any(_setting(decoder, name) for name in ("attn_logit_softcapping", "kv_lora_rank"))
        form = Form(capacity, block_size, dtype, centred=dtype is not None and not sees_the_mean)
        if form != DEFAULT:
            _check_that_options_apply(form, self.layers, decoder)
        for layer in filter(can_adopt, self.layers):
            adopt(layer, form)


def prepare(cache: Any, attention_mask: Any) -> None:
    """Before each forward pass, makes a default cache append in place."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is DynamicCache and not cache.offloading and not torch.compiler.is_compiling():
        for layer in filter(can_adopt, cache.layers):
            adopt(layer, DEFAULT)


def _setting(config: PreTrainedConfig, name: str) -> set[Any]:
    """The values that are set, over all layers."""
    return {getattr(layer, name, None) for layer in config.per_layer_config} - {None, 0}


def _check_that_options_apply(form: Form, layers: list[Any], config: PreTrainedConfig) -> None:
    options = ", ".join(name for name in ("capacity", "block_size", "dtype") if getattr(form, name))
    with_keys = {index: layer for index, layer in enumerate(layers) if isinstance(layer, CacheLayerMixin)}
    if not with_keys:
        raise ValueError(f"{options} cannot take effect: no layer of this model holds keys")
    for index, layer in with_keys.items():
        if not can_adopt(layer):
            raise ValueError(f"{options} cannot take effect: layer {index}, a {layer}, stores keys in its own way")

    latent = _setting(config, "kv_lora_rank")
    for dim in latent | _setting(config, "qk_rope_head_dim") if latent else _head_dims(config):
        form.columns("k", dim, torch.float32)
    compressed = [i for i, layer in with_keys.items() if {"compressed_states", "indexer_keys"} & vars(layer).keys()]
    if compressed:
        warnings.warn(
            f"{options} cannot take effect on the compressed or indexer states of layers {compressed}, "
            "only on their keys and values",
            stacklevel=3,
        )


def _head_dims(config: PreTrainedConfig) -> set[int]:
    widths, heads = _setting(config, "hidden_size"), _setting(config, "num_attention_heads")
    return _setting(config, "head_dim") or {width // count for width in widths for count in heads}
