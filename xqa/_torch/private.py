"""Every private name of torch's that xqa uses, so that a new torch can break only this file."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_torch_function_mode_enabled
from torch._subclasses import FakeTensor, fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two stand for them in a trace

below_autograd = torch._C._AutoDispatchBelowAutograd
empty_strided_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
has_amx = torch.cpu._is_amx_tile_supported
has_amx_for_fp16 = torch.cpu._is_amx_fp16_supported
has_storage = torch._C._has_storage
increment_versions = torch._C._increment_version
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
pytree = _pytree
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction

_linear_forward = torch.nn.Linear.forward

# What shows that a mode, a transform, the tracer, the profiler or forward-mode differentiation observes torch's ops,
# and its answer while none does.
OBSERVERS = (
    (torch._C._len_torch_dispatch_stack, 0),
    (_is_torch_function_mode_enabled, False),
    (_are_functorch_transforms_active, False),
    (torch._C._is_tracing, False),
    (torch.autograd._profiler_enabled, False),
    (partial(getattr, forward_ad, "_current_level"), -1),
)


def are_ops_transformed() -> bool:
    """By vmap and its kin, forward-mode differentiation or the TorchScript tracer."""
    return _are_functorch_transforms_active() or is_in_forward_mode() or torch.jit.is_tracing()


def is_traced(tensor: Any) -> bool:
    """Whether it only stands for a tensor, while a graph is lowered."""
    return type(tensor) is not Tensor and fake_tensor.is_fake(tensor)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_default_device_the_only_mode() -> bool:
    modes = _get_current_function_mode_stack() if _is_torch_function_mode_enabled() else []
    return len(modes) == 1 and type(modes[0]) is DeviceContext


def current_raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def mark_static_address(tensor: Tensor) -> None:
    """As `torch._dynamo.mark_static_address(guard=False)` does, without the second that importing it takes."""
    vars(tensor)["_dynamo_static_input_type"] = "unguarded"


def buffer_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    base = getattr(tensor, "_inference_mode_base", None) if tensor._base is None else tensor._base
    return tensor if base is None else base


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.alias_info is not None and each.alias_info.is_write]


def refuse_if_written(states: Any) -> None:
    """While a graph is traced. Dynamo knows of a write, but lets only a callback look."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(lambda context: refuse_if_written(context.get_local("states").as_fake()))
    elif not states.is_inference() and states._version:
        raise RuntimeError("in a graph these states are read-only: edit the cache layer's `keys` and `values` instead")


def has_other_views(tensor: Tensor) -> bool:
    """Whether any other live tensor shares its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage`


def counting_writes(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor whose writes torch counts even in inference mode."""
    with torch.inference_mode(False):
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def writes_to(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor._version


def is_only_a_product(layer: Any, inputs: Tensor) -> bool:
    """Whether calling `layer` would multiply `inputs` by its `weight`, with nothing else done and nobody watching."""
    if type(layer) is not torch.nn.Linear or layer.bias is not None or "forward" in vars(layer):
        return False
    hooks = layer._forward_hooks, layer._forward_pre_hooks, _global_forward_hooks, _global_forward_pre_hooks
    if any(hooks) or torch.is_autocast_enabled(inputs.device.type) or layer.weight.dtype != inputs.dtype:
        return False
    if torch.compiler.is_compiling():
        return type(layer.weight) in (Tensor, torch.nn.Parameter, FakeTensor)
    is_watched = _is_torch_function_mode_enabled() and not is_default_device_the_only_mode()
    is_patched = torch.nn.Linear.forward is not _linear_forward
    return type(layer.weight) in (Tensor, torch.nn.Parameter) and not is_watched and not is_patched


@contextmanager
def outside_tracing() -> Iterator[None]:
    """For code that a tracer calls, but that must run as if eagerly and on real tensors."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
    try:
        with _disable_current_modes(), without_torch_function():
            yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


class Diversion:
    """Sends an aten op to `kernel` in the threads that turn this on, as autocast does: by a dispatch key of its own.

    Every other op skips that key at no cost, where a TorchFunctionMode would take each through Python. Dynamo's guards
    compare the keys, so a function is compiled once with the diversion and once without.
    """

    _KEY = "TESTING_ONLY_GenericMode"  # the one key above autograd that torch leaves free for a mode

    def __init__(self, op: str, kernel: Callable[..., Any]) -> None:
        self._key = torch._C._dispatch_key_parse(self._KEY)
        self._keys = torch._C.DispatchKeySet(self._key)
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(torch.library.fallthrough_kernel, self._KEY)
        self._libraries[1].impl(op, kernel, self._KEY)
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self._key)  # these dispatch in Python
        for higher_order in torch._ops._higher_order_ops.values():
            higher_order.fallthrough(self._key)

    @contextmanager
    def on(self) -> Iterator[None]:
        """The cache of graphs on disk does not compare keys, so it is given a tag."""
        config = importlib.import_module("torch.compiler.config")  # torch 2.6 does not import it by itself
        tagged = config.patch(cache_key_tag=config.cache_key_tag.removesuffix(self._KEY) + self._KEY)
        with torch._C._IncludeDispatchKeyGuard(self._key), tagged:
            yield

    def is_on(self) -> bool:
        """It also is in the threads that work for such a one, as autograd's do."""
        return torch._C._dispatch_tls_is_dispatch_key_included(self._key)

    def off(self) -> Any:
        return torch._C._ExcludeDispatchKeyGuard(self._keys)
