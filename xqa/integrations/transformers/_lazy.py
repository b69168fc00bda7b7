"""Keys and values that stay where they are for xqa, and are ordinary tensors to any other reader or writer."""

from functools import lru_cache
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import xqa
from xqa._torch.private import (
    current_raw_stream,
    make_wrapper_subclass,
    no_torch_function,
    pytree,
    refuse_if_written,
    written_arguments,
)

Part = Literal["k", "v"]
PARTS: tuple[Part, Part] = ("k", "v")
_NOWHERE = (None, None)


class Source(Protocol):
    """Where lazy states lie. One that can be read in place also has `attend`, and one that outlives them `edit`."""

    def dense(self, part: Part) -> Tensor:
        """The keys or the values, `[batch, heads, tokens, dim]`, as stock transformers would have them."""


class _LazyStates(Tensor):
    """The first op on them makes a real copy. Their views are of this class too, so that no write goes unseen."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    xqa_origin: tuple[Any, Any] = _NOWHERE
    edited_origin: tuple[Any, Any] = _NOWHERE
    copy: Tensor | None = None
    root: "_LazyStates | None" = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        real_args, real_kwargs = pytree.tree_map_only(cls, dense, (args, kwargs or {}))
        result = func(*real_args, **real_kwargs)
        for states in pytree.tree_leaves(written_arguments(func, args, kwargs or {})):
            if isinstance(states, cls):
                (states if states.root is None else states.root).pass_edit_on()
                result = states if result is states.copy else result
        return pytree.tree_map_only(Tensor, args[0].wrap_view, result) if func.is_view else result

    def wrap_view(self, view: Tensor) -> Tensor:
        layout: dict[str, Any] = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
            states = make_wrapper_subclass(_LazyStates, view.shape, dtype=view.dtype, device=view.device, **layout)
        states.copy, states.root = view, self if self.root is None else self.root
        return states

    def pass_edit_on(self) -> None:
        if self.xqa_origin is not _NOWHERE:
            self.edited_origin, self.xqa_origin = self.xqa_origin, _NOWHERE
        source, part = self.edited_origin
        if hasattr(source, "edit"):
            source.edit(part, self.copy)

    def tolist(self) -> Any:
        return dense(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = dense(self).numpy(force=force)
        array.setflags(write=False)  # nothing would see that write
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def lazy(source: Source, tokens: tuple[int, ...], dims: Any, dtypes: Any, device: torch.device) -> tuple[Any, Any]:
    """The keys and values of `source`. A graph gets the real ones, which its compiler drops if nothing reads them."""
    if torch.compiler.is_compiling():  # each is an op's own result, which nothing has written yet
        keys, values = source.dense("k").clone(), source.dense("v").clone()
    else:
        keys = make_wrapper_subclass(_LazyStates, (*tokens, dims[0]), dtype=dtypes[0], device=device)
        values = make_wrapper_subclass(_LazyStates, (*tokens, dims[1]), dtype=dtypes[1], device=device)
    keys.xqa_origin, values.xqa_origin = (source, "k"), (source, "v")  # type: ignore[attr-defined]
    return keys, values


def dense(states: Tensor) -> Tensor:
    if not isinstance(states, _LazyStates):
        return states
    if states.copy is None:
        source, part = states.xqa_origin
        states.copy = source.dense(part).contiguous()
    return states.copy


def source_of(key: Tensor, value: Tensor, *, in_any_role: bool = False) -> Any:
    """Where both still lie, unless the model has replaced or edited either."""
    (source, first), (other, second) = getattr(key, "xqa_origin", _NOWHERE), getattr(value, "xqa_origin", _NOWHERE)
    if source is None or source is not other:
        return None
    if torch.compiler.is_compiling():
        refuse_if_written(key)
        refuse_if_written(value)
    return source if in_any_role or (first, second) == PARTS else None


def attend(q: Tensor, key: Any, value: Any, seq_lens: Tensor | None = None, **options: Any) -> Tensor:
    """`xqa.decode_attention` over what a cache's `update` returned, with tokens counted from the first of `key`."""
    source = source_of(key, value, in_any_role=True)
    if hasattr(source, "attend"):
        out = source.attend(q, (key.xqa_origin[1], value.xqa_origin[1]), seq_lens, options)
        if out is not None:
            return out
    if not type(key) is type(value) is Tensor:
        key, value = dense(key), dense(value)
    kv = xqa.KVLinearBuffer(key, value, layout="HND", single_use=True)
    return xqa.decode_attention(q, kv, lengths(q, key.shape[2]) if seq_lens is None else seq_lens, **options)


def lengths(rows: Tensor, length: int) -> Tensor:
    """`seq_lens` that are all the same. The layers of an eager step share one tensor, which nobody may write."""
    if not is_dynamo_compiling() and type(rows) is Tensor:
        if rows.is_cpu:
            return _shared_lengths(rows.shape[0], length, "cpu")
        if rows.is_cuda and not torch.cuda.is_current_stream_capturing():
            return _shared_lengths(rows.shape[0], length, rows.device, current_raw_stream(rows.get_device()))
    return torch.full((rows.shape[0],), length, dtype=torch.int32, device=rows.device)


@lru_cache(maxsize=8)
def _shared_lengths(batch: int, length: int, device: Any, stream: int = 0) -> Tensor:
    return torch.full((batch,), length, dtype=torch.int32, device=device)
