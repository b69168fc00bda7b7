"""vLLM's cache types, each as views of the bytes that vLLM allocates: `[blocks, heads, block_size, record]`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import xqa

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_NVFP4_GROUP = 16

UNQUANTISED = ("auto", "float16", "bfloat16")


class Views(NamedTuple):
    k: Tensor
    v: Tensor
    k_token_scales: Tensor | None = None
    v_token_scales: Tensor | None = None


class CacheType(NamedTuple):
    views: Callable[[Tensor, int, int], Views]  # of a layer's pool, given the dims of keys and values
    has_layer_scales: bool = False


def _fields(records: Tensor, *fields: tuple[int, torch.dtype]) -> list[Tensor]:
    """Cuts the last dimension into consecutive fields, each of so many elements of its own type."""
    pieces = records.view(torch.uint8).split([count * dtype.itemsize for count, dtype in fields], dim=-1)
    return [piece.view(dtype) for piece, (_, dtype) in zip(pieces, fields, strict=True)]


def _key_then_value(dtype: torch.dtype | None, pool: Tensor, k_dim: int, v_dim: int) -> Views:
    return Views(*_fields(pool, (k_dim, dtype or pool.dtype), (v_dim, dtype or pool.dtype)))


def _per_token_head(dtype: torch.dtype, pool: Tensor, k_dim: int, v_dim: int) -> Views:
    k, k_scale, v, v_scale = _fields(pool, (k_dim, dtype), (1, torch.float32), (v_dim, dtype), (1, torch.float32))
    return Views(k, v, k_scale, v_scale)


def _nvfp4(pool: Tensor, k_dim: int, v_dim: int) -> Views:
    """A page is not made of records: it has all its keys, then their scales, then the same for values."""
    order = (0, 1, 2, 3) if pool[0].is_contiguous() else (0, 2, 1, 3)
    if not pool.permute(order)[0].is_contiguous():
        raise ValueError("xqa cannot serve kv_cache_dtype=nvfp4 in a VLLM_KV_CACHE_LAYOUT that scatters a block")
    blocks, heads, block_size = pool.shape[0], pool.shape[1] // 2, pool.shape[2]
    rows = pool[:, :heads].permute(order).shape[1:3]
    data = heads * block_size * k_dim // 2, torch.float4_e2m1fn_x2
    scales = heads * block_size * k_dim // _NVFP4_GROUP, _E4M3
    parts = _fields(pool.permute(order).view(blocks, -1), data, scales, data, scales)
    k, k_scales, v, v_scales = (part.view(blocks, *rows, -1).permute(order) for part in parts)
    return Views(k, v, k_scales, v_scales)


def _latent_then_rotary(dtype: torch.dtype | None, pool: Tensor, rotary_dim: int, latent_dim: int) -> Views:
    """The whole record is the key, and its leading channels are the value."""
    records = pool.view(dtype or pool.dtype)
    return Views(records, records[..., :latent_dim])


# In DeepSeek's tokens the two parts have different types, so the rotary one alone is the key.
def _deepseek_fp8(pool: Tensor, rotary_dim: int, latent_dim: int) -> Views:
    latent, scales, rotary = _fields(
        pool, (latent_dim, _E4M3), (latent_dim // 128, torch.float32), (rotary_dim, torch.bfloat16)
    )
    return Views(rotary, latent, v_token_scales=scales)


def _deepseek_nvfp4(pool: Tensor, rotary_dim: int, latent_dim: int) -> Views:
    latent, rotary, scales = _fields(
        pool, (latent_dim // 2, torch.float4_e2m1fn_x2), (rotary_dim, _E4M3), (latent_dim // _NVFP4_GROUP, _E4M3)
    )
    return Views(rotary, latent, v_token_scales=scales)


def _plain_types(views: Callable[..., Views]) -> dict[str, CacheType]:
    """The types in which a record holds elements of one type, and nothing else."""
    unquantised = {name: CacheType(partial(views, None)) for name in UNQUANTISED}
    fp8 = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": _E5M2}
    return unquantised | {name: CacheType(partial(views, dtype), has_layer_scales=True) for name, dtype in fp8.items()}


CACHE_TYPES = _plain_types(_key_then_value) | {
    "int8_per_token_head": CacheType(partial(_per_token_head, torch.int8)),
    "fp8_per_token_head": CacheType(partial(_per_token_head, _E4M3)),
    "nvfp4": CacheType(_nvfp4, has_layer_scales=True),
}
LATENT_CACHE_TYPES = _plain_types(_latent_then_rotary) | {
    "fp8_ds_mla": CacheType(_deepseek_fp8),
    "nvfp4_ds_mla": CacheType(_deepseek_nvfp4),
}


def with_room_for_scales(spec: Any) -> Any:
    """vLLM leaves it to the backend to size a page that holds more than keys and values."""
    if spec.state_content_bytes is not None:
        return spec
    if spec.kv_quant_mode.is_per_token_head:
        return replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + 2 * torch.float32.itemsize)
    if spec.kv_quant_mode.is_nvfp4:
        record = spec.head_size // 2 + spec.head_size // _NVFP4_GROUP
        return replace(spec, num_head_slots=2 * spec.num_kv_heads, state_content_bytes=record)
    return spec


def cache_type_obstacle(name: str | None, dtype: torch.dtype, head_size: int) -> str | None:
    """Why a cache type that xqa has does not suit this model."""
    dtype_name = str(dtype).removeprefix("torch.")
    needed = {"float16": "float16", "bfloat16": "bfloat16", "fp8_ds_mla": "bfloat16"}.get(name or "", dtype_name)
    if needed != dtype_name:
        return f"kv_cache_dtype={name} with dtype={dtype_name}"
    if (name == "nvfp4" and head_size % _NVFP4_GROUP) or (name in ("fp8_ds_mla", "nvfp4_ds_mla") and head_size != 576):
        return f"kv_cache_dtype={name} with head size {head_size}"
    return None


class LayerCache:
    """One layer's cache. It is kept from step to step, since taking views costs more than a short request does."""

    def __init__(self, cache_type: CacheType) -> None:
        self._type = cache_type
        self._address: int | None = None

    def view(
        self, pool: Tensor, dims: tuple[int, int], scales: tuple[Tensor, Tensor], block_table: Tensor | None = None
    ) -> xqa.KVBlockArray:
        """`dims` and `scales` are those of keys and of values. Writing by slots needs no table."""
        if pool.data_ptr() != self._address:  # vLLM replaces the pool that it profiles with
            self._no_table = torch.empty(0, 1, dtype=torch.int32, device=pool.device)
            views = self._type.views(pool, *dims)
            self._kv = xqa.KVBlockArray(**views._asdict(), block_table=self._no_table, layout="HND")
            self._address = pool.data_ptr()
        self._kv.block_table = self._no_table if block_table is None else block_table
        if self._type.has_layer_scales:
            self._kv.k_scale, self._kv.v_scale = scales
        return self._kv
