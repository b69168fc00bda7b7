"""A sparse model's indexer on `xqa.index_scores`, where stock widens its whole cache and keeps each head's logits.

The indexer's own code runs. Its cached keys only note what it does to them, and if that proves to be
Σ weight x ReLU(scale x q.k), one call gives the sum. After any other step, the noted ones are made as written.
"""

from typing import Any

import torch
from torch import Tensor, nn

import xqa

from ._kernels import kernel_obstacle

_TO_COLUMNS = (("transpose", -1, -2), ("float",), ("unsqueeze", 1))


class _Deferred:
    """Stands for `keys`, `[batch, tokens, dim]`, after `steps`: each is a method's name and its arguments."""

    def __init__(self, keys: Tensor, impl: str, steps: tuple[tuple[Any, ...], ...] = ()) -> None:
        self.keys, self.impl, self.steps = keys, impl, steps

    def __getattr__(self, name: str) -> Any:
        if name in ("transpose", "float", "unsqueeze"):
            return lambda *args: self._then(name, *args)
        return getattr(self._computed(), name)

    def __mul__(self, factor: Any) -> "_Deferred":
        return self._then("mul", factor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.relu:
            return args[0]._then("relu")
        if func is torch.matmul and isinstance(args[0], Tensor) and not kwargs:
            is_first = args[1].steps == _TO_COLUMNS
            return args[1]._then("times", args[0]) if is_first else args[1]._weighted(args[0])
        return func(*(each._computed() if isinstance(each, cls) else each for each in args), **kwargs or {})

    def _then(self, *step: Any) -> "_Deferred":
        return _Deferred(self.keys, self.impl, (*self.steps, step))

    def _computed(self) -> Tensor:
        tensor = self.keys
        for name, *args in self.steps:
            tensor = torch.matmul(args[0], tensor) if name == "times" else getattr(tensor, name)(*args)
        return tensor

    def _weighted(self, weights: Tensor) -> Tensor:
        """`weights @ self`, where the weights are `[batch, queries, 1, heads]`."""
        names, k = [step[0] for step in self.steps[3:]], self.keys[:, None]
        if names in (["times", "relu"], ["times", "mul", "relu"]):
            q, scale = self.steps[3][1].to(k.dtype), self.steps[4][1] if "mul" in names else 1.0
            options: Any = {"scale": scale, "causal": False, "impl": self.impl}
            is_the_sum = isinstance(scale, float) and q.dim() == 4 and weights.shape == (*q.shape[:2], 1, q.shape[2])
            if is_the_sum and not kernel_obstacle(q, k, k, options):
                kv, lens = xqa.KVLinearBuffer(k, k, layout="HND"), torch.full((len(k),), k.shape[2], device=k.device)
                return xqa.index_scores(q, kv, lens, weights[:, :, 0], **options)
        return torch.matmul(weights, self._computed())


class _DeferringCache:
    def __init__(self, cache: Any, impl: str) -> None:
        self.cache, self.impl = cache, impl

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> _Deferred:
        return _Deferred(self.cache.update_compressed_states(*args, **kwargs), self.impl)


def defer_keys(impl: str, indexer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The hook before an indexer's forward pass."""
    return None if kwargs.get("cache") is None else (args, kwargs | {"cache": _DeferringCache(kwargs["cache"], impl)})
