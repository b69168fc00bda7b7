"""Arrays of other libraries go in without a copy, and come out as what they were."""

import math
import sys
from unittest.mock import MagicMock

import numpy
import pytest
import torch
from support import Problem, Spec, assert_means, ramp_cache, zero_queries
from support.formats import INT8_PER_TOKEN

import xqa


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    if request.param == "cupy" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return pytest.importorskip(request.param)


def ramp(xp):
    kv = ramp_cache([3, 5])
    k, v, table, q = (xp.asarray(x.numpy()) for x in (kv.k, kv.v, kv.block_table, zero_queries(2)))
    return q, xqa.KVBlockArray(k, v, table, layout="NHD"), xp.asarray([3, 5])


def test_results_are_of_the_library_of_q(xp):
    out, lse = xqa.decode_attention(*ramp(xp), return_lse=True)
    assert type(out) is type(lse) is xp.ndarray
    assert_means(torch.from_dlpack(out), [1, 2])
    assert lse[:, 0].tolist() == pytest.approx([math.log(3), math.log(5)])


def test_writes_land_in_the_callers_arrays(xp):
    q, kv, lengths = ramp(xp)
    out, new = xp.empty_like(q), xp.zeros_like(q[:, :2])
    xqa.append_kv(kv, new, new + 3, lengths + 1)
    assert kv.v[1, 3, 0, 0] == kv.v[0, 5, 0, 0] == 3
    assert xqa.decode_attention(q, kv, lengths + 2, k=new, v=new + 4, out=out) is out
    assert_means(torch.from_dlpack(out), [10 / 5, 17 / 7])


SPARSE = {"k_format": INT8_PER_TOKEN, "listed": 9, "qv": True, "rope_positions": True, "out_scale": "tensor"}


@pytest.mark.parametrize("more", [{}, SPARSE], ids=["dense", "sparse"])
def test_every_array_argument(xp, more):
    spec = Spec(
        q_lens=(2, 3), dtype=torch.float16, kv_dtype=torch.int8, kv_scales="per_head", cache="beams", fused=True
    )
    problem = Problem(
        Spec(
            **vars(spec)
            | more
            | {"seq_starts": (1, 4), "draft_mask": "tree", "sinks": True, "alibi": True, "rope": "half"}
        ),
        "cpu" if xp is numpy else "cuda",
    )

    def view(value):
        if isinstance(value, xqa.Rope):
            return xqa.Rope(view(value.cos), view(value.sin))
        if not torch.is_tensor(value):
            return value
        return value.numpy() if xp is numpy else xp.from_dlpack(value)

    names = ("k", "v", "layout", "k_scale", "v_scale", "cache_indirection", "k_token_scales", "v_token_scales")
    kv = xqa.KVLinearBuffer(**{name: view(getattr(problem.kv, name)) for name in names})
    options = {name: view(value) for name, value in problem.options.items()}
    results = xqa.decode_attention(view(problem.q), kv, view(problem.seq_lens), return_lse=True, **options)
    problem.check_cache()
    problem.check_result(*map(torch.from_dlpack, results))


def test_merge_states_and_explain(xp):
    out, lse = xqa.merge_states(xp.asarray([[1], [5]], dtype="float32"), xp.zeros(2, dtype="float32"))
    assert type(out) is type(lse) is xp.ndarray
    assert out.tolist() == [3]
    assert xqa.explain(*ramp(xp)).impl in (["cpu"] if xp is numpy else ["precompiled", "jit"])


def test_read_only_token_scales_are_not_written():
    cache, scales = numpy.zeros((2, 1, 4, 1, 8), numpy.int8), numpy.ones((1, 4, 1, 1), numpy.float32)
    scales.flags.writeable = False
    kv, new = xqa.KVLinearBuffer(*cache, layout="NHD", v_token_scales=scales), numpy.ones((1, 1, 8), numpy.float32)
    with pytest.raises(ValueError, match="v_token_scales is written, but is read-only"):
        xqa.append_kv(kv, new, new, numpy.array([1]))


def test_negative_stride_is_refused(xp):
    q, kv, lengths = ramp(xp)
    with pytest.raises(ValueError, match="seq_lens has a negative stride"):
        xqa.decode_attention(q, kv, lengths[::-1])


def test_cupy_runs_on_its_current_stream():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    cupy = pytest.importorskip("cupy")
    q, kv, lengths = ramp(cupy)
    xqa.decode_attention(q, kv, lengths)
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake the next line
        kv.v[...] = 7
        out = xqa.decode_attention(q, kv, lengths).copy()
    stream.synchronize()
    assert_means(torch.from_dlpack(out), [7, 7])
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize("pointer, capturing, text", [(2, False, "per-thread"), (64, True, "torch.cuda.graph")])
def test_cupy_stream_that_torch_cannot_use_is_refused(monkeypatch, pointer, capturing, text):
    class Array(numpy.ndarray):
        device = MagicMock(id=0)

    cupy = MagicMock(ndarray=Array)
    cupy.cuda.get_current_stream.return_value = MagicMock(ptr=pointer, is_capturing=lambda: capturing)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: MagicMock(cuda_stream=0))
    q, kv, lengths = ramp(numpy)
    new = q[:, :2] + 777
    with pytest.raises(ValueError, match=text):
        xqa.decode_attention(q.view(Array), kv, lengths, k=new, v=new)
    assert not (kv.v == 777).any()


def test_read_only_array_is_not_written():
    q, kv, lengths = ramp(numpy)
    kv.v.flags.writeable = False
    with pytest.raises(ValueError, match=r"kv\.v is written, but is read-only"):
        xqa.append_kv(kv, q[:, :2], q[:, :2], lengths)


def test_array_that_offers_only_dlpack():
    class Bare:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    q, kv, lengths = ramp(numpy)
    out = xqa.decode_attention(Bare(q), kv, torch.from_numpy(lengths))
    assert type(out) is torch.Tensor
    assert_means(out, [1, 2])


def test_numpy_scalars_are_numbers():
    kv = ramp_cache([9], v_scale=numpy.float32(2))
    out = xqa.decode_attention(zero_queries(1), kv, torch.tensor([9]), window=numpy.int64(3), scale=numpy.float32(1))
    assert_means(out, [14])
