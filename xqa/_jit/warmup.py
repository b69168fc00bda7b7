"""Compiles a model's CUDA kernels into the JIT cache ahead of time."""

import os
import re
import sys
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from xqa import _C
from xqa._formats import KVFormat
from xqa._jit.model_config import Config, LayerShape, read_model
from xqa._jit.sample_calls import FEATURES, calls_of
from xqa._numbers import count_of

DType = torch.dtype | str

_MOST = 65535  # of any count
_SIXTEEN_BIT = (torch.bfloat16, torch.float16)
# Types that are no format's name.
_SHORT_NAMES = {"fp4": "float4_e2m1fn_x2", "fp8_e5m2": "float8_e5m2", "e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}


def warmup(
    model: str | os.PathLike[str] | Config | None = None,
    *,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    value_dim: int | None = None,
    softcap: bool = False,
    alibi: bool = False,
    arch: int | str | Iterable[int | str] | None = None,
    dtype: DType | None = None,
    cache_dtype: KVFormat | DType | None = None,
    value_cache_dtype: KVFormat | DType | None = None,
    token_scale_dtype: DType | None = None,
    token_scale_group: int | None = None,
    features: str | Iterable[str] = (),
    draft_len: int = 0,
    tensor_parallel_size: int = 1,
    progress: bool = False,
    dry_run: bool = False,
) -> dict[str, bool]:
    """Compiles every CUDA kernel that a model can need into the JIT cache. With `arch` it needs no GPU.

    The options are those of `xqa warmup`, in docs/jit.md. Returns for each kernel's name whether it was compiled now
    rather than found in the cache.
    """
    draft_len = count_of("draft_len", draft_len, 0, _MOST)
    devices = count_of("tensor_parallel_size", tensor_parallel_size, 1, _MOST)
    archs, named = _archs(arch), _words(features) + ["softcap"] * bool(softcap) + ["alibi"] * bool(alibi)
    if unknown := [name for name in named if name not in FEATURES]:
        raise ValueError(f"features must be among {', '.join(FEATURES)}, not {unknown[0]!r}")
    has_shapes = softcap or alibi or any(size is not None for size in (heads, kv_heads, head_dim, value_dim))
    if model is None:
        layers = [_explicit_layer(heads, kv_heads, head_dim, value_dim)] if has_shapes or archs else []
        model_dtype = None
    elif has_shapes:
        raise ValueError("give either a model or explicit shapes, not both")
    else:
        shape = read_model(model)
        layers, model_dtype = list(shape.layers), shape.dtype

    sides = {"cache_dtype": cache_dtype, "value_cache_dtype": value_cache_dtype or cache_dtype}
    hinted = [each for each in map(_dtype, [*sides.values(), model_dtype]) if each in _SIXTEEN_BIT][:1]
    if dtype and _dtype(dtype) not in _SIXTEEN_BIT:
        raise ValueError(f"dtype must be bfloat16 or float16, not {dtype}")
    queries = [_dtype(dtype)] if dtype else hinted or _SIXTEEN_BIT
    formats = [(query, *_formats(query, sides, token_scale_dtype, token_scale_group)) for query in queries]
    layers = [_shard(_with_features(layer, named), devices) for layer in layers]
    specs = _specs(layers, formats, archs, draft_len)
    return dict.fromkeys(specs, False) if dry_run else _compile(specs, progress)


def _specs(
    layers: list[LayerShape], formats: list[tuple[torch.dtype, KVFormat, KVFormat]], archs: list[int], draft_len: int
) -> dict[str, _C.KernelSpec]:
    """A layer that no kernel serves is named and left out, unless every layer is such."""
    specs: dict[str, _C.KernelSpec] = {}
    refusals, layers = [], list(dict.fromkeys(layers))
    for layer in layers:
        try:
            for types in formats:
                specs |= {repr(spec): spec for spec in _C.kernels_for(list(calls_of(layer, *types, draft_len)), archs)}
        except (ValueError, _C.UnsupportedError) as error:
            heads, dims = f"{layer.heads} heads on {layer.kv_heads} KV heads", f"{layer.head_dim} and {layer.value_dim}"
            refusals.append(type(error)(f"no CUDA kernel serves {heads} of {dims} channels: {error}"))
    if refusals and len(refusals) == len(layers):
        raise refusals[0]
    for refusal in dict.fromkeys(map(str, refusals)):
        warnings.warn(f"skipped a layer: {refusal}", stacklevel=3)
    return specs


def _explicit_layer(heads: int | None, kv_heads: int | None, head_dim: int | None, value_dim: int | None) -> LayerShape:
    if heads is None or head_dim is None:
        raise ValueError("give a model, or heads and head_dim")
    kv_heads = heads if kv_heads is None else kv_heads
    return LayerShape(heads, kv_heads, head_dim, head_dim if value_dim is None else value_dim)


def _words(given: object) -> list[str]:
    """Of one value or several, each of which may be a list in a string."""
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [word for value in values for word in re.split(r"[,;\s]+", str(value)) if word]


def _with_features(layer: LayerShape, features: list[str]) -> LayerShape:
    if "index_scores" in layer.features:  # a config's indexer is apart from the attention that these describe
        return layer
    if "qv" in features and layer.values_in_keys and layer.head_dim > layer.value_dim:  # the rotary part is kept apart
        layer = replace(layer, head_dim=layer.head_dim - layer.value_dim, values_in_keys=False)
    return replace(
        layer, values_in_keys=layer.values_in_keys or "latent" in features, features=(*layer.features, *features)
    )


def _shard(layer: LayerShape, devices: int) -> LayerShape:
    """One device's heads. KV heads are replicated when there are fewer of them than devices."""
    for size in "heads", "kv_heads", "head_dim", "value_dim":
        count_of(size, getattr(layer, size), 1, _MOST)
    if layer.heads % layer.kv_heads:
        raise ValueError(f"{layer.heads} heads are not a multiple of {layer.kv_heads} kv_heads")
    if "index_scores" in layer.features:  # every device runs all of an indexer
        return layer
    if layer.heads % devices or (layer.kv_heads % devices and devices % layer.kv_heads):
        raise ValueError(
            f"tensor_parallel_size {devices} does not split {layer.heads} heads and {layer.kv_heads} kv_heads evenly"
        )
    return replace(layer, heads=layer.heads // devices, kv_heads=max(layer.kv_heads // devices, 1))


def _archs(arch: int | str | Iterable[int | str] | None) -> list[int]:
    names = [str(each) for _, each, _ in _C.cuda_devices()] if arch is None else _words(arch) or [""]
    archs = []
    for name in names:
        if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", name.lower())):
            raise ValueError(f"arch must look like sm_90, 90 or 9.0, not {name!r}")
        if int(match[1]) < 8:
            raise ValueError(f"arch must be sm_80 or newer, not {name}")
        archs.append(int(match[1] + match[2]))
    return archs


def _dtype(given: object) -> Any:
    """Of a dtype's name or a format's. None if it is neither."""
    name = str(given).lower().removeprefix("torch.")
    found = KVFormat.NAMED[name].dtype if name in KVFormat.NAMED else getattr(torch, _SHORT_NAMES.get(name, name), None)
    return given.dtype if isinstance(given, KVFormat) else found if isinstance(found, torch.dtype) else None


def _formats(
    query: torch.dtype, sides: dict[str, Any], scale_dtype: DType | None, group: int | None
) -> tuple[KVFormat, KVFormat]:
    group = None if group is None else count_of("token_scale_group", group, 1, _MOST)
    formats = []
    for argument, given in sides.items():
        try:
            named = given if isinstance(given, KVFormat) else KVFormat.NAMED.get(str(given).lower())
            format = named or KVFormat(_dtype(given or query))
        except TypeError:
            raise ValueError(f"{argument} must be a dtype or one of {', '.join(KVFormat.NAMED)}, not {given}") from None
        if not format.is_narrow and format.dtype != query:
            raise ValueError(f"{argument} must be {str(query).removeprefix('torch.')} or of 8 or 4 bits, not {given}")
        if format.is_narrow and (scales := scale_dtype or format.scale_dtype):
            try:
                found: Any = _dtype(scales) or scales  # an unknown name goes on, to be refused
                format = replace(format, scale_dtype=found, scale_group=group or format.scale_group)
            except TypeError as error:
                raise ValueError(f"token_{error}") from None
        formats.append(replace(format, rotary_dtype=query) if format.rotary_dtype in _SIXTEEN_BIT else format)
    keys, values = formats
    if (scale_dtype or group) and not (keys.scale_dtype or values.scale_dtype):
        raise ValueError("token scales need a token_scale_dtype, and a cache_dtype of 8 or 4 bits")
    return keys, values


def _compile(specs: dict[str, _C.KernelSpec], progress: bool) -> dict[str, bool]:
    def compile_one(spec: _C.KernelSpec) -> bool:
        result = _C.jit_compile(spec)
        if result.not_stored:
            raise OSError(f"the JIT cache cannot keep the kernels: {result.not_stored}")
        return result.compiled

    compiled = {}
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:  # `map` cancels the rest when one fails
        for name, is_new in zip(specs, pool.map(compile_one, specs.values()), strict=True):
            compiled[name] = is_new
            if progress:
                _draw_progress(len(compiled), len(specs))
    return compiled


def _draw_progress(done: int, total: int) -> None:
    """Redraws one line on a terminal, and adds a line in a build log."""
    bar = "#" * (30 * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    print(f"[{bar:<30}] {done}/{total} kernels", end=end, file=sys.stderr, flush=True)
