"""The calls that a layer can make, on tensors without memory, so that the plan can say which kernels they need."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import or_
from typing import Any

import torch
from torch import Tensor

from xqa import _C
from xqa._attention import call_of
from xqa._dispatch.execute import meta_reader
from xqa._formats import Encoded, KVFormat
from xqa._jit.model_config import LayerShape

Options = dict[str, Any]

_BLOCK_SIZE = 64
# Requests, and blocks for each: a call that cannot fill a GPU, and one that does.
_SIZES = ((1, 4), (256, 2048))
_SLOTS = 2048 * _BLOCK_SIZE
# Close enough to reach every row tile, whatever the number of heads, and then a prefill.
_QUERY_LENGTHS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 4096)


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _masks(q: Tensor, *dtypes: torch.dtype) -> list[Options]:
    """One that all of a request's queries share, and one with a row for each."""
    shapes = (1,) * (q.dim() - 1), q.shape[:-1]
    return [{"mask": _empty(*shape, _SLOTS, dtype=dtype)} for dtype in dtypes for shape in shapes]


# What calls may use that can change their kernels, and each form of its options, given `q` and the values' dim.
_OPTIONS: dict[str, Callable[[Tensor, int], list[Options]]] = {
    "alibi": lambda q, dim: [{"alibi_slopes": _empty(q.shape[-2])}],
    "bias": lambda q, dim: _masks(q, q.dtype, torch.float32),
    "chunk": lambda q, dim: [{"chunk": 8192}],
    "lookahead": lambda q, dim: [{"causal": False, "lookahead": 64}],
    "mask": lambda q, dim: _masks(q, torch.bool),
    "non_causal": lambda q, dim: [{"causal": False}],
    "qv": lambda q, dim: [{"qv": _empty(*q.shape[:-1], dim, dtype=q.dtype)}],
    "shared_prefix": lambda q, dim: [{"shared_prefix": 4 * _BLOCK_SIZE}],
    "softcap": lambda q, dim: [{"softcap": 50.0}],
    "token_indices": lambda q, dim: [{"token_indices": _empty(*q.shape[:-2], 2048, dtype=torch.int32)}],
}
FEATURES = sorted(
    [*_OPTIONS, "attention_scores", "channel_scales", "fp8_out", "index_scores", "inline_scales", "latent"]
)


def calls_of(
    layer: LayerShape, dtype: torch.dtype, keys: KVFormat, values: KVFormat, draft_len: int
) -> Iterator[_C.NativeCall]:
    """Uniform and mixed batches of short and long queries."""
    for batch, blocks in _SIZES:
        kv = _cache(layer, keys, values, _empty(batch, blocks, dtype=torch.int32))
        # Channels that the keys keep among their values meet `qv`.
        dim = layer.head_dim - layer.value_dim if keys.rotary_dtype else layer.head_dim
        features = [name for name in _OPTIONS if name in layer.features or (name == "qv" and keys.rotary_dtype)]
        seq_lens, offsets = _empty(batch, dtype=torch.int32), _empty(batch + 1, dtype=torch.int32)
        for q_len, mixed in product({*_QUERY_LENGTHS, draft_len + 1}, (False, True)):
            q = _empty(*((q_len + batch - 1,) if mixed else (batch, q_len)), layer.heads, dim, dtype=dtype)
            form: Options = {"cu_seqlens_q": offsets, "max_q_len": q_len} if mixed else {}
            choices = [[{}, {"batch_invariant": True}], *(_OPTIONS[name](q, layer.value_dim) for name in features)]
            if draft_len and q_len <= draft_len + 1 and not {"non_causal", "lookahead"} & {*features}:
                choices.append([{}, {"draft_mask": _empty(batch, q_len, q_len, dtype=torch.bool)}])
            for ending, *options in product(_endings(layer, q, blocks * _BLOCK_SIZE), *choices):
                yield meta_reader.read(call_of(q, kv, seq_lens, reduce(or_, options, form)) | ending)


def _endings(layer: LayerShape, q: Tensor, slots: int) -> Iterator[Options]:
    """The fields that make a call give scores, or append and attend. An indexer does not attend."""
    *tokens, _, dim = q.shape
    scores = _empty(*tokens, layer.kv_heads, slots)
    if "attention_scores" in layer.features:
        yield {"scores": scores, "lse": _empty(*q.shape[:-1])}
    if "index_scores" in layer.features:
        yield {"scores": scores, "head_weights": _empty(*q.shape[:-1])}
        return
    fp8_out, shares = "fp8_out" in layer.features, layer.values_in_keys and dim == layer.head_dim
    yield {
        "k": _empty(*tokens, layer.kv_heads, dim, dtype=q.dtype),
        "v": None if shares else _empty(*tokens, layer.kv_heads, layer.value_dim, dtype=q.dtype),
        "out": _empty(*q.shape[:-1], layer.value_dim, dtype=torch.float8_e4m3fn if fp8_out else q.dtype),
        "out_scale": 2.0 if fp8_out else 1.0,
    }


def _cache(layer: LayerShape, keys: KVFormat, values: KVFormat, table: Tensor) -> Any:
    def stored(format: KVFormat, dim: int) -> Encoded:
        tokens = 16, layer.kv_heads, _BLOCK_SIZE
        if format.rotary_dtype or "inline_scales" in layer.features:
            return format.view(_empty(*tokens, format.vector_bytes(dim), dtype=torch.uint8), dim)
        return format.zeros(*tokens, dim, device="meta")

    if layer.values_in_keys and keys != values:
        raise ValueError("latent values are the leading channels of the keys, so they have no format of their own")
    if keys.rotary_dtype and not layer.values_in_keys:
        raise ValueError("a format that keeps rotary channels apart is for latent layers")
    k = stored(keys, layer.head_dim)
    v = keys.latent_values(k, layer.value_dim) if layer.values_in_keys else stored(values, layer.value_dim)
    kv = KVFormat.cache(k, v, table, layout="HND")
    if "channel_scales" in layer.features:
        kv.k_scale, kv.v_scale = _empty(layer.kv_heads, layer.head_dim), _empty(layer.kv_heads, layer.value_dim)
    return kv
