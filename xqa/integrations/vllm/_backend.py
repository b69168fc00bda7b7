"""A vLLM attention backend. One xqa call serves a whole mixed batch of prefills, drafts and decodes."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

import xqa

from . import _prefill
from ._batch import XQAMetadata
from ._cache import FORMATS, LayerCache, with_room_for_scales
from ._limits import refuse

YES = staticmethod(lambda: True)


class WholeBatchBuilder(AttentionMetadataBuilder[XQAMetadata]):
    # The kernels plan from the lengths on the device, so a graph fixes only the longest query.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **named: Any) -> None:  # vLLM's is abstract
        super().__init__(*arguments, **named)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> XQAMetadata:
        if common_attn_metadata.causal is not True:
            raise NotImplementedError("xqa cannot serve non-causal attention in vLLM")
        return XQAMetadata.of(common_attn_metadata, self.reorder_batch_threshold)


class XQAMetadataBuilder(WholeBatchBuilder):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if _prefill.hands_over():  # vLLM then puts the long prefills last
            self._init_reorder_batch_threshold(_prefill.LONGEST_KEPT_QUERY, supports_spec_as_decode=True)


class XQAImpl(AttentionImpl[XQAMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != "decoder":
            refuse(f"attention of type {attn_type}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sliding_window, self.logits_soft_cap = float(scale), sliding_window, logits_soft_cap or None
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self._cache = LayerCache(kv_cache_dtype, num_heads, self.num_kv_heads, (head_size, head_size))
        self.alibi_slopes = alibi_slopes and torch.tensor(alibi_slopes, dtype=torch.float32, device=self._cache.device)
        self.sinks, self.flash_version = sinks, _prefill.flash_version(head_size, alibi_slopes, sinks)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._writes_in_forward = XQABackend.forward_includes_kv_cache_update and kv_sharing_target_layer_name is None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel() == 0:  # memory profiling runs before the cache exists
            return
        if key.shape[0] != slot_mapping.shape[0]:  # either may be padded for a graph
            tokens = min(key.shape[0], slot_mapping.shape[0])
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        kv = self._cache.view(kv_cache, (key.shape[-1], value.shape[-1]), (layer._k_scale, layer._v_scale))
        xqa.append_kv(kv, key, value, None, slots=slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: XQAMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("xqa cannot quantise its output")
        batch, dims, scales = attn_metadata, (query.shape[-1], output.shape[-1]), (layer._k_scale, layer._v_scale)
        if batch is None:  # a warm-up
            if kv_cache.numel() == 0:
                self._attend(*self._cache.largest_step(dims))
            return output.zero_()
        # One request may read a block that another writes in the same step, so writing is a call of its own.
        if self._writes_in_forward and key is not None and value is not None:
            self.do_kv_cache_update(layer, key, value, kv_cache, batch.slot_mapping)
        kv = self._cache.view(kv_cache, dims, scales)
        is_split = batch.parts and _prefill.try_flash(self, query, kv, batch.parts[-1], output)
        for kept in batch.parts[:-1] if is_split else (batch,):
            self._attend(kept.rows_of(query), kv, kept, kept.rows_of(output))
        return output

    def _attend(self, q: Tensor, kv: xqa.KVBlockArray, batch: XQAMetadata, out: Tensor | None = None) -> None:
        kv.block_table = batch.block_table
        xqa.decode_attention(
            q,
            kv,
            batch.seq_lens,
            scale=self.scale,
            window=self.sliding_window,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant,
            out=out,
            **batch.packing,
        )


class BackendBase(AttentionBackend):
    """What holds for every kind of layer. Each asks xqa about its sizes, types and device when it is built."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    get_name = staticmethod(lambda: "CUSTOM")  # vLLM looks this up in its own enumeration
    supports_batch_invariance = YES


class XQABackend(BackendBase):
    # On a CPU the weights leave every cache cold, and a second op in each layer costs more than a short request.
    forward_includes_kv_cache_update = current_platform.is_cpu()
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(FORMATS)
    get_impl_cls = staticmethod(lambda: XQAImpl)
    get_builder_cls = staticmethod(lambda: XQAMetadataBuilder)
    supports_sink = supports_sliding_window = supports_per_head_quant_scales = YES
    customize_spec = staticmethod(with_room_for_scales)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        """All of them, best first. A CPU reads fastest where a head's tokens are next to each other."""
        return tuple(KVCacheLayout) if current_platform.is_cpu() else None
