"""Whether a kernel serves a kind of call. The core is asked, once for each kind."""

from functools import cache, partial
from operator import index
from typing import Any

import torch
from torch import Tensor

import xqa
from xqa._torch.private import outside_tracing

from ._cache.rounding import format_of

MAX_DRAFTS = 64  # with more queries a call is a prefill, which is bound by arithmetic and not by memory


def kernel_obstacle(q: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], source: Any = None) -> str | None:
    """Why xqa would refuse this call, or run it in plain PyTorch. `q` is in xqa's form, and `key` in transformers'."""
    if key.stride(3) != 1 or value.stride(3) != 1:
        return "the model rearranges its keys or values"
    _, queries, heads, dim = q.shape
    mask = options.get("mask")
    sizes = heads, dim, key.shape[1], value.shape[3], 1 if mask is None else mask.shape[2]
    types = q.device, q.dtype, None if mask is None else mask.dtype, getattr(source, "narrow_dtypes", (None, None))
    queries = 1 if torch.compiler.is_compiling() else min(options.get("max_q_len", queries), MAX_DRAFTS)
    return _answer(options["impl"], tuple(options), types, (queries, *map(index, sizes)))


@torch.compiler.assume_constant_result  # the sizes become constants of a graph, and its length stays free
def _answer(*kind: Any) -> str | None:
    return _ask(*kind)


@cache
@outside_tracing()
def _ask(impl: str, names: tuple[str, ...], types: tuple[Any, ...], sizes: tuple[int, ...]) -> str | None:
    """A graph has no tensors to show, so the question is about a small call of the same kind."""
    (device, dtype, mask_dtype, narrow), (queries, heads, dim, kv_heads, value_dim, mask_heads) = types, sizes
    empty = partial(torch.empty, dtype=dtype, device=device)
    examples: dict[str, Any] = {
        "qv": empty(1, queries, heads, value_dim),
        "mask": empty(1, queries, mask_heads, queries, dtype=mask_dtype),
        "token_indices": empty(1, queries, 1, dtype=torch.int32),
        "sinks": empty(heads),
        "softcap": 1.0,
    }
    try:
        k, v = format_of(narrow[0] or dtype, dim), format_of(narrow[1] or dtype, value_dim)
        kv = k.allocate(1, kv_heads, queries, dim, layout="HND", values=v, value_dim=value_dim, device=device)
        options = {name: examples[name] for name in names if name in examples}
        answer = xqa.explain(empty(1, queries, heads, dim), kv, empty(1, dtype=torch.int32), **options)
    except (TypeError, ValueError) as refusal:
        return f"xqa cannot take the call: {refusal}"
    if answer.impl != "torch" or impl != "auto":  # an implementation that was asked for runs, or says why not
        return None
    return f"no kernel serves the call: {answer.reasons['cpu' if device.type == 'cpu' else 'jit']}"
