"""The cache that users pass to a model."""

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ._in_place_layer import InPlaceLayer
from ._stored_layer import CALIBRATED_PEAK, StoredLayer


class XQACache(DynamicCache):
    """A preallocated KV cache: linear or paged, in the model's type or 8-bit.

    Args:
        config: The model's config.
        capacity: Tokens per request to allocate at first use. The cache grows if they run out.
        block_size: Makes the cache paged, with this many tokens a block. Beams then share their common blocks.
        dtype: `torch.float8_e4m3fn` or `torch.int8`. Scales are set per head, from the prompt or the first 64 tokens.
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
        if not isinstance(capacity, int) or capacity < 0:
            raise ValueError(f"capacity must be a number of tokens, got {capacity!r}")
        if block_size is not None and (not isinstance(block_size, int) or block_size < 1):
            raise ValueError(f"block_size must be a positive integer or None, got {block_size!r}")
        if dtype is not None and dtype not in CALIBRATED_PEAK:
            raise ValueError(f"dtype must be torch.float8_e4m3fn, torch.int8 or None (the model's), got {dtype!r}")

        super().__init__(config=config)
        plain = block_size is None and dtype is None
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = InPlaceLayer(capacity) if plain else StoredLayer(capacity, block_size, dtype)
                self.layers[index].is_sliding = layer.is_sliding  # each kind of mask is sized from a layer of its kind
