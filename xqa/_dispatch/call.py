"""One call's arguments, flat, as the torch ops, the C++ core and the PyTorch implementation all take them."""

from typing import Any

import torch
from torch import Tensor

from xqa import _C

IMPLS = ("auto", "precompiled", "jit", "cpu", "torch")

# The fields that were given, by name. With `k` the new tokens are appended first; without `q` the call only appends.
Call = dict[str, Any]

# Each field's type in a torch schema, and its default. csrc/python/fields.h lists them.
FIELDS = _C.CallReader.fields() | {"impl": ("str", "auto")}
DEFAULTS = {name: default for name, (_, default) in FIELDS.items()}
CACHE_FIELDS = ("k_cache", "v_cache", "k_token_scales", "v_token_scales")  # what appending writes

# None in a torch that lacks them.
FP4 = getattr(torch, "float4_e2m1fn_x2", None)
E8M0 = getattr(torch, "float8_e8m0fnu", None)


def require_known_impl(impl: Any) -> None:
    if impl not in IMPLS:
        raise ValueError(f"impl must be one of {', '.join(map(repr, IMPLS))}, not {impl!r}")


def channels_of(stored: Tensor) -> int:
    return stored.shape[-1] * 2 if stored.dtype == FP4 else stored.shape[-1]
