"""vLLM's CPU platform, with xqa as its attention backend."""

from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from . import _backend_for
from ._cache import cache_type_obstacle
from ._log import log

if TYPE_CHECKING:  # vLLM's config imports the platform
    from vllm.config import VllmConfig

_DEFAULT_BLOCK_SIZE = 128  # vLLM's own on a CPU, for other models


class XQACpuPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _refuse(_unserved_settings(vllm_config))
        model, cache, scheduler = vllm_config.model_config, vllm_config.cache_config, vllm_config.scheduler_config
        chosen = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        block_size = cache.block_size if cache.user_specified_block_size else _DEFAULT_BLOCK_SIZE
        super().check_and_update_config(vllm_config)
        if model is not None and model.use_mla:  # vLLM has just fitted these to its own latent kernel
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = chosen
            cache.block_size = block_size
            log.info_once("xqa keeps the block size, chunked prefill and prefix caching as they were chosen.")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        backend = _backend_for(latent=attn_selector_config.use_mla)
        # Some of a layer's needs are known only once the model is being built.
        _refuse(backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()))
        return ".".join(backend.full_cls_name())


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(f"xqa cannot serve: {'; '.join(reasons)}. Take xqa out of VLLM_PLUGINS to use vLLM's kernels.")


def _unserved_settings(config: "VllmConfig") -> list[str]:
    model = config.model_config
    backend = _backend_for(latent=model is not None and model.use_mla)
    cache_dtype, attention, parallel = config.cache_config.cache_dtype, config.attention_config, config.parallel_config
    others = {attention.backend, *attention.backend_per_kind.values()} - {None, AttentionBackendEnum.CUSTOM}
    unserved = {
        f"kv_cache_dtype={cache_dtype}": not backend.supports_kv_cache_dtype(cache_dtype),
        f"attention_backend={', '.join(other.name for other in others)}": bool(others),
        "non-causal attention (use_non_causal)": attention.use_non_causal,
        "decode_context_parallel_size > 1": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size > 1": parallel.prefill_context_parallel_size > 1,
    }
    if model is not None and not model.is_attention_free:
        head_size = model.get_head_size()
        obstacle = cache_type_obstacle(cache_dtype, model.dtype, head_size)
        unserved |= {
            f"head size {head_size}": not backend.supports_head_size(head_size),
            f"{obstacle}": obstacle is not None and backend.supports_kv_cache_dtype(cache_dtype),
            "sparse attention": hasattr(model.hf_text_config, "index_topk"),
            "an encoder-decoder model": model.is_encoder_decoder,
            "an encoder-only model": model.attn_type == "encoder_only",
            "bidirectional attention over multimodal tokens": model.is_mm_prefix_lm,
        }
    return [name for name, applies in unserved.items() if applies]
