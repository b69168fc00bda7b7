"""vLLM's CPU platform, with xqa as its attention backend."""

from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from . import _BACKEND

if TYPE_CHECKING:  # vLLM's config imports the platform
    from vllm.config import VllmConfig


class XQACpuPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _refuse(_unserved_settings(vllm_config))
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        from ._backend import XQABackend

        # Some of a layer's needs are known only once the model is being built.
        _refuse(XQABackend.validate_configuration(device_capability=None, **attn_selector_config._asdict()))
        return _BACKEND


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(f"xqa cannot serve: {'; '.join(reasons)}. Take xqa out of VLLM_PLUGINS to use vLLM's kernels.")


def _unserved_settings(config: "VllmConfig") -> list[str]:
    from ._backend import XQABackend

    cache_dtype, attention, parallel = config.cache_config.cache_dtype, config.attention_config, config.parallel_config
    others = {attention.backend, *attention.backend_per_kind.values()} - {None, AttentionBackendEnum.CUSTOM}
    unserved = {
        f"kv_cache_dtype={cache_dtype}": not XQABackend.supports_kv_cache_dtype(cache_dtype),
        f"attention_backend={', '.join(backend.name for backend in others)}": bool(others),
        "non-causal attention (use_non_causal)": attention.use_non_causal,
        "decode_context_parallel_size > 1": parallel.decode_context_parallel_size > 1,
        "prefill_context_parallel_size > 1": parallel.prefill_context_parallel_size > 1,
    }
    model = config.model_config
    if model is not None and not model.is_attention_free:
        head_size = model.get_head_size()
        mismatch = XQABackend.cache_type_mismatch(model.dtype, cache_dtype)
        unserved |= {
            f"head size {head_size}": not model.use_mla and not XQABackend.supports_head_size(head_size),
            f"{mismatch}": mismatch is not None,
            "latent attention (MLA)": model.use_mla,
            "an encoder-decoder model": model.is_encoder_decoder,
            "an encoder-only model": model.attn_type == "encoder_only",
            "bidirectional attention over multimodal tokens": model.is_mm_prefix_lm,
        }
    return [name for name, applies in unserved.items() if applies]
