"""Latent attention (MLA), dense or sparse. vLLM folds the projections in, and xqa reads the cache as it lies."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport

import xqa

from . import _prefill
from ._backend import YES, BackendBase, WholeBatchBuilder
from ._batch import XQAMetadata
from ._cache import LATENT_FORMATS, LatentCache
from ._limits import refuse

_ANY_QUERY = 2**30


class XQALatentMetadataBuilder(mla.MLACommonMetadataBuilder[mla.MLACommonMetadata]):
    """Requests up to the threshold are vLLM's "decodes", and come to xqa. It expands the cache for the others."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        hands_over = _prefill.hands_over()
        if hands_over and vllm_config.cache_config.cache_dtype == "nvfp4_ds_mla":
            _prefill.say_kept("kv_cache_dtype=nvfp4_ds_mla")
            hands_over = False
        self.reorder_batch_threshold = _prefill.LONGEST_KEPT_QUERY if hands_over else _ANY_QUERY
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def _build_decode(self, **batch: Any) -> XQAMetadata:
        queries = batch["num_decode_tokens"], batch["max_query_len"], batch["query_start_loc_device"]
        return XQAMetadata(*queries, batch["max_seq_len"], batch["seq_lens_device"], batch["block_table_tensor"])


class XQALatentImpl(mla.MLACommonImpl[mla.MLACommonMetadata]):
    supports_pcp = supports_dcp = False

    def __init__(self, **layer: Any) -> None:
        for option in ("alibi_slopes", "sliding_window", "logits_soft_cap"):  # vLLM's prefill would drop them
            if layer[option]:
                refuse(f"latent attention with {option}")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._dims = self.head_size, self.kv_lora_rank
        self._cache = LatentCache(self.kv_cache_dtype, self.num_heads, 1, self._dims)
        self._awaits_own_write = self.kv_cache_dtype == "nvfp4_ds_mla"

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        layers = self._cache.config.compilation_config.static_forward_context.values()
        self.layer = next(layer for layer in layers if getattr(layer, "impl", None) is self)
        # vLLM 0.32's memory profile calls nothing of a latent backend's. This method serves only its own HiSparse.
        self.layer.prepare_kv_cache_update = self.prepare_for_batch

    def prepare_for_batch(self, attn_metadata: Any) -> None:
        if attn_metadata is None and self.layer.kv_cache.numel() == 0:
            self._attend(*self._cache.largest_step(self._dims))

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
        k, v = self._cache.as_stored((kv_c_normed[: len(slots), None], k_pe[: len(slots)]))
        xqa.append_kv(self._cache.view(kv_cache, self._dims, (k_scale, k_scale)), k, v, slots=slots)
        self._awaits_own_write = False

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        if self._awaits_own_write:  # vLLM's fused layers write for themselves, with the scales permuted
            refuse("kv_cache_dtype=nvfp4_ds_mla in a model that writes its cache itself")
        kv = self._cache.view(kv_c_and_k_pe_cache, self._dims, (layer._k_scale, layer._k_scale))
        return self._attend(q, kv, attn_metadata.decode), None

    def _attend(self, q: Any, kv: xqa.KVBlockArray, batch: XQAMetadata, **options: Any) -> Tensor:
        kv.block_table, (q, qv) = batch.block_table, self._cache.as_stored(q)
        options |= {"scale": self.scale, "batch_invariant": self.batch_invariant, **batch.packing}
        return xqa.decode_attention(q, kv, batch.seq_lens, qv=qv, **options)


class XQASparseImpl(XQALatentImpl):
    """Each query reads the tokens that an indexer has listed. A layer without one takes an earlier layer's lists."""

    is_sparse, supports_dense_mha_prefill = True, False

    def __init__(self, *, topk_indices_buffer: Tensor, index_group_builder: Any = None, **layer: Any) -> None:
        from ._indexer import adopt  # which imports the model

        super().__init__(**layer)
        self._lists = topk_indices_buffer
        adopt(self.indexer, self)

    def record_logical_topk_ready(self) -> None:
        """vLLM's backends turn the lists into places in the pool, on another stream. xqa reads them as they are."""

    def _attend(self, q: Any, kv: xqa.KVBlockArray, batch: XQAMetadata, **options: Any) -> Tensor:
        lists = getattr(self.indexer, "topk_indices_buffer", self._lists)  # vLLM replaces that of a draft's indexer
        return super()._attend(q, kv, batch, token_indices=batch.rows_of(lists))


class XQALatentBackend(BackendBase, mla.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(LATENT_FORMATS)
    get_impl_cls: Any = staticmethod(lambda: XQALatentImpl)
    get_builder_cls: Any = staticmethod(lambda: XQALatentMetadataBuilder)


class XQASparseBackend(XQALatentBackend):
    get_impl_cls = staticmethod(lambda: XQASparseImpl)
    get_builder_cls = staticmethod(lambda: WholeBatchBuilder)
    is_sparse = YES
