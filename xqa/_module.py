"""One layer's decode attention as a torch module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xqa._api import Impl, decode_attention
from xqa._caches import Array, KVBlockArray, KVLinearBuffer, Rope
from xqa._call import require_known_impl
from xqa._dlpack import to_torch

_DEFAULTS = {"scale": None, "window": None, "sink_tokens": 0, "softcap": None, "batch_invariant": False, "impl": "auto"}
_FIXED = (*_DEFAULTS, "sinks", "alibi_slopes", "rope")


class DecodeAttention(torch.nn.Module):
    """Holds the options of `decode_attention` that are fixed for a layer; `forward` takes the rest.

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
    ) -> None:
        super().__init__()
        require_known_impl(impl)
        if rope is not None and not isinstance(rope, Rope):
            raise TypeError(f"rope must be a Rope, not {type(rope).__name__}")
        self.scale = scale
        self.window = window
        self.sink_tokens = sink_tokens
        self.softcap = softcap
        self.batch_invariant = batch_invariant
        self.impl = impl
        self.rope_interleaved = rope is not None and rope.interleaved
        self._hold("sinks", sinks, persistent=True)
        self._hold("alibi_slopes", alibi_slopes)
        self._hold("rope_cos", rope and rope.cos)
        self._hold("rope_sin", rope and rope.sin)

    def _hold(self, name: str, array: Array | None, *, persistent: bool = False) -> None:
        if isinstance(array, torch.nn.Parameter):
            self.register_parameter(name, array)
        else:
            self.register_buffer(name, to_torch(name, array), persistent=persistent)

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
            if name in _FIXED:
                raise TypeError(f"{name} is fixed when a DecodeAttention is made, so a call cannot take it")
        cos = self.rope_cos
        return decode_attention(
            q,
            kv,
            seq_lens,
            rope=None if cos is None else Rope(cos, self.rope_sin, interleaved=self.rope_interleaved),
            scale=self.scale,
            window=self.window,
            sink_tokens=self.sink_tokens,
            softcap=self.softcap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant,
            impl=self.impl,
            **options,
        )

    def extra_repr(self) -> str:
        given = {name: getattr(self, name) for name, default in _DEFAULTS.items() if getattr(self, name) != default}
        return ", ".join(f"{name}={value!r}" for name, value in given.items())
