"""The two KV caches and the rotary tables: thin views over the caller's tensors, which are never copied."""

from typing import Any, Literal

import torch

from xqa._dispatch.call import CACHE_FIELDS, Call, channels_of
from xqa._torch.inductor import find_pools, from_bytes

Array = Any  # a torch.Tensor, or any array with `__dlpack__`
Layout = Literal["HND", "NHD"]


def is_array(value: Any) -> bool:
    return type(value) is not float and (isinstance(value, torch.Tensor) or hasattr(value, "__dlpack__"))


def require_array(name: str, value: Any) -> Array:
    if type(value) is not torch.Tensor and not is_array(value):
        raise TypeError(f"{name} must be a tensor or a DLPack array, not {type(value).__name__}")
    return value


def _summary(array: Array) -> str:
    return f"{getattr(array, 'dtype', type(array).__name__)}{[*getattr(array, 'shape', ())]}"


class KVCache:
    """What the two caches have in common."""

    k = property(lambda self: self._array(0))
    v = property(lambda self: self._array(1))
    k_token_scales = property(lambda self: self._array(2))
    v_token_scales = property(lambda self: self._array(3))

    def _hold(self, layout: Layout, arrays: tuple[Array, ...], scales: tuple[Any, Any], single_use: bool) -> None:
        """`arrays` are the CACHE_FIELDS."""
        if layout not in ("HND", "NHD"):
            raise ValueError(f"layout must be 'HND' or 'NHD', not {layout!r}")
        if not type(arrays[0]) is type(arrays[1]) is torch.Tensor:
            require_array("k", arrays[0])
            require_array("v", arrays[1])
        self.layout, (self.k_scale, self.v_scale) = layout, scales
        self._k, self._v, self._k_token_scales, self._v_token_scales = arrays
        self._pooled = None if single_use else find_pools(arrays)

    def _arrays(self) -> tuple[Array, ...]:
        return self._k, self._v, self._k_token_scales, self._v_token_scales

    def __getstate__(self) -> dict[str, Any]:
        """pickle would make the pools separate copies, which a compiled call would then write in place of K and V."""
        return vars(self) | {"_pooled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._pooled = find_pools(self._arrays())

    def _array(self, index: int) -> Array:
        pooled = self._pooled
        if pooled is None or (view := pooled.views[index]) is None or not torch.compiler.is_compiling():
            return self._arrays()[index]
        return view.view() if pooled.dtypes is None else from_bytes(view.view(), pooled.dtypes.split(",")[index])

    @property
    def value_dim(self) -> int:
        """The channels of a value, and so of a result, however many a byte holds."""
        return channels_of(self.v)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(k={_summary(self.k)}, v={_summary(self.v)}, layout={self.layout!r})"


class KVLinearBuffer(KVCache):
    """A cache with a row for each request. docs/api.md has the arguments.

    `k` and `v` are `[rows, kv_heads, slots, dim]` for layout "HND", and `[rows, slots, kv_heads, dim]` for "NHD".
    """

    def __init__(
        self,
        k: Array,
        v: Array,
        *,
        layout: Layout,
        k_scale: float | Array = 1.0,
        v_scale: float | Array = 1.0,
        k_token_scales: Array | None = None,
        v_token_scales: Array | None = None,
        cyclic_from: int | None = None,
        cache_indirection: Array | None = None,
        single_use: bool = False,
    ) -> None:
        self._hold(layout, (k, v, k_token_scales, v_token_scales), (k_scale, v_scale), single_use)
        self.cyclic_from = cyclic_from
        self.cache_indirection = cache_indirection


class KVBlockArray(KVCache):
    """As `KVLinearBuffer`, with a row for each block. `block_table` lists each request's blocks in order."""

    def __init__(
        self,
        k: Array,
        v: Array,
        block_table: Array,
        *,
        layout: Layout,
        k_scale: float | Array = 1.0,
        v_scale: float | Array = 1.0,
        k_token_scales: Array | None = None,
        v_token_scales: Array | None = None,
        single_use: bool = False,
    ) -> None:
        self._hold(layout, (k, v, k_token_scales, v_token_scales), (k_scale, v_scale), single_use)
        self.block_table = require_array("block_table", block_table)


class Rope:
    """Rotary embedding of the first `rotated_dim` channels of the new queries and keys.

    Args:
        cos, sin: `[positions, rotated_dim / 2]`.
        interleaved: Pair channels `2i` and `2i + 1`, in place of `i` and `i + rotated_dim / 2`.
    """

    def __init__(self, cos: Array, sin: Array, *, interleaved: bool = False) -> None:
        self.cos = require_array("cos", cos)
        self.sin = require_array("sin", sin)
        self.interleaved = interleaved

    def __repr__(self) -> str:
        return f"Rope(cos={_summary(self.cos)}, sin={_summary(self.sin)}, interleaved={self.interleaved})"


def flattened(call: Call, kv: KVCache) -> Call:
    """Adds the fields of `kv` to `call`, and puts those of any `rope` in its place."""
    if isinstance(kv, KVLinearBuffer):
        if kv.cache_indirection is not None or kv.cyclic_from is not None:
            call["cache_indirection"], call["cyclic_from"] = kv.cache_indirection, kv.cyclic_from
    elif isinstance(kv, KVBlockArray):  # without a table it would pass for a linear buffer
        call["block_table"] = require_array("block_table", None) if kv.block_table is None else kv.block_table
    else:
        raise TypeError(f"kv must be a KVLinearBuffer or a KVBlockArray, not {type(kv).__name__}")

    call["k_cache"], call["v_cache"], call["layout"] = kv._k, kv._v, kv.layout
    if kv._k_token_scales is not None or kv._v_token_scales is not None:
        call["k_token_scales"], call["v_token_scales"] = kv._k_token_scales, kv._v_token_scales
    if type(kv.k_scale) is not float or kv.k_scale != 1.0:
        call["k_scales" if is_array(kv.k_scale) else "k_scale"] = kv.k_scale
    if type(kv.v_scale) is not float or kv.v_scale != 1.0:
        call["v_scales" if is_array(kv.v_scale) else "v_scale"] = kv.v_scale
    if kv._pooled is not None and torch.compiler.is_compiling():
        call.update({CACHE_FIELDS[index]: x.view() for index, x in enumerate(kv._pooled.views) if x is not None})
        call["cache_dtypes"] = kv._pooled.dtypes
    if "rope" in call and (rope := call.pop("rope")) is not None:
        if not isinstance(rope, Rope):
            raise TypeError(f"rope must be a Rope, not {type(rope).__name__}")
        call["rope_cos"], call["rope_sin"], call["rope_interleaved"] = rope.cos, rope.sin, rope.interleaved
    return call
