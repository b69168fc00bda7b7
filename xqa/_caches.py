"""The two KV caches and the rotary tables: thin views over the caller's tensors, which are never copied."""

from typing import Any, Literal

import torch

from xqa._dispatch.call import CACHE_FIELDS, Call, channels_of
from xqa._torch.inductor import UNPOOLED, find_pools, from_bytes

Array = Any  # a torch.Tensor, or any array with `__dlpack__`
Layout = Literal["HND", "NHD"]


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(value, "__dlpack__")


def require_array(name: str, value: Any) -> Array:
    if not is_array(value):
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

    def __init__(
        self,
        k: Array,
        v: Array,
        layout: Layout,
        scales: tuple[float | Array, float | Array],
        token_scales: tuple[Array | None, Array | None],
        single_use: bool,
    ) -> None:
        if layout not in ("HND", "NHD"):
            raise ValueError(f"layout must be 'HND' or 'NHD', not {layout!r}")
        self._k = require_array("k", k)
        self._v = require_array("v", v)
        self.layout = layout
        self.k_scale, self.v_scale = scales
        self._k_token_scales, self._v_token_scales = token_scales
        self._find_pools(single_use)

    def _find_pools(self, single_use: bool = False) -> None:
        self._arrays = self._k, self._v, self._k_token_scales, self._v_token_scales
        self._pooled = UNPOOLED if single_use else find_pools(self._arrays)

    def __getstate__(self) -> dict[str, Any]:
        """pickle would make the pools separate copies, which a compiled call would then write in place of K and V."""
        return {name: value for name, value in vars(self).items() if name not in ("_arrays", "_pooled")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find_pools()

    def _array(self, index: int) -> Array:
        view, dtypes = self._pooled.views[index], self._pooled.dtypes
        if not torch.compiler.is_compiling() or view is None:
            return self._arrays[index]
        return view.view() if dtypes is None else from_bytes(view.view(), dtypes.split(",")[index])

    @property
    def value_dim(self) -> int:
        """The channels of a value, and so of a result, however many a byte holds."""
        return channels_of(self.v)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(k={_summary(self.k)}, v={_summary(self.v)}, layout={self.layout!r})"

    def _fields(self) -> Call:
        if torch.compiler.is_compiling():
            fields: Call = {"layout": self.layout, "cache_dtypes": self._pooled.dtypes}
            for index, view in enumerate(self._pooled.views):
                fields[CACHE_FIELDS[index]] = self._arrays[index] if view is None else view.view()
        else:
            fields = {"k_cache": self._k, "v_cache": self._v, "layout": self.layout}
            if self._k_token_scales is not None or self._v_token_scales is not None:
                fields["k_token_scales"], fields["v_token_scales"] = self._k_token_scales, self._v_token_scales
        fields["k_scale" if type(self.k_scale) is float or not is_array(self.k_scale) else "k_scales"] = self.k_scale
        fields["v_scale" if type(self.v_scale) is float or not is_array(self.v_scale) else "v_scales"] = self.v_scale
        self._add_addressing(fields)
        return fields

    def _add_addressing(self, fields: Call) -> None:
        raise NotImplementedError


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
        super().__init__(k, v, layout, (k_scale, v_scale), (k_token_scales, v_token_scales), single_use)
        self.cyclic_from = cyclic_from
        self.cache_indirection = cache_indirection

    def _add_addressing(self, fields: Call) -> None:
        fields["cache_indirection"], fields["cyclic_from"] = self.cache_indirection, self.cyclic_from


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
        super().__init__(k, v, layout, (k_scale, v_scale), (k_token_scales, v_token_scales), single_use)
        self.block_table = require_array("block_table", block_table)

    def _add_addressing(self, fields: Call) -> None:
        if self.block_table is None:  # it would pass for a linear buffer
            require_array("block_table", None)
        fields["block_table"] = self.block_table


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


def fields_of(kv: KVCache, rope: Rope | None) -> Call:
    """The fields of a call that come from these two objects."""
    if not isinstance(kv, KVCache):
        raise TypeError(f"kv must be a KVLinearBuffer or a KVBlockArray, not {type(kv).__name__}")
    if rope is None:
        return kv._fields()
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, not {type(rope).__name__}")
    return {**kv._fields(), "rope_cos": rope.cos, "rope_sin": rope.sin, "rope_interleaved": rope.interleaved}
