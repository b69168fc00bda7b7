"""The two calls. Each goes straight to the core when nothing could tell, and else through its torch op."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from xqa._caches import Array, KVBlockArray, KVLinearBuffer, Rope, fields_of, is_array, require_array
from xqa._dispatch import dlpack
from xqa._dispatch.call import Call, require_known_impl
from xqa._dispatch.execute import (
    can_skip_dispatcher,
    check_if_large,
    execute,
    execute_into_new,
    is_slowed_by_default_device,
    mark_written,
    reader,
)
from xqa._torch import ops
from xqa._torch.private import without_torch_function

Impl = Literal["auto", "precompiled", "jit", "cpu", "torch"]
Declaration = TypeVar("Declaration", bound=Callable[..., Any])


def call_of(q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, options: dict[str, Any]) -> Call:
    """Takes the arguments of `decode_attention`, and uses `options` up."""
    for name in options:
        if name not in OPTIONS:
            raise TypeError(f"decode_attention() got an unexpected keyword argument {name!r}")
    call = fields_of(kv, options.pop("rope", None))
    call["q"], call["seq_lens"] = q, seq_lens
    if "out_scale" in options and is_array(options["out_scale"]):
        call["out_scales"] = options.pop("out_scale")
    call.update(options)
    return call


def _takes_options_by_name(declaration: Declaration) -> Declaration:
    """Gives the declaration its body, in which a call costs nothing for the options that it leaves out."""

    @functools.wraps(declaration)
    def body(q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, **options: Any) -> Any:
        return_lse = bool(options.pop("return_lse", False))
        out, lse = _attend(call_of(q, kv, seq_lens, options), return_lse)
        return (out, lse) if return_lse else out

    return cast(Declaration, body)


@_takes_options_by_name
def decode_attention(
    q: Array,
    kv: KVLinearBuffer | KVBlockArray,
    seq_lens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    rope: Rope | None = None,
    rope_positions: Array | None = None,
    qv: Array | None = None,
    cu_seqlens_q: Array | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    lookahead: int | None = None,
    mask: Array | None = None,
    draft_mask: Array | None = None,
    seq_starts: Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    token_indices: Array | None = None,
    shared_prefix: int = 0,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    out: Array | None = None,
    out_scale: float | Array = 1.0,
    return_lse: bool = False,
    batch_invariant: bool = False,
    check: bool = False,
    impl: Impl = "auto",
    kernel_type: Literal["ampere", "hopper"] | None = None,
) -> Any:
    """Attention of each request's newest tokens over its cache.

    Args:
        q: `[batch, heads, dim]`, `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        kv: The cache.
        seq_lens: `[batch]`, tokens per request, including this call's.
        k, v: New keys and values, in the form of `q`, to append first.
        rope: Rotates `q` and `k` first. The caller's tensors stay unchanged.
        rope_positions: `q.shape[:-2]`, each new token's row of the RoPE tables, in place of its position.
        qv: In the form of `q`, with the values' dim. Logits become `q.k + qv.v`.
        cu_seqlens_q: `[batch + 1]`, where each request's tokens begin in a packed `q`.
        max_q_len: A bound on any one request's tokens in a packed `q`.
        causal: If False, every query sees every token, and queries may outnumber tokens.
        lookahead: With `causal=False`, how many later positions a query sees. By default all.
        mask: In the form of `q`, with an entry for each token of the request in place of the channels. Any axis but
            the last may be 1. Bool, where False hides; or a bias (float32, or as `q`), added after the softcap.
        draft_mask: Bool `[batch, q_len, q_len]`, which of this call's tokens each one sees. Default causal.
        seq_starts: `[batch]`; tokens before this one are left padding.
        scale: Of the logits. Default `1 / sqrt(dim)`, where `dim` includes that of `qv`.
        window: How many positions a query sees, itself included.
        sink_tokens: How many tokens at the start stay visible behind the window.
        chunk: A query sees only its own run of so many positions, counted from `seq_starts`.
        token_indices: `[*q.shape[:-2], n]` or `[*q.shape[:-2], kv_heads, n]`, the only tokens that a query reads.
        shared_prefix: Every request's first so many tokens are those of request 0.
        softcap: Logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, a learned logit that joins the softmax denominator.
        alibi_slopes: `[heads]` or `[batch, heads]`, taken from the logits per position of distance.
        out: Where to write the result. It may be float32 or float8_e4m3fn.
        out_scale: `out` holds the result over this: a float, or a float32 tensor of one value.
        return_lse: Also return the float32 natural log of the softmax denominator.
        batch_invariant: Make a request's bits independent of the rest of the batch.
        check: On a GPU, synchronise and raise for out-of-range lengths and block ids, which otherwise give NaN.
        impl: The implementation. "auto" takes the first that can serve.
        kernel_type: Which of the CUDA kernels. By default the best for the device.

    Returns:
        `out`, shaped like `q` with the values' dim; or `(out, lse)`.
    """


# The keywords of `decode_attention`, with their defaults.
OPTIONS = inspect.unwrap(decode_attention).__kwdefaults__


def append_kv(
    kv: KVLinearBuffer | KVBlockArray,
    k: Array,
    v: Array | None,
    seq_lens: Array | None = None,
    *,
    cu_seqlens_q: Array | None = None,
    slots: Array | None = None,
    rope: Rope | None = None,
    rope_positions: Array | None = None,
    impl: Impl = "auto",
) -> None:
    """Writes new keys and values to the cache, divided by its scales and saturated, and chooses any token scales.

    Args:
        kv: The cache.
        k, v: `[batch, kv_heads, dim]`, `[batch, q_len, kv_heads, dim]`, or `[tokens, kv_heads, dim]` with
            `cu_seqlens_q` or `slots`. `v` may be None if `kv.v` views the leading channels of `kv.k`.
        seq_lens: `[batch]`, tokens per request, including these. None with `slots`.
        cu_seqlens_q: `[batch + 1]`, where each request's tokens begin in a packed `k`.
        slots: `block * block_size + offset` for each new token, or -1 to skip it.
        rope: Rotates the keys as they are stored.
        rope_positions: Each new token's row of the RoPE tables, in place of its position. `slots` needs it.
        impl: The implementation. "auto" takes the first that can serve.
    """
    tokens = {"k": k, "v": v, "seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q, "slots": slots, "impl": impl}
    _append({**fields_of(kv, rope), **tokens, "rope_positions": rope_positions})


def _append(call: Call) -> None:
    if isinstance(call["k"], Tensor) and can_skip_dispatcher(call):
        execute(call)
        mark_written(call, None)
    elif torch.compiler.is_compiling():
        ops.append(call)
    elif is_slowed_by_default_device(call):
        with without_torch_function():
            _append(call)
    else:
        with dlpack.on_stream_of(require_array("k", call["k"])):
            ops.append(_for_dispatcher(call))


def _attend(call: Call, return_lse: bool) -> tuple[Array, Array | None]:
    q, out = call["q"], call.get("out")
    if isinstance(q, Tensor) and can_skip_dispatcher(call):
        results = execute_into_new(call, return_lse)
        mark_written(call, out)
        return results
    require_array("q", q)
    require_array("seq_lens", call["seq_lens"])
    if torch.compiler.is_compiling():
        return ops.attend(call, return_lse)
    if is_slowed_by_default_device(call):
        with without_torch_function():
            return _attend(call, return_lse)
    with dlpack.on_stream_of(q):
        call = _for_dispatcher(call)
        if out is not None and return_lse and reader.is_plain(call, False):
            check_if_large(call)  # this lse is allocated before the op runs
        result, lse = ops.attend(call, return_lse)
        return dlpack.like(q, result) if out is None else out, dlpack.like(q, lse) if return_lse else None


def _for_dispatcher(call: Call) -> Call:
    """The dispatcher takes only tensors, and would answer a wrong type with a RuntimeError."""
    require_known_impl(call.get("impl", "auto"))
    call = dlpack.call_to_torch(call)
    reader.check_types(call)
    return call
