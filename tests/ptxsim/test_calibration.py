"""Holds the simulator to kernels that Triton compiles, so that it cannot share a misreading with the product."""

import numpy as np
import pytest
import torch
import triton_kernels
from simulator import DriverError, aligned, zeros

MMA, WGMMA, TMA = "mma.sync", "wgmma.mma_async", "cp.async.bulk.tensor"


def run(arch, kernel, arguments, constants, expect, warps=4):
    ptx, launch = triton_kernels.prepare(arch, kernel, arguments, constants, warps)
    for instruction in expect:
        assert instruction in ptx
    for seed in range(2):
        launch(seed=seed)


def matrix(rows, columns, kind="fp16", transposed=False):
    """Random values, and their 16-bit storage."""
    generator = torch.Generator().manual_seed(rows * 1000 + columns * 2 + transposed)
    values = torch.randn(rows, columns, generator=generator).to(torch.float16 if kind == "fp16" else torch.bfloat16)
    stored = (values.T if transposed else values).contiguous().view(torch.float16)
    return values.double().numpy(), aligned(stored.numpy())


# The operands arrive by cp.async, so no error in TMA's swizzle can cancel one in wgmma's. The contiguous extent picks
# the swizzle (16, 32 or 64 values), and only an MN-major extent of 128 makes the leading byte offset matter.
@pytest.mark.parametrize(
    ("arch", "kind", "m", "n", "k", "a_t", "b_t", "warps", "expect"),
    [
        ("sm_80", "fp16", 64, 32, 32, False, False, 4, [MMA, "cp.async.cg", "x4.trans"]),
        ("sm_80", "bf16", 32, 64, 64, True, True, 4, [MMA, "cp.async.cg"]),
        ("sm_120", "bf16", 16, 16, 16, False, True, 2, [MMA]),
        ("sm_90", "fp16", 64, 16, 16, False, True, 4, [WGMMA, "cp.async.c"]),
        ("sm_90", "bf16", 64, 32, 32, False, False, 4, [WGMMA, "cp.async.cg"]),
        ("sm_90", "fp16", 64, 16, 32, False, False, 4, [WGMMA, "cp.async.c"]),
        ("sm_90", "bf16", 64, 64, 64, False, True, 4, [WGMMA, "cp.async.cg"]),
        ("sm_90", "fp16", 128, 128, 32, True, False, 8, ["m64n128k16", "cp.async.cg"]),
        ("sm_90", "bf16", 128, 256, 32, False, False, 8, ["m64n256k16", "cp.async.cg"]),
    ],
)
def test_matrix_product(arch, kind, m, n, k, a_t, b_t, warps, expect):
    depth = 5 * k
    (a, a_stored), (b, b_stored) = matrix(m, depth, kind, a_t), matrix(depth, n, kind, b_t)
    c = zeros((m, n), np.float32)
    arguments = [(f"*{kind}", a_stored), (f"*{kind}", b_stored), ("*fp32", c), ("i64", depth)]
    run(arch, triton_kernels.matmul, arguments, {"m": m, "n": n, "k": k, "a_t": a_t, "b_t": b_t}, expect, warps)
    np.testing.assert_allclose(c, a @ b, atol=1e-4)


@pytest.mark.parametrize(
    ("without", "report"),
    [
        ("bar.sync", "shared-memory race"),
        ("cp.async.wait_group", "shared-memory race"),
        ("fence.proxy.async", "missing fence.proxy.async"),
        ("wgmma.fence", "missing wgmma.fence"),
        ("wgmma.wait_group", "shared-memory race|missing wgmma.wait_group"),
    ],
)
def test_real_kernel_fails_without_its_synchronisation(without, report):
    operands = [("*bf16", matrix(64, 320)[1]), ("*bf16", matrix(320, 64)[1]), ("*fp32", zeros((64, 64), np.float32))]
    constants = {"m": 64, "n": 64, "k": 64, "a_t": False, "b_t": True}
    _, launch = triton_kernels.prepare("sm_90", triton_kernels.matmul, [*operands, ("i64", 320)], constants, 4, without)
    with pytest.raises(DriverError, match=report):
        launch()


# The matrices are smaller than the tiles, so loads are filled with zeros and stores are clipped.
@pytest.mark.parametrize(("n", "k", "b_t"), [(128, 64, False), (32, 32, True), (16, 16, False)])
def test_matrix_product_by_tma(n, k, b_t):
    depth = 5 * k - 8
    (a, a_stored), (b, b_stored) = matrix(61, depth), matrix(depth, n - 8, transposed=b_t)
    c = zeros((61, n - 8), np.float16)
    arguments = [
        (f"tensordesc<fp16[64,{k}]>", a_stored),
        (f"tensordesc<fp16[{n},{k}]>" if b_t else f"tensordesc<fp16[{k},{n}]>", b_stored),
        (f"tensordesc<fp16[64,{n}]>", c),
        ("i32", depth),
    ]
    constants = {"m": 64, "n": n, "k": k, "b_t": b_t}
    run("sm_90", triton_kernels.matmul_by_tma, arguments, constants, [TMA, WGMMA, "mbarrier.try_wait", "stmatrix"])
    np.testing.assert_allclose(c, a @ b, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("arch", "expect"), [("sm_80", MMA), ("sm_90", WGMMA)])
def test_product_from_registers(arch, expect):
    (a, a_stored), (b, b_stored), (c, c_stored) = matrix(64, 32), matrix(32, 32, transposed=True), matrix(32, 32)
    out = zeros((64, 32), np.float32)
    arguments = [("*fp16", a_stored), ("*fp16", b_stored), ("*fp16", c_stored), ("*fp32", out)]
    run(arch, triton_kernels.softmax_between_products, arguments, {"m": 64, "n": 32}, [expect, "shfl.sync", "ex2"])
    np.testing.assert_allclose(out, torch.from_numpy(a @ b).softmax(1).numpy() @ c, atol=2e-3)


@pytest.mark.parametrize("columns", [8, 16, 32, 64])
def test_tensor_copy_swizzles_as_triton_expects(columns):
    source = aligned(np.arange(3 * 20 * 72, dtype=np.uint16).reshape(3, 20, 72))
    out = zeros((2, 16, columns), np.uint16)
    arguments = [(f"tensordesc<i16[2,16,{columns}]>", source), ("*i16", out), ("i32", 1), ("i32", 7), ("i32", 16)]
    run("sm_90", triton_kernels.copy_box, arguments, {"rows": 32, "columns": columns}, [TMA])
    np.testing.assert_array_equal(out, np.pad(source, (0, 64))[1:3, 7:23, 16 : 16 + columns])
