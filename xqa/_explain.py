"""Which implementation and kernel a call would run, and why not the others."""

from dataclasses import dataclass
from typing import Any

from xqa import _C, _dlpack
from xqa._api import call_of
from xqa._caches import Array, KVBlockArray, KVLinearBuffer, require_array
from xqa._call import IMPLS, Call, empty_out, require_known_impl
from xqa._execute import has_kernels, implementation, no_kernels_reason, reader


@dataclass(frozen=True)
class Explanation:
    """`impl` and `kernel` are None if the implementation asked for cannot serve.

    `reasons` says why each other implementation does not run, and `note` why another kernel was passed over.
    """

    impl: str | None
    kernel: str | None
    reasons: dict[str, str]
    note: str = ""

    def __str__(self) -> str:
        chosen = f"{self.impl}: runs {self.kernel}" if self.impl else "nothing can run this call"
        note = f" ({self.note})" if self.note else ""
        return "\n".join([chosen + note, *(f"  not {impl}: {reason}" for impl, reason in self.reasons.items())])


def explain(q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, **options: Any) -> Explanation:
    """Takes the arguments of `decode_attention`. Compiles, launches and writes nothing, and reads no tensor."""
    call = _call_of(q, kv, seq_lens, options)
    native = reader.read(call)
    native.check_arguments()

    chosen, kernel, note, reasons = None, None, "", {}
    for impl in IMPLS[1:]:
        if call["impl"] not in ("auto", impl):
            reasons[impl] = f"impl={call['impl']!r} was asked for"
        elif chosen is not None:
            reasons[impl] = f"{chosen} comes first"
        else:
            its_kernel, reason = _judge(impl, call, native)
            if its_kernel is None:
                reasons[impl] = reason
            else:
                chosen, kernel, note = impl, its_kernel, reason
    return Explanation(chosen, kernel, reasons, note)


def _call_of(q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, options: dict[str, Any]) -> Call:
    options.pop("return_lse", None)  # no kernel depends on it
    call = _dlpack.call_to_torch({"impl": "auto"} | call_of(require_array("q", q), kv, seq_lens, options))
    require_known_impl(call["impl"])
    return call if call.get("out") is not None else call | {"out": empty_out(call["q"], call["v_cache"])}


def _judge(impl: str, call: Call, native: _C.NativeCall) -> tuple[str | None, str]:
    """The kernel and a note, or None and the reason."""
    cache = call["k_cache"]
    if impl == "torch":
        return "plain PyTorch", ""
    if not has_kernels(cache):
        return None, no_kernels_reason(cache)
    if call["impl"] == "auto" and cache.is_cpu and impl != "cpu":
        return None, "the tensors are on the CPU"
    verdict = implementation(cache.get_device(), impl).should_use(native)
    return verdict.kernel if verdict.usable else None, verdict.reason
