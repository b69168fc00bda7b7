"""Checks and conversions that the drop-in calls share."""

import math
from typing import Any, overload

import torch
from torch import Tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def require_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_tensors_or_none(**arguments: Any) -> None:
    require_tensors(**{name: value for name, value in arguments.items() if value is not None})


def require_axes(name: str, tensor: Tensor, *axes: str) -> None:
    require_tensors(**{name: tensor})
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got {tuple(tensor.shape)}")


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


@overload
def widened(tensor: Tensor, dtype: torch.dtype = ...) -> Tensor: ...
@overload
def widened(tensor: None, dtype: torch.dtype = ...) -> None: ...
def widened(tensor: Tensor | None, dtype: torch.dtype = torch.bfloat16) -> Tensor | None:
    """xqa takes FP8 only in a cache. 16 bits hold every FP8 value exactly."""
    return tensor.to(dtype) if tensor is not None and tensor.dtype in FP8 else tensor


def heads_first(lse: Tensor, *, empty: float = -math.inf) -> Tensor:
    """`[..., tokens, heads]` to `[..., heads, tokens]`, with `empty` for a query that sees nothing."""
    return (lse if empty == -math.inf else lse.masked_fill(lse == -math.inf, empty)).mT.contiguous()


def owners(offsets: Tensor, tokens: int) -> Tensor:
    """The request of each packed token. Padding at the end counts as the last request's."""
    places = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    return torch.bucketize(places, offsets[1:-1].contiguous(), right=True)
