"""Chunks, lists, shared prefixes and attention that is not causal, on the ramp."""

import math

import pytest
import torch
from support import assert_means, mean, ramp_cache, tree_mask, zero_queries

import xqa


@pytest.mark.parametrize("chunk", [1, 16, 17, 64, 2**70])
def test_chunks_around_every_edge(attend, chunk):
    lengths = [1, 16, 17, 18, 34, 35, 64, 65, 129]
    assert_means(attend(lengths, chunk=chunk), [mean(range((n - 1) // chunk * chunk, n)) for n in lengths])


def test_chunks_count_from_the_padding_and_part_the_drafts(attend):
    assert_means(attend([10, 10], 3, chunk=4, seq_starts=[0, 1]), [5.5, 8, 8.5, 6, 6.5, 9])


def test_chunks_count_depth_in_a_tree(attend):
    out = attend([10], 3, chunk=4, draft_mask=tree_mask([-1, -1, 0])[None])
    assert_means(out, [mean([4, 5, 6, 7]), mean([4, 5, 6, 8]), 9])


def test_sink_tokens_stay_inside_their_chunk(attend):
    assert_means(attend([30, 62], chunk=32, window=2, sink_tokens=1), [mean([0, 28, 29]), 60.5])


def test_a_cyclic_buffer_need_hold_only_one_chunk(target):
    k, v = (target.put(torch.full((1, 4, 2, 64), math.nan).half()) for _ in "kv")
    kv, zeros = xqa.KVLinearBuffer(k, v, layout="NHD", cyclic_from=0), zero_queries(1, heads=2)
    for token in range(10):
        out = target.decode(zero_queries(1), kv, [token + 1], k=zeros, v=zeros + token, chunk=4)
        assert_means(out, [mean(range(token // 4 * 4, token + 1))])


def test_without_causality_queries_may_outnumber_tokens(attend):
    assert_means(attend([0, 3, 70], 5, causal=False), [0] * 5 + [1] * 5 + [34.5] * 5)


def test_without_causality_a_window_only_looks_back(attend):
    assert_means(attend([10], 3, causal=False, window=2), [7.5, 8, 8.5])


def test_without_causality_a_query_sees_its_whole_chunk(attend):
    assert_means(attend([10], 8, causal=False, chunk=4), [1.5] * 2 + [5.5] * 4 + [8.5] * 2)


@pytest.mark.parametrize(
    "listed, seen",
    [
        ([40, 3, 17], [40, 3, 17]),
        ([6, 6, 0], [6, 6, 0]),
        ([50, 49, -1, 2**32 + 1, -(2**63)], [49]),
        ([-1], []),
        ([], []),
    ],
)
def test_a_list_names_the_tokens(attend, listed, seen):
    out, lse = attend([50], token_indices=torch.tensor([listed], dtype=torch.int64), return_lse=True)
    assert_means(out, [mean(seen or [0])])
    assert lse[0, 0].item() == pytest.approx(math.log(len(seen)) if seen else -math.inf, abs=1e-6)


@pytest.mark.parametrize("count", [15, 16, 17, 63, 64, 65, 129, 700])
def test_lists_around_every_tile_edge(attend, count):
    listed = [7 * entry % 200 for entry in range(count)]
    out, lse = attend([200], token_indices=[listed], return_lse=True)
    assert_means(out, [mean(listed)])
    assert lse[0, 0].exp().item() == pytest.approx(count, rel=1e-5)


def test_a_list_for_each_query_and_kv_head(attend):
    out = attend([50], 2, token_indices=[[[[1, 3], [10, 30]], [[5, 7], [49, 47]]]])
    assert out[0, :, :, 0].tolist() == [[2] * 4 + [20] * 4, [6] * 4 + [48] * 4]


@pytest.mark.parametrize(
    "options, means",
    [
        ({}, [5, 6]),
        ({"causal": False}, [6, 6]),
        ({"window": 2}, [7.5, 8.5]),
        ({"window": 1, "sink_tokens": 1}, [4, 4.5]),
        ({"chunk": 4}, [8, 8.5]),
        ({"seq_starts": [1]}, [7.5, 8]),
        ({"draft_mask": tree_mask([-1, -1])[None]}, [5, 16 / 3]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_listed_token_must_still_be_visible(attend, options, means):
    assert_means(attend([10], 2, token_indices=[[[0, 7, 8, 9]] * 2], **options), means)


def test_blocks_with_no_listed_token_may_be_freed(target):
    kv = ramp_cache([70], device=target.device)
    kv.block_table[0, 1:4] = torch.tensor([-1, 10**9, 5])
    assert_means(target.decode(zero_queries(1), kv, [70], token_indices=[[2, 68]]), [35])


@pytest.mark.parametrize("cache", ["paged", "linear"])
@pytest.mark.parametrize("prefix", [1, 15, 16, 17, 64, 65, 130])
def test_a_shared_prefix_is_read_from_the_first_request(target, cache, prefix):
    lengths = [prefix + 9, prefix + 1, 0, prefix + 70]
    kv = ramp_cache(lengths, cache, device=target.device)
    token = torch.arange(prefix, device=target.device)
    for request in (1, 3):
        place = (kv.block_table[request, token // 16], token % 16) if cache == "paged" else (request, token)
        kv.v[place] = math.nan
    out, lse = target.decode(zero_queries(4), kv, lengths, shared_prefix=prefix, return_lse=True)
    assert_means(out, [max(length - 1, 0) / 2 for length in lengths])
    assert lse[:, 0].exp().tolist() == pytest.approx(lengths, rel=1e-5)


def test_each_request_sees_its_own_part_of_a_shared_prefix(attend):
    out = attend([41, 50, 80, 43], 1, shared_prefix=40, window=20, sink_tokens=1, seq_starts=[0, 2, 0, 35])
    assert_means(
        out, [mean([0], range(21, 41)), mean([2], range(30, 50)), mean([0], range(60, 80)), mean(range(35, 43))]
    )


def test_a_shared_prefix_counts_a_learned_sink_once(attend):
    assert_means(attend([50, 50], shared_prefix=40, sinks=torch.full((8,), math.log(50))), [24.5 / 2] * 2)


def test_many_requests_share_a_prefix(target):
    lengths = [41 + request % 7 for request in range(37)]
    kv = ramp_cache(lengths, device=target.device)
    kv.block_table[1:, :2] = -1
    assert_means(target.decode(zero_queries(37), kv, lengths, shared_prefix=40), [(n - 1) / 2 for n in lengths])


def test_without_causality_a_request_may_be_all_prefix(attend):
    assert_means(attend([20, 20], 3, shared_prefix=20, causal=False), [9.5] * 6)


def test_slopes_for_each_request(attend):
    slopes = torch.tensor([[0], [math.log(2)]]).expand(2, 8)
    assert_means(attend([3, 3], alibi_slopes=slopes), [1, (1 * 2 + 2 * 4) / 7])


def test_qv_meets_the_values(attend):
    """Token t gets a logit of t log 2, at the default scale of both dims together."""
    qv = zero_queries(1)
    qv[..., 0] = math.log(2) * math.sqrt(128)
    assert_means(attend([3], qv=qv), [(1 * 2 + 2 * 4) / 7])


def test_tables_may_have_more_rows_than_the_batch(target):
    paged = ramp_cache([5, 9, 2], device=target.device)
    rows = target.put(torch.tensor([[1] * 16, [-1] * 16]))
    beams = ramp_cache([2, 5], "linear", device=target.device, cache_indirection=rows)
    mask = torch.stack([tree_mask([-1, -1]), tree_mask([-1, 0])])
    for kv in paged, beams:
        assert_means(target.decode(zero_queries(1, 2), kv, [5], draft_mask=mask), [1.5, 1.75])
