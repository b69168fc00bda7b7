"""One call's arguments, flat, as the torch ops, the C++ core and the PyTorch implementation all take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

IMPLS = ("auto", "precompiled", "jit", "cpu", "torch")


class Call(NamedTuple):
    """With `k` the new tokens are appended first; without `q` the call only appends."""

    k_cache: Tensor
    v_cache: Tensor
    layout: str
    block_table: Tensor | None = None
    cache_indirection: Tensor | None = None
    cyclic_from: int | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None

    rope_cos: Tensor | None = None
    rope_sin: Tensor | None = None
    rope_interleaved: bool = False

    seq_lens: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    slots: Tensor | None = None
    impl: str = "auto"

    q: Tensor | None = None
    max_q_len: int | None = None
    draft_mask: Tensor | None = None
    seq_starts: Tensor | None = None
    scale: float | None = None
    window: int | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    batch_invariant: bool = False
    check: bool = False
    out: Tensor | None = None
    lse: Tensor | None = None

    def with_outputs(self, out: Tensor, lse: Tensor | None) -> "Call":
        return tuple.__new__(Call, (*self[:-2], out, lse))  # `_replace` takes two microseconds


def require_known_impl(impl: Any) -> None:
    if impl not in IMPLS:
        raise ValueError(f"impl must be one of {', '.join(map(repr, IMPLS))}, not {impl!r}")


def empty_out(q: Tensor, v_cache: Tensor) -> Tensor:
    shape, value_shape = q.shape, v_cache.shape
    # Odd ranks get a tensor too, so that it is the core that names the fault.
    if not shape or not value_shape or shape[-1] == value_shape[-1]:
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    return q.new_empty((*shape[:-1], value_shape[-1]))


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)
