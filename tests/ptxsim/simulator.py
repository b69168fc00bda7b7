"""Drives the stand-in driver through ctypes, and compiles the kernels that test it."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

RUN = Path(__file__).with_name("run")
Handle = ctypes.c_void_p


class DriverError(Exception):
    """Its text is the CUresult's name, then the simulator's report."""


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", Handle),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


class Range(ctypes.Structure):
    _fields_ = (("begin", Handle), ("bytes", ctypes.c_size_t), ("writable", ctypes.c_int))


@functools.cache
def library_bytes():
    search_path = subprocess.check_output([RUN, "printenv", "LD_LIBRARY_PATH"], text=True)
    library = Path(search_path.strip().split(":")[0], "libcuda.so.1").read_bytes()
    # Under its own soname, a copy would answer whoever else in this process asks for the driver.
    return library.replace(b"libcuda.so.1\0", b"libptxsim.so\0")


@functools.cache
def nvrtc():
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    path = next(path for root in roots for path in Path(root).glob("*/lib/libnvrtc.so.13"))
    ctypes.CDLL(next(path.parent.glob("libnvrtc-builtins.so.*")))
    return ctypes.CDLL(path)


@functools.cache
def compile_cuda(source, arch, options=("-lineinfo",)):
    program, size = Handle(), ctypes.c_size_t()
    nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"test.cu", 0, None, None)
    flags = [flag.encode() for flag in (f"-arch={arch}", "-std=c++17", *options)]
    failed = nvrtc().nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    product = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc(), f"nvrtcGet{product}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc(), f"nvrtcGet{product}")(program, result)
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, result.value.decode()
    return result.raw


def aligned(array, alignment=256):
    """A copy that is aligned as device memory is."""
    array = np.ascontiguousarray(array)
    room = np.zeros(array.nbytes + alignment, np.uint8)
    start = -room.ctypes.data % alignment
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def zeros(shape, dtype=np.int32):
    return aligned(np.zeros(shape, dtype))


class TensorMap:
    """Over a NumPy array. `box` and `steps` are outermost first, like the array's shape."""

    def __init__(self, gpu, array, box, swizzle=0, steps=None, fill_with_nan=False):
        def innermost_first(ctype, values):
            return (ctype * len(values))(*reversed(values))

        self.array, self.encoded = array, zeros(128, np.uint8)
        gpu.cuTensorMapEncodeTiled(
            Handle(self.encoded.ctypes.data),
            {"uint8": 0, "uint16": 1, "int32": 3, "float16": 6, "float32": 7}[array.dtype.name],
            array.ndim,
            Handle(array.ctypes.data),
            innermost_first(ctypes.c_uint64, array.shape),
            innermost_first(ctypes.c_uint64, array.strides[:-1]),
            innermost_first(ctypes.c_uint32, box),
            innermost_first(ctypes.c_uint32, steps or [1] * len(box)),
            0,
            [0, 32, 64, 128].index(swizzle),
            0,
            int(fill_with_nan),
        )


class Gpu:
    """A private copy of the driver, so that one process can hold several architectures.

    Driver calls are attributes, and raise DriverError.
    """

    def __init__(self, arch, devices=1, version=13000, sms=0):
        self.arch = arch
        # The loader knows a library by its file, so the copy has to outlive it.
        self.file = tempfile.NamedTemporaryFile(suffix=".so")  # noqa: SIM115
        self.file.write(library_bytes())
        self.file.flush()
        self.library = ctypes.CDLL(self.file.name)
        settings = {"ARCH": arch, "DEVICES": devices, "DRIVER_VERSION": version}
        settings |= {"SEED": 0, "REPORT": "", "REFUSE_TENSOR_MAPS": 0, "SMS": sms}
        with mock.patch.dict(os.environ, {f"PTXSIM_{name}": str(value) for name, value in settings.items()}):
            self.cuInit(0)
        self.contexts = [self.create(self.cuDevicePrimaryCtxRetain, device) for device in range(devices)]
        self.cuCtxSetCurrent(self.contexts[0])

    def __getattr__(self, name):
        def call(*arguments):
            if result := getattr(self.library, name)(*arguments):
                code, text = ctypes.c_char_p(), ctypes.c_char_p()
                self.library.cuGetErrorName(result, ctypes.byref(code))
                self.library.cuGetErrorString(result, ctypes.byref(text))
                raise DriverError(f"{code.value.decode()}: {text.value.decode()}")

        return call

    @staticmethod
    def create(call, *arguments):
        handle = Handle()
        call(ctypes.byref(handle), *arguments)
        return handle

    def load(self, image, name="kernel"):
        return self.create(self.cuModuleGetFunction, self.create(self.cuModuleLoadData, image), name.encode())

    def compile(self, source, name="kernel"):
        return self.load(compile_cuda(source, "sm_90a" if self.arch == "sm_90" else self.arch), name)

    def launch(
        self, function, *arguments, grid=1, block=32, shared=0, seed=0, stream=None, overlapping=False, adopts=True
    ):
        """Arrays are passed as pointers. With `adopts` they become all the host memory that kernels may touch."""
        values, arrays = [], []
        for argument in arguments:
            if isinstance(argument, TensorMap):
                arrays.append(argument.array)
                values.append(argument.encoded)
            elif isinstance(argument, np.ndarray):
                arrays.append(argument)
                values.append(np.array(argument.ctypes.data, np.uint64))
            elif isinstance(argument, Handle):
                values.append(np.array(argument.value or 0, np.uint64))
            else:
                values.append(np.array(argument, np.int32 if isinstance(argument, int) else None))
        ranges = (Range * len(arrays))(*[Range(a.ctypes.data, a.nbytes, a.flags.writeable) for a in arrays])
        placement = ctypes.byref(ctypes.c_int()), ctypes.byref(Handle())
        if adopts:
            self.ptxsimAdoptHostMemory(ranges, ctypes.c_size_t(len(arrays)), *placement)
        self.library.ptxsimSetSeed(ctypes.c_uint64(seed))
        grid, block = ((*np.atleast_1d(size), 1, 1)[:3] for size in (grid, block))
        attribute = LaunchAttribute(6, (int(overlapping),))
        config = LaunchConfig(grid, block, shared, stream, ctypes.pointer(attribute), 1)
        pointers = (Handle * len(values))(*[value.ctypes.data for value in values])
        self.cuLaunchKernelEx(ctypes.byref(config), function, pointers, None)


@functools.cache
def gpu(arch):
    return Gpu(arch)
