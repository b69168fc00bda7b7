"""A vLLM attention backend. One xqa call serves a whole mixed batch of prefills, drafts and decodes."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

import xqa

from . import _prefill
from ._batch import XQAMetadata
from ._cache import CACHE_TYPES, LayerCache, cache_type_obstacle, with_room_for_scales
from ._log import log


class BackendBase(AttentionBackend):
    """What holds for ordinary and for latent attention."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in its own enumeration

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        on_gpu = others[-1] is not None  # the compute capability
        if on_gpu and dtype == torch.float32:
            return "dtype=float32 on a GPU"
        return cache_type_obstacle(kv_cache_dtype, dtype, head_size)


class XQABackend(BackendBase):
    # On a CPU the weights leave every cache cold, and a second op in each layer costs more than a short request.
    forward_includes_kv_cache_update = current_platform.is_cpu()
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_TYPES)

    @staticmethod
    def get_impl_cls() -> type["XQAImpl"]:
        return XQAImpl

    @staticmethod
    def get_builder_cls() -> type["XQAMetadataBuilder"]:
        return XQAMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 513, 8))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return with_room_for_scales(spec)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        """All of them, best first. A CPU reads fastest where a head's tokens are next to each other."""
        return tuple(KVCacheLayout) if current_platform.is_cpu() else None


class XQAMetadataBuilder(AttentionMetadataBuilder[XQAMetadata]):
    # The kernels plan from the lengths on the device, so a graph fixes only the longest query.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if _prefill.hands_over():  # vLLM then puts the long prefills last
            self._init_reorder_batch_threshold(_prefill.LONGEST_KEPT_QUERY, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> XQAMetadata:
        if common_attn_metadata.causal is not True:
            raise NotImplementedError("xqa cannot serve non-causal attention in vLLM")
        return XQAMetadata.of(common_attn_metadata, self.reorder_batch_threshold)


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
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError(f"xqa cannot serve attention of type {attn_type}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sliding_window, self.logits_soft_cap = float(scale), sliding_window, logits_soft_cap or None
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._writes_in_forward = XQABackend.forward_includes_kv_cache_update and kv_sharing_target_layer_name is None
        self._cache = LayerCache(CACHE_TYPES[kv_cache_dtype])
        self._flash = _prefill.FlashPrefill(self) if _prefill.hands_over() else None
        log.info_once("Using xqa for attention.")

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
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
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: XQAMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("xqa cannot quantise its output")
        if attn_metadata is None:  # warm-up
            return output.zero_()
        # One request may read a block that another writes in the same step, so writing is a call of its own.
        if self._writes_in_forward and key is not None and value is not None:
            self.do_kv_cache_update(layer, key, value, kv_cache, attn_metadata.slot_mapping)
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        batch, dims, scales = attn_metadata, (query.shape[-1], output.shape[-1]), (layer._k_scale, layer._v_scale)
        if batch.prefills and self._flash:
            kv = self._cache.view(kv_cache, dims, scales, batch.prefills.block_table)
            if self._flash.serves(kv):
                self._flash.attend(query, kv, batch.prefills, output)
                if batch.decodes is None:
                    return output
                batch = batch.decodes
        xqa.decode_attention(
            batch.rows_of(query),
            self._cache.view(kv_cache, dims, scales, batch.block_table),
            batch.seq_lens,
            cu_seqlens_q=batch.query_start_loc,
            max_q_len=batch.max_query_len,
            scale=self.scale,
            window=self.sliding_window,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant,
            out=batch.rows_of(output),
        )
        return output
