"""The ways to store a cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

import xqa
from xqa._cli.bench.workloads import Workload
from xqa._dispatch.call import E8M0, FP4

EIGHT_BIT_SCALE = 1 / 32
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Stored:
    """A table of vectors in a format, and the values that they stand for."""

    data: Tensor
    scales: Tensor | None
    real: Tensor


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    scale_type: torch.dtype | None = None  # of the tokens' own scales
    group: int | None = None  # the channels that share one; None for the whole head
    rotary: int = 0  # a latent token's last channels, which keep 16 bits and follow its values and scales

    @property
    def narrow(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def scale(self) -> float:
        """Of the whole cache."""
        return EIGHT_BIT_SCALE if self.narrow and not self.scale_type else 1.0

    def elements(self, dim: int) -> int:
        return dim // 2 if self.dtype == FP4 else dim

    def groups(self, dim: int) -> int:
        if self.group and dim % self.group:
            raise xqa.UnsupportedError(f"{dim} channels are not whole groups of {self.group}")
        return dim // (self.group or dim)

    def vector_bytes(self, dim: int) -> int:
        scales = self.groups(dim) * self.scale_type.itemsize if self.scale_type else 0
        return self.elements(dim) * self.dtype.itemsize + scales

    def token_bytes(self, work: Workload) -> int:
        values = 0 if work.latent else self.vector_bytes(work.out_dim)
        return work.kv_heads * (self.vector_bytes(work.dim - self.rotary) + 2 * self.rotary + values)

    def store(self, vectors: Tensor) -> Stored:
        if not self.scale_type:
            data = (vectors / self.scale).to(self.dtype)
            return Stored(data, None, data.float() * self.scale)

        # The PyTorch implementation's append chooses the scales; what they then mean is worked out here.
        count, dim = vectors.shape
        data = torch.empty(1, count, 1, self.elements(dim), dtype=self.dtype)
        scales = torch.empty(1, count, 1, self.groups(dim), dtype=self.scale_type)
        kv = xqa.KVLinearBuffer(data, torch.empty(1, count, 1, 1), layout="NHD", k_token_scales=scales)
        new = vectors.view(1, count, 1, dim)
        xqa.append_kv(kv, new, new[..., :1], torch.tensor([count]), impl="torch")
        real = widen(data).view(count, self.groups(dim), -1) * scales.float().view(count, -1, 1)
        return Stored(data[0, :, 0], scales[0, :, 0], real.flatten(1))


def widen(data: Tensor) -> Tensor:
    if data.dtype != FP4:
        return data.float()
    codes = data.view(torch.uint8).long()
    return torch.tensor([*E2M1, *(-value for value in E2M1)])[torch.stack([codes & 15, codes >> 4], dim=-1)]


E4M3 = torch.float8_e4m3fn
FP8, INT8 = Format(E4M3), Format(torch.int8)
DEEPSEEK = Format(E4M3, torch.float32, group=128, rotary=64)


@dataclass(frozen=True)
class Cache:
    variant: str
    layout: str = "HND"
    format: Format | None = None  # None for the queries' type
    paged: bool = True
    beside: str | None = None  # the variant that it is a variation of


DEFAULT_CACHES = {
    "hnd": Cache("paged HND"),
    "nhd": Cache("paged NHD", layout="NHD"),
    "linear": Cache("linear", paged=False),
    "fp8": Cache("paged FP8", format=FP8),
    "int8": Cache("paged INT8", format=INT8),
    "deepseek": Cache("paged 656-byte tokens", format=DEEPSEEK),
}
CACHES = DEFAULT_CACHES | {
    "e5m2": Cache("paged E5M2", format=Format(torch.float8_e5m2), beside="paged FP8"),
    "fp8-scaled": Cache("paged FP8, token scales", format=Format(E4M3, torch.float32), beside="paged FP8"),
    "int8-scaled": Cache("paged INT8, token scales", format=Format(torch.int8, torch.float32), beside="paged INT8"),
}
if FP4 and E8M0:  # an old torch has no such types
    CACHES["nvfp4"] = Cache("paged NVFP4", format=Format(FP4, E4M3, group=16))
    CACHES["mxfp4"] = Cache("paged MXFP4", format=Format(FP4, E8M0, group=32))
HEADLINE = CACHES["hnd"].variant
