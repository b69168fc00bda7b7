"""A vLLM attention backend. One xqa call serves a whole mixed batch of prefills, drafts and decodes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

import xqa

_FP8 = ("fp8", "fp8_e4m3")

_log = init_logger("vllm.xqa")  # vLLM configures only the loggers under its own name


class XQABackend(AttentionBackend):
    # One request may read a block that another writes in the same step, so writing is a call of its own.
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in its own enumeration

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
        return cls.cache_type_mismatch(dtype, kv_cache_dtype)

    @staticmethod
    def cache_type_mismatch(dtype: torch.dtype, kv_cache_dtype: str | None) -> str | None:
        name = str(dtype).removeprefix("torch.")
        if kv_cache_dtype in ("float16", "bfloat16") and kv_cache_dtype != name:
            return f"kv_cache_dtype={kv_cache_dtype} with dtype={name}"
        return None


@dataclass
class XQAMetadata:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    max_seq_len: int
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor


class XQAMetadataBuilder(AttentionMetadataBuilder[XQAMetadata]):
    # The kernels plan from the lengths on the device, so a graph fixes only the longest query.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> XQAMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("xqa cannot serve non-causal attention in vLLM")
        return XQAMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            query_start_loc=batch.query_start_loc,
            max_seq_len=batch.max_seq_len,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
        )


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
        _log.info_once("Using xqa for attention.")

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
        tokens = min(len(slot_mapping), len(key))  # either may be padded for a graph
        kv = self._view(layer, kv_cache, block_table=slot_mapping.new_empty(0, 1))  # slots need no table
        xqa.append_kv(kv, key[:tokens], value[:tokens], None, slots=slot_mapping[:tokens])

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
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
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        tokens = attn_metadata.num_actual_tokens
        xqa.decode_attention(
            query[:tokens],
            self._view(layer, kv_cache, attn_metadata.block_table),
            attn_metadata.seq_lens,
            cu_seqlens_q=attn_metadata.query_start_loc,
            max_q_len=attn_metadata.max_query_len,
            scale=self.scale,
            window=self.sliding_window,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant,
            out=output[:tokens],
        )
        return output

    def _view(self, layer: AttentionLayer, kv_cache: torch.Tensor, block_table: torch.Tensor) -> xqa.KVBlockArray:
        """vLLM's cache is `[blocks, kv_heads, block_size, K then V]`, whatever its order in memory."""
        scales = {}
        if self.kv_cache_dtype in _FP8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k, v = kv_cache[..., : self.head_size], kv_cache[..., self.head_size :]
        return xqa.KVBlockArray(k, v, block_table, layout="HND", **scales)
