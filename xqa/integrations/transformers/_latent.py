"""Attention on DeepSeek's latent cache, which stock transformers expands to every head's keys and values each step."""

from typing import Any

import torch
from torch import Tensor, nn

from xqa._torch.private import has_hooks

from ._lazy import Part, Place, dense, lazy

# What DeepSeek-V3's method, and each copy of it, refers to. One that does anything more is left to run.
_NAMES_IN_EXPAND_KV = {
    *("kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("torch", "shape", "view", "transpose", "split", "expand", "new_empty", "copy_"),
}


def has_latent_cache(layer: nn.Module) -> bool:
    code = getattr(getattr(type(layer), "expand_kv", None), "__code__", None)
    return code is not None and set(code.co_names) == _NAMES_IN_EXPAND_KV


class LazyExpansion:
    """Stands in for a layer's `expand_kv`."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        layer: Any = self.layer
        source = Latent(layer, latent, rotary)
        if torch.is_grad_enabled() or not _is_a_matrix(layer.kv_b_proj) or rotary.shape[3] == 0:
            return source.dense("k"), source.dense("v")
        shape = (latent.shape[0], source.heads, latent.shape[2])
        return (
            lazy(source, "k", (*shape, layer.qk_nope_head_dim + rotary.shape[3]), latent.dtype, latent.device),
            lazy(source, "v", (*shape, layer.v_head_dim), latent.dtype, latent.device),
        )


def _is_a_matrix(projection: nn.Module) -> bool:
    """An adapter, a quantised or offloaded weight, or a hook does more than can be folded into the queries."""
    is_wrapped = "forward" in vars(projection) or has_hooks(projection)
    return type(projection) is nn.Linear and projection.bias is None and not is_wrapped


class Latent:
    """A layer's cached latents and rotary keys. Its projection moves to the queries and to the output."""

    def __init__(self, layer: Any, latent: Tensor, rotary: Tensor) -> None:
        self.layer, self.latent, self.rotary = layer, latent, rotary
        self.heads = layer.kv_b_proj.out_features // (layer.qk_nope_head_dim + layer.v_head_dim)
        self._expanded: tuple[Tensor, Tensor] | None = None

    def dense(self, part: Part) -> Tensor:
        if self._expanded is None:
            self._expanded = type(self.layer).expand_kv(self.layer, dense(self.latent), dense(self.rotary))
        return self._expanded[0 if part == "k" else 1]

    def queries(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """xqa's `q` and `qv`: the part that meets the rotary keys, and the part that meets the latents."""
        plain = self.layer.qk_nope_head_dim
        return q[..., plain:], torch.einsum("...hd,hdl->...hl", q[..., :plain], self._weight()[:, :plain]).contiguous()

    def output(self, out: Tensor) -> Tensor:
        return torch.einsum("...hl,hdl->...hd", out, self._weight()[:, self.layer.qk_nope_head_dim :])

    def _weight(self) -> Tensor:
        return self.layer.kv_b_proj.weight.unflatten(0, (self.heads, -1))


def swapped(place: Place) -> Place:
    """transformers keeps the latents as keys and the rotary keys as values. To xqa they are the other way round."""
    other = {"k": "v", "v": "k"}
    return Place({other[name[0]] + name[1:]: each for name, each in place.tensors.items()}, place.table, place.first)
