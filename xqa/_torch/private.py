"""Every private name of torch's that xqa uses, so that a new torch can break only this file."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._device import DeviceContext

assert_async = torch._assert_async
has_amx = torch.cpu._is_amx_tile_supported
has_amx_for_fp16 = torch.cpu._is_amx_fp16_supported
has_storage = torch._C._has_storage
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
pytree = _pytree
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction


def are_ops_observed() -> bool:
    """By a mode, a transform, the tracer, the profiler or forward-mode differentiation."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_default_device_the_only_mode() -> bool:
    modes = _get_current_function_mode_stack() if _is_torch_function_mode_enabled() else []
    return len(modes) == 1 and type(modes[0]) is DeviceContext


def run_below_autograd(op: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **options)


def current_raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def mark_static_address(tensor: Tensor) -> None:
    """As `torch._dynamo.mark_static_address(guard=False)` does, without the second that importing it takes."""
    vars(tensor)["_dynamo_static_input_type"] = "unguarded"


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    base = getattr(tensor, "_inference_mode_base", None) if tensor._base is None else tensor._base
    return tensor if base is None else base


def has_other_views(tensor: Tensor) -> bool:
    """Whether any other live tensor shares its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `tensor` and `storage`


def writes_first_argument(op: Any) -> bool:
    alias = op._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
