"""Matrix kernels for Triton to compile. Its layouts are known to be right on hardware, and owe nothing to ours."""

import functools
import re

import numpy as np
import triton
import triton.language as tl
from simulator import Handle, TensorMap, gpu
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def prepare(arch, kernel, arguments, constants, warps=4, without=None):
    """Returns the PTX and a launcher.

    `arguments` holds (Triton type, value) pairs, with arrays for descriptors. `without` is an instruction to delete.
    """
    types = [kind for kind, _ in arguments] + ["constexpr"] * len(constants)
    hints = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind[0] == "*" or kind == "i64"}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    options = {"num_warps": warps, "num_stages": 3, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", int(arch[3:]), 32), options=options)

    device, values = gpu(arch), []
    descriptors = iter(getattr(compiled.metadata, "tensordesc_meta", None) or [])
    for kind, value in arguments:
        if kind.startswith("tensordesc"):
            layout = next(descriptors)
            values.append(TensorMap(device, value, layout["block_size"], [0, 32, 64, 128][layout["swizzle"]]))
            values += [*value.shape, *(np.int64(stride // value.itemsize) for stride in value.strides)]
        else:
            values.append(np.int64(value) if kind == "i64" else value)
    image = re.sub(f"{without}[^;]*;", "", compiled.asm["ptx"]).encode() if without else compiled.asm["cubin"]
    function = device.load(image, compiled.metadata.name)
    device.cuFuncSetAttribute(function, 8, compiled.metadata.shared)
    shape = {"block": 32 * warps, "shared": compiled.metadata.shared}
    # Triton appends two scratch pointers.
    return compiled.asm["ptx"], functools.partial(device.launch, function, *values, Handle(), Handle(), **shape)


@triton.jit
def load_tile(pointer, row, column, rows: tl.constexpr, columns: tl.constexpr, height, width, transposed: tl.constexpr):
    i, j = row + tl.arange(0, rows)[:, None], column + tl.arange(0, columns)[None, :]
    return tl.load(pointer + (j * height + i if transposed else i * width + j))


@triton.jit
def store_tile(pointer, tile):
    tl.store(
        pointer + tl.arange(0, tile.shape[0])[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :], tile
    )


@triton.jit
def matmul(a, b, c, depth, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, a_t: tl.constexpr, b_t: tl.constexpr):
    total = tl.zeros((m, n), tl.float32)
    for at in range(0, depth, k):
        total = tl.dot(load_tile(a, 0, at, m, k, m, depth, a_t), load_tile(b, at, 0, k, n, depth, n, b_t), total)
    store_tile(c, total)


@triton.jit
def matmul_by_tma(a, b, c, depth, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, b_t: tl.constexpr):
    total = tl.zeros((m, n), tl.float32)
    for at in range(0, depth, k):
        total = tl.dot(a.load([0, at]), b.load([0, at]).T if b_t else b.load([at, 0]), total)
    c.store([0, 0], total.to(tl.float16))


@triton.jit
def softmax_between_products(a, b, c, out, m: tl.constexpr, n: tl.constexpr):
    """The second product takes its left side from registers."""
    scores = tl.dot(load_tile(a, 0, 0, m, n, m, n, False), load_tile(b, 0, 0, n, n, n, n, True))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    product = tl.dot(weights.to(c.dtype.element_ty), load_tile(c, 0, 0, n, n, n, n, False))
    store_tile(out, product / tl.sum(weights, 1)[:, None])


@triton.jit
def copy_box(source, out, i, j, k, rows: tl.constexpr, columns: tl.constexpr):
    """Reads what TMA has swizzled with ordinary loads."""
    store_tile(out, source.load([i, j, k]).reshape(rows, columns))
