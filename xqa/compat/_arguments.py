"""Checks that the drop-in calls share."""

from typing import Any

import torch


def require_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def require_tensors_or_none(**arguments: Any) -> None:
    require_tensors(**{name: value for name, value in arguments.items() if value is not None})
