"""A length or block id out of range raises on the CPU. On a GPU it gives that request NaN, or raises with `check`."""

import math
import re

import pytest
import torch
from support import Target, assert_means, ramp_cache, zero_queries
from support.formats import bits

import xqa
from xqa import _reference
from xqa._attention import call_of
from xqa._dispatch import execute

LENGTHS = [3, 21, 5]


def call(target, cache="paged", *, length=21, entry=None, append=False, positions=None, buffer=None, **options):
    """The arguments of a call in which only the middle request may be wrong."""
    buffer = dict(buffer or {})
    if cache == "beams":
        cache, buffer["cache_indirection"] = "linear", target.put(torch.arange(3)[:, None].repeat(1, 32))
    kv = ramp_cache(LENGTHS, cache, device=target.device, **buffer)
    if entry is not None:
        table = (kv.block_table if cache == "paged" else kv.cache_indirection).long()
        table[1, 1] = entry
        setattr(kv, "block_table" if cache == "paged" else "cache_indirection", table)
    if append:
        options["k"] = zero_queries(3, heads=2)
        options["v"] = options["k"] + torch.tensor([2, 777, 4]).view(3, 1, 1)
    if positions is not None:
        options["rope"] = xqa.Rope(*target.put(torch.ones(2, positions, 4)))
    return {"q": zero_queries(3), "kv": kv, "seq_lens": torch.tensor([3, length, 5]), **options}


CYCLIC = {"cache": "linear", "buffer": {"cyclic_from": 4}, "length": 40}
FAULTS = [
    ({"length": -1}, "seq_lens[1] is -1"),
    ({"length": 33}, "seq_lens[1] is 33"),
    ({"length": 2**32 + 5}, "seq_lens[1] is 4294967301"),
    ({"length": -(2**63)}, "seq_lens[1]"),
    ({"length": 33, "cache": "linear"}, "seq_lens[1] is 33"),
    ({"length": 33, "append": True}, "seq_lens[1] is 33"),
    ({"length": 33, "append": True, "cache": "linear"}, "seq_lens[1] is 33"),
    ({"seq_starts": [0, -1, 0]}, "seq_starts[1] is -1"),
    ({"entry": -1}, "block_table[1, 1] is -1"),
    ({"entry": 6}, "block_table[1, 1] is 6"),
    ({"entry": 2**32}, "block_table[1, 1] is 4294967296"),
    ({"entry": 6, "append": True}, "block_table[1, 1] is 6"),
    ({"entry": 3, "cache": "beams"}, "cache_indirection[1, 1] is 3"),
    ({"entry": -1, "cache": "beams"}, "cache_indirection[1, 1] is -1"),
    ({"append": True, "positions": 20}, "past the 20 positions of the rope tables"),
    ({"mask": torch.ones(1, 1, 20, dtype=torch.bool)}, "seq_lens[1] is 21, but mask has entries for only 20"),
    (CYCLIC, "overwritten"),
    (CYCLIC | {"window": 29}, "overwritten"),
    (CYCLIC | {"window": 8, "sink_tokens": 5}, "overwritten"),
    (CYCLIC | {"window": 8, "length": 2**30}, "seq_lens[1] is 1073741824"),
    (CYCLIC | {"chunk": 64}, "overwritten"),
    (CYCLIC | {"token_indices": [[0, 1, 2], [39, 38, 37], [0, 2, 4]]}, "overwritten"),
    ({"entry": 6, "token_indices": [[0, 2], [0, 16], [1, 3]]}, "block_table[1, 1] is 6"),
    ({"entry": -1, "token_indices": [[[1], [1]], [[16], [17]], [[2], [2]]]}, "block_table[1, 1] is -1"),
    ({"entry": 3, "cache": "beams", "token_indices": [[1], [1], [2]]}, "cache_indirection[1, 1] is 3"),
    ({"entry": 6, "shared_prefix": 2}, "block_table[1, 1] is 6"),
    ({"length": 2, "shared_prefix": 2}, "seq_lens[1] is 2, but shared_prefix is 2"),
    ({"length": 1, "shared_prefix": 2, "causal": False}, "seq_lens[1] is 1, but shared_prefix is 2"),
    ({"length": 2, "shared_prefix": 2, "causal": False, "append": True}, "shared_prefix is 2"),
    ({"append": True, "positions": 4, "rope_positions": [0, 4, 3]}, "rope_positions holds 4"),
    ({"append": True, "positions": 4, "rope_positions": [0, -1, 3]}, "rope_positions holds -1"),
    ({"append": True, "positions": 4, "rope_positions": torch.tensor([0, 2**32, 3])}, "holds 4294967296"),
]
faults = pytest.mark.parametrize("fault, text", FAULTS, ids=[str(fault) for fault, _ in FAULTS])


def assert_raises_untouched(target, arguments, text):
    out = target.put(torch.full_like(arguments["q"], 7))
    written = [arguments["kv"].k, arguments["kv"].v, out]
    before = [bits(tensor).clone() for tensor in written]
    with pytest.raises(ValueError, match=re.escape(text)):
        target.decode(**arguments, out=out, check=target.gives_nan)
    assert all(torch.equal(bits(tensor), was) for tensor, was in zip(written, before, strict=True))


@pytest.fixture
def lenient(target, monkeypatch):
    """A target that gives NaN. The PyTorch implementation is made to run on the CPU as it does on a GPU."""
    if target == Target("torch"):
        monkeypatch.setattr(execute, "_run_torch", _reference.run)
    elif not target.gives_nan:
        pytest.skip("the CPU implementation always raises")
    return target


@faults
def test_fault_raises(target, fault, text):
    assert_raises_untouched(target, call(target, **fault), text)


@faults
def test_fault_gives_that_request_nan(lenient, fault, text):
    arguments = call(lenient, **fault)
    out, lse = lenient.decode(**arguments, return_lse=True)
    assert_means(out, [1, math.nan, 2])
    assert lse[1].isnan().all() and lse[::2].isfinite().all()
    assert not (arguments["kv"].v == 777).any()


@pytest.mark.parametrize("options", [{}, {"token_indices": [[-1], [0], [4]]}], ids=["range", "list"])
def test_a_wrong_entry_in_the_shared_prefix_is_request_0s(target, options):
    arguments = call(target, shared_prefix=2, seq_starts=[3, 0, 2], **options)
    arguments["kv"].block_table[0, 0] = 9
    assert_raises_untouched(target, arguments, "block_table[0, 0] is 9")


def test_a_wrong_entry_in_the_shared_prefix_spoils_the_requests_that_read_it(lenient):
    kv = ramp_cache([20, 20, 20], device=lenient.device)
    kv.block_table[0, 0] = 9
    out = lenient.decode(zero_queries(3), kv, [20] * 3, shared_prefix=16, seq_starts=[16, 0, 17])
    assert_means(out, [17.5, math.nan, 18])


def test_check_reads_only_the_indices_of_another_device():
    """What `check=True` does for the PyTorch implementation on a GPU, with the meta device standing in."""
    kv, q = ramp_cache([5]), zero_queries(1, device="meta")
    elsewhere = call_of(q, kv, torch.tensor([17]), {"out": q.clone(), "check": True})
    with pytest.raises(ValueError, match=r"seq_lens\[0\] is 17"):
        execute._run_torch(elsewhere | {"k_cache": kv.k.to("meta"), "v_cache": kv.v.to("meta")})


def packed(target, offsets, **options):
    kv = ramp_cache([3, 5], device=target.device)
    return {"q": zero_queries(3), "kv": kv, "seq_lens": [3, 5], "cu_seqlens_q": offsets, **options}


@pytest.mark.parametrize("offsets", [[0, 2, 1], [1, 2, 3], [-1, 1, 3], [0, 1, 4], [0, -1, 3], [0, 2**31 - 1, 3]])
def test_wrong_offsets_raise(target, offsets):
    assert_raises_untouched(target, packed(target, offsets), "cu_seqlens_q must start at 0, never decrease")


def test_max_q_len_that_is_too_small_raises(target):
    assert_raises_untouched(target, packed(target, [0, 1, 3], max_q_len=1), "max_q_len is 1")


@pytest.mark.parametrize(
    "offsets, options, means",
    [
        ([0, 1, 10**6], {}, [1, math.nan, math.nan]),
        ([1, 2, 3], {}, [math.nan, math.nan, 2]),
        ([0, 1, 0], {}, [1, math.nan, math.nan]),
        ([0, 2, 1], {}, [0.5, 1, math.nan]),
        ([0, 1, 3], {"max_q_len": 1}, [1, math.nan, math.nan]),
    ],
)
def test_wrong_packing_gives_that_request_nan(lenient, offsets, options, means):
    assert_means(lenient.decode(**packed(lenient, offsets, **options)), means)


def test_an_offset_that_falls_back_spoils_only_the_requests_beside_it(lenient):
    lengths = [3, 5, 7, 9]
    kv = ramp_cache(lengths, device=lenient.device)
    out = lenient.decode(zero_queries(4), kv, lengths, cu_seqlens_q=[0, 1, 0, 3, 4])
    assert_means(out, [1, math.nan, math.nan, 4])


ROPE = {"rope": torch.ones(2, 4, 4)}
BAD_PLACES = [
    *[({"slots": [slot, 1]}, f"slots holds {slot}") for slot in (-2, 32, 2**40)],
    ({"seq_lens": [17, 2]}, "seq_lens[0] is 17"),
    ({"seq_lens": [1, 2], "entry": 2}, "block_table[0, 0] is 2"),
    ({"slots": [0, 1], "rope_positions": [4, 3], **ROPE}, "rope_positions holds 4"),
]
bad_places = pytest.mark.parametrize("fault, text", BAD_PLACES, ids=[text for _, text in BAD_PLACES])


def append_two(target, kv, seq_lens=None, entry=None, rope=None, **options):
    """The second token goes to slot 1 of block 0."""
    new = zero_queries(2, heads=2) + 777
    kv.block_table[0, 0] = 1 if entry is None else entry
    options = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    target.append(kv, new, new, seq_lens, rope=None if rope is None else xqa.Rope(*target.put(rope)), **options)


@bad_places
def test_a_token_with_no_place_raises(target, fault, text):
    kv = ramp_cache([3, 5], device=target.device)
    with pytest.raises(ValueError, match=re.escape(text)):
        append_two(target, kv, **fault, check=target.gives_nan)
    assert not (kv.v == 777).any()


@bad_places
def test_a_token_that_a_gpu_drops_fails_the_next_call(lenient, fault, text):
    if lenient.device != "cpu" and not lenient.is_cuda_kernel:
        pytest.skip("on a GPU the PyTorch implementation raises at once")
    kv = ramp_cache([3, 5], device=lenient.device)
    append_two(lenient, kv, **fault)
    assert (kv.v == 777).flatten(0, 1).all(dim=(1, 2)).nonzero().tolist() == [[1]]
    if lenient.is_cuda_kernel:
        with pytest.raises(ValueError, match="an earlier append_kv on this GPU dropped a token"):
            append_two(lenient, kv, slots=[2, 3])
        assert (kv.v == 777).flatten(0, 1).all(dim=(1, 2)).sum() == 1
    append_two(lenient, kv, slots=[-1, -1])


@pytest.mark.parametrize("options", [{"slots": [-1, -1], "rope_positions": [9, 9], **ROPE}, {"seq_lens": [0, 0]}])
def test_padding_is_no_dropped_token(target, options):
    kv = ramp_cache([3, 5], device=target.device)
    append_two(target, kv, **options)
    assert not (kv.v == 777).any()
    assert_means(target.decode(zero_queries(2), kv, [3, 5]), [1, 2])


@pytest.mark.parametrize("length", [0, 1])
def test_a_shared_prefix_that_request_0_does_not_hold(lenient, length):
    arguments = {"q": zero_queries(3), "kv": ramp_cache(LENGTHS, device=lenient.device), "shared_prefix": 2}
    arguments |= {"seq_lens": [length, 21, 5], "cu_seqlens_q": [0, 0, 2, 3]}
    assert_means(lenient.decode(**arguments), [math.nan] * 3)


def test_a_shared_prefix_that_request_0_does_not_hold_raises(target):
    arguments = call(target, shared_prefix=2) | {"seq_lens": [0, 21, 5]}
    assert_raises_untouched(target, arguments, "request 0, from which it is read, has only 0 tokens")


@pytest.mark.parametrize(
    "table, lengths, q_len, text",
    [
        ([[0, 1], [0, 2]], [5, 5], 1, "requests 0 and 1 to slot 4 of block 0"),
        ([[0, 1], [1, 2]], [18, 4], 3, "requests 0 and 1 to slot 1 of block 1"),
        ([[0, 0], [1, 2]], [18, 18], 17, "requests 0 and 0 to slot 1 of block 0"),
    ],
)
def test_two_new_tokens_in_one_slot_raise(target, table, lengths, q_len, text):
    kv, new = ramp_cache([20, 20], device=target.device), zero_queries(2, q_len, heads=2) + 777
    kv.block_table = target.put(table)
    assert_raises_untouched(
        target, {"q": zero_queries(2, q_len), "kv": kv, "seq_lens": lengths, "k": new, "v": new}, text
    )


def test_requests_may_append_to_other_slots_of_one_block_and_slots_may_repeat(target):
    kv, new = ramp_cache([20, 20], device=target.device), zero_queries(2, heads=2)
    kv.block_table = target.put([[1], [1]])
    target.append(kv, new, new, None, slots=[0, 0], check=True)
    assert_means(target.decode(zero_queries(2), kv, [3, 4], k=new, v=new + 5, check=True), [2, 2.75])


@pytest.mark.parametrize("options", [{}, {"token_indices": [[0], [20], [0]]}], ids=["range", "list"])
def test_a_table_that_hides_a_beams_own_new_token_raises(target, options):
    arguments = call(target, "beams", append=True, **options)
    arguments["kv"].cache_indirection[1, 20] = 2
    assert_raises_untouched(target, arguments, "cache_indirection[1, 20] is 2, but that slot is of a new token")


def test_cache_without_blocks(lenient):
    pool = lenient.put(torch.zeros(0, 16, 2, 64).half())
    kv = xqa.KVBlockArray(pool, pool, lenient.put([[0], [0]]), layout="NHD")
    assert_means(lenient.decode(zero_queries(2), kv, [0, 5]), [0, math.nan])
