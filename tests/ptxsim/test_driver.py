"""The driver's documented rules, and the `run` script."""

import ctypes
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from simulator import RUN, DriverError, Gpu, Handle, TensorMap, compile_cuda, gpu, zeros

ADD = 'extern "C" __global__ void kernel(int* out, int* in) { out[threadIdx.x] += in[threadIdx.x] + 1; }'
MAX_DYNAMIC_SHARED = 8
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
Size = ctypes.c_size_t


def refused(error):
    return pytest.raises(DriverError, match=f"^CUDA_ERROR_{error}")


def attribute(device, number):
    return device.create(device.cuDeviceGetAttribute, number, 0).value or 0


@pytest.fixture
def pair():
    return Gpu("sm_90", devices=2)


@pytest.mark.parametrize(
    ("arch", "multiprocessors", "shared_kib"),
    [(75, 40, 64), (80, 108, 163), (86, 84, 99), (89, 142, 99), (90, 132, 227), (100, 148, 227), (120, 170, 99)],
)
def test_limits_are_reported_and_enforced(arch, multiprocessors, shared_kib):
    device, shared = gpu(f"sm_{arch}"), shared_kib * 1024
    assert [attribute(device, number) for number in (75, 76, 16, 97)] == [*divmod(arch, 10), multiprocessors, shared]
    add = device.compile(ADD)
    device.launch(add, zeros(32), zeros(32), shared=48 * 1024)
    with refused("INVALID_VALUE.*opted in"):
        device.launch(add, zeros(32), zeros(32), shared=48 * 1024 + 1)
    with refused("INVALID_VALUE"):
        device.cuFuncSetAttribute(add, MAX_DYNAMIC_SHARED, shared + 1)
    device.cuFuncSetAttribute(add, MAX_DYNAMIC_SHARED, shared)
    device.launch(add, zeros(32), zeros(32), shared=shared)


@pytest.mark.parametrize(
    "shape", [{"grid": 0}, {"grid": (1, 65536)}, {"grid": 2**31}, {"block": (32, 33)}, {"block": (1, 1, 65)}]
)
def test_launch_beyond_the_limits(shape):
    with refused("INVALID_VALUE"):
        gpu("sm_80").launch(gpu("sm_80").compile(ADD), zeros(32), zeros(32), **shape)


def test_launch_beyond_the_kernels_own_limits():
    device = gpu("sm_80")
    with refused("INVALID_VALUE.*maxntid"):
        device.launch(device.compile(ADD.replace("void", "void __launch_bounds__(32)")), zeros(64), zeros(64), block=64)
    with refused("NOT_SUPPORTED"):
        device.launch(device.compile(ADD), zeros(32), zeros(32), overlapping=True)
    hungry = """extern "C" __global__ void kernel(volatile int* p) { int a[100];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) a[i] = p[i];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) p[99 - i] = a[i]; }"""
    with refused("LAUNCH_OUT_OF_RESOURCES"):
        device.launch(device.compile(hungry), zeros(100), block=1024)


@pytest.mark.parametrize(
    ("built_for", "runs_on"),
    [("sm_80", {80, 86, 89}), ("sm_89", {89}), ("sm_90a", {90}), ("sm_100", {100}), ("sm_120", {120})],
)
def test_cubin_must_match_the_architecture(built_for, runs_on):
    for arch in 75, 80, 86, 89, 90, 100, 120:
        if arch in runs_on:
            gpu(f"sm_{arch}").load(compile_cuda(ADD, built_for))
        else:
            with refused("NO_BINARY_FOR_GPU"):
                gpu(f"sm_{arch}").load(compile_cuda(ADD, built_for))


def test_unusable_images():
    with refused("INVALID_IMAGE.*-lineinfo"):
        gpu("sm_80").load(compile_cuda(ADD, "sm_80", options=()))
    with refused("INVALID_IMAGE.*newer driver"):
        Gpu("sm_80", version=12080).compile(ADD)
    with refused("NOT_FOUND"):
        gpu("sm_80").compile(ADD, "other")


def test_context_must_be_current_on_the_calling_thread(pair):
    add, out = pair.compile(ADD), [zeros(32) for _ in range(4)]

    def work(i):
        pair.cuCtxPushCurrent_v2(pair.contexts[0])
        for _ in range(50):
            pair.launch(add, out[i], zeros(32))
        assert pair.create(pair.cuCtxPopCurrent_v2).value == pair.contexts[0].value
        with refused("INVALID_CONTEXT"):
            pair.launch(add, out[i], zeros(32))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    np.testing.assert_array_equal(out, 50)


def test_nothing_carries_over_to_the_other_device(pair):
    first, stream = pair.compile(ADD), pair.create(pair.cuStreamCreate, 1)
    memory = pair.create(pair.cuMemAlloc_v2, Size(128))
    pair.cuFuncSetAttribute(first, MAX_DYNAMIC_SHARED, 100_000)
    pair.launch(first, zeros(32), memory, stream=stream, shared=100_000)

    pair.cuCtxSetCurrent(pair.contexts[1])
    second = pair.compile(ADD)
    assert pair.create(pair.cuCtxGetDevice).value == 1
    assert pair.library.ptxsimLoadedModules() == 2
    with refused("INVALID_HANDLE.*function"):
        pair.launch(first, zeros(32), zeros(32))
    with refused("INVALID_HANDLE.*stream"):
        pair.launch(second, zeros(32), zeros(32), stream=stream)
    with refused("INVALID_VALUE.*opted in"):
        pair.launch(second, zeros(32), zeros(32), shared=100_000)
    with refused("ILLEGAL_ADDRESS"):
        pair.launch(second, zeros(32), memory)


def test_scratch_is_poison_and_gone_once_freed(pair):
    add, out = pair.compile(ADD), zeros(32)
    memory = pair.create(pair.cuMemAllocAsync, Size(128), None)
    pair.launch(add, out, memory)
    np.testing.assert_array_equal(out, 0x7FFF7FFF + 1)
    pair.cuMemcpyHtoD_v2(memory, Handle(np.ascontiguousarray(out).ctypes.data), Size(128))
    pair.cuMemsetD32Async(memory, 5, Size(16), None)
    pair.cuMemcpyDtoH_v2(Handle(out.ctypes.data), memory, Size(128))
    np.testing.assert_array_equal(out, [5] * 16 + [0x7FFF7FFF + 1] * 16)
    with refused("INVALID_VALUE"):
        pair.cuMemcpyDtoH_v2(Handle(out.ctypes.data), memory, Size(129))
    pair.cuMemFreeAsync(memory, None)
    with refused("ILLEGAL_ADDRESS"):
        pair.launch(add, out, memory)


def test_overlapping_ranges_are_writable_where_any_is(pair):
    whole = zeros(64)
    frozen = whole[:]
    frozen.flags.writeable = False
    pair.launch(pair.compile(ADD), whole[32:], frozen)
    with refused("ILLEGAL_ADDRESS.*read-only"):
        pair.launch(pair.compile(ADD), frozen[31:], whole[32:])


def end_capture(device, stream):
    return device.create(lambda graph: device.cuStreamEndCapture(stream, graph))


def test_graph_runs_only_when_replayed(pair):
    add, stream, out, values = pair.compile(ADD), pair.create(pair.cuStreamCreate, 1), zeros(32), zeros(32)
    pair.cuStreamBeginCapture_v2(stream, GLOBAL)
    scratch = pair.create(pair.cuMemAllocAsync, Size(128), stream)
    pair.launch(add, scratch, values, stream=stream)
    pair.launch(add, out, scratch, stream=stream)
    pair.cuMemFreeAsync(scratch, stream)
    graph = end_capture(pair, stream)
    executable = pair.create(pair.cuGraphInstantiateWithFlags, graph, ctypes.c_uint64(0))
    pair.cuGraphDestroy(graph)
    np.testing.assert_array_equal(out, 0)
    for replay in 1, 2:
        out[:], values[:] = 0, replay
        pair.cuGraphLaunch(executable, stream)
        np.testing.assert_array_equal(out, 0x7FFF7FFF + replay + 2)
    pair.cuGraphExecDestroy(executable)
    with refused("INVALID_HANDLE"):
        pair.cuGraphLaunch(executable, stream)


@pytest.mark.parametrize(
    "call",
    [
        lambda device, stream: device.cuStreamSynchronize(stream),
        lambda device, stream: device.cuCtxSynchronize(),
        lambda device, stream: device.create(device.cuMemAlloc_v2, Size(4)),
        lambda device, stream: device.create(device.cuMemAllocAsync, Size(4), None),
        lambda device, stream: device.compile(ADD),
    ],
    ids=["stream synchronise", "context synchronise", "allocate", "legacy stream", "load a module"],
)
def test_call_invalidates_a_capture(pair, call):
    stream = pair.create(pair.cuStreamCreate, 0)
    pair.cuStreamBeginCapture_v2(stream, GLOBAL)
    with refused("STREAM_CAPTURE_(UNSUPPORTED|IMPLICIT)"):
        call(pair, stream)
    assert pair.create(lambda status: pair.cuStreamIsCapturing(stream, status)).value == 2
    with refused("STREAM_CAPTURE_INVALIDATED"):
        end_capture(pair, stream)
    call(pair, stream)


def test_capture_modes_permit_unsafe_calls(pair):
    def allocate():
        pair.cuCtxSetCurrent(pair.contexts[0])
        pair.create(pair.cuMemAlloc_v2, Size(4))

    stream = pair.create(pair.cuStreamCreate, 1)
    pair.cuStreamBeginCapture_v2(stream, THREAD_LOCAL)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(allocate).result()
        with refused("STREAM_CAPTURE_WRONG_THREAD"):
            other_thread.submit(end_capture, pair, stream).result()
    pair.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED)))
    allocate()
    assert end_capture(pair, stream).value


@pytest.mark.parametrize(
    ("rule", "view", "box", "swizzle"),
    [
        ("address", np.s_[:, 4:], [8, 64], 0),
        ("each size", np.s_[:0], [8, 64], 0),
        ("each box size", np.s_[:], [257, 64], 0),
        ("multiple of 16 bytes", np.s_[:], [8, 12], 0),
        ("exceed the swizzle", np.s_[:], [8, 64], 64),
        ("rank", np.s_[None, None, None, None], [1, 1, 1, 1, 8, 64], 0),
    ],
)
def test_tensor_map_constraints(rule, view, box, swizzle):
    tensor = zeros((16, 72), np.float16)
    TensorMap(gpu("sm_90"), tensor, [8, 64], 128)
    with refused(f"INVALID_VALUE.*{rule}"):
        TensorMap(gpu("sm_90"), tensor[view], box, swizzle)


def test_tensor_map_needs_aligned_strides_and_hopper():
    with refused("INVALID_VALUE.*each stride"):
        TensorMap(gpu("sm_90"), zeros((16, 68), np.float16), [8, 64])
    with refused("NOT_SUPPORTED"):
        TensorMap(gpu("sm_89"), zeros((16, 64), np.float16), [8, 64])


def test_tensor_maps_can_be_refused():
    device, tensor = Gpu("sm_90"), zeros((16, 64), np.float16)
    device.library.ptxsimRefuseTensorMaps(1)
    with refused("INVALID_VALUE.*refuse every tensor map"):
        TensorMap(device, tensor, [8, 64])
    device.library.ptxsimRefuseTensorMaps(0)
    TensorMap(device, tensor, [8, 64])


def test_run_can_refuse_tensor_maps():
    script = """if True:
        from ctypes import *
        cuda, context = CDLL("libcuda.so.1"), c_void_p()
        cuda.cuInit(0); cuda.cuDevicePrimaryCtxRetain(byref(context), 0); cuda.cuCtxSetCurrent(context)
        room = create_string_buffer(256); place = c_void_p(addressof(room) // 64 * 64 + 64)
        sizes, box, steps = byref(c_uint64(16)), byref(c_uint(16)), byref(c_uint(1))
        raise SystemExit(10 + cuda.cuTensorMapEncodeTiled(place, 0, 1, place, sizes, None, box, steps, 0, 0, 0, 0))"""
    for flags, result in ([], 0), (["--refuse-tensor-maps"], 1):
        assert subprocess.call([RUN, *flags, "--arch", "sm_90", sys.executable, "-c", script]) == 10 + result


def test_run_passes_its_options_on_from_any_folder(tmp_path):
    script = """if True:
        from ctypes import *
        cuda, number, context, module, function = CDLL("libcuda.so.1"), c_int(), c_void_p(), c_void_p(), c_void_p()
        print(cuda.cuDeviceGetCount(byref(number)), cuda.cuInit(0))
        cuda.cuDeviceGetCount(byref(number)); print(number.value)
        cuda.cuDriverGetVersion(byref(number)); print(number.value)
        cuda.cuDeviceGetAttribute(byref(number), 76, 1); print(number.value)
        cuda.cuDevicePrimaryCtxRetain(byref(context), 1); cuda.cuCtxSetCurrent(context)
        ptx = b".version 8.0 .target sm_80 .entry good() { ret; } .entry bad() { trap; }"
        cuda.cuModuleLoadData(byref(module), ptx)
        for name in b"good", b"bad":
            cuda.cuModuleGetFunction(byref(function), module, name)
            cuda.cuLaunchKernel(function, 3, 1, 1, 64, 1, 1, 0, None, None, None)
        raise SystemExit(7)"""
    options = ["--arch", "sm_89", "--seed", "41", "--devices", "2", "--driver-version", "12040", "--report", "r.jsonl"]
    done = subprocess.run([RUN, *options, sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (7, ["3", "0", "2", "12040", "9"])
    assert "seed 41" in done.stderr
    assert json.loads((tmp_path / "r.jsonl").read_text())["warp_instructions"] == 6


@pytest.mark.parametrize("arguments", [[], ["--arch", "sm_70", "true"], ["--seed", "x", "true"], ["--fast", "true"]])
def test_run_refuses_bad_options(arguments):
    done = subprocess.run([RUN, *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("usage:")
