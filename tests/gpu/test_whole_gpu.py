"""What only a loaded GPU can show: 64-bit offsets, races between many blocks, and streams that overlap.

Each test also runs at a tiny size on the CPU, so that a GPU's minutes are not spent on the tests' own mistakes.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch

import xqa
from xqa._cli.bench.contenders import BLOCK_SIZE, decode_arguments, format_of
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.measure import TOLERANCE
from xqa._cli.bench.workloads import Workload


@dataclass(frozen=True)
class Size:
    device: torch.device
    key_bytes: int  # of the largest caches; their values take as much again
    requests: int
    length: int
    repeats: int


TINY = Size(torch.device("cpu"), key_bytes=1 << 20, requests=5, length=64, repeats=3)
WHOLE = Size(torch.device("cuda"), key_bytes=9 << 29, requests=300, length=2048, repeats=300)
HAS_ROOM = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 3 * WHOLE.key_bytes


@pytest.fixture(
    params=[
        pytest.param(TINY, id="tiny"),
        pytest.param(WHOLE, id="whole", marks=pytest.mark.skipif(not HAS_ROOM, reason="needs a GPU of 16 GB")),
    ]
)
def size(request):
    yield request.param
    torch.cuda.empty_cache()


def ragged(total, requests):
    """Uneven lengths that end anywhere in a block, and add up to at least `total`."""
    mean = total // requests + 1
    return tuple(mean + (row * 37) % max(mean // 8, 7) for row in range(requests))


# Each keeps every SM busy, and has units that are cut between blocks.
LOADS = {
    "one-request": lambda size: Workload("", 32, 8, 128, (64 * size.length + 5,)),
    "many-requests": lambda size: Workload("", 64, 8, 128, ragged(size.requests * size.length, size.requests)),
    "one-long-among-short": lambda size: Workload("", 28, 4, 128, (32 * size.length, *[33] * size.requests)),
    "drafts": lambda size: Workload("", 32, 8, 128, ragged(32 * size.length, 5), q_len=4),
    "mixed": lambda size: Workload("", 32, 8, 128, (size.length,) * 32, q_len=(1,) * 31 + (40,)),
    "padded": lambda size: Workload("", 32, 8, 64, ragged(32 * size.length, 3), padding=size.requests),
    "latent": lambda size: Workload("", 128, 1, 576, ragged(16 * size.length, 5), value_dim=512, latent=True),
}


def checked_step(workload, size, cache="hnd"):
    """A call whose first answer was right, and that answer."""
    inputs = Inputs(workload, size.device)
    arguments, options = decode_arguments(inputs, cache)
    assert xqa.explain(*arguments, **options).impl in ("precompiled", "jit", "cpu")
    out = xqa.decode_attention(*arguments, **options)
    assert inputs.error_of(out, format_of(cache, inputs.dtype)) < TOLERANCE
    return lambda: xqa.decode_attention(*arguments, **options), out


def count_differing(step, first, repeats):
    """It waits only at the end, so that launches follow one another as closely as in a server."""
    return int(sum((step().view(torch.int16) != first.view(torch.int16)).any() for _ in range(repeats)))


@pytest.mark.parametrize(("cache", "value_bytes"), [("hnd", 2), ("nhd", 2), ("linear", 2), ("fp8", 1)])
def test_keys_and_values_past_4_gib_are_read(size, cache, value_bytes):
    tokens = size.key_bytes // (8 * 128 * value_bytes)
    checked_step(Workload("", 32, 8, 128, ragged(tokens, size.requests)), size, cache)


def test_latent_rows_past_4_gib_are_read(size):
    lengths = ragged(size.key_bytes // (576 * 2), size.requests)
    checked_step(Workload("", 16, 1, 576, lengths, value_dim=512, latent=True), size)


def test_an_append_past_4_gib_writes_its_slots_and_no_others(size):
    lengths, new = ragged(size.key_bytes // (8 * 128 * 2), size.requests), 3
    inputs = Inputs(Workload("", 32, 8, 128, lengths, q_len=new, appends=True), size.device)
    kv = inputs.paged(inputs.wide, "NHD", BLOCK_SIZE)
    positions = inputs.seq_lens[:, None].long() - new + torch.arange(new, device=size.device)
    slots = kv.block_table.long().gather(1, positions // BLOCK_SIZE), positions % BLOCK_SIZE

    def checksums(cache):
        return cache.flatten(1).view(torch.int64).sum(1)

    before = [(cache[slots], checksums(cache)) for cache in (kv.k, kv.v)]
    k, v = (each.unflatten(0, positions.shape) for each in inputs.new_tokens())
    xqa.append_kv(kv, k, v, inputs.seq_lens)
    for cache, tokens, (old_tokens, old_checksums) in zip((kv.k, kv.v), (k, v), before, strict=True):
        assert torch.equal(cache[slots], tokens) and not torch.equal(old_tokens, tokens)
        cache[slots] = old_tokens
        assert torch.equal(checksums(cache), old_checksums)


@pytest.mark.parametrize("cache", ["hnd", "fp8"])
@pytest.mark.parametrize("load", LOADS)
def test_repeats_are_bit_equal(size, load, cache):
    assert count_differing(*checked_step(LOADS[load](size), size, cache), size.repeats) == 0


def test_attention_after_an_append_sees_the_lengths_that_were_written_just_before(size):
    """It reads them without waiting for the append, which has itself waited for the kernel that wrote them."""
    inputs = Inputs(Workload("", 32, 8, 128, (size.length,) * 4), size.device)
    kv, lengths = inputs.paged(inputs.wide, "HND", BLOCK_SIZE), inputs.seq_lens.clone()
    q, new = (torch.randn(4, heads, 128, dtype=inputs.dtype, device=size.device) for heads in (32, 8))

    def step(length, pause=lambda: None):
        lengths.fill_(length)
        pause()
        return xqa.decode_attention(q, kv, lengths, k=new, v=new)

    answers = {length: step(length, lengths.tolist) for length in (size.length // 2, size.length)}
    assert not torch.equal(*answers.values())
    assert not sum((step(length) != out).any() for _ in range(size.repeats) for length, out in answers.items())


def test_two_streams_give_what_each_gives_alone(size):
    steps = [checked_step(LOADS[load](size), size) for load in ("one-request", "drafts")]

    def on_a_new_stream(step_and_answer):
        with torch.cuda.stream(torch.cuda.Stream()) if size.device.type == "cuda" else nullcontext():
            return count_differing(*step_and_answer, size.repeats)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_a_new_stream, steps)) == [0, 0]


def test_the_block_manager_never_waits_for_the_stream(size, request):
    blocks = xqa.BlockManager([torch.zeros(8, 1, BLOCK_SIZE, 8, device=size.device)], layout="HND")
    if size.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    blocks.allocate("a", BLOCK_SIZE + 3)
    blocks.fork("a", "b")
    blocks.accept("b", 3, [2])
    table, lengths = blocks.block_table("ab"), blocks.seq_lens("ab")
    if size.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert (table.tolist(), lengths.tolist()) == ([[0, 1], [0, 2]], [BLOCK_SIZE + 3, BLOCK_SIZE + 1])
