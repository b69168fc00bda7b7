"""Keys and values that stay where they are for xqa, and are ordinary tensors to any other reader."""

from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

import xqa
from xqa._torch.private import make_wrapper_subclass, no_torch_function, pytree, writes_first_argument

Part = Literal["k", "v"]
PARTS: tuple[Part, Part] = ("k", "v")


class Place(NamedTuple):
    """Where xqa reads a call's tokens: from slot `first` on, in "HND" tensors named as its caches' arguments."""

    tensors: dict[str, Any]
    table: Tensor | None = None
    first: int = 0
    mean: Tensor | None = None  # what was taken out of the keys

    def kv(self) -> xqa.KVLinearBuffer | xqa.KVBlockArray:
        if self.table is None:
            return xqa.KVLinearBuffer(**self.tensors, layout="HND")
        return xqa.KVBlockArray(**self.tensors, block_table=self.table, layout="HND")


class Source(Protocol):
    def dense(self, part: Part) -> Tensor:
        """The keys or the values, `[batch, heads, tokens, dim]`, as stock transformers would have them."""


class _LazyStates(Tensor):
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if writes_first_argument(func) and isinstance(args[0], cls):
            raise RuntimeError("these states are read-only: edit the cache layer's `keys` and `values` instead")
        args, kwargs = pytree.tree_map_only(cls, lambda states: dense(states).contiguous(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def lazy(source: Source, part: Part, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for `source.dense(part)`. A graph gets the real thing, which its compiler drops if nothing reads it."""
    states: Any
    if torch.compiler.is_compiling():
        states = source.dense(part)[...]  # Dynamo sets attributes only on an op's own result
    else:
        states = make_wrapper_subclass(_LazyStates, shape, dtype=dtype, device=device)
    states.xqa_origin = source, part
    return states


def dense(states: Any) -> Tensor:
    if not isinstance(states, _LazyStates):
        return states
    source, part = vars(states)["xqa_origin"]
    return source.dense(part)


def source_of(key: Tensor, value: Tensor) -> Source | None:
    """Where both still lie, unless the model has replaced either."""
    (source, first), (other, second) = (getattr(states, "xqa_origin", (None, None)) for states in (key, value))
    return source if source is other and (first, second) == PARTS else None


def attend(q: Tensor, key: Tensor, value: Tensor, seq_lens: Tensor | None = None, **options: Any) -> Tensor:
    """`xqa.decode_attention` over what a cache's `update` returned, with tokens counted from the first of `key`."""
    if seq_lens is None:
        seq_lens = torch.full((len(q),), key.shape[2], dtype=torch.int32, device=q.device)
    source: Any = source_of(key, value)
    place = source.place() if hasattr(source, "store") else None
    if place is None or place.first or place.mean is not None:
        place = Place({"k": dense(key), "v": dense(value)})
    return xqa.decode_attention(q, place.kv(), seq_lens, **options)
