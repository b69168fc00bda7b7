"""Latent attention (MLA). vLLM folds the projections into the queries, and xqa reads the latent cache as it lies."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer

import xqa

from . import _prefill
from ._backend import BackendBase
from ._cache import LATENT_CACHE_TYPES, LayerCache
from ._log import log

_ANY_QUERY = 2**30


class XQALatentBackend(BackendBase, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(LATENT_CACHE_TYPES)

    @staticmethod
    def get_impl_cls() -> type["XQALatentImpl"]:
        return XQALatentImpl

    @staticmethod
    def get_builder_cls() -> type["XQALatentMetadataBuilder"]:
        return XQALatentMetadataBuilder


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class XQALatentMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    """Requests up to the threshold are vLLM's "decodes", and come to xqa. It expands the cache for the others."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        hands_over = _prefill.hands_over()
        if hands_over and vllm_config.cache_config.cache_dtype == "nvfp4_ds_mla":
            _prefill.say_kept("kv_cache_dtype=nvfp4_ds_mla")
            hands_over = False
        self.reorder_batch_threshold = _prefill.LONGEST_KEPT_QUERY if hands_over else _ANY_QUERY
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **unused: Any,
    ) -> _Decodes:
        return _Decodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=None,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
        )


class XQALatentImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        for option in ("alibi_slopes", "sliding_window", "logits_soft_cap"):  # vLLM's prefill would drop them
            if layer[option]:
                raise NotImplementedError(f"xqa cannot serve latent attention with {option} in vLLM")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._cache = LayerCache(LATENT_CACHE_TYPES[self.kv_cache_dtype])
        log.info_once("Using xqa for attention.")

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if kv_cache.numel() == 0:  # memory profiling runs before the cache exists
            return
        slots = slot_mapping.flatten()[: len(k_pe)]  # either may be padded for a graph
        latent, rotary = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
        kv = self._view(kv_cache, k_scale)
        k, v = (rotary, latent) if self._keeps_parts_apart(kv) else (torch.cat((latent, rotary), dim=-1), None)
        xqa.append_kv(kv, k, v, slots=slots)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, None]:
        batch = attn_metadata.decode
        kv = self._view(kv_c_and_k_pe_cache, layer._k_scale, batch.block_table)
        latent, rotary = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], dim=-1)
        query, qv = (rotary, latent) if self._keeps_parts_apart(kv) else (torch.cat((latent, rotary), dim=-1), None)
        out = xqa.decode_attention(
            query,
            kv,
            batch.seq_lens,
            qv=qv,
            cu_seqlens_q=batch.query_start_loc,
            max_q_len=batch.max_query_len,
            scale=self.scale,
            batch_invariant=self.batch_invariant,
        )
        return out, None

    def _view(self, kv_cache: Tensor, scale: Tensor, block_table: Tensor | None = None) -> xqa.KVBlockArray:
        dims = self.qk_rope_head_dim, self.kv_lora_rank
        return self._cache.view(kv_cache[:, None], dims, (scale, scale), block_table)

    def _keeps_parts_apart(self, kv: xqa.KVBlockArray) -> bool:
        return kv.k.shape[-1] == self.qk_rope_head_dim
