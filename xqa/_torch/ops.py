"""The torch ops, `torch.ops.xqa.*`. An op may not return what it mutates, so each set of writes is an op of its own."""

import sys
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xqa._dispatch.call import CACHE_FIELDS, DEFAULTS, FIELDS, Call, channels_of
from xqa._dispatch.execute import executor
from xqa._torch.inductor import ONLY_A_WIDTH, from_bytes
from xqa._torch.private import below_autograd, empty_strided_on_cpu, is_in_forward_mode

_READ = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, str layout"
_WRITE = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor? v, Tensor? seq_lens, str layout"
_OUTPUTS = "Tensor(c!) out, Tensor(d!)? lse"
_WRITTEN_SCALES = {"k_token_scales": "Tensor(e!)?", "v_token_scales": "Tensor(f!)?"}
_KEYS_OF = {"v_cache": "k_cache", "v_token_scales": "k_token_scales", "v": "k"}

# The fields that only some ops take. Each op takes all of the others.
_ROPE = {"rope_cos", "rope_sin", "rope_interleaved"}
_OF_ATTENTION = {"rope_positions", "sinks", "out_scale", "out_scales", "flash_lse"}
_LEADING = {"q", "k_cache", "v_cache", "k", "v", "seq_lens", "layout", "out", "lse", "scores", "head_weights"}
_ATTEND = set(FIELDS) - _LEADING - _ROPE - {"slots"}
_APPEND = _ROPE | {"rope_positions", "block_table", "cache_indirection", "cyclic_from", "cu_seqlens_q", "slots"}
_APPEND |= {"check", "impl"} | {f"{side}_{name}" for side in "kv" for name in ("scale", "scales", "token_scales")}

Returns = Literal["nothing", "attention", "scores"]
_RETURNS = {"nothing": ") -> ()", "attention": ", bool return_lse=False) -> (Tensor, Tensor)", "scores": ") -> Tensor"}

_library = torch.library.Library("xqa", "DEF")


def _floats(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def _lse_of(call: Call) -> Tensor:
    tokens, heads = call["q"].shape[:-2], call["q"].shape[-2:-1]
    return _floats(call["q"], *((*tokens[:-1], *heads, *tokens[-1:]) if call.get("flash_lse") else (*tokens, *heads)))


class _Op:
    """Defines one op, whose arguments are named after the fields of a Call."""

    def __init__(self, name: str, leading: str, options: set[str], returns: Returns) -> None:
        types = {field: kind for field, (kind, _) in FIELDS.items()} | (_WRITTEN_SCALES if _WRITE in leading else {})
        declared = [*leading.split(", "), *(f"{types[x]} {x}={DEFAULTS[x]!r}" for x in FIELDS if x in options)]
        self.returns = returns
        self.fields = tuple(sys.intern(argument.split()[1].partition("=")[0]) for argument in declared)
        self.written = tuple(field for field, argument in zip(self.fields, declared, strict=True) if "!)" in argument)
        schema = f"{name}({', '.join(declared)}, *, str? cache_dtypes=None{_RETURNS[returns]}"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.xqa, name).default
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._run_under_autograd, "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=_library)

    def __call__(self, call: Call, **options: bool) -> Any:
        given = {field: call.get(field, DEFAULTS[field]) for field in self.fields}
        if self.written and torch.compiler.is_compiling():
            written = [field for field in self.written if given[field] is not None]
            torch.ops.xqa._require_plain_views([given[field] for field in written])
            for values, keys in _KEYS_OF.items() if "k" in given else ():
                if isinstance(given[values], Tensor) and isinstance(given[keys], Tensor):
                    given[values] = torch.ops.xqa._unless_inside(given[values], given[keys])
            given.update({field: torch.ops.xqa._keep_offset(given[field]) for field in written})
        return self.overload(*given.values(), cache_dtypes=call.get("cache_dtypes"), **options)

    def _parse(self, arguments: tuple[Any, ...], cache_dtypes: str | None = None) -> Call:
        call = dict(zip(self.fields, arguments))  # noqa: B905  (the dispatcher drops trailing defaults)
        if self.returns == "scores":
            call["scores"] = None
        for values, keys in _KEYS_OF.items() if "k" in call else ():
            if type(width := call.get(values)) is Tensor and width.shape[:-1] == ONLY_A_WIDTH:  # a trace needs no more
                call[values] = call[keys][..., : width.shape[-1]]
        if cache_dtypes is not None:  # a graph has passed the cache's bytes
            named = zip(CACHE_FIELDS, cache_dtypes.split(","), strict=True)
            call |= {name: from_bytes(call[name], dtype) for name, dtype in named if dtype}
        return call

    def _results(self, call: Call) -> Any:
        if self.returns != "attention":
            return call.get("scores")
        out = call["out"]
        if "lse" not in call and type(out) is Tensor and out.is_cpu:
            return out, empty_strided_on_cpu((0,), (1,), torch.float32)
        return out, call["lse"] if "lse" in call else _floats(out, 0)

    def _fake(self, *arguments: Any, cache_dtypes: str | None = None, return_lse: bool = False) -> Any:
        call = self._parse(arguments, cache_dtypes)
        # One meta tensor among real ones also leads here, and would pass for a call that ran.
        for name, value in call.items():
            if isinstance(value, Tensor) and value.device != call["k_cache"].device:
                raise ValueError(f"{name} is on device {value.device}, but kv.k is on {call['k_cache'].device}")
        q: Any = call.get("q")
        keys, values, table = call["k_cache"], call["v_cache"], call.get("block_table")
        if self.returns == "scores":
            heads, slots = keys.shape[1:3] if call["layout"] == "HND" else keys.shape[2:0:-1]
            call["scores"] = _floats(q, *q.shape[:-2], heads, slots * (1 if table is None else table.shape[1]))
        elif self.returns == "attention":  # odd ranks get a tensor too, so that it is the core that names the fault
            call["out"] = q.new_empty((*q.shape[:-1], channels_of(values)) if q.dim() and values.dim() else q.shape)
        if return_lse or call.get("flash_lse"):
            call["lse"] = _lse_of(call)
        return self._results(call)

    def _run(self, *arguments: Any, cache_dtypes: str | None = None, return_lse: bool = False) -> Any:
        call = self._parse(arguments, cache_dtypes)
        executor.run(call, return_lse)
        return self._results(call)

    def _run_under_autograd(self, *arguments: Any, **options: Any) -> Any:
        call = self._parse(arguments)
        if "cache_dtypes" not in options and executor.run_if_unobserved(call, options.get("return_lse", False)):
            return self._results(call)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if is_in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise RuntimeError("xqa has no forward-mode derivative: it is for inference")
        if torch.is_grad_enabled() and "q" in call and any(x.requires_grad for x in tensors):
            if self.returns == "nothing":
                raise RuntimeError("xqa has no backward pass, so `out` does not go with inputs that require grad")
            return _InferenceOnly.apply(self.overload, options, *arguments)
        with below_autograd():
            results = self.overload(*arguments, **options)
        executor.mark_written(call, call.get("out"))
        return results


# Backward raises from inside an op, so that torch.compile can trace it and only running it fails.
_library.define("_refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")


def _refuse_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("xqa has no backward pass: it is for inference")


_library.impl("_refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "xqa::_refuse_backward", lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_library
)


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, options: dict[str, Any], *arguments: Any) -> Any:
        ctx.inputs = [(x.shape, x.dtype) if getattr(x, "requires_grad", False) else None for x in arguments]
        return op(*arguments, **options)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *(like and torch.ops.xqa._refuse_backward(gradients[0], *like) for like in ctx.inputs)


_decode = _Op("decode_attention", _READ, _ATTEND, "attention")
_decode_out = _Op("decode_attention_out", f"{_READ}, {_OUTPUTS}", _ATTEND, "nothing")
_append_decode = _Op("append_and_decode", f"Tensor q, {_WRITE}", _ATTEND | _ROPE, "attention")
_append_decode_out = _Op("append_and_decode_out", f"Tensor q, {_WRITE}, {_OUTPUTS}", _ATTEND | _ROPE, "nothing")
_append = _Op("append_kv", _WRITE, _APPEND, "nothing")
_index_scores = _Op("index_scores", f"{_READ}, Tensor head_weights", _ATTEND - _OF_ATTENTION, "scores")
_attention_scores = _Op("attention_scores", f"{_READ}, Tensor lse", _ATTEND - _OF_ATTENTION, "scores")


def run(call: Call, return_lse: bool) -> Call:
    """Makes the call through the op that its fields ask for, and gives the results by name."""
    if "q" not in call:
        _append(call)
        return {}
    if "scores" in call:
        return {"scores": (_index_scores if "head_weights" in call else _attention_scores)(call)}
    appends = call.get("k") is not None
    if not appends and (call.get("v") is not None or call.get("rope_cos") is not None):
        raise ValueError("k is required with v and with rope")
    if call.get("out") is None:
        out, lse = (_append_decode if appends else _decode)(call, return_lse=return_lse)
    else:
        out, lse = call["out"], _lse_of(call) if return_lse else None
        (_append_decode_out if appends else _decode_out)({**call, "lse": lse})
    return {"out": out, "lse": lse} if return_lse else {"out": out}
