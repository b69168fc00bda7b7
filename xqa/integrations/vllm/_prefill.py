"""On CUDA, long prefills go to vLLM's FlashAttention: they are bound by arithmetic, and xqa is tuned for bandwidth."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils

import xqa

from ._batch import XQAMetadata
from ._limits import log

LONGEST_KEPT_QUERY = 64


def hands_over() -> bool:
    """Batch invariance rules it out, since a token's kernel would depend on how its prompt was cut into steps."""
    return current_platform.is_cuda() and not envs.VLLM_BATCH_INVARIANT


def say_kept(reason: str) -> None:
    log.warning_once("Long prefills stay on xqa, which is tuned for decoding: vLLM's kernel cannot take %s.", reason)


def flash_version(head_size: int, alibi_slopes: Any, sinks: Any) -> int | None:
    needs = {"requires_alibi": alibi_slopes is not None, "has_sinks": sinks is not None}
    return fa_utils.get_flash_attn_version(head_size=head_size, **needs) if hands_over() else None


def try_flash(layer: Any, query: Tensor, kv: xqa.KVBlockArray, batch: XQAMetadata, output: Tensor) -> bool:
    obstacles = {
        "this GPU": layer.flash_version is None,
        f"kv_cache_dtype={layer.kv_cache_dtype}": kv.k.itemsize == 1,
        f"head size {layer.head_size}": layer.head_size > 256,
        "values of another size than keys": kv.v.shape != kv.k.shape,
        f"block size {kv.k.shape[2]}": kv.k.shape[2] % 16 != 0,
        "learned sinks before its version 3": layer.sinks is not None and layer.flash_version == 2,
    }
    if reason := next((name for name, applies in obstacles.items() if applies), None):
        say_kept(reason)
        return False
    fa_utils.flash_attn_varlen_func(
        q=batch.rows_of(query),
        k=canonicalize_singleton_dim_strides(kv.k.transpose(1, 2)),
        v=canonicalize_singleton_dim_strides(kv.v.transpose(1, 2)),
        out=batch.rows_of(output),
        cu_seqlens_q=batch.query_start_loc,
        max_seqlen_q=batch.max_query_len,
        seqused_k=batch.seq_lens,
        max_seqlen_k=batch.max_seq_len,
        block_table=batch.block_table,
        softmax_scale=layer.scale,
        causal=True,
        window_size=None if layer.sliding_window is None else [layer.sliding_window - 1, 0],
        softcap=layer.logits_soft_cap or 0.0,
        alibi_slopes=layer.alibi_slopes,
        s_aux=layer.sinks,
        fa_version=layer.flash_version,
    )
    return True
