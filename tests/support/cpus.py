"""The paths that this CPU has, and memory in which a stray access faults."""

import ctypes
import mmap
from pathlib import Path

import torch

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
BF16 = AVX512 | {"avx512_bf16", "avx512vbmi"}
NEEDS = {"amx": BF16 | {"amx_tile", "amx_bf16"}, "avx512_bf16": BF16, "avx512": AVX512, "avx2": AVX2, "portable": set()}
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
SUPPORTED = [isa for isa, needs in NEEDS.items() if needs <= FLAGS]


def beside_a_guard_page(tensor, at_end):
    """A copy whose first or last byte is next to a page that cannot be touched."""
    page, size = mmap.PAGESIZE, tensor.nbytes
    inner = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
    for guard in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size) * at_end
    return memory[start : start + size].copy_(tensor.view(torch.uint8).flatten()).view(tensor.dtype).view(tensor.shape)
