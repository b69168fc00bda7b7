"""A decode step's RoPE on a CPU: stock's bits from 9 of torch's ops instead of 16, whose overhead is all its cost."""

import sys
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from xqa._torch.private import are_ops_transformed, outside_tracing


def rope_of(layer: Any) -> Any:
    """The layer's own copy of the function that transformers offers for a kernel to replace, or None."""
    return vars(layer).get("_kernel_funcs", {}).get("rotary_pos_emb")


def rotate(rope: Any, *args: Any, **kwargs: Any) -> Any:
    stock: Any = type(rope)
    if torch.compiler.is_compiling():
        return stock.forward(None, *args, **kwargs)  # given `rope`, it would come back here
    if len(args) == 4 and not (kwargs or torch.is_grad_enabled() or are_ops_transformed()):
        q, k, cos, sin = args
        if type(q) is type(k) is type(cos) is type(sin) is Tensor and q.is_cpu:
            helper = getattr(sys.modules.get(stock.__module__), "rotate_half", None)  # which a program may replace
            dtypes = q.dtype, k.dtype, cos.dtype, sin.dtype
            if plan := _plan(stock, helper, dtypes, q.shape, k.shape, cos.shape, sin.shape):
                return _rotated(q, k, cos, sin, *plan)
    return stock.forward(rope, *args, **kwargs)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, signs: Tensor, *partners: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = (cos, sin * signs) if cos.shape[0] == 1 else (cos[:, None], sin[:, None] * signs)
    return q * cos + q.gather(3, partners[0]) * sin, k * cos + k.gather(3, partners[1]) * sin


@lru_cache(maxsize=32)
@outside_tracing()
def _plan(stock: Any, helper: Any, dtypes: Any, *shapes: torch.Size) -> tuple[Tensor, ...] | None:
    """Each channel's sign and partner, if one token has all its channels turned and an example gives stock's bits."""
    q, k, cos, sin = shapes
    if not q[2:] == k[2:] == cos[1:] == (1, q[-1]) or cos != sin or q[-1] % 2:
        return None
    channels, numbers = torch.arange(q[-1]), torch.Generator().manual_seed(0)
    partners = channels.roll(q[-1] // 2)
    plan = (channels - partners).sign().to(dtypes[3]), partners.expand(q), partners.expand(k)
    example: Any = [torch.randn(size, generator=numbers).to(dtype) for size, dtype in zip(shapes, dtypes, strict=True)]
    results = zip(_rotated(*example, *plan), stock().forward(*example), strict=True)
    return plan if all(ours.dtype == its.dtype and torch.equal(ours, its) for ours, its in results) else None
