"""vLLM's cache types, each as views of the bytes that vLLM allocates: `[blocks, heads, block_size, record]`."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

import xqa
from xqa import Encoded, KVFormat

from ._batch import XQAMetadata
from ._limits import log, refuse, refuse_moving_4_bits

_PLAIN = {"auto": None, "float16": "fp16", "bfloat16": "bf16", "fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "e5m2"}
FORMATS = _PLAIN | {"int8_per_token_head": "int8-scaled", "fp8_per_token_head": "fp8-scaled", "nvfp4": "nvfp4"}
LATENT_FORMATS = _PLAIN | {
    "fp8_ds_mla": "deepseek",
    "nvfp4_ds_mla": replace(KVFormat.of("nvfp4"), rotary_dtype=torch.float8_e4m3fn, scales_last=True),
}
INDEX_FORMATS = {"fp8": "fp8-scaled", "bf16": "bf16", "fp32": "fp32"}


def with_room_for_scales(spec: Any) -> Any:
    """vLLM leaves it to the backend to size a page that holds more than keys and values."""
    if spec.state_content_bytes is not None:
        return spec
    if spec.kv_quant_mode.is_per_token_head:
        record = sum(map(KVFormat.of("int8-scaled").vector_bytes, (spec.head_size, spec.head_size_v)))
        return replace(spec, state_content_bytes=record)
    if spec.kv_quant_mode.is_nvfp4:
        if spec.head_size_v != spec.head_size:
            refuse("kv_cache_dtype=nvfp4 with values of another size than keys")
        record = KVFormat.of("nvfp4").vector_bytes(spec.head_size)
        return replace(spec, num_head_slots=2 * spec.num_kv_heads, state_content_bytes=record)
    return spec


def planes(format: KVFormat, pool: Tensor, dim: int, sides: int) -> list[Encoded]:
    """Pages that are not made of records: each has all its keys, then their scales, then any values in the same way."""
    order = (0, 1, 2, 3) if pool[0].is_contiguous() else (0, 2, 1, 3)
    if not pool.permute(order)[0].is_contiguous():
        refuse("a cache of NVFP4 or of index keys in a VLLM_KV_CACHE_LAYOUT that scatters a block")
    rows, parts = pool[:, : pool.shape[1] // sides].permute(order).shape[1:3], format.parts(dim)
    sizes = [rows.numel() * count * dtype.itemsize for count, dtype in parts.values()]
    pieces = iter(pool.permute(order).view(len(pool), -1).view(torch.uint8).split(sizes * sides, dim=-1))
    return [
        Encoded(*(next(pieces).view(dtype).unflatten(1, (*rows, -1)).permute(order) for _, dtype in parts.values()))
        for _ in range(sides)
    ]


class LayerCache:
    """One layer's cache. `dims` and `scales` are those of its keys and of its values."""

    formats: ClassVar[dict[str, Any]] = FORMATS
    is_latent, setting = False, "kv_cache_dtype"

    def __init__(self, name: str, heads: int, kv_heads: int, dims: tuple[int, int]) -> None:
        self.name, self._heads, self._kv_heads, self._value_dim = name, heads, kv_heads, dims[1]
        self.config, self.device = get_current_vllm_config(), current_platform.device_type
        self._dtype = torch.get_default_dtype()  # the model's, while it is built
        if name not in self.formats or (name.endswith("_ds_mla") and dims[0] != 576):  # vLLM fixes such records' size
            refuse(f"{self.setting}={name} with head size {dims[0]}")
        self.format = KVFormat.of(self.formats[name] or self._dtype)
        self._has_layer_scales = name == "nvfp4" or (self.format.is_narrow and self.format.scale_dtype is None)
        self._no_table = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        self._pool: Callable[[], Tensor | None] = lambda: None
        self._kv: xqa.KVBlockArray | None = None
        refuse_moving_4_bits(name, self.config.kv_transfer_config)
        if obstacle := self._obstacle_to_kernels(dims):
            refuse(f"{self.setting}={name} with {self._dtype} and head size {dims[0]} ({obstacle})")
        log.info_once("Using xqa for attention.")

    def view(self, pool: Tensor, dims: tuple[int, int], scales: tuple[Any, Any]) -> xqa.KVBlockArray:
        """A reader then sets the block table.

        Taking views costs more than a short request, so they are kept, but no longer than vLLM keeps `pool`: it frees
        the one that it profiles with, and the next may get its address.
        """
        if self._kv is None or self._pool() is not pool:
            keys, values = self._keys_and_values(pool.detach(), *dims)  # views of `pool` itself could keep it alive
            self._kv = cast(xqa.KVBlockArray, KVFormat.cache(keys, values, self._no_table, layout="HND"))
            self._pool = weakref.ref(pool, lambda _: setattr(self, "_kv", None))
        if self._has_layer_scales:
            self._kv.k_scale, self._kv.v_scale = scales
        return self._kv

    def as_stored(self, vectors: Any) -> tuple[Tensor, Tensor | None]:
        """Vectors, or their latent and rotary parts, as the keys' channels and any of the values' that lie apart."""
        if not self.format.rotary_dtype:
            return torch.cat(vectors, dim=-1) if isinstance(vectors, tuple) else vectors, None
        latent, rotary = vectors if isinstance(vectors, tuple) else vectors.tensor_split([self._value_dim], dim=-1)
        return rotary, latent

    def largest_step(self, dims: tuple[int, int]) -> tuple[Tensor, Any, XQAMetadata]:
        """For the memory profile, which has no cache or requests. vLLM gives the cache all that it leaves unused."""
        batch = XQAMetadata.largest(self.config, self.device)
        return *self._sample(batch.num_actual_tokens, dims), batch

    def _sample(self, queries: int, dims: tuple[int, int]) -> tuple[Tensor, Any]:
        block = 1, self._kv_heads, self.config.cache_config.block_size, dims[0]
        values: dict[str, Any] = {"value_dim": dims[1], "latent": self.is_latent}
        kv = self.format.allocate(*block, layout="HND", block_table=self._no_table, **values)
        return torch.empty(queries, self._heads, dims[0], dtype=self._dtype, device=self.device), kv

    def _obstacle_to_kernels(self, dims: tuple[int, int]) -> str | None:
        try:
            queries, kv = self._sample(1, dims)
            q, qv = self.as_stored(queries)
            verdict = xqa.explain(q, kv, self._no_table[0], qv=qv)
        except (TypeError, ValueError) as error:
            return str(error)
        return "; ".join(sorted(set(verdict.reasons.values()))) if verdict.impl in ("torch", None) else None

    def _keys_and_values(self, pool: Tensor, k_dim: int, v_dim: int) -> list[Encoded]:
        if self.name == "nvfp4":
            return planes(self.format, pool, k_dim, sides=2)
        k, v = pool.view(torch.uint8).split([self.format.vector_bytes(k_dim), self.format.vector_bytes(v_dim)], dim=-1)
        return [self.format.view(k, k_dim), self.format.view(v, v_dim)]


class LatentCache(LayerCache):
    """Its pool has no axis of heads. The values are the leading channels of the keys."""

    is_latent, formats = True, LATENT_FORMATS

    def _keys_and_values(self, pool: Tensor, k_dim: int, v_dim: int) -> list[Encoded]:
        keys = self.format.view(pool[:, None], k_dim)
        return [keys, self.format.latent_values(keys, v_dim)]


class IndexCache(LayerCache):
    """An indexer's keys, in the layout of vLLM's own."""

    is_latent, formats, setting = True, INDEX_FORMATS, "indexer_kv_dtype"

    def _keys_and_values(self, pool: Tensor, k_dim: int, v_dim: int) -> list[Encoded]:
        return planes(self.format, pool[:, None], k_dim, sides=1) * 2
