from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from xqa._call import Call

class UnsupportedError(RuntimeError): ...

class NativeCall:
    def check_arguments(self) -> None: ...

class CallReader:
    def __init__(
        self, plain_types: tuple[type, ...], exchange_api: object, inspect: Callable[[Tensor], tuple[Any, ...]], /
    ) -> None: ...
    @staticmethod
    def fields() -> dict[str, tuple[str, Any]]: ...
    def read(self, call: Call, /) -> NativeCall: ...
    def check_types(self, call: Call, /) -> None: ...
    def check_indices(self, call: Call, /) -> None: ...
    def is_plain(self, call: Call, grad_enabled: bool, /) -> bool: ...

class ImplType:
    __members__: ClassVar[dict[str, ImplType]]

class Verdict:
    usable: bool
    kernel: str
    reason: str

class DecoderXQAImpl:
    def should_use(self, call: NativeCall, /) -> Verdict: ...
    def prepare(self, call: NativeCall, /) -> None: ...
    def run(self, call: NativeCall, threads: int, stream: int, allocate: Callable[[int], Tensor] | None, /) -> None: ...

class DecoderXQARunner:
    def __init__(self, cuda_index: int, /) -> None: ...
    def impl(self, type: ImplType, /) -> DecoderXQAImpl: ...
    def run(self, call: NativeCall, threads: int, stream: int, allocate: Callable[[int], Tensor] | None, /) -> None: ...

PRECOMPILED_ARCHS: list[int]
MAX_HEAD_DIM: int
MAX_VALUE_DIM: int

class Element:
    __members__: ClassVar[dict[str, Element]]

class KernelSpec:
    name: str
    target: str

class Cubin:
    image: bytes
    log: str

class JitResult:
    cubin: Cubin
    compiled: bool
    not_stored: str

def attention_spec(
    arch: int,
    *,
    hopper: bool = ...,
    dtype: Element = ...,
    cache_dtype: Element = ...,
    dim: int = ...,
    value_dim: int = ...,
    rows: int = ...,
    alignment: int = ...,
    values_in_keys: bool = ...,
    draft_mask: bool = ...,
    softcap: bool = ...,
    alibi: bool = ...,
) -> KernelSpec: ...
def merge_spec(arch: int, /) -> KernelSpec: ...
def append_spec(arch: int, /) -> KernelSpec: ...
def precompiled_specs(arch: int, /) -> list[KernelSpec]: ...
def precompiled_cubin(spec: KernelSpec, /) -> Cubin: ...
def jit_compile(spec: KernelSpec, /) -> JitResult: ...
def jit_cache_dir() -> Path | None: ...
def set_toolchain(cubins: Path, sources: Path, nvrtc: list[str], log: Callable[[bool, bytes], None], /) -> None: ...
def set_tuning(*, stages: int = 0, tile_tokens: int = 0, blocks_per_sm: int = 0) -> None: ...
def driver_version() -> str: ...
def cuda_devices() -> list[tuple[str, int, int]]: ...
def describe_nvrtc(library: str, /) -> tuple[str, str] | None: ...
