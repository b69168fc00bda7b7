"""What it takes for torch.compile to write a view in place, and in the right place."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xqa._torch_private import has_storage, is_view, storage_id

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


def pool_views(k: Any, v: Any) -> tuple[PoolView | None, PoolView | None]:
    v_in_pool = _pool_view(v)
    return _pool_view(k, even_if_whole=v_in_pool is not None), v_in_pool  # V may be a slice of K


def _pool_view(array: Any, *, even_if_whole: bool = False) -> PoolView | None:
    """None for anything but an ordinary tensor that is part of a larger buffer."""
    if torch.compiler.is_compiling() or type(array) is not Tensor or not has_storage(array):
        return None
    storage = array.untyped_storage()
    size = storage.nbytes()
    if (size == array.nbytes and not even_if_whole) or array.requires_grad:
        return None
    key = storage_id(storage), size, array.dtype
    pool = _pools.get(key)
    if pool is None:
        pool = _pools[key] = array.as_strided((size // array.itemsize,), (1,), 0)
    return PoolView(pool, tuple(array.shape), array.stride(), int(array.storage_offset()))


def _keep_offset(view: Tensor) -> Tensor:
    """Inductor reads a written view's symbolic offset as 0 (torch 2.13), but gets any expression of it right."""
    offset = view.storage_offset()
    if not is_view(view) or not isinstance(offset, torch.SymInt):
        return view
    return view.as_strided(view.shape, view.stride(), offset % 2**62)


# An op, so that it runs where the graph is functionalised: only there is a view one that the graph itself took.
_library = torch.library.Library("xqa", "FRAGMENT")
_library.define("_keep_offset(Tensor(a) view) -> Tensor(a)")
_library.impl("_keep_offset", _keep_offset, "CompositeImplicitAutograd")


def writable(tensor: Tensor) -> Tensor:
    return torch.ops.xqa._keep_offset(tensor) if torch.compiler.is_compiling() else tensor
