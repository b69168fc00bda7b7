"""Checks and conversions that the drop-in calls share. What a call only passes on, the core checks."""

from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]  # of `decode_attention`
FP8 = {torch.float8_e4m3fn, torch.float8_e5m2}


def shape_of(name: str, tensor: Any, *axes: str) -> torch.Size:
    """Requires a tensor, with these axes if any are named."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if axes and len(shape) != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got {tuple(shape)}")
    return shape


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be checked without a synchronisation or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def integer(name: str, value: Any) -> int:
    """Engines also hand over NumPy's integers, and tensors of one value."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return value.__index__()
    except (AttributeError, TypeError):
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def widened(tensor: Tensor) -> Tensor:
    """xqa takes FP8 only in a cache. 16 bits hold every FP8 value exactly."""
    return tensor.bfloat16() if tensor.dtype in FP8 else tensor


def signed(lengths: Tensor) -> Tensor:
    return lengths.view(torch.int32) if lengths.dtype is torch.uint32 else lengths


def owners(offsets: Tensor, tokens: int) -> Tensor:
    """The request of each packed token. Padding at the end counts as the last request's."""
    return torch.bucketize(torch.arange(tokens, device=offsets.device), offsets[1:-1].long().contiguous(), right=True)
