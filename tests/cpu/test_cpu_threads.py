"""How the CPU implementation shares a call among threads, and what it keeps in memory."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Problem, assert_means, ramp_cache, zero_queries

import xqa

THREAD_COUNTS = [1, 2, 3, 7]
SHARING = {"seq_lens": tuple(range(1520, 2400, 75)), "shared_prefix": 1500}

# For a fresh process. `mean(n)` attends to n tokens, in one block that is used over and over, and is always 2.
PRELUDE = """
import os, signal, torch
signal.alarm(100)
torch.set_num_threads(3)

def mean(tokens, **options):
    import xqa
    v = torch.arange(5.0).view(1, 5, 1, 1).repeat(1, 1, 2, 64)
    kv = xqa.KVBlockArray(v * 0, v, torch.zeros(1, 1, dtype=torch.int32).expand(1, tokens // 5), layout="NHD")
    return round(xqa.decode_attention(torch.zeros(1, 8, 64), kv, torch.tensor([tokens]), **options).mean().item(), 4)

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def output_of(script):
    package_folder = f"import sys; sys.path.insert(0, {str(Path(xqa.__file__).parents[1])!r})"
    command = [sys.executable, "-u", "-c", package_folder + PRELUDE + textwrap.dedent(script)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


@pytest.fixture(autouse=True)
def restore_thread_count():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "options",
    [
        {"seq_lens": (3, 6000, 0, 700), "sinks": True},
        {"seq_lens": (5000, 90), "cache": "linear", "layout": "HND", "window": 3000, "sink_tokens": 1100},
        {"seq_lens": (2500, 400), "q_lens": (1, 300), "rope": "half", "kv_dtype": torch.int8},
        {"seq_lens": (4000, 900), "q_lens": 2, "listed": 1500, "lists_per_head": True},
        {**SHARING, "q_lens": (3,) * 10 + (20, 1), "alibi": True, "slopes_per_request": True},
        {**SHARING, "window": 700, "sink_tokens": 70, "seq_starts": (0, 0, 0, 5, 5, 90, 0, 1600, 0, 0, 900, 0)},
        {**SHARING, "q_lens": 2, "chunk": 900, "seq_starts": (0, 300) * 6},
    ],
    ids=["ragged", "window", "prefill", "lists", "prefix", "prefix_window", "prefix_chunk"],
)
@pytest.mark.parametrize("threads", THREAD_COUNTS[1:])
def test_split_calls_are_right_and_repeat_exactly(options, threads):
    problem = Problem(**options)
    torch.set_num_threads(threads)
    runs = [problem.run("cpu") for _ in range(4)]
    torch.set_num_threads(1)
    problem.check_cache()
    problem.check_result(*runs[0])
    assert all(torch.equal(got, first) for run in runs for got, first in zip(run, runs[0], strict=True))


def test_batch_invariant_bits_ignore_threads_and_neighbours():
    problem = Problem(seq_lens=(40_000, 3000, 12, 2049), dim=16, dtype=torch.float32, batch_invariant=True)
    kv, want = problem.kv, problem.run("cpu")
    problem.check_result(*want)
    for threads in THREAD_COUNTS:
        torch.set_num_threads(threads)
        for rows in [slice(None), *(slice(row, row + 1) for row in range(4))]:
            part = xqa.KVBlockArray(kv.k, kv.v, kv.block_table[rows], layout="NHD")
            got = xqa.decode_attention(
                problem.q[rows], part, problem.seq_lens[rows], batch_invariant=True, return_lse=True
            )
            assert all(torch.equal(mine, whole[rows]) for mine, whole in zip(got, want, strict=True))


def test_batch_invariant_bits_ignore_who_else_shares_the_prefix():
    problem = Problem(**SHARING, dim=16, dtype=torch.float32, batch_invariant=True)
    kv, (want, _) = problem.kv, problem.run("cpu")
    for count in (1, 2):
        got = xqa.decode_attention(
            problem.q[:count], kv, problem.seq_lens[:count], shared_prefix=1500, batch_invariant=True
        )
        assert torch.equal(got, want[:count])


def test_calling_threads_do_not_mix():
    def decode(length):
        torch.set_num_threads(2)
        q, kv = zero_queries(1, dtype=torch.float32), ramp_cache([length], dtype=torch.float32)
        return torch.cat([xqa.decode_attention(q, kv, torch.tensor([length])) for _ in range(20)])

    lengths = [2001, 3001, 4001]
    with ThreadPoolExecutor(len(lengths)) as pool:
        for length, out in zip(lengths, pool.map(decode, lengths), strict=True):
            assert_means(out, [length // 2] * 20)


def test_torchs_threads_are_shared_until_a_fork():
    """Each child has only the thread that forked, and starts two of its own."""
    script = """
        def decode():
            print(mean(20_000), threads())

        def decode_and_fork_again():
            decode()
            in_child(decode)

        torch.ones(1 << 20).sum()
        in_child(decode)  # before xqa is loaded
        mean(5)
        before = threads()
        print(mean(20_000), threads() - before)
        in_child(decode_and_fork_again)
    """
    assert output_of(script) == ["2.0", "3", "2.0", "0", "2.0", "3", "2.0", "3"]


def test_memory_does_not_grow_with_length():
    script = """
        def peak_kib():
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

        for invariant in (False, True):
            mean(50_000, batch_invariant=invariant)
            with open("/proc/self/clear_refs", "w") as peak:
                peak.write("5")
            before = peak_kib()
            print(mean(3_000_000, batch_invariant=invariant), peak_kib() - before < 512)
    """
    assert output_of(script) == ["2.0", "True"] * 2
