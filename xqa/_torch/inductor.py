"""What it takes for torch.compile to write a view in place, and in the right place."""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xqa._dispatch.call import E8M0
from xqa._torch.private import base_of, buffer_of, has_storage, mark_static_address

ONLY_A_WIDTH = (0, 0, 0, 0, 0)  # the other axes of a tensor that stands for its width
_pools: WeakValueDictionary[tuple[int, int, torch.dtype], Tensor] = WeakValueDictionary()


class PoolView(NamedTuple):
    """A tensor as a view of its whole buffer.

    Inductor copies a graph input that is written while another input shares its buffer, as K and V or two layers often
    do. So the graph is given the buffer alone, and takes the views itself.
    """

    pool: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def view(self) -> Tensor:
        return self.pool.as_strided(self.shape, self.strides, self.offset)


class Pooled(NamedTuple):
    """What a graph is given for each of a cache's CACHE_FIELDS: a PoolView, or None for the tensor itself.

    A graph can write neither a buffer that it sees under two dtypes, nor E8M0. The views of such a cache are of bytes,
    with an axis for each element's, and `dtypes` tells the op what they hold.
    """

    views: tuple[PoolView | None, ...]
    dtypes: str | None = None


def find_pools(arrays: tuple[Any, ...]) -> Pooled | None:
    """None if a graph can be given the tensors themselves."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    dtypes: dict[int, torch.dtype] = {}
    sliced, needs_bytes = set(), False
    for array in arrays:
        if array is None:
            continue
        if type(array) is not Tensor or not has_storage(array) or array.requires_grad:
            return None
        buffer, dtype = buffer_of(array), array.dtype
        needs_bytes |= dtypes.setdefault(buffer, dtype) is not dtype or dtype is E8M0
        if array.nbytes != array.untyped_storage().nbytes():
            sliced.add(buffer)
    if needs_bytes:
        views = (None if x is None else _pool_view(x.unsqueeze(-1).view(torch.uint8)) for x in arrays)
        return Pooled(tuple(views), ",".join("" if x is None else str(x.dtype).removeprefix("torch.") for x in arrays))
    if not sliced:
        return None
    # A tensor that fills its buffer needs a pool too if another is a slice of it, as V may be of K.
    return Pooled(tuple([_pool_view(x) if x is not None and buffer_of(x) in sliced else None for x in arrays]))


def from_bytes(view: Tensor, dtype: str) -> Tensor:
    return view.view(getattr(torch, dtype)).squeeze(-1)


def _pool_view(tensor: Tensor) -> PoolView:
    size = tensor.untyped_storage().nbytes()
    key = buffer_of(tensor), size, tensor.dtype
    pool = _pools.get(key)
    if pool is None:
        pool = _pools[key] = tensor.as_strided((size // tensor.itemsize,), (1,), 0)
        mark_static_address(pool)  # or a CUDA graph would copy it in at each replay, and could not write it
    return PoolView(pool, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _keep_offset(view: Tensor) -> Tensor:
    """Inductor reads a written view's symbolic offset as 0 (torch 2.13), but gets any expression of it right."""
    offset = view.storage_offset()
    if base_of(view) is view or not isinstance(offset, torch.SymInt):
        return view
    return view.as_strided(view.shape, view.stride(), offset % 2**62)


def _unless_inside(values: Tensor, keys: Tensor) -> Tensor:
    """Inductor copies each view of a tensor that the graph computes, which would part latent values from their keys.

    So the op is given only their width, as an empty tensor of a rank that no argument has.
    """
    places = [(buffer_of(x), x.dtype, x.storage_offset(), x.shape[:-1], x.stride()) for x in (values, keys)]
    is_inside = values.dim() in (3, 4) and places[0] == places[1] and values.shape[-1] <= keys.shape[-1]
    return values.new_empty(*ONLY_A_WIDTH, values.shape[-1]) if is_inside else values


def _require_plain_views(written: list[Tensor]) -> None:
    """Inductor copies a slice whose dtype the graph changed, and can spoil a buffer in which it writes two."""
    roots: dict[int, tuple[torch.dtype, Tensor | None]] = {}
    for tensor in written:
        root = None if tensor.is_inference() else base_of(tensor)
        dtype, first_root = roots.setdefault(buffer_of(tensor), (tensor.dtype, root))
        if dtype != tensor.dtype or first_root is not root:
            raise ValueError("a cache whose views change their buffer's dtype must be made outside torch.compile")


# Ops, so that they run where the graph is functionalised: only there is a view one that the graph itself took.
_library = torch.library.Library("xqa", "FRAGMENT")
_compose = partial(_library.impl, dispatch_key="CompositeImplicitAutograd")
_compose(_library.define("_keep_offset(Tensor(a) view) -> Tensor(a)"), _keep_offset)
_compose(_library.define("_unless_inside(Tensor(a) values, Tensor keys) -> Tensor(a)"), _unless_inside)
_compose(_library.define("_require_plain_views(Tensor[] written) -> ()"), _require_plain_views)
