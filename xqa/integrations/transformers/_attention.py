"""The attention function of a switched layer: xqa where it can serve and is faster, and else the model's own."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import PreTrainedConfig
from transformers.integrations.eager_paged import eager_paged_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.import_utils import is_torchdynamo_exporting
from transformers.utils.output_capturing import _active_collector

import xqa
from xqa._torch.private import has_amx, has_amx_for_fp16

from ._batching import SCHEDULER_KEYWORDS, Packed
from ._kernels import MAX_DRAFTS, kernel_obstacle
from ._latent import Latent
from ._lazy import attend, dense, source_of
from ._masks import MASK_TYPES, VISIBILITY, joined, mask_for_stock, mask_options
from ._report import Report, note
from ._rules import (
    FLAGS,
    SERVED_IMPLEMENTATIONS,
    USUAL,
    LayerRule,
    Step,
    added_options,
    eager_attention,
    unknown_keywords,
)

Impl = Literal["auto", "precompiled", "jit", "cpu", "torch"]
Options = dict[str, Any]

NAME = "xqa"
_OWN_FUNCTIONS = {"sdpa": sdpa_attention_forward, "paged|eager": eager_paged_attention_forward}
_POSITIONAL = ("dropout", "scaling", "is_causal", "position_bias")  # what follows the mask in SDPA's function
_SAME_RESULT = {"impl", "kernel_type", "check", "batch_invariant"}
_IS_RECENT_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_SDPA_HAS_AMX = {torch.float32: False, torch.float16: has_amx_for_fp16(), torch.bfloat16: has_amx()}
_FASTER_AT_PREFILL = tuple(dtype for dtype, is_level in _SDPA_HAS_AMX.items() if _IS_RECENT_X86 and not is_level)


class SwitchedConfig:
    """A switched layer's view of its config, differing only in the attention implementation.

    The model keeps the real one, so it builds its usual masks and its other layers see no change.
    """

    def __init__(self, stock: PreTrainedConfig, rule: LayerRule, home: str, impl: Impl, report: Report) -> None:
        self.stock, self.rule, self.home, self.impl, self.report = stock, rule, home, impl, report
        self.sees_steps = type(rule).step_options is not LayerRule.step_options
        self.may_add_options = self.sees_steps or type(rule).options is not LayerRule.options

    def stock_implementation(self) -> str:
        """A config's own `__getattribute__` is two layers of Python, which take longer than a small cache's append."""
        state = {} if is_dynamo_compiling() else object.__getattribute__(self.stock, "__dict__")
        return state.get("_attn_implementation_internal") or self.stock._attn_implementation

    @property
    def _attn_implementation(self) -> str:
        name = self.stock_implementation()
        return NAME if name in SERVED_IMPLEMENTATIONS else name

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.stock, name)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if args:
        kwargs |= dict(zip(_POSITIONAL, args, strict=False))
    config = module.config
    if not isinstance(config, SwitchedConfig):
        raise ValueError(f"a built model's config cannot be set to {NAME!r}: call enable(model)")
    out = None if is_dynamo_compiling() else _usual_step(config, query, key, value, attention_mask, kwargs)
    if out is None:
        call = _Call(module, query, key, value, attention_mask, kwargs)
        if isinstance(out := call.serve(), str):
            note(config.report, out, expected=call.is_prefill or module.training)
            return call.pass_on(out)
    note(config.report, None)
    return out, None


def _usual_step(config: SwitchedConfig, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: Options) -> Any:
    """The output for one query with no option but a scale and a mask. None leaves the call to `_Call`.

    A layer's weights evict this code from the processor's caches, and `_Call` then takes longer than a short kernel.
    """
    source = source_of(key, value)
    if type(query) is not Tensor or query.shape[2] != 1 or config.may_add_options or type(source) in (Latent, Packed):
        return None
    if not USUAL.issuperset(kwargs) or kwargs.get("dropout") or _obstacle(config, query, key, value, (mask,), kwargs):
        return None
    q, options = query.transpose(1, 2), {} if mask is None else mask_options(mask, None, query, False)
    options["impl"], options["scale"] = config.impl, kwargs.get("scaling")
    if config.impl == "auto" and query.is_cpu:
        options["impl"] = "cpu"  # an implementation that is named runs or refuses, so nobody need ask first
    elif kernel_obstacle(q, key, value, options, source):
        return None
    try:
        return attend(q, key, value, **options)
    except (TypeError, ValueError, xqa.UnsupportedError):
        return None


def _obstacle(config: SwitchedConfig, query: Tensor, key: Tensor, value: Tensor, masks: Any, more: Options) -> Any:
    """Why xqa would not give what stock attention gives, or None. `more` may hold other tensors of the call."""
    implementation, keys = config.stock_implementation(), key.shape
    if implementation == "eager" and "attentions" in (_active_collector.get() or ()):
        return "the model records attention weights"  # which not every layer passes on as a keyword
    if torch.jit.is_tracing():
        return "torch.jit.trace cannot follow xqa"
    if _is_replaced(implementation, config.home):
        return f"transformers' {implementation!r} function has been wrapped or replaced, and xqa's has not"
    if not query.dtype == key.dtype == value.dtype:
        return f"queries, keys and values are {query.dtype}, {key.dtype} and {value.dtype}"
    if torch.is_grad_enabled() and any(
        getattr(tensor, "requires_grad", False) for tensor in (query, key, value, *masks, *more.values())
    ):
        return "gradients are needed; use torch.no_grad()"
    if keys[0] != query.shape[0]:
        return "the model broadcasts its keys or values"
    for mask in masks:
        if mask is not None and (mask.ndim != 4 or mask.shape[3] != keys[2] or mask.dtype not in MASK_TYPES):
            return "the mask is not a bool or float [batch, heads, queries, keys]"
    return None


class _Call:
    """What a layer has handed to its attention function."""

    def __init__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: Options) -> None:
        self.layer, self.query, self.key, self.value, self.mask = layer, query, key, value, mask
        self.config, self.given, self.kwargs = layer.config, kwargs, kwargs
        self.implementation = self.config.stock_implementation()
        self.is_prefill = _is_prefill(query.shape[2], key.shape[2], mask)

        self.source = source = source_of(key, value)
        self.latent = source if isinstance(source, Latent) else None
        stored = source if self.latent is None else source_of(self.latent.latent, self.latent.rotary)
        self.packed = stored if isinstance(stored, Packed) and stored.stands_for(mask, kwargs) else None
        if isinstance(stored, Packed):
            self.kwargs = {name: setting for name, setting in kwargs.items() if name not in SCHEDULER_KEYWORDS}
        if self.implementation == "sdpa" and "softcap" in kwargs:  # which stock's SDPA never applies
            self.kwargs = self.kwargs | {"softcap": None}

    def serve(self) -> Tensor | str:
        """The output, `[batch, queries, heads, dim]`, or why xqa does not give it."""
        options = self.config.rule.options(self.layer, self.kwargs)
        if options is None:
            unknown = unknown_keywords(self.kwargs)
            return f"the layer's rule does not take {unknown[0]}" if unknown else "the layer's rule leaves the call"
        added = self.config.may_add_options and (self.config.sees_steps or bool(added_options(options, self.kwargs)))
        if self.is_prefill and not (added or self.packed or self._is_faster_at_prefill(options)):
            return "prefill"
        masks = self.mask, self.kwargs.get("position_bias")
        if obstacle := _obstacle(self.config, self.query, self.key, self.value, masks, options):
            return obstacle
        if self.is_prefill and self.query.shape[2] > self.key.shape[2] and self._is_causal_without_mask():
            return "causal queries outnumber the keys"

        q, options = self.query.transpose(1, 2), self._with_tokens(options, added)
        if self.latent is not None and (self.packed or not self.is_prefill):  # expanded, a third of the arithmetic
            rotary, plain = self.latent.queries(q)
            scaled = {"scale": q.shape[3] ** -0.5} | options | {"qv": plain}
            out = self._attend(rotary, self.latent.rotary, self.latent.latent, scaled)
            if not isinstance(out, str):
                return self.latent.output(out)
            if self.packed:
                return out
        return self._attend(q, self.key, self.value, options)

    def pass_on(self, cause: str) -> tuple[Tensor, Tensor | None]:
        """Runs stock attention, with whatever the layer's rule adds to the call."""
        stock, key, value = self._stock_function(), dense(self.key), dense(self.value)
        if not self.config.may_add_options:
            return stock(self.layer, self.query, key, value, self.mask, **self.given)

        rule, mask, kwargs, unknown = self.config.rule, self.mask, self.given, unknown_keywords(self.kwargs)
        known = {name: setting for name, setting in self.kwargs.items() if name not in unknown}
        options = rule.options(self.layer, self.kwargs) or rule.options(self.layer, known) or {}
        added, options = added_options(options, self.kwargs), self._with_tokens(options, True)
        if self.config.sees_steps and not self.packed:
            added |= rule.step_options(self.layer, _step(self.query.transpose(1, 2), key, value, options))
        lost = added.keys() - _SAME_RESULT - {"scale"}
        if "scale" in added:
            kwargs = kwargs | {"scaling": added["scale"]}
        if lost & {"mask", *VISIBILITY} and not self.packed:
            mask = mask_for_stock(mask, self.query, key.shape[2], options | added, added.get("mask"))
            lost -= {"mask", *VISIBILITY}

        # A rule may only be describing what stock attention does with a keyword, or in a function of the model's own.
        has_own_function = self.implementation == "eager" and not self.config.home.startswith("transformers.")
        if lost and not has_own_function and FLAGS.issuperset(unknown):
            raise RuntimeError(f"stock attention cannot apply the rule's {min(lost)}, but must take this call: {cause}")
        return stock(self.layer, self.query, key, value, mask, **kwargs)

    def _is_faster_at_prefill(self, options: Options) -> bool:
        """Where that has been measured."""
        is_long = self.query.shape[2] > MAX_DRAFTS and "token_indices" not in options
        return is_long and self.query.is_cpu and self.query.dtype in _FASTER_AT_PREFILL

    def _is_causal_without_mask(self) -> bool:
        """Only SDPA is, and from the first key: a static cache's spare slots come last."""
        if self.mask is not None or self.query.shape[2] == 1 or self.implementation != "sdpa":
            return False
        asked = self.kwargs.get("is_causal")
        return getattr(self.layer, "is_causal", True) if asked is None else asked

    def _with_tokens(self, options: Options, needs_positions: bool) -> Options:
        """Adds what each query sees."""
        if self.packed:
            return {"impl": self.config.impl} | self.packed.narrowed(options)
        bias = self.kwargs.get("position_bias")
        seen = mask_options(self.mask, bias, self.query, needs_positions)
        if self._is_causal_without_mask():
            batch, _, queries, _ = self.query.shape
            seen |= {"causal": True, "seq_lens": torch.full((batch,), queries, device=self.query.device)}
        return _merged({"impl": self.config.impl} | seen, options)

    def _attend(self, q: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor | str:
        if obstacle := kernel_obstacle(q, key, value, options, self.source):
            return obstacle
        if self.packed:
            step = self.packed.step(q, options, is_latent=key is not self.key)
            more = self.config.rule.step_options(self.layer, step)
            return xqa.decode_attention(step.q, step.kv, step.seq_lens, **step.options | more)[None]
        if self.config.sees_steps:
            options = _merged(options, self.config.rule.step_options(self.layer, _step(q, key, value, options)))
        return attend(q, key, value, **options)

    def _stock_function(self) -> Callable[..., Any]:
        if self.implementation == "eager":
            return eager_attention(self.config.home)  # type: ignore[return-value]
        has_passed_a_wrapper = ALL_ATTENTION_FUNCTIONS[NAME] is not attention
        return (_OWN_FUNCTIONS if has_passed_a_wrapper else ALL_ATTENTION_FUNCTIONS)[self.implementation]


def _merged(options: Options, more: Options) -> Options:
    """A rule's mask narrows the model's."""
    if "mask" in options and "mask" in more:
        return options | more | {"mask": joined(options["mask"], more["mask"])}
    return options | more


def _step(q: Tensor, key: Tensor, value: Tensor, options: Options) -> Step:
    options = {"seq_lens": torch.full((len(q),), key.shape[2], device=q.device)} | options
    kv = xqa.KVLinearBuffer(dense(key).detach(), dense(value).detach(), layout="HND")
    return Step(q.detach(), kv, options.pop("seq_lens"), options)


def _is_prefill(queries: int, keys: int, mask: Tensor | None) -> bool:
    if queries == 1:
        return False
    if is_torchdynamo_exporting():  # a comparison would narrow the range of a dynamic length
        return statically_known_true(queries > MAX_DRAFTS)
    # Dynamo makes a constant of a branch, but not of a comparison.
    return True if queries > MAX_DRAFTS or queries >= keys or mask is None else False  # noqa: SIM210


@torch.compiler.assume_constant_result
def _is_replaced(implementation: str, home: str) -> bool:
    """Whether stock attention would run somebody's code that this call has not met. Libraries wrap every name."""
    if implementation == "eager":
        author = getattr(eager_attention(home), "__globals__", {}).get("__name__", "")
        return home.startswith("transformers.") and not author.startswith("transformers.")
    functions = ALL_ATTENTION_FUNCTIONS
    return functions[implementation] is not _OWN_FUNCTIONS[implementation] and functions[NAME] is attention
