"""Runs a call on real tensors, below torch's dispatcher."""

import warnings

import torch
from torch import Tensor

from xqa import _C, _reference
from xqa._dispatch.call import Call, require_known_impl
from xqa._reference.attention import is_capturing
from xqa._torch import private

CPU_KEY = -1
_INDEX_DTYPES = (torch.int32, torch.int64, torch.bool)
_warned = False


def inspect_tensor(tensor: Tensor) -> tuple[int, str, tuple[int, ...], tuple[int, ...], int]:
    """What the core reads through DLPack where it can: address, dtype, shape, strides and device."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, "nested" if tensor.is_nested else str(tensor.layout), (), (), CPU_KEY
    if tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None):
        address, device = tensor.data_ptr(), tensor.get_device()
    else:
        # Here a pointer may be a handle. The core only looks for overlaps, so a range of its own per storage serves.
        storage = private.storage_id(tensor.untyped_storage()) // 16 % 2**24
        address = (storage + 1 << 38) + int(tensor.storage_offset()) * tensor.element_size()
        device = CPU_KEY - 1 - abs(hash(tensor.device)) % 2**32
    return address, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride(), device


reader = _C.CallReader((Tensor, torch.nn.Parameter), getattr(Tensor, "__dlpack_c_exchange_api__", None), inspect_tensor)
meta_reader = _C.CallReader((Tensor,), None, inspect_tensor)  # DLPack takes milliseconds to refuse each meta tensor


def obstacle_to_torch(call: Call) -> str:
    return "" if call.get("kernel_type") is None else "kernel_type names a CUDA kernel"


def fall_back(call: Call, refusal: str) -> None:
    """Runs the PyTorch implementation on a call that no kernel took, if its `impl` allows."""
    global _warned
    impl, obstacle = call.get("impl", "auto"), obstacle_to_torch(call)
    require_known_impl(impl)
    reader.read(call).check_arguments()
    if impl not in ("auto", "torch") or obstacle:
        raise _C.UnsupportedError(f"impl={impl!r} cannot serve this call: {obstacle if impl == 'torch' else refusal}")
    if impl == "auto" and not _warned:
        _warned = True
        warnings.warn(f"xqa is using its plain PyTorch implementation, which is slow: {refusal}", stacklevel=4)
    _run_torch(call)


def _run_torch(call: Call) -> None:
    if call["k_cache"].is_cpu:
        reader.check_indices(call)
    elif call.get("check") or ("q" not in call and not is_capturing(call["k_cache"].device)):  # no NaN would show it
        indices = {name: x.cpu() for name, x in call.items() if isinstance(x, Tensor) and x.dtype in _INDEX_DTYPES}
        reader.check_indices(call | indices)
    _reference.run(call)


executor = _C.Executor(reader, private, fall_back)
