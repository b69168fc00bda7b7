"""One layer's decode attention as a torch module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xqa._attention import decode_attention
from xqa._caches import Array, KVBlockArray, KVLinearBuffer, Rope, require_array
from xqa._dispatch.call import FIELDS, require_known_impl
from xqa._dispatch.dlpack import to_torch
from xqa._dispatch.execute import reader
from xqa._options import ATTENTION_DEFAULTS, Impl


class DecodeAttention(torch.nn.Module):
    """Holds the options of `decode_attention` that are fixed for a layer; `forward` takes the rest.

    Any other option that is not a tensor may be fixed too.
    Its tensors follow the module's device. `sinks` is learned, so it alone follows the dtype and is saved.
    """

    def __init__(
        self,
        *,
        scale: float | None = None,
        window: int | None = None,
        sink_tokens: int = 0,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        rope: Rope | None = None,
        batch_invariant: bool = False,
        impl: Impl = "auto",
        **others: Any,
    ) -> None:
        super().__init__()
        if rope is not None and not isinstance(rope, Rope):
            raise TypeError(f"rope must be a Rope, not {type(rope).__name__}")
        scalars = {"scale": scale, "window": window, "sink_tokens": sink_tokens, "softcap": softcap, **others}
        scalars |= {"batch_invariant": batch_invariant, "impl": impl}
        for name, value in scalars.items():
            if name not in ATTENTION_DEFAULTS or FIELDS.get(name, ("bool",))[0] == "Tensor?":
                raise TypeError(f"a DecodeAttention cannot fix {name}")
            setattr(self, name, value)
        require_known_impl(impl)
        reader.check_types({name: value for name, value in scalars.items() if name in FIELDS})
        self._scalars = tuple(scalars)
        self.rope_interleaved = rope is not None and rope.interleaved
        self._hold("sinks", sinks, persistent=True)
        self._hold("alibi_slopes", alibi_slopes)
        self._hold("rope_cos", rope and rope.cos)
        self._hold("rope_sin", rope and rope.sin)

    def _hold(self, name: str, array: Array | None, *, persistent: bool = False) -> None:
        if isinstance(array, torch.nn.Parameter):
            self.register_parameter(name, array)
        else:
            tensor = None if array is None else to_torch(name, require_array(name, array))
            self.register_buffer(name, tensor, persistent=persistent)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DecodeAttention":
        """`model.bfloat16()` would round the tables and slopes, and a long context magnifies that."""
        before = {name: self._buffers.get(name) for name in ("alibi_slopes", "rope_cos", "rope_sin")}
        super()._apply(fn, recurse)
        for name, old in before.items():
            if old is not None and (new := getattr(self, name)).dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self

    def forward(self, q: Array, kv: KVLinearBuffer | KVBlockArray, seq_lens: Array, **options: Any) -> Any:
        for name in options:
            if name in self._scalars or name in ("sinks", "alibi_slopes", "rope"):
                raise TypeError(f"{name} is fixed when a DecodeAttention is made, so a call cannot take it")
        for name in self._scalars:
            if (value := getattr(self, name)) is not None:
                options[name] = value
        buffers = self._buffers  # `getattr` would take a microsecond to find each None
        for name in "sinks", "alibi_slopes":
            if name not in buffers or buffers[name] is not None:
                options[name] = getattr(self, name)
        if "rope_cos" not in buffers or buffers["rope_cos"] is not None:
            options["rope"] = Rope(self.rope_cos, self.rope_sin, interleaved=self.rope_interleaved)
        return decode_attention(q, kv, seq_lens, **options)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={x!r}" for name in self._scalars if (x := getattr(self, name)) != ATTENTION_DEFAULTS[name]
        )
