"""vLLM's CPU platform, with xqa as its attention backend."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from ._limits import log, refuse, refuse_other_sparse_models

_DEFAULT_BLOCK_SIZE = 128  # vLLM's own on a CPU, for other models


class XQACpuPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        model, cache, scheduler = vllm_config.model_config, vllm_config.cache_config, vllm_config.scheduler_config
        if model is not None and hasattr(model.hf_text_config, "index_topk"):  # some never ask for a backend
            refuse_other_sparse_models(vllm_config)
        chosen = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        block_size = cache.block_size if cache.user_specified_block_size else _DEFAULT_BLOCK_SIZE
        super().check_and_update_config(vllm_config)
        if model is not None and model.use_mla:  # vLLM has just fitted these to its own latent kernel
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = chosen
            cache.block_size = block_size
            log.info_once("xqa keeps the block size, chunked prefill and prefix caching as they were chosen.")
            # Its RoPE kernel misreads tensors that have an axis of heads, as a latent layer's do.
            vllm_config.compilation_config.custom_ops.append("-rotary_embedding")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        from ._choice import backend_for  # the backends import the platform

        if selected_backend not in (None, AttentionBackendEnum.CUSTOM):
            refuse(f"attention_backend={selected_backend.name}, while VLLM_PLUGINS names xqa")
        backend = backend_for(**attn_selector_config._asdict())
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            refuse(f"{'; '.join(reasons)}, in {attn_selector_config}")
        return ".".join(backend.full_cls_name())
