"""Arrays of other libraries, viewed as torch tensors for the length of a call."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from xqa._caches import Array, is_array
from xqa._dispatch.call import CACHE_FIELDS, Call

_PER_THREAD_STREAM = 2  # cudaStreamPerThread
_PUBLIC_NAMES = {"k_cache": "kv.k", "v_cache": "kv.v", **{f"{x}_scales": f"{x}_scale" for x in ("k", "v", "out")}}


def is_foreign(value: Any) -> bool:
    return not isinstance(value, (Tensor, int, float, str, type(None))) and is_array(value)


def _is_from(library: str, value: Any) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, module.ndarray)


def on_stream_of(array: Array) -> AbstractContextManager[Any]:
    """For a CuPy array, makes CuPy's current stream torch's. DLPack then orders the call's other arrays against it."""
    if not _is_from("cupy", array):
        return nullcontext()
    with array.device:
        current = sys.modules["cupy"].cuda.get_current_stream()
        pointer, is_capturing = current.ptr, current.is_capturing()
    device = torch.device("cuda", array.device.id)
    if pointer == _PER_THREAD_STREAM:
        raise ValueError("torch cannot share arrays on CuPy's per-thread default stream: use a cupy.cuda.Stream")
    # Only a capture of torch's own keeps the call's scratch, which comes from torch's allocator, for the replays.
    if is_capturing and pointer != torch.cuda.current_stream(device).cuda_stream:
        raise ValueError("CuPy's current stream is being captured, but xqa can be captured only by torch.cuda.graph")
    stream = torch.cuda.ExternalStream(pointer, device) if pointer else torch.cuda.default_stream(device)
    return torch.cuda.stream(stream)


def to_torch(name: str, array: Array, *, written: bool = False) -> Tensor:
    if not is_foreign(array):
        return array
    # torch has no negative strides, and some of its versions abort on meeting one.
    if any(stride < 0 for stride in getattr(array, "strides", None) or ()):
        raise ValueError(f"{name} has a negative stride")
    if written and not getattr(getattr(array, "flags", None), "writeable", True):
        raise ValueError(f"{name} is written, but is read-only")
    try:
        return torch.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be viewed through DLPack: {error}") from error


def call_to_torch(call: Call) -> Call:
    written = ("out",) if call.get("k") is None else ("out", *CACHE_FIELDS)
    return {name: to_torch(_PUBLIC_NAMES.get(name, name), x, written=name in written) for name, x in call.items()}


def like(model: Array, tensor: Tensor) -> Array:
    """`tensor` as an array of `model`'s library, or as it is if that library has no known way to take one."""
    if _is_from("cupy", model):
        with model.device:
            return sys.modules["cupy"].from_dlpack(tensor.detach())
    if _is_from("numpy", model):  # through an older DLPack the result would be read-only
        return tensor.detach().numpy()
    if is_foreign(model) and hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(tensor.detach())
    return tensor
