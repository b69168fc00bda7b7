"""What is timed: xqa on each cache, and the form that peers take too."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import xqa
from xqa import _C, KVFormat
from xqa._caches import Layout
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.workloads import Workload

BLOCK_SIZE = 16
SPIN_SECONDS = 0.02
INDEXED_TOKENS = 2048
USUAL = ("drafts", "prefill", "prefix")  # the features that most peers offer

# Every combination of the ring's settings, each of which is a kernel to compile, and then each shortest run.
RING = {"stages": (2, 3, 4, 6, 8), "tile_tokens": (16, 32, 64, 128), "blocks_per_sm": (1, 2)}
TUNINGS = [dict(zip(RING, values, strict=True)) for values in product(*RING.values())]
TUNINGS += [{"shortest_run": tiles} for tiles in (1, 2, 4, 8, 16, 32, 64)]


@dataclass(frozen=True)
class Prepared:
    """One step over a cache of its own."""

    call: Callable[[], Any]
    result: Callable[..., Tensor] = lambda out: out  # from what `call` returns to `q`'s order, outside the timing
    kernel: str | None = None


@dataclass(frozen=True)
class Contender:
    library: str
    variant: str
    format: KVFormat
    prepare: Callable[..., Prepared]
    enters: Callable[[Workload], bool] = lambda work: True
    setting: Callable[[], AbstractContextManager] = nullcontext  # in force around its calls

    @property
    def name(self) -> str:
        return f"{self.library}, {self.variant}"


def offering(*features: str) -> Callable[[Workload], bool]:
    return lambda work: work.features <= set(features)


def only_for(feature: str, *others: str) -> Callable[[Workload], bool]:
    return lambda work: feature in work.features and offering(feature, *others)(work)


@contextmanager
def with_own_threads() -> Iterator[None]:
    """Threads spin for a while after their work, and would take the cores from those of another pool."""
    time.sleep(SPIN_SECONDS)
    yield
    time.sleep(SPIN_SECONDS)


def format_of(cache: str, dtype: torch.dtype) -> KVFormat:
    format = KVFormat.NAMED.get(cache) or KVFormat(dtype)
    return replace(format, rotary_dtype=dtype) if format.rotary_dtype else format


def with_best_tokens(scores: Callable[[], Tensor]) -> Prepared:
    """An indexer's work ends with its choice."""
    return Prepared(lambda: (each := scores(), each.topk(min(INDEXED_TOKENS, each.shape[-1]), sorted=False))[0])


def decode_arguments(inputs: Inputs, cache: str) -> tuple[tuple[Tensor, Any, Tensor], dict[str, Any]]:
    """The workload as a call of `decode_attention`."""
    work, format = inputs.workload, format_of(cache, inputs.dtype)
    layout: Layout = "NHD" if cache == "nhd" else "HND"
    kv = inputs.linear() if cache == "linear" else inputs.paged(format, layout, BLOCK_SIZE)
    given = {"window": work.window, "chunk": work.chunk, "mask": inputs.mask()}
    q, options = inputs.q, {name: value for name, value in given.items() if value is not None}
    if "mixed" in work.features:
        options |= {"cu_seqlens_q": inputs.cu_seqlens_q, "max_q_len": max(work.q_lens)}
    else:
        q = pad(inputs.queries(), (0, 0) * 3 + (0, work.padding))
    if work.padding and isinstance(kv, xqa.KVBlockArray):
        kv = copy(kv)
        kv.block_table = pad(kv.block_table, (0, 0, 0, work.padding))
    if work.listed:
        options["token_indices"] = inputs.token_lists()[:, None].expand(*q.shape[:2], -1)
    if work.shared_prefix and work.declares_prefix:
        options["shared_prefix"] = work.shared_prefix
    if format.rotary_dtype:
        options["qv"], q = q.tensor_split([work.out_dim], dim=-1)
    return (q, kv, pad(inputs.seq_lens, (0, work.padding))), options


def prepare_xqa(inputs: Inputs, *, cache: str, **choice: Any) -> Prepared:
    """`choice` is of an implementation and a kernel type."""
    (q, kv, seq_lens), options = decode_arguments(inputs, cache)
    options |= choice
    attend = partial(xqa.decode_attention, q, kv, seq_lens, **options)
    if inputs.workload.appends:
        k, v = (each.unflatten(0, q.shape[:2]) for each in inputs.new_tokens())
        return Prepared(partial(xqa.append_kv, kv, k, v, seq_lens, **choice), lambda _: attend())
    if inputs.workload.scores == "index":
        return with_best_tokens(partial(xqa.index_scores, q, kv, seq_lens, inputs.head_weights[:, None], **options))
    if inputs.workload.scores:
        return Prepared(partial(xqa.attention_scores, q, kv, seq_lens, attend(return_lse=True)[1], **options))
    return Prepared(attend, kernel=xqa.explain(q, kv, seq_lens, **options).kernel)


def is_deepseek(work: Workload) -> bool:
    return work.latent and (work.dim, work.out_dim) == (576, 512) and not work.appends


@contextmanager
def tuned(**tuning: int) -> Iterator[None]:
    _C.set_tuning(**tuning)
    try:
        yield
    finally:
        _C.set_tuning()


def xqa_contender(cache: str, dtype: torch.dtype, kernel_type: str = "auto", **tuning: int) -> Contender:
    format = format_of(cache, dtype)
    choice: dict[str, Any] = {} if kernel_type == "auto" else {"kernel_type": kernel_type}
    variant = " ".join([cache, *choice.values(), *(f"{name}={value}" for name, value in tuning.items())])
    prepare = partial(prepare_xqa, cache=cache, impl="jit" if tuning else "auto", **choice)  # only the JIT can be tuned

    def enters(work: Workload) -> bool:
        return (is_deepseek(work) or not format.rotary_dtype) and (variant == cache or not work.appends)

    return Contender("xqa", variant, format, prepare, enters, partial(tuned, **tuning) if tuning else nullcontext)
