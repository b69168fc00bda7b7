"""The torch ops, `torch.ops.xqa.*`. An op may not return what it mutates, so each set of writes is an op of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xqa._call import Call, empty_lse, empty_out
from xqa._compile import writable
from xqa._execute import can_skip_dispatcher, execute, mark_written

_CACHE_OPTIONS = (
    "Tensor? block_table=None, Tensor? cache_indirection=None, SymInt? cyclic_from=None, "
    "float k_scale=1.0, float v_scale=1.0, Tensor? k_scales=None, Tensor? v_scales=None, Tensor? cu_seqlens_q=None"
)
_ATTENTION_OPTIONS = (
    "SymInt? max_q_len=None, Tensor? draft_mask=None, Tensor? seq_starts=None, float? scale=None, "
    "SymInt? window=None, SymInt sink_tokens=0, float? softcap=None, Tensor? sinks=None, Tensor? alibi_slopes=None, "
    "bool batch_invariant=False, bool check=False"
)
_ROPE_OPTIONS = "Tensor? rope_cos=None, Tensor? rope_sin=None, bool rope_interleaved=False"
_READ = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, str layout"
_WRITE = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor? v, Tensor? seq_lens, str layout"
_OUTPUTS = "Tensor(c!) out, Tensor(d!)? lse"

_library = torch.library.Library("xqa", "DEF")


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


class _Op:
    """Defines one op, whose arguments are named after the fields of a Call. A functional one returns (out, lse)."""

    def __init__(self, name: str, *groups: str, functional: bool = False) -> None:
        arguments = ", ".join([*groups, 'str impl="auto"'])
        self.functional = functional
        self.fields = tuple(argument.split()[1].partition("=")[0] for argument in arguments.split(", "))
        self.written = tuple(index for index, argument in enumerate(arguments.split(", ")) if "!) " in argument)
        returns = ", *, bool return_lse=False) -> (Tensor, Tensor)" if functional else ") -> ()"
        _library.define(f"{name}({arguments}{returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.xqa, name).default
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._run_under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self.overload, self._fake, lib=_library)

    def __call__(self, call: Call, **options: bool) -> Any:
        arguments = [getattr(call, field) for field in self.fields]
        for index in self.written:
            arguments[index] = writable(arguments[index])
        return self.overload(*arguments, **options)

    def _parse(self, arguments: tuple[Any, ...]) -> Call:
        return Call(**dict(zip(self.fields, arguments, strict=False)))  # the dispatcher drops trailing defaults

    def _fake(self, *arguments: Any, return_lse: bool = False) -> tuple[Tensor, Tensor] | None:
        call = self._parse(arguments)
        # One meta tensor among real ones also leads here, and would pass for a call that ran.
        for name, value in zip(call._fields, call, strict=True):
            if isinstance(value, Tensor) and value.device != call.k_cache.device:
                raise ValueError(f"{name} is on device {value.device}, but kv.k is on {call.k_cache.device}")
        return self._allocate(call, return_lse) if self.functional else None

    @staticmethod
    def _allocate(call: Call, return_lse: bool) -> tuple[Tensor, Tensor]:
        assert call.q is not None
        lse = empty_lse(call.q) if return_lse else call.q.new_empty(0, dtype=torch.float32)
        return empty_out(call.q, call.v_cache), lse

    def _run(self, *arguments: Any, return_lse: bool = False) -> tuple[Tensor, Tensor] | None:
        return self._execute(self._parse(arguments), return_lse)

    def _execute(self, call: Call, return_lse: bool = False) -> tuple[Tensor, Tensor] | None:
        if not self.functional:
            execute(call)
            return None
        out, lse = self._allocate(call, return_lse)
        execute(call.with_outputs(out, lse if return_lse else None))
        return out, lse

    def _run_under_autograd(self, keys: Any, *arguments: Any, **options: bool) -> Any:
        call = self._parse(arguments)
        if can_skip_dispatcher(call):
            results = self._execute(call, **options)
        elif forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise RuntimeError("xqa has no forward-mode derivative: it is for inference")
        elif torch.is_grad_enabled() and call.q is not None and any(map(_requires_grad, arguments)):
            if not self.functional:
                raise RuntimeError("xqa has no backward pass, so `out` does not go with inputs that require grad")
            return _InferenceOnly.apply(self.overload, options, *arguments)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                results = self.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **options)
        mark_written(call)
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
    def forward(ctx: Any, op: Any, options: dict[str, bool], *arguments: Any) -> Any:
        ctx.inputs = [(x.shape, x.dtype) if _requires_grad(x) else None for x in arguments]
        return op(*arguments, **options)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *(like and torch.ops.xqa._refuse_backward(gradients[0], *like) for like in ctx.inputs)


_ATTEND = (_CACHE_OPTIONS, _ATTENTION_OPTIONS)
_decode = _Op("decode_attention", _READ, *_ATTEND, functional=True)
_decode_out = _Op("decode_attention_out", _READ, _OUTPUTS, *_ATTEND)
_append_decode = _Op("append_and_decode", "Tensor q", _WRITE, *_ATTEND, _ROPE_OPTIONS, functional=True)
_append_decode_out = _Op("append_and_decode_out", "Tensor q", _WRITE, _OUTPUTS, *_ATTEND, _ROPE_OPTIONS)
append = _Op("append_kv", _WRITE, _CACHE_OPTIONS, "Tensor? slots=None", _ROPE_OPTIONS)


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    assert call.q is not None
    if call.k is None and (call.v is not None or call.rope_cos is not None):
        raise ValueError("k is required with v and with rope")
    if call.out is None:
        return (_decode if call.k is None else _append_decode)(call, return_lse=return_lse)
    lse = empty_lse(call.q) if return_lse else None
    fields: list[Any] = [*call]  # an older Dynamo cannot trace `_replace`
    fields[-1] = lse
    (_decode_out if call.k is None else _append_decode_out)(Call(*fields))
    return call.out, lse
