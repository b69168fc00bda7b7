"""wgmma against the manual's canonical layouts, from two warpgroups that share their operands."""

import numpy as np
import pytest
from simulator import gpu, zeros

A_BYTES = 16384


def canonical(rows: int, span: int, mn_major: bool) -> tuple[np.ndarray, int, int]:
    """The byte offset of each of `rows` x 16 values, then the leading and stride byte offsets. Both leave gaps."""
    row, k = np.ogrid[:rows, :16]
    if span == 16:
        leading, stride = 128, 384
        inner = row % 8 * 2 + k % 8 * 16 if mn_major else row % 8 * 16 + k % 8 * 2
        offsets = inner + row // 8 * stride + k // 8 * leading
    elif mn_major:
        leading, stride, atom = 24 * span, 8 * span, span // 2
        offsets = row % atom * 2 + row // atom * leading + k % 8 * span + k // 8 * stride
    else:
        leading, stride = 16, 16 * span
        offsets = row % 8 * span + row // 8 * stride + k * 2
    return offsets ^ (offsets >> 7) % (span // 16) << 4, leading, stride


@pytest.mark.parametrize(
    ("n", "span", "a_layout", "b_layout"),
    [
        (8, 16, "k", "k"),
        (24, 16, "mn", "mn"),
        (48, 32, "mn", "mn"),
        (96, 64, "registers", "mn"),
        (72, 128, "k", "k"),
        (160, 128, "mn", "mn"),
        (256, 128, "k", "mn"),
        (256, 128, "registers", "mn"),
        (256, 128, "registers", "k"),
    ],
)
def test_layouts(n: int, span: int, a_layout: str, b_layout: str) -> None:
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (64, 16)), rng.integers(-9, 9, (n, 16))
    image, descriptors = zeros(5 * A_BYTES // 2, np.float16), []
    image[:] = np.nan
    for start, matrix, layout in (0, a, a_layout), (A_BYTES, b, b_layout):
        offsets, leading, stride = canonical(len(matrix), span, layout == "mn")
        image[(start + offsets) // 2] = matrix
        mode = [16, 128, 64, 32].index(span)
        descriptors.append(start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62)
    fragments = zeros((4, 8, 4, 2, 2, 2), np.float16)
    fragments[...] = a.reshape(4, 2, 8, 2, 4, 2).transpose(0, 2, 4, 3, 1, 5)

    sums = ", ".join(f"d{i}" for i in range(n // 2))
    stores = "".join(f"st.f32 [%0+{4 * i}], d{i};" for i in range(n // 2))
    left, a_transposed = ("{%3, %4, %5, %6}", "") if a_layout == "registers" else ("%1", f"{a_layout == 'mn':d},")
    source = f"""extern "C" __global__ void kernel(float* out, int4* image, int4* fragments) {{
      extern __shared__ __align__(1024) int4 s[]; const int t = threadIdx.x; const int4 a = fragments[t % 128];
      for (int i = t; i < {image.nbytes // 16}; i += 256) s[i] = image[i];
      asm volatile("fence.proxy.async;" ::: "memory"); __syncthreads();
      const auto base = __cvta_generic_to_shared(s) >> 4;
      asm volatile("{{ .reg .f32 d<{n // 2}>; wgmma.fence.sync.aligned;"
        "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{sums}}}, {left}, %2, 0, -1, 1,"
        "{a_transposed} {b_layout == "mn":d};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {stores} }}"
        :: "l"(out + t * {n // 2}), "l"(base + {descriptors[0]}ull), "l"(base + {descriptors[1]}ull),
           "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w) : "memory"); }}"""
    out, device = zeros((2, 4, 8, 4, n // 8, 2, 2), np.float32), gpu("sm_90")
    kernel = device.compile(source)
    device.cuFuncSetAttribute(kernel, 8, image.nbytes)
    device.launch(kernel, out, image, fragments, block=256, shared=image.nbytes)
    np.testing.assert_array_equal(out.transpose(0, 1, 5, 2, 4, 3, 6).reshape(2, 64, n), [-a @ b.T] * 2)
