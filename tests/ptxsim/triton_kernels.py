"""Matrix kernels for Triton to compile. Its layouts are known to be right on hardware, and owe nothing to ours."""

import triton
import triton.language as tl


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
