"""The torch ops, `torch.ops.xqa.*`. An op may not return what it mutates, so each set of writes is an op of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xqa._dispatch.call import CACHE_FIELDS, DEFAULTS, FIELDS, Call, empty_lse, empty_out
from xqa._dispatch.execute import can_skip_dispatcher, execute, execute_into_new, mark_written
from xqa._torch.inductor import from_bytes
from xqa._torch.private import is_in_forward_mode, run_below_autograd

_READ = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, str layout"
_WRITE = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor? v, Tensor? seq_lens, str layout"
_OUTPUTS = "Tensor(c!) out, Tensor(d!)? lse"
_WRITTEN_SCALES = {"k_token_scales": "Tensor(e!)?", "v_token_scales": "Tensor(f!)?"}

# These options have their places. A field that is not named here comes after them, in the ops that attend.
_CACHE = "block_table cache_indirection cyclic_from k_scale v_scale k_scales v_scales cu_seqlens_q"
_ATTENTION = "max_q_len draft_mask seq_starts scale window sink_tokens softcap sinks alibi_slopes batch_invariant check"
_ROPE = "rope_cos rope_sin rope_interleaved"
_PLACED = f"q k_cache v_cache k v seq_lens layout out lse {_CACHE} {_ATTENTION} {_ROPE} slots impl".split()
_LATER = " ".join(name for name in FIELDS if name not in _PLACED)

Results = tuple[Tensor, Tensor] | None

_library = torch.library.Library("xqa", "DEF")


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _no_lse(call: Call) -> Tensor:
    return call["q"].new_empty(0, dtype=torch.float32)


def _typed(call: Call, cache_dtypes: str | None) -> Call:
    """With the cache's tensors in their own dtypes, where a graph has passed their bytes."""
    if cache_dtypes is None:
        return call
    named = zip(CACHE_FIELDS, cache_dtypes.split(","), strict=True)
    return call | {name: from_bytes(call[name], dtype) for name, dtype in named if dtype}


class _Op:
    """Defines one op, whose arguments are named after the fields of a Call. A functional one returns (out, lse)."""

    def __init__(self, name: str, leading: str, options: str, *, functional: bool = False) -> None:
        types = {name: kind for name, (kind, _) in FIELDS.items()} | (_WRITTEN_SCALES if _WRITE in leading else {})
        declared = [*leading.split(", "), *(f"{types[x]} {x}={DEFAULTS[x]!r}" for x in options.split())]
        arguments = ", ".join(declared)
        self.functional = functional
        self.fields = tuple(argument.split()[1].partition("=")[0] for argument in declared)
        self.written = tuple(index for index, argument in enumerate(declared) if "!)" in argument)
        returns = ", bool return_lse=False) -> (Tensor, Tensor)" if functional else ") -> ()"
        _library.define(f"{name}({arguments}, *, str? cache_dtypes=None{returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.xqa, name).default
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._run_under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self.overload, self._fake, lib=_library)

    def __call__(self, call: Call, **options: bool) -> Any:
        arguments = [call.get(field, DEFAULTS[field]) for field in self.fields]
        written = [index for index in self.written if arguments[index] is not None]
        if written and torch.compiler.is_compiling():
            torch.ops.xqa._require_plain_views([arguments[index] for index in written])
            for index in written:
                arguments[index] = torch.ops.xqa._keep_offset(arguments[index])
        return self.overload(*arguments, cache_dtypes=call.get("cache_dtypes"), **options)

    def _parse(self, arguments: tuple[Any, ...]) -> Call:
        return dict(zip(self.fields, arguments, strict=False))  # the dispatcher drops trailing defaults

    def _fake(self, *arguments: Any, cache_dtypes: str | None = None, return_lse: bool = False) -> Results:
        call = _typed(self._parse(arguments), cache_dtypes)
        # One meta tensor among real ones also leads here, and would pass for a call that ran.
        for name, value in call.items():
            if isinstance(value, Tensor) and value.device != call["k_cache"].device:
                raise ValueError(f"{name} is on device {value.device}, but kv.k is on {call['k_cache'].device}")
        if not self.functional:
            return None
        return empty_out(call["q"], call["v_cache"]), empty_lse(call["q"]) if return_lse else _no_lse(call)

    def _run(self, *arguments: Any, **options: Any) -> Results:
        return self._execute(self._parse(arguments), **options)

    def _execute(self, call: Call, cache_dtypes: str | None = None, return_lse: bool = False) -> Results:
        call = _typed(call, cache_dtypes)
        if not self.functional:
            execute(call)
            return None
        out, lse = execute_into_new(call, return_lse)
        return out, _no_lse(call) if lse is None else lse

    def _run_under_autograd(self, keys: Any, *arguments: Any, **options: Any) -> Any:
        call = self._parse(arguments)
        if can_skip_dispatcher(call):
            results = self._execute(call, **options)
        elif is_in_forward_mode() and any(map(_has_tangent, arguments)):
            raise RuntimeError("xqa has no forward-mode derivative: it is for inference")
        elif torch.is_grad_enabled() and "q" in call and any(map(_requires_grad, arguments)):
            if not self.functional:
                raise RuntimeError("xqa has no backward pass, so `out` does not go with inputs that require grad")
            return _InferenceOnly.apply(self.overload, options, *arguments)
        else:
            results = run_below_autograd(self.overload, keys, *arguments, **options)
        mark_written(call, None if self.functional else call.get("out"))
        return results


# Backward raises from inside an op, so that torch.compile can trace it and only running it fails.
_library.define("_refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")


def _refuse_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("xqa.decode_attention has no backward pass: it is for inference")


_library.impl("_refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "xqa::_refuse_backward", lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_library
)


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, options: dict[str, Any], *arguments: Any) -> Any:
        ctx.inputs = [(x.shape, x.dtype) if _requires_grad(x) else None for x in arguments]
        return op(*arguments, **options)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *(like and torch.ops.xqa._refuse_backward(gradients[0], *like) for like in ctx.inputs)


_ATTEND = f"{_CACHE} {_ATTENTION} impl {_LATER}"
_APPEND_ATTEND = f"{_CACHE} {_ATTENTION} {_ROPE} impl {_LATER}"
_decode = _Op("decode_attention", _READ, _ATTEND, functional=True)
_decode_out = _Op("decode_attention_out", f"{_READ}, {_OUTPUTS}", _ATTEND)
_append_decode = _Op("append_and_decode", f"Tensor q, {_WRITE}", _APPEND_ATTEND, functional=True)
_append_decode_out = _Op("append_and_decode_out", f"Tensor q, {_WRITE}, {_OUTPUTS}", _APPEND_ATTEND)
append = _Op("append_kv", _WRITE, f"{_CACHE} slots {_ROPE} impl k_token_scales v_token_scales rope_positions")


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Any]:
    appends = call.get("k") is not None
    if not appends and (call.get("v") is not None or call.get("rope_cos") is not None):
        raise ValueError("k is required with v and with rope")
    if call.get("out") is None:
        return (_append_decode if appends else _decode)(call, return_lse=return_lse)
    lse = empty_lse(call["q"]) if return_lse else None
    (_append_decode_out if appends else _decode_out)({**call, "lse": lse})
    return call["out"], lse
