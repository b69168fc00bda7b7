"""What is timed: xqa on each cache, and the form that peers take too."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

import xqa
from xqa._bench.workloads import FP8, Inputs, scale_of

BLOCK_SIZE = 16
HEADLINE = "paged HND"
# Each one's layout, and its storage type if that is not the queries'.
CACHES = {
    HEADLINE: ("HND", None),
    "paged NHD": ("NHD", None),
    "linear": ("linear", None),
    "paged FP8": ("HND", FP8),
    "paged INT8": ("HND", torch.int8),
}
LARGEST_LINEAR_BUFFER = 16 << 30

GPU_KERNELS = ("ampere", "hopper")
SWEEP = {"stages": (2, 3, 4, 6), "tile_tokens": (32, 64, 128), "blocks_per_sm": (1, 2)}


@dataclass(frozen=True)
class Prepared:
    """One decode step over a cache of its own."""

    call: Callable[[], object]
    result: Callable[..., Tensor] = lambda out: out  # from what `call` returns to `q`'s order, outside the timing


@dataclass(frozen=True)
class Contender:
    library: str
    variant: str
    storage: torch.dtype
    prepare: Callable[[Inputs], Prepared]
    setting: Callable[[], AbstractContextManager] = nullcontext  # in force around its calls

    @property
    def name(self) -> str:
        return f"{self.library}, {self.variant}"


def prepare_xqa(inputs: Inputs, *, cache: str, storage: torch.dtype, impl: str = "auto") -> Prepared:
    scales = {"k_scale": scale_of(storage), "v_scale": scale_of(storage)}
    if cache == "linear":
        work = inputs.workload
        if work.kv_bytes(storage) / sum(work.lengths) * max(work.lengths) * work.batch > LARGEST_LINEAR_BUFFER:
            raise MemoryError("the padded buffer would be too large")
        kv = xqa.KVLinearBuffer(*inputs.linear(storage), layout="HND", **scales)
    else:
        kv = xqa.KVBlockArray(*inputs.paged(storage, cache, BLOCK_SIZE), layout=cache, **scales)
    return Prepared(partial(xqa.decode_attention, inputs.q, kv, inputs.seq_lens, impl=impl))


def xqa_contenders(dtype: torch.dtype, impl: str = "auto") -> list[Contender]:
    variants = [(variant, cache, storage or dtype) for variant, (cache, storage) in CACHES.items()]
    return [
        Contender("xqa", variant, storage, partial(prepare_xqa, cache=cache, storage=storage, impl=impl))
        for variant, cache, storage in variants
    ]


@contextmanager
def gpu_kernel(kernel: str, **tuning: int) -> Iterator[None]:
    before = os.environ.get("XQA_KERNEL")
    os.environ["XQA_KERNEL"] = kernel
    xqa._C.set_tuning(**tuning)
    try:
        yield
    finally:
        xqa._C.set_tuning()
        if before is None:
            del os.environ["XQA_KERNEL"]
        else:
            os.environ["XQA_KERNEL"] = before


def with_kernel(contender: Contender, kernel: str, **tuning: int) -> Contender:
    variant = " ".join([contender.variant, kernel, *(f"{name}={value}" for name, value in tuning.items())])
    return replace(contender, variant=variant, setting=partial(gpu_kernel, kernel, **tuning))


def kernel_contenders(dtype: torch.dtype, kernels: tuple[str, ...], impl: str = "auto") -> list[Contender]:
    """Each type of GPU kernel, whichever xqa would choose."""
    caches = [each for each in xqa_contenders(dtype, impl) if each.variant in (HEADLINE, "paged FP8")]
    return [with_kernel(cache, kernel) for kernel in kernels for cache in caches]


def sweep_contenders(dtype: torch.dtype, kernels: tuple[str, ...]) -> list[Contender]:
    headline = xqa_contenders(dtype, "jit")[0]
    tunings = [dict(zip(SWEEP, values, strict=True)) for values in product(*SWEEP.values())]
    return [with_kernel(headline, kernel, **tuning) for kernel in kernels for tuning in tunings]
