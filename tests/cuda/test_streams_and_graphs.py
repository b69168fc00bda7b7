"""Threads, streams, devices and CUDA graphs, in the simulator and on a GPU if there is one."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.gpus import RealGpu, SimulatedGpu, needs_gpus, on_each_gpu
from support.isolation import Log
from support.ramp import ramp_inputs, value_of_each

import xqa

SPLIT = 2048  # enough slots that a call has scratch and a merge launch


def decode(inputs, impl="precompiled", **options):
    return xqa.decode_attention(*inputs, impl=impl, **options)


def two_streams(gpu):
    together = threading.Barrier(2, timeout=60)

    def attend_to(value):
        with gpu.new_stream():
            inputs = _, kv, _ = ramp_inputs([SPLIT], slots=SPLIT, device=gpu.device)
            kv.v.fill_(value)
            together.wait()  # so that the first load races too
            outs = [decode(inputs) for _ in range(gpu.many_calls // 50)]
        return set(value_of_each(torch.cat(outs)))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(attend_to, (1, 2)))


@on_each_gpu()
def test_two_threads_on_two_streams_keep_their_own_results(gpu):
    assert gpu.run(two_streams) == [{1.0}, {2.0}]


def after_a_call_full_of_nan(gpu):
    inputs = _, kv, _ = ramp_inputs([SPLIT] * 3, slots=SPLIT, device=gpu.device)
    kv.v.fill_(float("nan"))
    assert decode(inputs).isnan().all()
    return value_of_each(decode(ramp_inputs([5, 0, 129], slots=SPLIT, device=gpu.device)))


@on_each_gpu()
def test_dirty_scratch_does_not_matter(gpu):
    assert gpu.run(after_a_call_full_of_nan) == [2.0, 0.0, 64.0]


def from_a_new_thread(gpu):
    inputs = ramp_inputs([5], device=gpu.device)
    out = torch.empty_like(inputs[0])

    def contexts_around_a_call():
        before = gpu.current_context()
        decode(inputs, out=out)
        return before, gpu.current_context()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contexts_around_a_call).result(), value_of_each(out)


@on_each_gpu()
def test_a_thread_without_a_context_can_call_and_still_has_none(gpu):
    assert gpu.run(from_a_new_thread) == ((None, None), [2.0])


def on_the_device_that_is_not_current(gpu):
    gpu.make_current(0)
    context = gpu.current_context()
    shape = {"slots": SPLIT, "dim": 128}  # its shared memory needs each device's own opt-in
    first = decode(ramp_inputs([5], device=gpu.device, **shape))
    second = decode(ramp_inputs([3], device=gpu.second_device(), **shape))
    assert gpu.current_context() == context
    return value_of_each(first), value_of_each(second)


@on_each_gpu(devices=2)
def test_tensors_on_another_device_leave_the_current_one_unchanged(gpu):
    assert gpu.run(on_the_device_that_is_not_current) == ([2.0], [1.0])


def replay_after_a_larger_call(gpu, impl="precompiled"):
    inputs = q, _, seq_lens = ramp_inputs([1, 1, 1, 1], slots=SPLIT, device=gpu.device)
    out = torch.full_like(q, 7)
    replay = gpu.capture(lambda: decode(inputs, impl, out=out))
    assert value_of_each(out) == [7] * 4, "a captured call must not run"

    assert value_of_each(decode(ramp_inputs([129] * 9, slots=2 * SPLIT, device=gpu.device), impl)) == [64] * 9
    seq_lens.copy_(torch.tensor([3, 0, 5, 0]))
    replay()
    return value_of_each(out)


@on_each_gpu()
def test_a_graph_replays_with_new_lengths(gpu):
    assert gpu.run(replay_after_a_larger_call) == [1, 0, 2, 0]


def replay_with_a_new_mask(gpu):
    inputs = q, _, seq_lens = ramp_inputs([1, 1], slots=SPLIT, device=gpu.device)
    mask, weights = torch.ones(2, 1, 1, SPLIT, dtype=torch.bool, device=gpu.device), torch.ones_like(q[..., 0])
    results = []

    def step():
        results[:] = decode(inputs, "jit", mask=mask), xqa.index_scores(*inputs, weights, mask=mask, impl="jit")

    replay = gpu.capture(step)
    seq_lens.copy_(torch.tensor([200, 9]))
    mask[0, ..., :101] = False
    replay()
    return value_of_each(results[0]), (results[1] == 0).sum(dim=-1).flatten().tolist()


@on_each_gpu()
def test_masks_and_scores_replay_with_new_contents(gpu):
    assert gpu.run(replay_with_a_new_mask) == ([150, 4], [99, 9])


def compile_during_capture(gpu):
    log = Log()
    return replay_after_a_larger_call(gpu, "jit"), len(log.compilations)


@on_each_gpu()
def test_a_first_jit_call_inside_a_capture_does_not_harm_it(gpu, tmp_path):
    assert gpu.run(compile_during_capture, XQA_CACHE_DIR=tmp_path) == ([1, 0, 2, 0], 2)


def checked_calls(gpu):
    inputs = q, kv, seq_lens = ramp_inputs([5, 17], device=gpu.device)
    out = torch.full_like(q, 7)
    with pytest.raises(ValueError, match="seq_lens"):
        decode(inputs, out=out, check=True)
    seq_lens[1] = 3
    table = torch.tensor([[9, 0], [9, 2]], device=gpu.device)[:, 1:]
    with pytest.raises(ValueError, match="block_table"):
        decode((q, xqa.KVBlockArray(kv.k, kv.v, table, layout="HND"), seq_lens), out=out, check=True)

    def step():
        with pytest.raises(ValueError, match=r"check=True .* graph"):
            decode(inputs, out=out, check=True)
        decode(inputs, out=out)

    replay = gpu.capture(step)
    assert value_of_each(out) == [7, 7]
    replay()
    return value_of_each(out), value_of_each(decode(inputs, check=True))


@on_each_gpu()
def test_check_raises_before_any_write_and_is_refused_in_a_capture(gpu):
    assert gpu.run(checked_calls) == ([2, 1], [2, 1])


def mixed_calls(gpu):
    rng = random.Random(0)
    cases = []
    for _ in range(50):
        lengths = [rng.randint(1, 16) for _ in range(rng.randint(1, 3))]
        shape = {"slots": rng.choice([16, 17, 48, SPLIT]), "heads": rng.randint(1, 16), "device": gpu.device}
        cases.append((ramp_inputs(lengths, **shape), [(length - 1) / 2 for length in lengths]))
    for call in range(gpu.many_calls):
        inputs, expected = rng.choice(cases)
        out = decode(inputs, window=rng.randint(16, 10_000))
        assert call % 20 or value_of_each(out) == expected


def modules_after_mixed_calls(gpu):
    mixed_calls(gpu)
    return gpu.loaded_modules()


def test_mixed_shapes_load_a_bounded_number_of_kernels():
    assert SimulatedGpu.run(modules_after_mixed_calls) == 3  # two row tiles and the merge


def growth_over_a_long_run(gpu):
    def usage():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, torch.cuda.memory_reserved()

    mixed_calls(gpu)
    before = usage()
    mixed_calls(gpu)
    return [now - then for now, then in zip(usage(), before, strict=True)]


@needs_gpus(1)
def test_memory_is_flat_over_a_long_run_on_a_real_gpu():
    assert max(RealGpu.run(growth_over_a_long_run)) < 4 << 20


def choices_of_auto(gpu):
    served = []
    for shape in ({"dim": 64}, {"dim": 72}, {"dtype": torch.float32}):
        inputs = ramp_inputs([5], device=gpu.device, **shape)
        served.append((xqa.explain(*inputs).impl, *value_of_each(decode(inputs, "auto"))))
    return served


@needs_gpus(1)
def test_auto_takes_the_first_that_can_serve_on_a_real_gpu():
    assert RealGpu.run(choices_of_auto) == [("precompiled", 2.0), ("jit", 2.0), ("torch", 2.0)]
