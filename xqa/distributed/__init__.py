"""Decoding over a cache that is sharded by sequence across a `torch.distributed` group."""

import inspect
import math
from typing import Any

import torch
import torch.distributed as dist

import xqa
from xqa.distributed import _shard

__all__ = ["decode_attention"]

# An option that is not listed is refused, until someone has thought about what sharding does to it.
_ALLOWED = (
    *("qv", "cu_seqlens_q", "max_q_len", "causal", "mask", "draft_mask", "seq_starts", "window", "sink_tokens"),
    *("token_indices", "scale", "softcap", "batch_invariant", "check", "impl", "kernel_type"),
)
_FP8 = torch.float8_e4m3fn
_PARAMETERS = inspect.signature(xqa.decode_attention).parameters


def decode_attention(
    q: torch.Tensor,
    kv: xqa.KVLinearBuffer | xqa.KVBlockArray,
    seq_lens: torch.Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    tokens_before: torch.Tensor | None = None,
    tokens_after: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_scale: float | torch.Tensor = 1.0,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`xqa.decode_attention` over all the group's shards, with one collective. Every rank gets the whole result.

    `q` and the options are the same on every rank. `kv`, `seq_lens`, `seq_starts`, `mask` and `token_indices` describe
    this rank's shard, which may be empty. `tokens_before` and `tokens_after` place it: see docs/distributed.md.
    """
    options = _allowed(q, kv, options)
    is_placed = _needs_places(q, options, tokens_before, tokens_after)
    shape = (*q.shape[:-1], kv.value_dim)
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a torch.Tensor, got {type(out).__name__}")
    if out is not None and (
        (out.shape, out.device) != (shape, q.device) or out.dtype not in (q.dtype, torch.float32, _FP8)
    ):
        raise ValueError(f"out must have shape {shape}, the device of q, and its dtype, float32 or float8_e4m3fn")
    is_scaled = isinstance(out_scale, torch.Tensor) or out_scale != 1 or (out is not None and out.dtype == _FP8)
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")

    # The output and its lse travel together, as one more channel.
    state = torch.full((*shape[:-1], shape[-1] + 1), math.nan, dtype=torch.float32, device=q.device)
    states = state.new_empty(dist.get_world_size(group), *state.shape)
    try:
        options["sinks"] = sinks if rank == 0 else None
        if is_placed or is_scaled:  # the calls below then see only some of the arguments
            xqa.explain(q, kv, seq_lens, out=out, out_scale=out_scale, **options)
        if is_placed:
            before = _counts("tokens_before", tokens_before, seq_lens)
            after = _counts("tokens_after", tokens_after, seq_lens)
            part = _shard.attend(q, kv, seq_lens, before, after, **options)
        else:
            part = xqa.decode_attention(q, kv, seq_lens, out=None if is_scaled else out, return_lse=True, **options)
        state[..., :-1], state[..., -1] = part
    finally:  # a rank whose shard is wrong raises, and the others get NaN rather than wait for ever
        dist.all_gather(list(states.unbind()), state, group=group)

    merged, lse = xqa.merge_states(states[..., :-1], states[..., -1])
    if is_scaled:
        merged /= out_scale
        merged = merged.clamp(-448, 448) if out is not None and out.dtype == _FP8 else merged
    out = merged.to(q.dtype) if out is None else out.copy_(merged)
    return (out, lse) if return_lse else out


def _allowed(q: Any, kv: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options, without those that are refused but have their defaults."""
    if not isinstance(q, torch.Tensor):
        raise TypeError(f"q must be a torch.Tensor, got {type(q).__name__}")
    if not isinstance(kv, xqa.KVLinearBuffer | xqa.KVBlockArray):
        raise TypeError(f"kv must be a KVLinearBuffer or a KVBlockArray, got {type(kv).__name__}")
    for name, value in options.items():
        if name not in _PARAMETERS:
            raise TypeError(f"decode_attention() got an unexpected keyword argument {name!r}")
        if name not in _ALLOWED and value is not _PARAMETERS[name].default:
            raise ValueError(f"{name} cannot be used with a sharded cache")
    if getattr(kv, "cyclic_from", None) is not None:
        raise ValueError("cyclic_from cannot be used with a sharded cache")
    return {name: value for name, value in options.items() if name in _ALLOWED}


def _needs_places(q: torch.Tensor, options: dict[str, Any], before: Any, after: Any) -> bool:
    """Whether what a query sees depends on where the shard lies in its request."""
    needs = {name: options.get(name) is not None for name in ("window", "draft_mask", "cu_seqlens_q")}
    needs["cu_seqlens_q"] &= options.get("causal") is not False
    needs["q with several tokens"] = q.dim() == 4 and q.shape[1] > 1 and options.get("causal") is not False
    name = next((name for name, needed in needs.items() if needed), None)
    if name is None:
        return False
    if after is None:
        raise ValueError(f"{name} needs tokens_after with a sharded cache")
    if before is None and needs["window"] and options.get("sink_tokens"):
        raise ValueError("sink_tokens needs tokens_before with a sharded cache")
    if options.pop("token_indices", None) is not None:
        raise ValueError(f"token_indices cannot be used with {name} on a sharded cache")
    return True


def _counts(name: str, counts: Any, seq_lens: torch.Tensor) -> torch.Tensor:
    if counts is None:
        return torch.zeros_like(seq_lens, dtype=torch.int64)
    if not isinstance(counts, torch.Tensor) or counts.dtype not in (torch.int32, torch.uint32, torch.int64):
        raise TypeError(f"{name} must be an int32, uint32 or int64 tensor")
    if (counts.shape, counts.device) != (seq_lens.shape, seq_lens.device):
        raise ValueError(f"{name} must have the shape and device of seq_lens")
    if counts.is_cpu and (counts.long() < 0).any():
        raise ValueError(f"{name} must not be negative")
    return counts.long()
