"""The keywords of the attention calls, each declared once. Their defaults are the core's."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar

from xqa._caches import Array, Rope
from xqa._dispatch.call import DEFAULTS

Impl = Literal["auto", "precompiled", "jit", "cpu", "torch"]
Function = TypeVar("Function", bound=Callable[..., Any])


class LogitOptions(TypedDict, total=False):
    """The form of the queries, what shapes or hides a logit, and which code runs."""

    qv: Array | None  # in the form of `q`, with the values' dim: a logit becomes q.k + qv.v
    cu_seqlens_q: Array | None  # [batch + 1], where each request's tokens begin in a packed `q`
    max_q_len: int | None  # a bound on any one request's tokens in a packed `q`

    causal: bool  # if False, a query sees later tokens too, and queries may outnumber tokens
    lookahead: int | None  # with causal=False, how many later positions a query sees
    mask: Array | None  # in the form of `q`, with the request's tokens for channels: bool, or a bias
    draft_mask: Array | None  # bool [batch, q_len, q_len], which of this call's tokens each one sees
    seq_starts: Array | None  # [batch]; tokens before this one are left padding
    window: int | None  # how many positions a query sees, itself included
    sink_tokens: int  # how many tokens at the start stay visible behind the window
    chunk: int | None  # a query sees only its own run of so many positions, counted from `seq_starts`
    token_indices: Array | None  # [*q.shape[:-2], n] or [*q.shape[:-2], kv_heads, n], the only tokens to read
    shared_prefix: int  # every request's first so many tokens are those of request 0

    scale: float | None  # of the logits; by default 1 / sqrt(dim), where dim includes that of `qv`
    softcap: float | None  # a logit becomes softcap * tanh(logit / softcap)
    alibi_slopes: Array | None  # [heads] or [batch, heads], taken from a logit for each position of distance

    batch_invariant: bool  # a request's bits do not depend on the rest of the batch
    check: bool  # on a GPU, synchronise and raise for lengths and indices that would give NaN
    impl: Impl  # "auto" takes the first implementation that can serve
    kernel_type: Literal["ampere", "hopper"] | None  # of the CUDA kernels; by default the best for the device


class AttentionOptions(LogitOptions, total=False):
    """Those, the new tokens, and the results."""

    k: Array | None  # new keys and values in the form of `q`, to append first
    v: Array | None
    rope: Rope | None  # rotates `q` and `k` first; the caller's tensors stay unchanged
    rope_positions: Array | None  # q.shape[:-2], each new token's row of the RoPE tables

    sinks: Array | None  # [heads], a learned logit that joins the softmax denominator
    out: Array | None  # where to write the result; it may be float32 or float8_e4m3fn
    out_scale: float | Array  # `out` holds the result over this
    return_lse: bool  # also return the float32 natural log of the softmax denominator
    flash_lse: bool  # return it as FlashAttention 2 does: heads before tokens, and +inf for a query that sees nothing


def defaults_of(options: type) -> dict[str, Any]:
    return {name: (DEFAULTS | {"rope": None, "return_lse": False})[name] for name in options.__annotations__}


def shows(options: type) -> Callable[[Function], Function]:
    """Lists `**options` in a function's signature. Declaring each would cost every call for those that it omits."""

    def decorate(function: Function) -> Function:
        signature, kinds = inspect.signature(function), options.__annotations__
        *leading, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kinds[name])
            for name, default in defaults_of(options).items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=leading + keywords)
        return function

    return decorate


ATTENTION_DEFAULTS = defaults_of(AttentionOptions)
KEYWORDS = dict.fromkeys(("index_scores", "attention_scores"), defaults_of(LogitOptions))  # by function
KEYWORDS |= dict.fromkeys(("decode_attention", "explain"), ATTENTION_DEFAULTS)
