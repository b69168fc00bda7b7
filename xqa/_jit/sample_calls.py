"""The calls that a layer can make, on tensors without memory, so that the plan can say which kernels they need."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from xqa import _C
from xqa._attention import call_of
from xqa._caches import KVBlockArray
from xqa._dispatch.execute import inspect_tensor
from xqa._jit.model_config import LayerShape

_BLOCK_SIZE = 64
# Requests, and blocks for each: a call that cannot fill a GPU, and one that does.
_SIZES = ((1, 4), (256, 2048))
# Close enough to reach every row tile, whatever the number of heads, and then a prefill.
_QUERY_LENGTHS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 4096)
_reader = _C.CallReader((Tensor,), None, inspect_tensor)  # DLPack takes milliseconds to refuse each meta tensor


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


# What calls may use that can change their kernels, and the options that stand for it, given `q` and the values' dim.
FEATURES: dict[str, Callable[[Tensor, int], dict[str, Any]]] = {
    "alibi": lambda q, dim: {"alibi_slopes": _empty(q.shape[-2])},
    "channel_scales": lambda q, dim: {},  # of the cache
    "chunk": lambda q, dim: {"chunk": 8192},
    "fp8_out": lambda q, dim: {"out": _empty(*q.shape[:-1], dim, dtype=torch.float8_e4m3fn), "out_scale": 2.0},
    "inline_scales": lambda q, dim: {},  # of the cache
    "latent": lambda q, dim: {},  # of the cache
    "non_causal": lambda q, dim: {"causal": False},
    "qv": lambda q, dim: {"qv": _empty(*q.shape[:-1], dim, dtype=q.dtype)},
    "shared_prefix": lambda q, dim: {"shared_prefix": 4 * _BLOCK_SIZE},
    "softcap": lambda q, dim: {"softcap": 50.0},
    "token_indices": lambda q, dim: {"token_indices": _empty(*q.shape[:-2], 2048, dtype=torch.int32)},
}


@dataclass(frozen=True)
class Storage:
    """How keys or values are cached."""

    dtype: torch.dtype
    scale_dtype: torch.dtype | None = None
    scale_group: int | None = None  # channels; None for the whole head

    def tensors(self, layer: LayerShape, dim: int) -> tuple[Tensor, Tensor | None]:
        groups, rest = divmod(dim, self.scale_group or dim)
        if rest:
            raise ValueError(f"token_scale_group {self.scale_group} does not divide a head of {dim} channels")
        tokens, width = (16, layer.kv_heads, _BLOCK_SIZE), dim // 2 if str(self.dtype).endswith("_x2") else dim
        if self.scale_dtype is None:
            return _empty(*tokens, width, dtype=self.dtype), None
        if "inline_scales" not in layer.features:
            return _empty(*tokens, width, dtype=self.dtype), _empty(*tokens, groups, dtype=self.scale_dtype)
        pool = _empty(*tokens, width + groups * self.scale_dtype.itemsize, dtype=self.dtype)
        return pool[..., :width], pool[..., width:].view(self.scale_dtype)


def calls_of(
    layer: LayerShape, dtype: torch.dtype, keys: Storage, values: Storage, draft_len: int
) -> Iterator[_C.NativeCall]:
    """Uniform and mixed batches of short and long queries, each of which appends."""
    for batch, blocks in _SIZES:
        kv = _cache(layer, keys, values, _empty(batch, blocks, dtype=torch.int32))
        seq_lens, offsets = _empty(batch, dtype=torch.int32), _empty(batch + 1, dtype=torch.int32)
        for q_len, mixed in product({*_QUERY_LENGTHS, draft_len + 1}, (False, True)):
            tokens = (q_len + batch - 1,) if mixed else (batch, q_len)
            q = _empty(*tokens, layer.heads, layer.head_dim, dtype=dtype)
            options: dict[str, Any] = {"cu_seqlens_q": offsets, "max_q_len": q_len} if mixed else {}
            options["out"] = _empty(*tokens, layer.heads, layer.value_dim, dtype=dtype)
            options["k"] = _empty(*tokens, layer.kv_heads, layer.head_dim, dtype=dtype)
            if not layer.values_in_keys:
                options["v"] = _empty(*tokens, layer.kv_heads, layer.value_dim, dtype=dtype)
            for feature in layer.features:
                options |= FEATURES[feature](q, layer.value_dim)

            variants: list[dict[str, Any]] = [{}, {"batch_invariant": True}]
            if draft_len and q_len <= draft_len + 1 and "causal" not in options:
                mask = _empty(batch, q_len, q_len, dtype=torch.bool)
                variants += [variant | {"draft_mask": mask} for variant in variants]
            yield from (_reader.read(call_of(q, kv, seq_lens, options | variant)) for variant in variants)


def _cache(layer: LayerShape, keys: Storage, values: Storage, table: Tensor) -> KVBlockArray:
    k, k_scales = keys.tensors(layer, layer.head_dim)
    v, v_scales = values.tensors(layer, layer.value_dim)
    if layer.values_in_keys:
        if keys != values or layer.value_dim > layer.head_dim:
            raise ValueError("latent values are the leading channels of the keys, and of the same type")
        v = k[..., : v.shape[-1]]
        if k_scales is not None and v_scales is not None:
            v_scales = k_scales[..., : v_scales.shape[-1]]
    kv = KVBlockArray(k, v, table, layout="HND", k_token_scales=k_scales, v_token_scales=v_scales)
    if "channel_scales" in layer.features:
        kv.k_scale, kv.v_scale = _empty(layer.kv_heads, layer.head_dim), _empty(layer.kv_heads, layer.value_dim)
    return kv
