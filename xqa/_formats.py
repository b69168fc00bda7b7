"""How keys or values are stored: the one definition of each format's tensors, bytes and name."""

import operator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from xqa import _C
from xqa._caches import KVBlockArray, KVLinearBuffer, Layout, flattened
from xqa._dispatch.call import E8M0, FP4, channels_of
from xqa._dispatch.execute import meta_reader
from xqa._numbers import LARGEST, choose_scales, narrowed, widened, with_scales

_E4M3 = torch.float8_e4m3fn
_WIDE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_TYPES: dict[str, tuple[torch.dtype | None, ...]] = {
    "dtype": (*_WIDE_TYPES, *LARGEST),
    "rotary_dtype": (*_WIDE_TYPES, _E4M3, None),
    "scale_dtype": (torch.float32, _E4M3, E8M0, None),
}
_ROTARY_DIM = 64


class Encoded(NamedTuple):
    """Vectors in a KVFormat. A part that the format lacks is None."""

    data: Tensor
    scales: Tensor | None = None
    rotary: Tensor | None = None


@dataclass(frozen=True)
class KVFormat:
    """How a cache stores each vector. `KVFormat.of("nvfp4")` gives a usual one by its name.

    Args:
        dtype: Of the stored channels.
        scale_dtype: Of the token scales, if there are any.
        scale_group: How many channels share a token scale. By default all do.
        rotary_dtype: In DeepSeek's latent tokens, of the last 64 channels, which are kept apart and have no scales.
        scales_last: In a packed record the scales follow those rotary channels, instead of preceding them.
    """

    dtype: torch.dtype
    scale_dtype: torch.dtype | None = None
    scale_group: int | None = None
    rotary_dtype: torch.dtype | None = None
    scales_last: bool = False

    NAMED: ClassVar[dict[str, "KVFormat"]]

    def __post_init__(self) -> None:
        for name, allowed in _TYPES.items():
            if (dtype := getattr(self, name)) not in allowed or self.dtype is None:
                raise TypeError(f"{name} must be one of {', '.join(map(str, filter(None, allowed)))}, not {dtype}")
        if self.scale_dtype is not None and not self.is_narrow:
            raise ValueError(f"scale_dtype goes with a dtype of 8 or 4 bits, not with {self.dtype}")
        if self.scale_group is not None and (self.scale_dtype is None or operator.index(self.scale_group) < 1):
            raise ValueError(f"scale_group must be positive and needs a scale_dtype, but is {self.scale_group}")
        if self.scales_last and not (self.scale_dtype and self.rotary_dtype):
            raise ValueError("scales_last needs a scale_dtype and a rotary_dtype")

    @classmethod
    def of(cls, format: "KVFormat | torch.dtype | str") -> "KVFormat":
        """The format of this name, or this dtype without token scales."""
        if not isinstance(format, str):
            return format if isinstance(format, KVFormat) else cls(format)
        if format not in cls.NAMED:
            newer = "" if FP4 and E8M0 else ". Those with 4 bits or E8M0 scales need torch 2.8"
            raise ValueError(f"no format is named {format!r}: there are {', '.join(cls.NAMED)}{newer}")
        return cls.NAMED[format]

    @property
    def is_narrow(self) -> bool:
        return self.dtype.itemsize == 1

    def parts(self, dim: int) -> dict[str, tuple[int, torch.dtype]]:
        """The elements and dtype of each part of a vector of `dim` channels, in the order of a packed record."""
        channels = dim - _ROTARY_DIM if self.rotary_dtype else dim
        group = self.scale_group or channels
        if channels < 1:
            raise ValueError(f"a head dim of {dim} leaves no channels to store as {self.dtype}")
        if channels % group or (group != channels and group % _C.SCALE_GROUP_STEP):
            rule = f"a group is the whole head, or a multiple of {_C.SCALE_GROUP_STEP} channels that divides it"
            raise ValueError(f"a head dim of {channels} cannot have a scale for each {group} channels: {rule}")
        if self.dtype == FP4 and channels % 2:
            raise ValueError(f"{self.dtype} holds pairs of channels, so the head dim must be even, not {channels}")
        data = {"data": (channels // 2 if self.dtype == FP4 else channels, self.dtype)}
        scales = {"scales": (channels // group, self.scale_dtype)} if self.scale_dtype else {}
        rotary = {"rotary": (_ROTARY_DIM, self.rotary_dtype)} if self.rotary_dtype else {}
        return data | rotary | scales if self.scales_last else data | scales | rotary

    def vector_bytes(self, dim: int) -> int:
        return sum(count * dtype.itemsize for count, dtype in self.parts(dim).values())

    def zeros(self, *shape: int, device: Any = None) -> Encoded:
        """A tensor for each part of the vectors `shape`, whose last axis counts channels."""
        parts = {}
        for name, (count, dtype) in self.parts(shape[-1]).items():  # torch cannot fill FP4 or E8M0
            part = torch.zeros(*shape[:-1], count, dtype=torch.uint8 if dtype in (FP4, E8M0) else dtype, device=device)
            parts[name] = part if part.dtype == dtype else part.view(dtype)
        return Encoded(**parts)

    def view(self, records: Tensor, dim: int) -> Encoded:
        """The parts of packed `records`, in place. Their last axis holds one vector's bytes."""
        parts, found = self.parts(dim), records.shape[-1] * records.itemsize
        sizes = [count * dtype.itemsize for count, dtype in parts.values()]
        if found != sum(sizes):
            raise ValueError(f"a record of {dim} channels takes {sum(sizes)} bytes in this format, not {found}")
        pieces = zip(parts, records.view(torch.uint8).split(sizes, dim=-1), strict=True)
        try:
            return Encoded(**{name: piece.view(parts[name][1]) for name, piece in pieces})
        except RuntimeError as error:
            raise ValueError(f"each part of a record must be aligned to its dtype: {error}") from None

    def encode(self, vectors: Tensor) -> Encoded:
        """Rounds as appending does with a `k_scale` of 1."""
        parts, values, scales, rotary = self.parts(vectors.shape[-1]), vectors.float(), None, None
        if self.rotary_dtype:
            values, rotary = values[..., :-_ROTARY_DIM], narrowed(values[..., -_ROTARY_DIM:], self.rotary_dtype)
        if self.scale_dtype:
            values, scales = choose_scales(values, self.dtype, *parts["scales"])
        return Encoded(narrowed(values, self.dtype), scales, rotary)

    @staticmethod
    def decode(data: Tensor, scales: Tensor | None = None, rotary: Tensor | None = None) -> Tensor:
        """The float32 vectors that these parts stand for, before `k_scale` or `v_scale`."""
        if any(part is not None and part.dtype == torch.uint8 for part in (data, scales, rotary)):
            raise TypeError("uint8 could hold FP8 or FP4, so view each part as the dtype that it holds")
        values = widened(data) if scales is None else with_scales(widened(data), scales)
        return values if rotary is None else torch.cat([values, rotary.float()], dim=-1)

    def allocate(
        self,
        *shape: int,
        layout: Layout,
        block_table: Tensor | None = None,
        values: "KVFormat | torch.dtype | str | None" = None,
        value_dim: int | None = None,
        latent: bool = False,
        device: Any = None,
        **options: Any,
    ) -> KVLinearBuffer | KVBlockArray:
        """A cache of zeros whose keys have this format and `shape`. It is paged if there is a `block_table`.

        `values` and `value_dim` are by default those of the keys. With `latent`, the values are the keys' leading
        channels. `device` is by default the table's, and `options` go to the cache.
        """
        if len(shape) != 4:
            raise ValueError(f"shape must be the keys' four sizes in layout {layout!r}, not {shape}")
        is_latent = latent or self.rotary_dtype is not None
        value_format = self if values is None else KVFormat.of(values)
        if is_latent and value_format != self:
            raise ValueError("latent values are the leading channels of the keys, so they have no format of their own")

        def zeros_on(device: Any) -> "tuple[Encoded, Encoded]":  # torch 2.6 cannot trace it unquoted
            keys = self.zeros(*shape, device=device)
            if is_latent:
                return keys, self.latent_values(keys, value_dim)
            return keys, value_format.zeros(*shape[:-1], shape[-1] if value_dim is None else value_dim, device=device)

        if not torch.compiler.is_compiling():
            _require_within_limits(self.cache(*zeros_on("meta"), layout=layout))
        device = block_table.device if device is None and block_table is not None else device
        return self.cache(*zeros_on(device), block_table, layout=layout, **options)

    def latent_values(self, keys: Encoded, value_dim: int | None = None) -> Encoded:
        """The first `value_dim` channels of `keys`, in place; by default all but those that are kept apart."""
        stored = keys.data.shape[-1] * (2 if self.dtype == FP4 else 1)
        value_dim = stored if value_dim is None else value_dim
        if value_dim > stored or (self.rotary_dtype and value_dim != stored):
            raise ValueError(f"value_dim is {value_dim}, but the keys have {stored} channels to serve as values")
        counts = self.parts(value_dim + (_ROTARY_DIM if self.rotary_dtype else 0))
        scales = None if keys.scales is None else keys.scales[..., : counts["scales"][0]]
        return Encoded(keys.data[..., : counts["data"][0]], scales)

    @staticmethod
    def cache(
        keys: Encoded, values: Encoded, block_table: Tensor | None = None, *, layout: Layout, **options: Any
    ) -> KVLinearBuffer | KVBlockArray:
        """A cache over these tensors. Rotary channels that are kept apart are its keys, and the rest meet `qv`."""
        if values.rotary is not None:
            raise ValueError("only keys have rotary channels, but the values are in a format with a rotary_dtype")
        k, k_scales = (keys.data, keys.scales) if keys.rotary is None else (keys.rotary, None)
        scales: dict[str, Any] = {"k_token_scales": k_scales, "v_token_scales": values.scales}
        if block_table is None:
            return KVLinearBuffer(k, values.data, layout=layout, **scales, **options)
        return KVBlockArray(k, values.data, block_table, layout=layout, **scales, **options)


def _require_within_limits(kv: KVLinearBuffer | KVBlockArray) -> None:
    """Has the core check a call with no queries."""
    dtype = next((x.dtype for x in (kv.k, kv.v) if x.itemsize > 1), torch.float16)
    q = kv.k.new_empty(0, kv.k.shape[1 if kv.layout == "HND" else 2], channels_of(kv.k), dtype=dtype)
    meta_reader.read(flattened({"q": q, "seq_lens": q.new_empty(0, dtype=torch.int32)}, kv)).check_arguments()


KVFormat.NAMED = {
    "fp32": KVFormat(torch.float32),
    "fp16": KVFormat(torch.float16),
    "bf16": KVFormat(torch.bfloat16),
    "int8": KVFormat(torch.int8),
    "fp8": KVFormat(_E4M3),
    "e5m2": KVFormat(torch.float8_e5m2),
    "int8-scaled": KVFormat(torch.int8, torch.float32),
    "fp8-scaled": KVFormat(_E4M3, torch.float32),
    "deepseek": KVFormat(_E4M3, torch.float32, 128, rotary_dtype=torch.bfloat16),
}
if FP4 and E8M0:
    KVFormat.NAMED |= {
        "mxfp8": KVFormat(_E4M3, E8M0, 32),
        "nvfp4": KVFormat(FP4, _E4M3, 16),
        "mxfp4": KVFormat(FP4, E8M0, 32),
    }
