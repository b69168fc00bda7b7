"""The attention function of a switched layer: xqa where it can serve and is faster, and else the model's own."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.import_utils import is_torchdynamo_exporting

import xqa
from xqa._torch.private import has_amx, has_amx_for_fp16

from . import _masks
from ._batching import SCHEDULER_KEYWORDS, Packed
from ._latent import Latent, swapped
from ._lazy import Place, dense, source_of
from ._masks import Visibility
from ._report import Report, note
from ._rules import READABLE_IMPLEMENTATIONS, LayerRule, is_cross_attention
from ._store import Stored

Impl = Literal["auto", "precompiled", "jit", "cpu", "torch"]

NAME = "xqa"
_MAX_DRAFTS = 64  # with more queries a call is a prefill, which is bound by arithmetic and not by memory
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_IS_RECENT_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_SDPA_HAS_AMX = {torch.float16: has_amx_for_fp16(), torch.bfloat16: has_amx()}  # then it is at least level with xqa
_FASTER_AT_PREFILL = tuple(dtype for dtype in _DTYPES if _IS_RECENT_X86 and not _SDPA_HAS_AMX.get(dtype))


class SwitchedConfig:
    """A switched layer's view of its config, differing only in the attention implementation.

    The model keeps the real one, so it builds its usual masks and its other layers see no change.
    """

    def __init__(
        self, stock: PreTrainedConfig, rule: LayerRule, eager: Callable[..., Any] | None, impl: Impl, report: Report
    ) -> None:
        self.stock, self.rule, self.eager, self.impl, self.report = stock, rule, eager, impl, report

    @property
    def _attn_implementation(self) -> str:
        name = self.stock._attn_implementation
        return NAME if name in READABLE_IMPLEMENTATIONS else name

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.stock, name)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    config = module.config
    if not isinstance(config, SwitchedConfig):
        raise ValueError(f"a built model's config cannot be set to {NAME!r}: call enable(model)")

    is_prefill = _is_prefill(query.shape[2], key.shape[2], attention_mask)
    result = _serve(module, config, query, key, value, attention_mask, kwargs, is_prefill)
    if not isinstance(result, str):
        note(config.report, None)
        return result, None

    note(config.report, result, expected=is_prefill or module.training)
    stock = ALL_ATTENTION_FUNCTIONS.get(config.stock._attn_implementation, config.eager)
    return stock(module, query, dense(key), dense(value), attention_mask, **kwargs)


def _serve(
    module: nn.Module,
    config: SwitchedConfig,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kwargs: dict[str, Any],
    is_prefill: bool,
) -> Tensor | str:
    """The output, `[batch, queries, heads, dim]`, or why xqa does not give it."""
    source = source_of(key, value)
    latent = source if isinstance(source, Latent) else None
    source = source if latent is None else source_of(latent.latent, latent.rotary)
    if is_prefill and not isinstance(source, Packed):
        if not _is_faster_at_prefill(query, mask) or kwargs.get("indices") is not None:
            return "prefill"
        if latent is not None:  # expanded keys take a third of the arithmetic
            latent = source = None
    if latent is not None:
        key, value = latent.latent, latent.rotary
    if isinstance(source, Packed):
        kwargs = {name: setting for name, setting in kwargs.items() if name not in SCHEDULER_KEYWORDS}

    options = config.rule.options(module, kwargs)
    if options is None or getattr(config.stock, "output_attentions", False):
        return f"dropout, attention weights or an argument unknown to the layer's rule, among {', '.join(kwargs)}"
    place = source.place() if isinstance(source, (Stored, Packed)) else Place({"k": dense(key), "v": dense(value)})
    obstacle = _obstacle(query, key, value, place, options, config.impl)
    if obstacle or (latent is not None and place.mean is not None):
        return obstacle or "the cache has taken the mean out of latents"

    q = query.transpose(1, 2)
    readings: tuple[Visibility, ...] | str
    if isinstance(source, Packed):
        q, readings = q[0], (source.visibility,)
    elif "token_indices" in options:  # the mask was made from them
        listed = {"token_indices": options.pop("token_indices").contiguous()}
        readings = (_masks.whole(len(q), key.shape[2], False, q.device) | listed,)
    else:
        readings = _read_mask(module, config.stock, query, key.shape[2], mask, kwargs)
    if isinstance(readings, str):
        return readings

    options = {"impl": config.impl} | options
    if latent is not None:
        q, options["qv"] = latent.queries(q)
        place = swapped(place)
    out = _attend(q, place, _masks.shifted(readings[0], place.first) | options)
    for reading in readings[1:]:
        out = out + _attend(q, place, _masks.shifted(reading, place.first) | options)
    out = out if latent is None else latent.output(out)
    return out[None] if isinstance(source, Packed) else out


def _is_prefill(queries: int, keys: int, mask: Tensor | None) -> bool:
    if is_torchdynamo_exporting():  # a comparison would narrow the range of a dynamic length
        return statically_known_true(queries > _MAX_DRAFTS)
    # Dynamo makes a constant of a branch, but not of a comparison.
    return True if queries > _MAX_DRAFTS or (queries > 1 and (queries >= keys or mask is None)) else False  # noqa: SIM210


def _is_faster_at_prefill(query: Tensor, mask: Tensor | None) -> bool:
    """Where that has been measured. A graph would read the mask again for each layer."""
    if not query.is_cpu or query.shape[2] <= _MAX_DRAFTS or (mask is not None and torch.compiler.is_compiling()):
        return False
    return query.dtype in _FASTER_AT_PREFILL


def _obstacle(
    query: Tensor, key: Tensor, value: Tensor, place: Place, options: dict[str, Any], impl: Impl
) -> str | None:
    if not (query.is_cpu or query.is_cuda):
        return f"xqa has no kernels for {query.device.type} devices"
    if not (query.dtype in _DTYPES and query.dtype == key.dtype == value.dtype):
        return f"queries, keys and values are {query.dtype}, {key.dtype} and {value.dtype}"
    if query.is_cuda and query.dtype == torch.float32 and impl == "auto":
        return "the CUDA kernels take 16-bit queries"
    if query.is_cuda and (key.shape[3] % 8 or value.shape[3] % 8) and impl == "auto":
        return "the CUDA kernels take head dims in multiples of 8"
    if torch.is_grad_enabled() and any(
        getattr(tensor, "requires_grad", False) for tensor in (query, key, value, *options.values())
    ):
        return "gradients are needed; use torch.no_grad()"
    if place.tensors["k"].stride(3) != 1 or place.tensors["v"].stride(3) != 1:
        return "the model rearranges its keys or values"
    if place.mean is not None and options.get("softcap") is not None:
        return "softcap sees the mean that the cache has taken out of the keys"
    if "token_indices" in options and options["token_indices"].dim() != 3:
        return "each head has its own sparse tokens"
    return None


def _read_mask(
    module: nn.Module, config: PreTrainedConfig, query: Tensor, keys: int, mask: Tensor | None, kwargs: dict[str, Any]
) -> tuple[Visibility, ...] | str:
    """The readings whose outputs add up to attention under the mask, or why there are none."""
    batch, _, queries, _ = query.shape
    causal = not is_cross_attention(module)
    if mask is None:
        # Without a mask only SDPA is causal, and from the first key: a static cache's spare slots come last.
        asked = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if queries > 1 and asked and config._attn_implementation == "sdpa":
            return (_masks.whole(batch, queries, True, query.device),) if queries <= keys else "prefill"
        return (_masks.whole(batch, keys, queries == 1, query.device),)
    if mask.shape[1:] != (1, queries, keys) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return "the mask is not [batch, 1, queries, keys]"
    if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _masks.read_in_graph(mask, batch, causal, kwargs.get("sliding_window"))
    visibility = _masks.read_once(mask, batch, causal, config, module)
    return "the mask has holes or a bias" if visibility is None else (visibility,)


def _attend(q: Tensor, place: Place, options: dict[str, Any]) -> Tensor:
    seq_lens = options.pop("seq_lens")
    if place.mean is None or options.get("sinks") is None:
        return xqa.decode_attention(q, place.kv(), seq_lens, **options)

    # Taking the keys' mean out lowered each query's logits by one number, but not its sink: that joins afterwards.
    sinks, scale = options.pop("sinks"), options.get("scale") or q.shape[3] ** -0.5
    out, lse = xqa.decode_attention(q, place.kv(), seq_lens, return_lse=True, **options)
    mean = place.mean.transpose(1, 2).repeat_interleave(q.shape[2] // place.mean.shape[1], dim=2)
    lse = lse + scale * (q.float() * mean).sum(dim=3)
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)


AttentionInterface.register(NAME, _attention)
