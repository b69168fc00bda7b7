"""On CUDA, long prefills go to vLLM's FlashAttention: they are bound by arithmetic, and xqa is tuned for bandwidth."""

from typing import TYPE_CHECKING

from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils

import xqa

from ._batch import XQAMetadata
from ._cache import UNQUANTISED
from ._log import log

if TYPE_CHECKING:
    from ._backend import XQAImpl

LONGEST_KEPT_QUERY = 64


def hands_over() -> bool:
    """Batch invariance rules it out, since a token's kernel would depend on how its prompt was cut into steps."""
    return current_platform.is_cuda() and not envs.VLLM_BATCH_INVARIANT


def say_kept(reason: str) -> None:
    log.warning_once("Long prefills stay on xqa, which is tuned for decoding: vLLM's kernel cannot take %s.", reason)


class FlashPrefill:
    """vLLM's FlashAttention, with one layer's options."""

    def __init__(self, layer: "XQAImpl") -> None:
        self._layer = layer
        self._version = fa_utils.get_flash_attn_version(
            requires_alibi=layer.alibi_slopes is not None, head_size=layer.head_size, has_sinks=layer.sinks is not None
        )

    def serves(self, kv: xqa.KVBlockArray) -> bool:
        layer, block_size = self._layer, kv.k.shape[2]
        obstacles = {
            "this GPU": self._version is None,
            f"kv_cache_dtype={layer.kv_cache_dtype}": layer.kv_cache_dtype not in UNQUANTISED,
            f"head size {layer.head_size}": layer.head_size > 256,
            "values of another size than keys": kv.v.shape != kv.k.shape,
            f"block size {block_size}": block_size % 16 != 0,
            "learned sinks before its version 3": layer.sinks is not None and self._version == 2,
        }
        reasons = [name for name, applies in obstacles.items() if applies]
        if reasons:
            say_kept(reasons[0])
        return not reasons

    def attend(self, query: Tensor, kv: xqa.KVBlockArray, batch: XQAMetadata, output: Tensor) -> None:
        layer = self._layer
        k, v = (canonicalize_singleton_dim_strides(half.transpose(1, 2)) for half in (kv.k, kv.v))
        fa_utils.flash_attn_varlen_func(
            q=query[batch.tokens],
            k=k,
            v=v,
            out=output[batch.tokens],
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            seqused_k=batch.seq_lens,
            max_seqlen_k=batch.max_seq_len,
            block_table=kv.block_table,
            softmax_scale=layer.scale,
            causal=True,
            window_size=None if layer.sliding_window is None else [layer.sliding_window - 1, 0],
            softcap=layer.logits_soft_cap or 0.0,
            alibi_slopes=layer.alibi_slopes,
            s_aux=layer.sinks,
            fa_version=self._version,
        )
