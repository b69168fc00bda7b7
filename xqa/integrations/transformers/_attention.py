"""The attention function of a switched layer: xqa for decode steps, the model's own for everything else."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import xqa

from ._masks import Span, shared_span
from ._rules import READABLE_IMPLEMENTATIONS, LayerRule
from ._stored_layer import LazyStates

Impl = Literal["auto", "precompiled", "jit", "cpu", "torch"]

_NAME = "xqa"
_MAX_QUERIES = 64  # beyond this a call is a prefill, which is bound by arithmetic and not by memory
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_log = logging.getLogger("xqa")


class SwitchedConfig:
    """A switched layer's view of its config, differing only in the attention implementation.

    The model keeps the real one, so it builds its usual masks and its other layers see no change.
    """

    def __init__(self, stock: PreTrainedConfig, rule: LayerRule, eager: Callable[..., Any] | None, impl: Impl) -> None:
        self.stock, self.rule, self.eager, self.impl = stock, rule, eager, impl

    @property
    def _attn_implementation(self) -> str:
        name = self.stock._attn_implementation
        return _NAME if name in READABLE_IMPLEMENTATIONS else name

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.stock, name)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    config = module.config
    if not isinstance(config, SwitchedConfig):
        raise ValueError("attn_implementation cannot be 'xqa': call xqa.integrations.transformers.enable(model)")

    result = _decode(module, config, query, key, value, attention_mask, kwargs)
    if not isinstance(result, str):
        return result, None

    if not torch.compiler.is_compiling():
        _log.debug("layer %s left a call to stock attention: %s", getattr(module, "layer_idx", "?"), result)
        key, value = (states.dense() if isinstance(states, LazyStates) else states for states in (key, value))
    stock = ALL_ATTENTION_FUNCTIONS.get(config.stock._attn_implementation, config.eager)
    return stock(module, query, key, value, attention_mask, **kwargs)


def _decode(
    module: nn.Module,
    config: SwitchedConfig,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    kwargs: dict[str, Any],
) -> torch.Tensor | str:
    """The output, `[batch, queries, heads, dim]`, or why xqa cannot give it."""
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if queries > 1 and (mask is None or queries > _MAX_QUERIES or queries >= keys):
        return "prefill"
    if not (query.dtype in _DTYPES and query.dtype == key.dtype == value.dtype and (query.is_cpu or query.is_cuda)):
        return "the tensors' types or device"
    if query.is_cuda and query.dtype == torch.float32 and config.impl == "auto":
        return "the CUDA kernels take 16-bit queries"

    options = config.rule.options(module, kwargs)
    if options is None or getattr(config.stock, "output_attentions", False):
        return "dropout, attention weights or an argument unknown to the layer's rule"
    if torch.is_grad_enabled() and any(
        getattr(tensor, "requires_grad", False) for tensor in (query, key, value, *options.values())
    ):
        return "gradients are needed"

    if mask is None:
        span: Span | None = Span(torch.full((batch,), keys, dtype=torch.int32, device=query.device))
    elif torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return "a mask cannot be checked inside a graph"
    elif mask.shape[1:] == (1, queries, keys) and (mask.dtype == torch.bool or mask.is_floating_point()):
        span = shared_span(mask, batch, config.stock, module)
    else:
        span = None
    if span is None:
        return "the mask is not a start, a length and a window"

    if isinstance(key, LazyStates) and isinstance(value, LazyStates) and key.kv is value.kv:
        kv = key.kv
    elif isinstance(key, LazyStates) or isinstance(value, LazyStates) or key.stride(3) != 1 or value.stride(3) != 1:
        return "the model rearranges its keys or values"
    else:
        kv = xqa.KVLinearBuffer(key, value, layout="HND")
    return xqa.decode_attention(
        query.transpose(1, 2),
        kv,
        span.seq_lens,
        seq_starts=span.seq_starts,
        window=span.window,
        impl=config.impl,
        **options,
    )


AttentionInterface.register(_NAME, _attention)
