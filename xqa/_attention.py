"""The calls: attending, appending and scoring."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from xqa._caches import Array, KVBlockArray, KVCache, KVLinearBuffer, Rope, flattened, is_array, require_array
from xqa._dispatch.call import Call
from xqa._dispatch.execute import route
from xqa._options import KEYWORDS, AttentionOptions, Impl, LogitOptions, shows
from xqa._torch import ops


@shows(AttentionOptions)
def decode_attention(
    q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, **options: Unpack[AttentionOptions]
) -> Any:
    """Attention of each request's newest tokens over its cache.

    Args:
        q: `[batch, heads, dim]`, `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        kv: The cache.
        seq_lens: `[batch]`, tokens per request, including this call's.
        options: See `AttentionOptions`.

    Returns:
        `out`, shaped like `q` with the values' dim; or `(out, lse)`.
    """
    return_lse = bool(options.pop("return_lse", False) or options.get("flash_lse"))
    call = route(call_of(q, kv, seq_lens, options), ops.run, return_lse)
    return (call["out"], call["lse"]) if return_lse else call["out"]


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
    check: bool = False,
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
        check: On a GPU, synchronise and raise for a token with no valid place, before anything is written.
        impl: The implementation. "auto" takes the first that can serve.
    """
    call = {"k": require_array("k", k), "v": v, "seq_lens": seq_lens, "slots": slots, "check": check, "impl": impl}
    if cu_seqlens_q is not None or rope is not None or rope_positions is not None:
        call.update(cu_seqlens_q=cu_seqlens_q, rope=rope, rope_positions=rope_positions)
    route(flattened(call, kv), ops.run)


@shows(LogitOptions)
def index_scores(
    q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, head_weights: Array, **options: Unpack[LogitOptions]
) -> Array:
    """A sparse model's indexer: for each cached token, `head_weights` x ReLU(logit), summed over a KV head's queries.

    Args:
        q, kv, seq_lens, options: As for `decode_attention`. Values are read only for `qv`.
        head_weights: `q.shape[:-1]`.

    Returns:
        float32 `[*q.shape[:-2], kv_heads, slots]`, with -inf where the query does not see the token. `slots` is how
        many tokens one request can hold.
    """
    call = call_of(q, kv, seq_lens, options, "index_scores")
    call.update(head_weights=require_array("head_weights", head_weights), scores=None)
    return route(call, ops.run)["scores"]


@shows(LogitOptions)
def attention_scores(
    q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, lse: Array, **options: Unpack[LogitOptions]
) -> Array:
    """The weight that attention gave each cached token, exp(logit - `lse`), summed over a KV head's queries.

    Args:
        q, kv, seq_lens, options: As for `decode_attention`. Values are read only for `qv`.
        lse: What `decode_attention` returned for them.

    Returns:
        float32 `[*q.shape[:-2], kv_heads, slots]`, with 0 where the query does not see the token.
    """
    call = call_of(q, kv, seq_lens, options, "attention_scores")
    call.update(lse=require_array("lse", lse), scores=None)
    return route(call, ops.run)["scores"]


def call_of(q: Array, kv: KVCache, seq_lens: Array, options: Any, caller: str = "decode_attention") -> Call:
    """The arguments as the core's fields. They are added to `options` itself."""
    for name in options:
        if name not in KEYWORDS[caller]:
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}")
    options["q"], options["seq_lens"] = q if type(q) is Tensor else require_array("q", q), seq_lens
    if "out_scale" in options and is_array(options["out_scale"]):
        options["out_scales"] = options.pop("out_scale")
    return flattened(options, kv)
