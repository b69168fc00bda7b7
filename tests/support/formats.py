"""The cache formats, and what each holds for given values. It shares no code with the product."""

from dataclasses import dataclass

import pytest
import torch

FP8, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# In a torch that lacks them, their names.
FP4, E8M0 = (getattr(torch, name, name) for name in ("float4_e2m1fn_x2", "float8_e8m0fnu"))
LARGEST = {torch.int8: 127, FP8: 448, E5M2: 57344, FP4: 6}
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Format:
    storage: torch.dtype | None = None  # None for the queries' dtype
    scale: torch.dtype | None = None  # of the token scales, if there are any
    group: int = 0  # channels that share one; 0 for the whole head

    @property
    def exists(self):
        return not isinstance(self.storage, str) and not isinstance(self.scale, str)

    def require(self):
        if not self.exists:
            pytest.skip(f"this torch lacks a dtype of {self}")
        return self

    def width(self, dim):
        return dim // 2 if self.storage == FP4 else dim

    def groups(self, dim):
        return dim // (self.group or dim)


WIDE, NVFP4, MXFP4 = Format(), Format(FP4, FP8, 16), Format(FP4, E8M0, 32)
INT8_PER_TOKEN, FP8_PER_TOKEN = Format(torch.int8, torch.float32), Format(FP8, torch.float32)
FP8_PER_32 = Format(FP8, E8M0, 32)
FORMATS = {
    **{"e5m2": Format(E5M2), "fp4": Format(FP4), "nvfp4": NVFP4, "mxfp4": MXFP4},
    **{"int8_per_token": INT8_PER_TOKEN, "fp8_per_token": FP8_PER_TOKEN, "fp8_per_32": FP8_PER_32},
}


def bits(tensor):
    """A view that compares and indexes alike for every dtype, NaN included."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def narrow(x, dtype):
    """float32 saturated, and rounded to nearest even; for E8M0, rounded up."""
    if dtype == E8M0:
        return (x.double().log2().ceil() + 127).clamp(0, 255).to(torch.uint8).view(dtype)
    if dtype in LARGEST:
        x = x.clamp(-LARGEST[dtype], LARGEST[dtype])
    if dtype == FP4:
        even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        codes = even_first[(x.abs().double()[..., None] - FP4_MAGNITUDES[even_first]).abs().argmin(dim=-1)]
        codes += 8 * x.signbit()
        return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(dtype)
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def widen(stored, scales=None):
    """As float64, times the token scales."""
    stored = bits(stored).cpu().view(stored.dtype)
    if stored.dtype == FP4:
        codes = stored.view(torch.uint8).long()[..., None] // torch.tensor([1, 16]) % 16
        stored = torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES])[codes.flatten(-2)]
    return stored.double() if scales is None else stored.double() * _per_channel(scales, stored.shape[-1])


def choose_scales(x, form):
    largest = x.unflatten(-1, (form.groups(x.shape[-1]), -1)).abs().amax(dim=-1)
    return narrow(largest / torch.tensor(float(LARGEST[form.storage])), form.scale)


def store(x, form, scales=None):
    """What a cache holds for float32 values, and its token scales or None. Given `scales`, it rounds against those."""
    if form.scale is None:
        return narrow(x, form.storage), None
    scales = choose_scales(x, form) if scales is None else scales
    divisor = _per_channel(scales, x.shape[-1])
    return narrow(torch.where(divisor == 0, 0, x / divisor), form.storage), scales


def step_at(x, dtype):
    """A bound on the distance from a stored value to its neighbours."""
    if dtype == torch.int8:
        return 1
    if dtype == FP4:
        return (x.abs() / 2).clamp(min=0.5)
    return torch.finfo(dtype).eps * x.abs() + torch.finfo(dtype).tiny + 1e-4


def poison(tensor):
    """Fills with NaN, or with the most negative value of a type that has none."""
    bits(tensor).fill_(-128 if tensor.dtype == torch.int8 else -1)
    return tensor


def _per_channel(scales, dim):
    return scales.cpu().float().repeat_interleave(dim // scales.shape[-1], dim=-1)
