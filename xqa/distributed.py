"""Decoding over a cache that is sharded by sequence across a `torch.distributed` group."""

import inspect
import math
from typing import Any

import torch
import torch.distributed as dist

import xqa

__all__ = ["decode_attention"]

# An option that is not listed is refused, until someone has thought about what sharding does to it.
_ALLOWED = ("seq_starts", "scale", "softcap", "batch_invariant", "check", "impl", "kernel_type")
_PARAMETERS = inspect.signature(xqa.decode_attention).parameters


def decode_attention(
    q: torch.Tensor,
    kv: xqa.KVLinearBuffer | xqa.KVBlockArray,
    seq_lens: torch.Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`xqa.decode_attention` over all the group's shards, with one collective. Every rank gets the whole result.

    `q` (one token a request) and the options are the same on every rank. `kv`, `seq_lens` and `seq_starts` describe
    this rank's shard, which may be empty. Options that sharding would get wrong raise `ValueError`.
    """
    _refuse_what_sharding_breaks(q, kv, options)
    shape = (*q.shape[:-1], kv.v.shape[-1])
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a torch.Tensor, got {type(out).__name__}")
    if out is not None and (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
        raise ValueError(f"out must have shape {shape} and the dtype and device of q")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")

    # The output and its lse travel together, as one more channel.
    state = torch.full((*shape[:-1], shape[-1] + 1), math.nan, dtype=torch.float32, device=q.device)
    states = state.new_empty(dist.get_world_size(group), *state.shape)
    try:
        state[..., :-1], state[..., -1] = xqa.decode_attention(
            q, kv, seq_lens, sinks=sinks if rank == 0 else None, out=out, return_lse=True, **options
        )
    finally:  # a rank whose shard is wrong raises, and the others get NaN rather than wait for ever
        dist.all_gather(list(states.unbind()), state, group=group)

    merged, lse = xqa.merge_states(states[..., :-1], states[..., -1])
    out = merged.to(q.dtype) if out is None else out.copy_(merged)
    return (out, lse) if return_lse else out


def _refuse_what_sharding_breaks(q: Any, kv: Any, options: dict[str, Any]) -> None:
    if not isinstance(q, torch.Tensor):
        raise TypeError(f"q must be a torch.Tensor, got {type(q).__name__}")
    if not isinstance(kv, xqa.KVLinearBuffer | xqa.KVBlockArray):
        raise TypeError(f"kv must be a KVLinearBuffer or a KVBlockArray, got {type(kv).__name__}")
    for name, value in options.items():
        if name not in _PARAMETERS:
            raise TypeError(f"decode_attention() got an unexpected keyword argument {name!r}")
        if name not in _ALLOWED and value is not _PARAMETERS[name].default:
            raise ValueError(f"{name} cannot be used with a sharded cache")
    if q.dim() == 4 and q.shape[1] != 1:
        raise ValueError("q must hold one token a request with a sharded cache")
    if getattr(kv, "cyclic_from", None) is not None:
        raise ValueError("cyclic_from cannot be used with a sharded cache")
