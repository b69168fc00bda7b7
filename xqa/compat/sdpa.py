"""torch's `scaled_dot_product_attention`, served by xqa where that is faster. See docs/own-model.md."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention as by_torch

import xqa
from xqa._torch import private

__all__ = ["scaled_dot_product_attention", "switched"]


class _Switch(threading.local):
    calls: Counter[str] | None = None
    even_if_slower = False


@contextmanager
def switched(*, even_if_slower: bool = False) -> Iterator[Counter[str]]:
    """Sends this thread's calls of torch's function to the one below. Yields a count of where they went, and why."""
    outer, calls = (_switch.calls, _switch.even_if_slower), Counter[str]()
    _switch.calls, _switch.even_if_slower = calls, even_if_slower
    try:
        with _diversion.on():
            yield calls
    finally:
        _switch.calls, _switch.even_if_slower = outer
        if _switch.calls is not None:
            _switch.calls.update(calls)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's, to which it passes what xqa cannot serve or would serve more slowly."""
    tensors: tuple[Tensor, ...] = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    is_traced = is_dynamo_compiling() or private.is_traced(query)
    reason = _obstacle(tensors, dropout_p, is_traced) or _misfit(tensors, is_causal, enable_gqa)
    if reason is None:
        if torch.is_autocast_enabled(device := "cpu" if query.is_cpu else "cuda"):
            narrow, kept = torch.get_autocast_dtype(device), torch.float64
            tensors = tuple(x.to(narrow) if x.is_floating_point() and x.dtype != kept else x for x in tensors)
        if is_traced:
            return torch.ops.xqa._sdpa(*tensors, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
        try:
            return _by_xqa(is_causal, scale, *tensors)
        except (TypeError, ValueError, xqa.UnsupportedError) as refusal:
            reason = str(refusal)
    if is_dynamo_compiling() or not _diversion.is_on():  # a switch meets Dynamo's call when the graph is lowered
        return by_torch(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    (torch.ops.xqa._count_sdpa if is_traced else _count)(f"torch: {reason}")
    with _diversion.off():
        return by_torch(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _obstacle(tensors: tuple[Tensor, ...], dropout_p: float, is_traced: bool) -> str | None:
    """The usual reasons to leave a call to torch. The manual has the grounds for the bounds on its size."""
    for tensor in tensors:
        if type(tensor) not in private.PLAIN_TYPES or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
            return "a tensor subclass, or a device without kernels"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "gradients"
    if dropout_p != 0:
        return "dropout"
    query, q, k = tensors[0], tensors[0].shape, tensors[1].shape
    if len(q) not in (3, 4) or len(k) not in (3, 4):
        return "tensors of unusual rank"
    if is_traced or _switch.even_if_slower:
        return None
    if query.is_cpu:
        gains = q.numel() * k[-2] >= (2**23 if q[-2] > 1 else 2**20 if query.dtype is torch.float32 else 2**17)
    else:
        gains = q[-2] <= 16 and k[-2] >= 1024 and (len(tensors) == 4 or (q[-2] > 1 and q[-3] > k[-3]))
    return None if gains else "it is as fast"


def _misfit(tensors: tuple[Tensor, ...], is_causal: bool, enable_gqa: bool) -> str | None:
    """What the core would take, but not as torch does. A wrong call thereby gets torch's own error."""
    q, k, v, *mask = (tensor.shape for tensor in tensors)
    if private.are_ops_transformed():
        return "a function transform, or torch.jit.trace"
    if k[:-1] != v[:-1] or 0 in q or 0 in v or not (k[-3] in (q[-3], 1) or (enable_gqa and k[-3] < q[-3])):
        return "unusual shapes"
    if len(q) == len(k) == 4 and q[0] != k[0] and 1 not in (q[0], k[0]):
        return "batches that differ"
    if mask and (is_causal or not 2 <= len(mask[0]) <= max(len(q), len(k)) or mask[0][-1] not in (k[-2], 1)):
        return "a mask of unusual shape, or with is_causal"
    return None if type(is_causal) is type(enable_gqa) is bool else "a flag that is no bool"


def _by_xqa(is_causal: bool, scale: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError("dtypes that differ")  # the core would take a narrow cache
    result = _empty_result(query, key, value)
    out = result if result.dim() == 4 else result[None]
    (batch, _, queries, _), keys = out.shape, key.shape[-2]
    q, k, v = (x if x.shape[:-3] == (batch,) else x.expand(batch, -1, -1, -1) for x in (query, key, value))
    options: dict[str, Any] = {"scale": scale, "out": out.transpose(1, 2), "impl": "auto" if q.is_cuda else "cpu"}
    if mask is not None:
        options["mask"] = mask.expand(*[1] * (4 - mask.dim()), *mask.shape[:-1], keys).transpose(1, 2)
    if is_causal and queries <= keys:  # torch aligns the first query with the first key, and xqa the last with the last
        keys = queries
    elif queries > 1:
        options |= {"causal": False, "lookahead": queries - keys if is_causal else None}
    kv, lengths = xqa.KVLinearBuffer(k, v, layout="HND", single_use=True), torch.full((batch,), keys, device=q.device)
    if q.is_cuda and (verdict := xqa.explain(q.transpose(1, 2), kv, lengths, **options)).impl == "torch":
        raise xqa.UnsupportedError(verdict.reasons["jit"])
    xqa.decode_attention(q.transpose(1, 2), kv, lengths, **options)
    _count("xqa")
    return result


def _count(way: str) -> None:
    if _switch.calls is not None:
        _switch.calls[way] += 1


def _empty_result(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """With the strides that torch gives it on a CPU, since models take views of it."""
    if query.dim() == key.dim() == 4 and query.shape[::3] == value.shape[::3] and query.stride(-1) == 1:
        return torch.empty_like(query)
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    return query.new_empty(*batch, *query.shape[-3:-1], value.shape[-1])


def _attend_in_graph(*tensors: Any, **options: Any) -> Tensor:
    result, promised = scaled_dot_product_attention(*tensors, **options), _empty_result(*tensors)
    return result if result.stride() == promised.stride() else promised.copy_(result)


_switch = _Switch()
_diversion = private.Diversion("scaled_dot_product_attention", scaled_dot_product_attention)

# A graph holds these ops, so that it chooses and counts each time that it runs, and needs no guards on lengths.
_library = torch.library.Library("xqa", "FRAGMENT")
_CALL = "Tensor q, Tensor k, Tensor v, Tensor? mask=None, *, bool is_causal, float? scale, bool enable_gqa"
_library.impl(_library.define(f"_sdpa({_CALL}) -> Tensor"), _attend_in_graph, "CompositeExplicitAutograd")
_library.impl(_library.define("_count_sdpa(str way) -> ()"), _count, "CompositeExplicitAutograd")
torch.library.register_fake("xqa::_sdpa", _empty_result, lib=_library)
torch.library.register_fake("xqa::_count_sdpa", lambda way: None, lib=_library)
torch.fx.has_side_effect(torch.ops.xqa._count_sdpa.default)
