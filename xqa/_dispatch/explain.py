"""Which implementation and kernel a call would run, and why not the others."""

from dataclasses import dataclass
from typing import Any

from xqa import _C
from xqa._attention import call_of
from xqa._caches import Array, KVBlockArray, KVLinearBuffer, require_array
from xqa._dispatch import dlpack
from xqa._dispatch.call import IMPLS, Call, require_known_impl
from xqa._dispatch.execute import executor, obstacle_to_torch, reader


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
    """Takes the arguments of `decode_attention`, or of scores. Compiles, launches, writes and reads nothing."""
    options.pop("return_lse", None)  # no kernel depends on it
    scoring = {name: require_array(name, options.pop(name)) for name in ("head_weights", "lse") if name in options}
    call = {"impl": "auto"} | call_of(q, kv, seq_lens, options, "explain")
    if scoring:
        call |= scoring | {"scores": None}
    require_known_impl(call["impl"])
    call = dlpack.call_to_torch(call)
    verdicts = _verdicts(call)
    reader.read(call).check_arguments()  # which no implementation may have come to
    chosen = next((impl for impl, (kernel, _) in verdicts.items() if kernel is not None), None)
    kernel, note = verdicts.pop(chosen) if chosen else (None, "")
    return Explanation(chosen, kernel, {impl: reason for impl, (_, reason) in verdicts.items()}, note)


def _verdicts(call: Call) -> dict[str, tuple[str | None, str]]:
    """For each implementation, its kernel and a note, or None and the reason. The core makes the choice."""
    wanted = call["impl"]
    verdicts: dict[str, tuple[str | None, str]] = dict.fromkeys(IMPLS[1:], (None, f"impl={wanted!r} was asked for"))
    asked = [impl for impl in IMPLS[1:-1] if wanted in ("auto", impl)]
    try:
        verdicts |= executor.explain(call)
    except _C.UnsupportedError as refusal:
        verdicts |= dict.fromkeys(asked, (None, str(refusal)))
    if wanted in ("auto", "torch"):
        served = next((impl for impl in asked if verdicts[impl][0] is not None), None)
        reason = f"{served} comes first" if served else obstacle_to_torch(call)
        verdicts["torch"] = None if reason else "plain PyTorch", reason
    return verdicts
