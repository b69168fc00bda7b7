"""Attention on DeepSeek's latent cache, which stock transformers expands to every head's keys and values each step."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from xqa._torch.private import is_only_a_product

from ._lazy import Part, dense, lazy


def has_latent_cache(layer: Any) -> bool:
    """Whether the layer's `expand_kv` does just what `Latent` folds, which a tiny example shows."""
    if not hasattr(type(layer), "expand_kv") or "expand_kv" in vars(layer):
        return False
    numbers = torch.arange(-16.0, 16.0, dtype=torch.float32, device="cpu")
    latent, rotary, projected = numbers[:6].view(1, 1, 2, 3), numbers[6:10].view(1, 1, 2, 2), numbers[12:].view(2, 10)
    example = SimpleNamespace(qk_nope_head_dim=2, qk_rope_head_dim=2, v_head_dim=3)
    example.kv_b_proj = lambda given: projected[None, None].clone() if torch.equal(given, latent) else None
    try:
        keys, values = type(layer).expand_kv(example, latent.clone(), rotary.clone())
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it needs more of a layer than folding knows of
        return False
    heads = projected.view(1, 2, 2, 5).transpose(1, 2)
    expected = torch.cat([heads[..., :2], rotary.expand(1, 2, 2, 2)], dim=3)
    return torch.equal(keys, expected) and torch.equal(values, heads[..., 2:])


def expand_lazily(layer: Any, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for the layer's `expand_kv`."""
    source = Latent(layer, latent, rotary)
    # An adapter, a quantised or offloaded weight, a hook or autocast does more than can be folded.
    if torch.is_grad_enabled() or not is_only_a_product(layer.kv_b_proj, latent) or rotary.shape[3] == 0:
        return source.dense("k"), source.dense("v")
    tokens = latent.shape[0], layer.kv_b_proj.out_features // source.head_width, latent.shape[2]
    dims = layer.qk_nope_head_dim + rotary.shape[3], layer.v_head_dim
    return lazy(source, tokens, dims, (latent.dtype, latent.dtype), latent.device)


class Latent:
    """A layer's cached latents and rotary keys. Its projection moves to the queries and to the output."""

    def __init__(self, layer: Any, latent: Tensor, rotary: Tensor) -> None:
        self.layer, self.latent, self.rotary = layer, latent, rotary
        self.head_width = layer.qk_nope_head_dim + layer.v_head_dim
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
        return self.layer.kv_b_proj.weight.unflatten(0, (-1, self.head_width))
