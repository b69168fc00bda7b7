"""A call goes straight to the core when nothing could tell, and else through its torch op."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from xqa import _C, _reference
from xqa._caches import require_array
from xqa._dispatch import dlpack
from xqa._dispatch.call import FIELDS, Call, require_known_impl
from xqa._reference.attention import is_capturing
from xqa._torch import private

Op = Callable[[Call, bool], Call]  # takes a call and `return_lse`, and gives the results by name
CPU_KEY = -1
_INDEX_DTYPES = (torch.int32, torch.int64, torch.bool)
_warned = False


def route(call: Call, op: Op, return_lse: bool = False) -> Call:
    """Makes the call. What it returns has the results among its fields."""
    if not is_dynamo_compiling() and executor.run_if_unobserved(call, return_lse):
        return call
    if is_compiling():
        return op(call, return_lse)
    if private.is_default_device_the_only_mode():  # `torch.set_default_device` sends tensor methods through Python
        with private.without_torch_function():
            if executor.run_if_unobserved(call, return_lse):
                return call
    return _through_dispatcher(call, op, return_lse)


def _through_dispatcher(given: Call, op: Op, return_lse: bool) -> Call:
    """The dispatcher takes only tensors, and would answer a wrong type with a RuntimeError."""
    leader = given.get("q", given.get("k"))
    require_known_impl(given.get("impl", "auto"))
    if "q" in given:
        require_array("seq_lens", given["seq_lens"])
    for name, x in given.items() if torch.jit.is_tracing() else ():
        if isinstance(x, Tensor) and FIELDS[name][0] != "Tensor?":
            raise TypeError(f"torch.jit.trace would make a constant of {name}: pass a Python number, not a tensor")
    with dlpack.on_stream_of(leader):
        call = dlpack.call_to_torch(given)
        reader.check_types(call)
        if call.get("out") is not None and return_lse and reader.is_plain(call):
            reader.read(call).check_arguments()  # this lse is allocated before the op runs
        results = op(call, return_lse)
        return {name: dlpack.like(leader, x) if given.get(name) is None else given[name] for name, x in results.items()}


def inspect_tensor(tensor: Tensor) -> tuple[int, str, tuple[int, ...], tuple[int, ...], int]:
    """What the core reads through DLPack where it can: address, dtype, shape, strides and device."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, "nested" if tensor.is_nested else str(tensor.layout), (), (), CPU_KEY
    if tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None):
        address, device = tensor.data_ptr(), tensor.get_device()
    else:
        # Here a pointer may be a handle. The core only looks for overlaps, so a range of its own per storage serves.
        storage = private.buffer_of(tensor) // 16 % 2**24
        address = (storage + 1 << 38) + int(tensor.storage_offset()) * tensor.element_size()
        device = CPU_KEY - 1 - abs(hash(tensor.device)) % 2**32
    return address, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride(), device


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
    call = call | {name: x.view(torch.int32) for name, x in call.items() if getattr(x, "dtype", None) is torch.uint32}
    if call["k_cache"].is_cpu:
        reader.check_indices(call)
    elif call.get("check") or ("q" not in call and not is_capturing(call["k_cache"].device)):  # no NaN would show it
        indices = {name: x.cpu() for name, x in call.items() if isinstance(x, Tensor) and x.dtype in _INDEX_DTYPES}
        reader.check_indices(call | indices)
    _reference.run(call)


reader = _C.CallReader((Tensor, torch.nn.Parameter), getattr(Tensor, "__dlpack_c_exchange_api__", None), inspect_tensor)
meta_reader = _C.CallReader((Tensor,), None, inspect_tensor)  # DLPack takes milliseconds to refuse each meta tensor
executor = _C.Executor(reader, private, fall_back)
