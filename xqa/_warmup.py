"""Compiles a model's CUDA kernels into the JIT cache ahead of time."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace

import torch

from xqa import _C
from xqa._model_config import Config, LayerShape, read_model

_SIXTEEN_BIT = ("bfloat16", "float16")
_EIGHT_BIT = ("float8_e4m3fn", "int8")
_DTYPE_SPELLINGS = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
}
# With this many query tokens or more, every shape has reached its largest row tile.
_LONG_QUERY = 64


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
    dtype: torch.dtype | str | None = None,
    cache_dtype: torch.dtype | str | None = None,
    draft_len: int = 0,
    tensor_parallel_size: int = 1,
    progress: bool = False,
) -> dict[str, bool]:
    """Compiles every CUDA kernel that a model can need into the JIT cache. With `arch` it needs no GPU.

    Args:
        model: A Hugging Face model name, a `config.json` or its folder, or the parsed config. Or give `heads`,
            `head_dim` and, where they apply, `kv_heads`, `value_dim`, `softcap` and `alibi`.
        arch: One or more architectures, such as `"sm_90"`. The default is this machine's GPUs'.
        dtype: The queries': float16 or bfloat16. The default is the model's, or both if it is neither.
        cache_dtype: `"fp8"` or `"int8"` for an 8-bit cache. The default is `dtype`.
        draft_len: Covers a `draft_mask` over this many draft tokens or fewer, and the token before them. Causal
            queries of any length are always covered.
        tensor_parallel_size: The number of devices that the heads are split between.
        progress: Draws a progress bar on stderr.

    Returns:
        For each kernel's name, whether it was compiled now rather than found in the cache.
    """
    _require_count("draft_len", draft_len, minimum=0)
    _require_count("tensor_parallel_size", tensor_parallel_size)
    model_dtype = None
    if model is None:
        layers: tuple[LayerShape, ...] = (_explicit_layer(heads, kv_heads, head_dim, value_dim, softcap, alibi),)
    elif softcap or alibi or any(size is not None for size in (heads, kv_heads, head_dim, value_dim)):
        raise ValueError("give either a model or explicit shapes, not both")
    else:
        shape = read_model(model)
        layers, model_dtype = shape.layers, shape.dtype

    specs = {
        repr(spec): spec
        for target in _archs(arch)
        for query_type, cache_type in _dtypes(dtype, cache_dtype, model_dtype)
        for layer in layers
        for spec in _specs(_shard(layer, tensor_parallel_size), target, query_type, cache_type, draft_len)
    }
    return _compile(specs, progress)


def _require_count(name: str, value: int, minimum: int = 1, maximum: int = 65535) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")


def _explicit_layer(
    heads: int | None, kv_heads: int | None, head_dim: int | None, value_dim: int | None, softcap: bool, alibi: bool
) -> LayerShape:
    if heads is None or head_dim is None:
        raise ValueError("give a model, or heads and head_dim")
    kv_heads = heads if kv_heads is None else kv_heads
    return LayerShape(heads, kv_heads, head_dim, head_dim if value_dim is None else value_dim, False, softcap, alibi)


def _shard(layer: LayerShape, devices: int) -> LayerShape:
    """One device's heads. KV heads are replicated when there are fewer of them than devices."""
    _require_count("heads", layer.heads)
    _require_count("kv_heads", layer.kv_heads)
    _require_count("head_dim", layer.head_dim, maximum=_C.MAX_HEAD_DIM)
    _require_count("value_dim", layer.value_dim, maximum=_C.MAX_VALUE_DIM)
    if layer.heads % layer.kv_heads:
        raise ValueError(f"{layer.heads} heads are not a multiple of {layer.kv_heads} kv_heads")
    if layer.heads % devices or (layer.kv_heads % devices and devices % layer.kv_heads):
        raise ValueError(
            f"tensor_parallel_size {devices} does not split {layer.heads} heads and {layer.kv_heads} kv_heads evenly"
        )
    return replace(layer, heads=layer.heads // devices, kv_heads=max(layer.kv_heads // devices, 1))


def _archs(arch: int | str | Iterable[int | str] | None) -> list[int]:
    if arch is None:
        try:
            arch = [device_arch for _, device_arch, _ in _C.cuda_devices()]
        except _C.UnsupportedError:
            arch = []
    names = [arch] if isinstance(arch, int | float | str) else arch
    archs = [_parse_arch(part) for name in names for part in re.split(r"[,;\s]+", str(name)) if part]
    if not archs:
        raise ValueError("there is no GPU here to take the architecture from: give one, as in --arch sm_90")
    return archs


def _parse_arch(name: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", name.lower())
    if match is None:
        raise ValueError(f"arch must look like sm_90, 90 or 9.0, not {name!r}")
    arch = int(match[1] + match[2])
    if arch < 80:
        raise ValueError(f"arch must be sm_80 or newer, not {name}")
    return arch


def _dtype_name(dtype: torch.dtype | str) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _dtypes(
    dtype: torch.dtype | str | None, cache_dtype: torch.dtype | str | None, model_dtype: str | None
) -> list[tuple[str, str]]:
    """Pairs of the queries' and the cache's."""
    cache = None if cache_dtype is None else _dtype_name(cache_dtype)
    if cache not in (None, *_SIXTEEN_BIT, *_EIGHT_BIT):
        raise ValueError(f"cache_dtype must be bfloat16, float16, fp8 (e4m3) or int8, not {cache_dtype}")
    if dtype is not None:
        queries = [_dtype_name(dtype)]
        if queries[0] not in _SIXTEEN_BIT:
            raise ValueError(f"dtype must be bfloat16 or float16 on a GPU, not {dtype}")
        if cache in _SIXTEEN_BIT and cache != queries[0]:
            raise ValueError(f"cache_dtype must be dtype or an 8-bit type, not {cache} under {queries[0]}")
    else:
        hints = (cache, model_dtype and _dtype_name(model_dtype))
        queries = [name for name in hints if name in _SIXTEEN_BIT][:1] or list(_SIXTEEN_BIT)
    return [(query, cache or query) for query in queries]


def _specs(layer: LayerShape, arch: int, dtype: str, cache_dtype: str, draft_len: int) -> Iterator[_C.KernelSpec]:
    element_bytes = 1 if cache_dtype in _EIGHT_BIT else 2
    sizes = layer.head_dim * element_bytes | layer.value_dim * element_bytes | 16

    def attention(q_len: int, draft_mask: bool, hopper: bool) -> _C.KernelSpec:
        return _C.attention_spec(
            arch,
            hopper=hopper,
            dtype=_C.Element.__members__[dtype],
            cache_dtype=_C.Element.__members__[cache_dtype],
            dim=layer.head_dim,
            value_dim=layer.value_dim,
            rows=layer.heads // layer.kv_heads * q_len,
            alignment=sizes & -sizes,
            values_in_keys=layer.values_in_keys,
            draft_mask=draft_mask,
            softcap=layer.softcap,
            alibi=layer.alibi,
        )

    for q_len in range(1, _LONG_QUERY + 1):
        for draft_mask in (False, True) if draft_len and q_len <= draft_len + 1 else (False,):
            yield attention(q_len, draft_mask, hopper=False)
            with suppress(_C.UnsupportedError):  # what the Hopper kernel cannot serve goes to the other
                yield attention(q_len, draft_mask, hopper=True)
    yield _C.merge_spec(arch)
    yield _C.append_spec(arch)


def _compile(specs: dict[str, _C.KernelSpec], progress: bool) -> dict[str, bool]:
    def compile_one(spec: _C.KernelSpec) -> bool:
        result = _C.jit_compile(spec)
        if result.not_stored:
            raise OSError(f"the JIT cache cannot keep the kernels: {result.not_stored}")
        return result.compiled

    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
    try:
        jobs = {name: pool.submit(compile_one, spec) for name, spec in specs.items()}
        for done, job in enumerate(as_completed(jobs.values()), 1):
            job.result()
            if progress:
                _draw_progress(done, len(jobs))
        return {name: job.result() for name, job in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _draw_progress(done: int, total: int) -> None:
    """Redraws one line on a terminal, and adds a line in a build log."""
    bar = "#" * (30 * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    print(f"[{bar:<30}] {done}/{total} kernels", end=end, file=sys.stderr, flush=True)
