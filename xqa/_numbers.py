"""Counts, and csrc/common/format.h on tensors, bit for bit: the number formats and the rule for token scales."""

import operator

import torch
from torch import Tensor

from xqa._dispatch.call import E8M0, FP4

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, FP4: 6}


def count_of(name: str, value: int, least: int = 0, most: int | None = None) -> int:
    is_bool = isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool
    try:
        count = operator.index(None if is_bool else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {getattr(value, 'dtype', type(value).__name__)}") from None
    if count < least or (most is not None and count > most):
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, got {count}")
    return count


def indexable(tensor: Tensor) -> Tensor:
    """The narrow floats lack indexing and copying on some devices."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def widened(stored: Tensor) -> Tensor:
    if stored.dtype != FP4:
        return stored.float()
    pairs = stored.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    step = (codes & 7).float()
    magnitude = torch.where(step < 4, step / 2, torch.where(step < 7, step - 2, 6))
    return magnitude.where(codes < 8, -magnitude)


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds float32 to nearest even, or up for E8M0. The narrow formats saturate."""
    if dtype == E8M0:
        bits = values.abs().view(torch.int32).long()
        return ((bits + 0x7FFFFF) >> 23).clamp(max=255).masked_fill(bits <= 1 << 22, 0).to(torch.uint8).view(dtype)
    if dtype in LARGEST:
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    if dtype == FP4:
        size = values.abs().nan_to_num(0)
        step = torch.where(
            size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        )
        codes = (step + 8 * values.signbit()).to(torch.uint8)
        return (codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)
    return (values.nan_to_num(0).round() if dtype == torch.int8 else values).to(dtype)


def with_scales(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def choose_scales(values: Tensor, dtype: torch.dtype, count: int, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What to narrow to `dtype` in place of `values`, and the `count` scales of each vector."""
    groups = values.unflatten(-1, (count, -1))
    scales = narrowed(groups.abs().amax(dim=-1) / values.new_full((), LARGEST[dtype]), scale_dtype)
    stored = scales.float()[..., None]
    return (groups / stored).masked_fill_(stored == 0, 0).flatten(-2), scales
