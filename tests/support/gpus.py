"""Streams and graphs on the simulator and on a real GPU, behind one interface, so that one test covers both."""

import ctypes
from contextlib import contextmanager

import pytest
import torch

from support.isolation import run_isolated, simulated


class Gpu:
    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function, *arguments):
        assert getattr(self.driver, function)(*arguments) == 0, function

    def handle_from(self, function, *arguments):
        handle = ctypes.c_void_p()
        self.call(function, ctypes.byref(handle), *arguments)
        return handle

    def current_context(self):
        return self.handle_from("cuCtxGetCurrent").value

    def make_current(self, index):
        self.call("cuCtxSetCurrent", self.handle_from("cuDevicePrimaryCtxRetain", index))


class SimulatedGpu(Gpu):
    device, many_calls = "cpu", 300

    @classmethod
    def run(cls, body, **env):
        return run_isolated(_call_with, body, cls, env={**simulated("--devices", "2"), **env})

    def second_device(self):
        self.driver.ptxsimSetPlacement(1, None)
        return "cpu"

    @contextmanager
    def new_stream(self):
        self.make_current(0)
        stream = self.handle_from("cuStreamCreate", 1)
        self.driver.ptxsimSetPlacement(0, stream)
        yield stream
        self.call("cuStreamSynchronize", stream)
        self.driver.ptxsimSetPlacement(0, None)

    def capture(self, step):
        graph = ctypes.c_void_p()
        with self.new_stream() as stream:
            self.call("cuStreamBeginCapture_v2", stream, 0)
            step()
            self.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        executable = self.handle_from("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        return lambda: self.call("cuGraphLaunch", executable, stream)

    def loaded_modules(self):
        return self.driver.ptxsimLoadedModules()


class RealGpu(Gpu):
    device, many_calls = "cuda", 100_000

    @classmethod
    def run(cls, body, **env):
        return run_isolated(_call_with, body, cls, env=env)

    def second_device(self):
        return "cuda:1"

    @contextmanager
    def new_stream(self):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield stream
        stream.synchronize()

    def capture(self, step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay


def _call_with(body, gpu_type):
    return body(gpu_type())


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


def on_each_gpu(devices=1):
    real = pytest.param(RealGpu, id="real", marks=needs_gpus(devices))
    return pytest.mark.parametrize("gpu", [pytest.param(SimulatedGpu, id="simulated"), real])
