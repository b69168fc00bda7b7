"""CuPy arrays on a real GPU."""

import pytest
from support.gpus import needs_gpus

import xqa

pytestmark = needs_gpus(1)


def test_cupy_arrays_are_used_in_place_on_the_current_stream():
    cupy = pytest.importorskip("cupy")
    k, v = cupy.zeros((2, 1, 1, 16, 64), cupy.float16)
    q, new = cupy.ones((1, 1, 64), cupy.float16), cupy.full((1, 1, 64), 4, cupy.float16)
    seq_lens, ballast = cupy.array([5], cupy.int32), cupy.ones((8192, 8192), cupy.float32)
    kv = xqa.KVLinearBuffer(k, v, layout="HND")
    xqa.decode_attention(q, kv, seq_lens, k=cupy.zeros_like(new), v=new)  # so that the next call loads nothing
    v.fill(0)
    ramp = cupy.arange(4, dtype=cupy.float16)[:, None]
    cupy.cuda.Device().synchronize()

    with cupy.cuda.Stream(non_blocking=True):
        ballast @ ballast  # a launch on any other stream would overtake the next line
        v[0, 0, :4] = ramp
        out = xqa.decode_attention(q, kv, seq_lens, k=cupy.zeros_like(new), v=new)
        assert isinstance(out, cupy.ndarray)
        assert (out.get() == 2).all()
        assert (v[0, 0, 4].get() == 4).all()
