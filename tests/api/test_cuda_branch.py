"""The path of real CUDA tensors, from the executor on, with host memory passed off as the simulated device's."""

import ctypes
import os
import weakref

import pytest
import torch
from support import assert_means, ramp_cache, zero_queries
from support.target import executor_that_sees_device

from xqa._attention import call_of

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif("PTXSIM_ARCH" not in os.environ, reason="needs the simulator"),
]


class Range(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("writable", ctypes.c_int))


def adopt(*tensors):
    ranges = (Range * len(tensors))(*(Range(tensor.data_ptr(), tensor.nbytes, True) for tensor in tensors))
    device, stream = ctypes.c_int(), ctypes.c_void_p()
    driver = ctypes.CDLL("libcuda.so.1")
    assert not driver.ptxsimAdoptHostMemory(ranges, ctypes.c_size_t(len(ranges)), *map(ctypes.byref, (device, stream)))


@pytest.mark.parametrize("dims", [(64, 64), (24, 24, 64, 24)], ids=["shipped", "mixed"])
def test_auto_takes_scratch_from_torch_and_gives_it_back(dims):
    scratch, lent = torch.full((1 << 24,), 255, dtype=torch.uint8), []

    class OnGpu(torch.Tensor):
        def new_empty(self, size, dtype):
            assert dtype == torch.uint8 and 0 < size <= len(scratch)
            lent.append(weakref.ref(view := scratch[:size]))
            return view

    executor = executor_that_sees_device(0)
    for dim in dims:
        kv, q, lengths = ramp_cache([1001], dim=dim), zero_queries(1, dim=dim), torch.tensor([1001])
        out = torch.empty_like(q)
        adopt(kv.k, kv.v, kv.block_table, q, lengths, out, scratch)
        executor.run(call_of(q, kv, lengths, {"out": out}) | {"k_cache": kv.k.as_subclass(OnGpu)}, False)
        assert_means(out, [500])
    assert [reference() for reference in lent] == [None] * len(dims)
