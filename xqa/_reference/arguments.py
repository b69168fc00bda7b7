"""A call's fields as this implementation reads them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from xqa._C import MAX_TOKENS as MAX_TOKENS

Arguments = SimpleNamespace  # every field, given or not, as an attribute


def capped(tokens: Any, default: int) -> int:
    return default if tokens is None else min(int(tokens), MAX_TOKENS)


def scale_tensor(number: float, tensor: Tensor | None, device: torch.device) -> Tensor:
    """Always a tensor, because a GPU divides by a Python number through its reciprocal."""
    return torch.full((), float(number), dtype=torch.float32, device=device) if tensor is None else tensor
