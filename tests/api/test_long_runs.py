"""Many calls, and many threads."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Problem, assert_means, draw_spec, ramp_cache, zero_queries

import xqa
from xqa._attention import call_of
from xqa._dispatch.execute import executor


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_memory_is_flat_over_100_000_calls():
    problems = [Problem(draw_spec(seed, dim=8, max_rows=4)) for seed in range(50)]
    calls = itertools.cycle(problems)

    def run(count):
        for index, problem in enumerate(itertools.islice(calls, count)):
            xqa.decode_attention(problem.q, problem.kv, problem.seq_lens, return_lse=True, **problem.options)
            if index % 25 == 0:
                with pytest.raises(TypeError):
                    xqa.decode_attention(problem.q, problem.kv, problem.seq_lens.double())

    run(2000)
    memory, references = resident_bytes(), sys.getrefcount(problems[0].q)
    run(100_000)
    assert resident_bytes() - memory < 2**20  # ten bytes a call
    references_after = sys.getrefcount(problems[0].q)
    assert references_after == references


def test_threads_get_their_own_answers(target):
    values, barrier = [1, 2, 3, 4], threading.Barrier(4)

    def work(value):
        kv = ramp_cache([40 * value, 200], device=target.device)
        kv.v.fill_(value)
        barrier.wait(timeout=60)
        for _ in range(2 if target.is_cuda_kernel else 30):
            assert_means(target.decode(zero_queries(2), kv, [40 * value, 200]), [value] * 2)

    with ThreadPoolExecutor(len(values)) as pool:
        list(pool.map(work, values))


def test_other_threads_run_during_a_call():
    """With no forced switches, the counter can only move while a call has let go of the GIL."""
    q, kv, lengths, out = zero_queries(1), ramp_cache([4000]), torch.tensor([4000]), zero_queries(1)
    ticks, done, interval = [0], threading.Event(), sys.getswitchinterval()

    def count():
        while not done.wait(1e-4):
            ticks[0] += 1

    call = call_of(q, kv, lengths, {"out": out})
    counter = threading.Thread(target=count)
    sys.setswitchinterval(1000)
    try:
        counter.start()
        before = ticks[0]
        moved = any(executor.run(call, False) or ticks[0] > before for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        done.set()
        counter.join()
    assert moved
