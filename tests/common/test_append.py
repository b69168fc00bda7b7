import math

import pytest
import torch
from support import FP8, MAYBE, SOME, Problem, assert_means, draw_spec, zero_queries

import xqa


def empty_cache(target, dtype=torch.float16, table=((3, 1), (0, 2)), **scales):
    k, v = (target.put(torch.zeros(4, 4, 2, 64).to(dtype)) for _ in "kv")
    return xqa.KVBlockArray(k, v, target.put([*table]), layout="NHD", **scales)


def numbered(*shape):
    """New keys or values that are 1, 2, 3... in every head and channel."""
    return zero_queries(*shape, heads=2) + torch.arange(1, math.prod(shape) + 1).view(*shape, 1, 1)


def contents(stored):
    """The non-zero slots, by flat index."""
    flat = stored.cpu().float().flatten(0, 1).flatten(1)
    assert (flat == flat[:, :1]).all()
    return {slot: value for slot, value in enumerate(flat[:, 0].tolist()) if value}


@pytest.mark.parametrize("seed", range(3000, 3040))
def test_append_alone(target, seed):
    rare = dict.fromkeys(["v_format", "channel_scales", "token_scales", "rope_positions"], MAYBE) | {"k_format": SOME}
    dtype = [torch.float16, torch.bfloat16][seed % 2]
    spec = draw_spec(seed, append=True, draft_mask=None, dtype=dtype, **(rare if seed >= 3010 else {}))
    problem = Problem(spec, target.device)
    options = {name: problem.options.get(name) for name in ("k", "v", "cu_seqlens_q", "rope", "rope_positions")}
    target.append(problem.kv, seq_lens=problem.seq_lens, **options)
    problem.check_cache()


def test_lengths_include_the_new_tokens(target):
    kv = empty_cache(target)
    target.append(kv, numbered(2, 2), -numbered(2, 2), [5, 1])
    assert contents(kv.k) == {15: 1, 4: 2, 0: 4}
    assert contents(kv.v) == {15: -1, 4: -2, 0: -4}


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_slots_place_or_skip_each_token(target, shape):
    kv = empty_cache(target, table=[[]])
    target.append(kv, numbered(*shape), -numbered(*shape), None, slots=torch.tensor([-1, 15, 0, 6]).view(shape))
    assert contents(kv.k) == {15: 2, 0: 3, 6: 4}
    assert contents(kv.v) == {15: -2, 0: -3, 6: -4}


def test_slots_of_packed_tokens_stop_at_the_padding(target):
    kv = empty_cache(target)
    target.append(kv, numbered(4), numbered(4), None, slots=[9, 8, 7, 6], cu_seqlens_q=[0, 1, 3])
    assert contents(kv.k) == {9: 1, 8: 2, 7: 3}


def test_all_slots_skipped(target):
    kv = empty_cache(target)
    target.append(kv, numbered(2), numbered(2), None, slots=[-1, -1])
    assert contents(kv.k) == contents(kv.v) == {}


@pytest.mark.parametrize(
    "dtype, values, stored",
    [
        (
            torch.int8,
            [0.25, 0.75, 1.25, -0.75, 63.5, 64, -64, 6e4, -math.inf],
            [0, 2, 2, -2, 127, 127, -127, 127, -127],
        ),
        (FP8, [8.5, 9.5, 2**-11, 3 * 2**-11, 224, 240, -6e4, math.inf], [16, 20, 0, 2**-8, 448, 448, -448, 448]),
    ],
    ids=["int8", "fp8"],
)
def test_quantising_rounds_to_even_and_saturates(target, dtype, values, stored):
    kv = empty_cache(target, dtype, k_scale=0.5, v_scale=target.put(torch.tensor([0.5, 0.5])))
    new = zero_queries(1, heads=2)
    new[..., : len(values)] = torch.tensor(values)
    target.append(kv, new, new, None, slots=[0])
    for cache in (kv.k, kv.v):
        assert cache[0, 0, :, : len(values)].cpu().float().tolist() == [stored, stored]


def test_scale_tensors_are_read_at_each_call(target):
    scale = target.put(torch.tensor(1.0))
    kv = empty_cache(target, torch.int8, table=[[0]], v_scale=scale)
    target.append(kv, numbered(1), 8 * numbered(1), [1])
    scale.fill_(0.25)
    assert_means(target.decode(zero_queries(1), kv, [1]), [2])


def test_one_request_reads_what_another_writes_in_the_same_call(target):
    kv = empty_cache(target, table=[[0, 1], [0, 2]])
    new = numbered(4)
    out = target.decode(zero_queries(4), kv, [5, 4], k=0 * new, v=10 * new, cu_seqlens_q=[0, 1, 4])
    assert_means(out, [(20 + 30 + 40 + 10) / 5, 10, 50 / 3, 22.5])


def test_values_inside_the_keys_are_written_with_them(target):
    keys = empty_cache(target).k
    kv = xqa.KVBlockArray(keys, keys[..., :32], target.put([[2]]), layout="NHD")
    new = target.put(numbered(1))
    target.append(kv, new, None, [1])
    target.append(kv, new, new[..., :32], [3])
    assert contents(keys) == {8: 1, 10: 1}
