"""Runs a call on real tensors, below torch's dispatcher."""

import warnings
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from xqa import _C, _reference
from xqa._dispatch.call import CACHE_FIELDS, Call, empty_scores, require_known_impl
from xqa._reference.attention import is_capturing
from xqa._torch import private

CPU_KEY = -1
_INDEX_DTYPES = (torch.int32, torch.int64, torch.bool)


def inspect_tensor(tensor: Tensor) -> tuple[int, str, tuple[int, ...], tuple[int, ...], int]:
    """What the core reads through DLPack where it can: address, dtype, shape, strides and device."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, "nested" if tensor.is_nested else str(tensor.layout), (), (), CPU_KEY
    if tensor.is_cpu or tensor.is_cuda:
        address, device = tensor.data_ptr(), tensor.get_device()
    else:
        # Here a pointer may be a handle. The core only looks for overlaps, so a range of its own per storage serves.
        storage = private.storage_id(tensor.untyped_storage()) // 16 % 2**24
        address = (storage + 1 << 38) + int(tensor.storage_offset()) * tensor.element_size()
        device = CPU_KEY - 1 - abs(hash(tensor.device)) % 2**32
    return address, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride(), device


reader = _C.CallReader((Tensor, torch.nn.Parameter), getattr(Tensor, "__dlpack_c_exchange_api__", None), inspect_tensor)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)


@cache
def runner_of(device_key: int) -> _C.DecoderXQARunner:
    return _C.DecoderXQARunner(device_key)


@cache
def implementation(device_key: int, impl: str) -> _C.DecoderXQAImpl:
    return runner_of(device_key).impl(_C.ImplType.__members__[impl])


def execute_if_unobserved(call: Call, return_lse: bool, scores: bool) -> bool:
    """Executes the call unless something that traces, transforms or differentiates torch ops could tell."""
    if private.are_ops_observed() or not reader.is_plain(call, torch.is_grad_enabled()):
        return False
    out = call.get("out")
    execute(call, return_lse, scores)
    mark_written(call, out)
    return True


def execute(call: Call, return_lse: bool = False, scores: bool = False) -> None:
    """Adds to the call the results that it lacks and fills them, after writing its `k` and `v` to the cache."""
    impl = call.get("impl", "auto")
    if impl != "auto":
        require_known_impl(impl)
    if scores:
        reader.read(
            call | {"lse": None, "head_weights": None}
        ).check_arguments()  # before allocating for a call that is past the limits
        call["scores"] = empty_scores(call)
    native = reader.read_with_results(call, return_lse)
    if impl == "torch":
        _run_torch(call, native)
        return
    try:
        _run_kernels(call, native, impl)
    except _C.UnsupportedError as error:
        if impl != "auto" or obstacle_to_torch(call):
            raise _C.UnsupportedError(f"impl={impl!r} cannot serve this call: {error}") from None
        _warn_once(str(error))
        _run_torch(call, native)


def mark_written(call: Call, out: Tensor | None) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    if call.get("k") is not None:
        increment_version([call[name] for name in CACHE_FIELDS if call.get(name) is not None])
    if out is not None:
        increment_version(out)


def _run_kernels(call: Call, native: _C.NativeCall, impl: str) -> None:
    cache = call["k_cache"]
    if cache.is_cpu:
        device, stream, allocate = CPU_KEY, 0, None
    elif has_kernels(cache):
        device = cache.get_device()
        stream = private.current_raw_stream(device)

        def allocate(size: int) -> Tensor:
            return cache.new_empty(size, dtype=torch.uint8)
    else:
        native.check_arguments()
        raise _C.UnsupportedError(no_kernels_reason(cache))
    target = runner_of(device) if impl == "auto" else implementation(device, impl)
    target.run(native, torch.get_num_threads(), stream, allocate)


def no_kernels_reason(tensor: Tensor) -> str:
    return f"xqa has no kernels for {'ROCm' if tensor.is_cuda else tensor.device.type} devices"


def obstacle_to_torch(call: Call) -> str:
    return "" if call.get("kernel_type") is None else "kernel_type names a CUDA kernel"


def _run_torch(call: Call, native: _C.NativeCall) -> None:
    native.check_arguments()
    if obstacle := obstacle_to_torch(call):
        raise _C.UnsupportedError(f"impl='torch' cannot serve this call: {obstacle}")
    if call["k_cache"].is_cpu:
        reader.check_indices(call)
    elif call.get("check") or ("q" not in call and not is_capturing(call["k_cache"].device)):  # no NaN would show it
        indices = {name: x.cpu() for name, x in call.items() if isinstance(x, Tensor) and x.dtype in _INDEX_DTYPES}
        reader.check_indices(call | indices)
    _reference.run(call)


_warned = False


def _warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"xqa is using its plain PyTorch implementation, which is slow: {reason}", stacklevel=6)
