"""The ways to store a cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xqa._bench.workloads import Workload

EIGHT_BIT_SCALE = 1 / 32


@dataclass(frozen=True)
class Stored:
    """Vectors in a format, and the values that they stand for."""

    data: Tensor
    real: Tensor


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype

    @property
    def narrow(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def scale(self) -> float:
        """Of the whole cache."""
        return EIGHT_BIT_SCALE if self.narrow else 1.0

    def token_bytes(self, work: Workload) -> int:
        return work.kv_heads * (work.dim + (0 if work.latent else work.out_dim)) * self.dtype.itemsize

    def store(self, vectors: Tensor) -> Stored:
        data = (vectors / self.scale).to(self.dtype)
        return Stored(data, data.float() * self.scale)


FP8, INT8 = Format(torch.float8_e4m3fn), Format(torch.int8)


@dataclass(frozen=True)
class Cache:
    variant: str
    layout: str = "HND"
    format: Format | None = None  # None for the queries' type
    paged: bool = True


CACHES = {
    "hnd": Cache("paged HND"),
    "nhd": Cache("paged NHD", layout="NHD"),
    "linear": Cache("linear", paged=False),
    "fp8": Cache("paged FP8", format=FP8),
    "int8": Cache("paged INT8", format=INT8),
}
HEADLINE = CACHES["hnd"].variant
