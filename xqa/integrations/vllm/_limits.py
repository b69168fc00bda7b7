"""What is refused at start-up, beyond what the backends declare to vLLM and what xqa's own calls refuse."""

from typing import Any, NoReturn

from vllm.logger import init_logger

log = init_logger("vllm.xqa")  # vLLM configures only the loggers under its own name

# DeepSeek-V3's class is the portable one of all three. Other models pool their index keys, or have sinks.
_SPARSE_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV3ForCausalLM")
_SPARSE_DRAFTS = ("DeepseekV32MTPModel", "DeepSeekMTPModel")


def refuse(what: str) -> NoReturn:
    raise ValueError(f"xqa cannot serve: {what}")


def refuse_other_sparse_models(config: Any) -> None:
    if config.model_config.architecture not in _SPARSE_ARCHITECTURES + _SPARSE_DRAFTS:
        refuse(f"the sparse attention of {config.model_config.architecture}")
    if config.attention_config.hisparse_config is not None:
        refuse("HiSparse")


def refuse_moving_4_bits(name: str, transfer: Any) -> None:
    """vLLM's kernels for sm_100 permute 4-bit scales. Strides cannot follow that, and a block bears no mark of it."""
    moves = name.startswith("nvfp4") and transfer is not None and transfer.is_kv_transfer_instance
    if moves and transfer.get_from_extra_config("nvfp4_scale_order", None) != "linear":
        refuse(
            f"kv_cache_dtype={name} with a KV connector, since other backends may order its scales differently. If all "
            'that share the cache keep them in channel order, put "nvfp4_scale_order": "linear" in its extra config'
        )
