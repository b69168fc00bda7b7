"""Valid calls that libraries tend to get wrong."""

import math
import mmap

import pytest
import torch
from support import Problem, Spec, assert_means, ramp_cache, zero_queries

import xqa


def test_strided_channels_in_every_per_token_tensor(target):
    problem = Problem(Spec(q_lens=2, rope="half"), target.device)

    def strided(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    problem.q = strided(problem.q)
    problem.options |= {name: strided(problem.options[name]) for name in "kv"} | {"out": strided(problem.q.clone())}
    problem.options["rope"] = xqa.Rope(*(strided(table.to(target.device)) for table in problem.tables))
    problem.check(target.impl)


def test_strided_index_and_head_tensors(target):
    spec = Spec(q_lens=(2, 1), seq_starts=(1, 9), sinks=True, kv_scales="per_head")
    problem = Problem(spec, target.device)

    def spread(tensor):
        return torch.stack([tensor, tensor + 100, tensor - 100], dim=-1)[..., 0]

    problem.seq_lens = spread(problem.seq_lens)
    problem.options |= {name: spread(problem.options[name]) for name in ("cu_seqlens_q", "seq_starts", "sinks")}
    for name in ("block_table", "k_scale", "v_scale"):
        setattr(problem.kv, name, spread(getattr(problem.kv, name)))
    problem.check(target.impl)


def test_everything_broadcast(target):
    one = ramp_cache([5], "linear", kv_heads=1, device=target.device)
    kv = xqa.KVLinearBuffer(one.k.expand(3, -1, 2, -1), one.v.expand(3, -1, 2, -1), layout="NHD")
    q = target.put(torch.zeros((), dtype=torch.float16)).expand(3, 8, 64)
    assert_means(target.decode(q, kv, target.put([5]).expand(3)), [2] * 3)


def test_out_interleaved_with_q(target):
    both = target.put(zero_queries(2, dim=128))
    target.decode(both[..., :64], ramp_cache([3, 5], device=target.device), [3, 5], out=both[..., 64:])
    assert_means(both[..., 64:], [1, 2])
    assert not both[..., :64].any()


@pytest.mark.parametrize("leading", [(0,), (0, 3), (2, 0)])
def test_no_queries(target, leading):
    kv = ramp_cache([3, 5], "linear", device=target.device)
    new = zero_queries(*leading, heads=2)
    out, lse = target.decode(zero_queries(*leading), kv, [3, 5][: leading[0]], k=new, v=new, return_lse=True)
    assert (out.shape, lse.shape) == ((*leading, 8, 64), (*leading, 8))


@pytest.mark.parametrize("offsets, bound", [([0], None), ([0, 0, 0], None), ([0, 0, 0], 0)])
def test_nothing_but_padding(target, offsets, bound):
    kv, lengths = ramp_cache([3, 5], "linear", device=target.device), [3, 5][: len(offsets) - 1]
    out = zero_queries(2) + math.nan
    out, lse = target.decode(
        zero_queries(2), kv, lengths, cu_seqlens_q=offsets, max_q_len=bound, out=out, return_lse=True
    )
    assert_means(out, [0, 0])
    assert lse.isneginf().all()


@pytest.mark.parametrize("slots, blocks", [(0, 3), (16, 0)])
def test_no_capacity(target, slots, blocks):
    k, v = target.put(torch.zeros(2, 2, slots, 2, 64).half())
    kv = xqa.KVBlockArray(k, v, target.put(torch.zeros(2, blocks).int()), layout="NHD")
    new = zero_queries(2, heads=2)
    assert_means(target.decode(zero_queries(2), kv, [0, 0], k=new, v=new), [0, 0])


@pytest.mark.parametrize("key", [-6e4, 6e4])
def test_logits_far_from_zero(target, key):
    kv = ramp_cache([100], device=target.device)
    kv.k.add_(key)
    assert_means(target.decode(zero_queries(1) + 256, kv, [100], scale=1.0), [49.5])


def test_nan_in_one_request_stays_there(target):
    kv = ramp_cache([5, 5, 5], "linear", device=target.device)
    kv.k[1, 2] = math.nan
    assert_means(target.decode(zero_queries(3), kv, [5] * 3), [2, math.nan, 2])


def test_cache_past_4_gib(target):
    shape = 2**17 + 1, 16, 8, 128
    if target.device == "cpu":  # only the pages that are touched cost memory
        pool = torch.frombuffer(mmap.mmap(-1, 2 * math.prod(shape)), dtype=torch.float16).view(shape)
    else:
        pool = torch.empty(shape, dtype=torch.float16, device=target.device)
    blocks = [0, 2**16, 2**17]
    pool[blocks] = 0
    kv = xqa.KVBlockArray(pool[..., :64], pool[..., 64:], target.put(blocks)[:, None], layout="NHD")
    new = zero_queries(3) + torch.tensor([2, 4, 6]).view(3, 1, 1)
    assert_means(target.decode(zero_queries(3), kv, [2] * 3, k=new, v=new), [1, 2, 3])
    assert pool[blocks, 1, 0, 64].tolist() == [2, 4, 6]


def test_cyclic_buffer_at_the_last_position(target):
    kv = ramp_cache([15], "linear", device=target.device, cyclic_from=0)
    assert_means(target.decode(zero_queries(1), kv, [2**30 - 1], window=4), [12.5])


def test_huge_batch(target):
    if target.is_cuda_kernel and target.device == "cpu":
        pytest.skip("too large for the simulator")
    batch = 70_000
    one = ramp_cache([15], kv_heads=1, dim=8, device=target.device)
    kv = xqa.KVBlockArray(one.k, one.v, one.block_table.expand(batch, 1), layout="NHD")
    lengths = torch.arange(batch) % 15 + 1
    assert_means(target.decode(zero_queries(batch, heads=1, dim=8), kv, lengths), ((lengths - 1) / 2).tolist())


def test_prefill_beside_decodes(host):
    Problem(Spec(seq_lens=(40, 1300, 900, 7), q_lens=(1, 1100, 1, 3), heads=9, kv_heads=1, dim=8)).check(host.impl)
