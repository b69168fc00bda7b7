"""Random data hides a mask that is off by one. On the ramp, each output is the mean of the tokens that were seen."""

import math

import pytest
import torch
from support import assert_means, mean, ramp_cache, tree_mask, zero_queries

import xqa


def test_lengths_around_every_tile_edge(attend):
    lengths = [0, 1, 2, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257]
    out, lse = attend(lengths, return_lse=True)
    assert_means(out, [max(length - 1, 0) / 2 for length in lengths])
    torch.testing.assert_close(lse.cpu(), torch.tensor(lengths).log()[:, None].expand(lse.shape))


@pytest.mark.parametrize("window", [1, 2, 16, 17, 39, 40, 41, 2**31, 2**70])
def test_window_includes_the_query(attend, window):
    assert_means(attend([40], window=window), [mean(range(max(40 - window, 0), 40))])


@pytest.mark.parametrize(
    "sink_tokens, seen", [(1, [7]), (17, range(7, 24)), (83, range(7, 90)), (84, range(7, 90)), (2**40, range(7, 90))]
)
def test_sink_tokens_follow_the_padding_and_count_once(attend, sink_tokens, seen):
    out = attend([100], window=10, sink_tokens=sink_tokens, seq_starts=[7])
    assert_means(out, [mean(seen, range(90, 100))])


def test_left_padding(attend):
    assert_means(attend([40] * 6, seq_starts=[0, 1, 16, 39, 40, 1000]), [19.5, 20, 27.5, 39, 0, 0])


def test_drafts_are_causal_by_default(attend):
    assert_means(attend([18, 66], 4), [7, 7.5, 8, 8.5, 31, 31.5, 32, 32.5])


def test_queries_before_the_first_token_see_nothing(attend):
    out, lse = attend([2], 4, return_lse=True)
    assert_means(out, [0, 0, 0, 0.5])
    assert lse[0, :, 0].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)], abs=1e-6)


def test_lse_as_flash_attention_gives_it(target, attend):
    """Empty rows of each kind: before the first token, of an empty request, and of padding."""
    _, lse = attend([2, 0, 300], 3, flash_lse=True)
    seen = torch.tensor([[math.inf, 1, 2], [math.inf] * 3, [298, 299, 300]])
    torch.testing.assert_close(lse.cpu(), seen.log()[:, None].expand(3, 8, 3))
    assert lse.is_contiguous()
    kv = ramp_cache([2], device=target.device)
    _, lse = target.decode(zero_queries(3), kv, [2], cu_seqlens_q=[0, 2], flash_lse=True)
    torch.testing.assert_close(lse.cpu(), torch.tensor([1, 2, math.inf]).log().expand(8, 3))


def test_window_slides_with_each_draft(attend):
    out = attend([34], 4, window=3, sink_tokens=1)
    assert_means(out, [mean([0], range(last - 2, last + 1)) for last in range(30, 34)])


def test_siblings_do_not_see_each_other(attend):
    out = attend([7], 4, draft_mask=tree_mask([-1, 0, 0, 2])[None])
    assert_means(out, [mean(range(4)), mean(range(5)), mean(range(4), [5]), mean(range(4), [5, 6])])


def test_window_counts_depth_in_a_tree(attend):
    out = attend([14], 4, draft_mask=tree_mask([-1, 0, -1, 1])[None], window=3)
    assert_means(out, [mean([8, 9, 10]), mean([9, 10, 11]), mean([8, 9, 12]), mean([10, 11, 13])])


def test_mask_may_look_ahead_or_hide_the_query_itself(attend):
    mask = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1], [1, 0, 1, 0]]).bool()
    assert_means(attend([4], 4, draft_mask=mask[None]), [3, 0, 1.5, 1])


def test_packed_queries_with_empty_requests_and_padding(target):
    lengths = [9, 30, 0, 20]
    out, lse = target.decode(
        zero_queries(7),
        ramp_cache(lengths, device=target.device),
        lengths,
        cu_seqlens_q=[0, 1, 1, 1, 5],
        max_q_len=4,
        out=zero_queries(7) + math.nan,
        return_lse=True,
    )
    assert_means(out, [4, 8, 8.5, 9, 9.5, 0, 0])
    assert lse[5:].isneginf().all()


def test_packed_queries_need_no_bound(target):
    out = target.decode(zero_queries(4), ramp_cache([5, 9], device=target.device), [5, 9], cu_seqlens_q=[0, 1, 4])
    assert_means(out, [2, 3, 3.5, 4])


def test_packed_queries_take_their_bound_from_the_mask(target):
    mask = torch.eye(4, dtype=torch.bool).expand(2, 4, 4)
    kv = ramp_cache([3, 4], device=target.device)
    out = target.decode(zero_queries(6), kv, [3, 4], cu_seqlens_q=[0, 2, 6], draft_mask=mask)
    assert_means(out, [0.5, 1, 0, 1, 2, 3])


def test_learned_sink_joins_the_denominator_once(attend):
    out, lse = attend([1000, 0], sinks=torch.full((8,), math.log(3000)), return_lse=True)
    assert_means(out, [499.5 / 4, 0])
    assert lse[:, 0].tolist() == pytest.approx([math.log(4000), math.log(3000)])


def test_sink_of_minus_infinity_is_no_sink(attend):
    out, lse = attend([5, 0], sinks=torch.full((8,), -math.inf), return_lse=True)
    assert_means(out, [2, 0])
    assert lse[:, 0].tolist() == pytest.approx([math.log(5), -math.inf])


def test_alibi_halves_each_earlier_weight(attend):
    assert_means(attend([3], alibi_slopes=torch.full((8,), math.log(2))), [(1 * 2 + 2 * 4) / 7])


def test_blocks_behind_the_window_may_be_freed(target):
    kv = ramp_cache([70], device=target.device)
    kv.block_table[0, 1:3] = torch.tensor([-1, 10**9])
    assert_means(target.decode(zero_queries(1), kv, [70], window=22, sink_tokens=16), [mean(range(16), range(48, 70))])


def test_beams_share_blocks(target):
    kv = ramp_cache([20, 20], device=target.device)
    kv.v[kv.block_table[1, 1]] += 10
    kv.block_table[1, 0] = kv.block_table[0, 0]
    assert_means(target.decode(zero_queries(2), kv, [20, 20]), [9.5, 11.5])


def test_more_beams_than_rows(target):
    rows = torch.tensor([[0] * 16, [1] * 16, [0, 1] * 8])
    kv = ramp_cache([4, 4], "linear", device=target.device, cache_indirection=target.put(rows))
    kv.v[1] += 100
    assert_means(target.decode(zero_queries(3), kv, [4] * 3), [1.5, 101.5, 51.5])


def test_cyclic_buffer_through_several_laps(target):
    k, v = (target.put(torch.full((1, 8, 2, 64), math.nan).half()) for _ in "kv")
    kv = xqa.KVLinearBuffer(k, v, layout="NHD", cyclic_from=3)
    zeros = zero_queries(1, heads=2)
    for token in range(20):
        out = target.decode(zero_queries(1), kv, [token + 1], k=zeros, v=zeros + token, window=5, sink_tokens=3)
        assert_means(out, [mean({*range(min(3, token)), *range(max(token - 4, 0), token + 1)})])


def showing(*tokens, width=320):
    return torch.isin(torch.arange(width), torch.tensor(tokens, dtype=torch.long))


def test_a_mask_with_holes_and_hidden_tiles(attend):
    mask = torch.stack([showing(2, 3, 250, 301, 319), showing(), showing(8)])[:, None]
    assert_means(attend([302, 40, 9], mask=mask), [139, 0, 8])


def test_a_mask_narrows_what_the_other_options_leave(attend):
    assert_means(attend([10], 2, mask=showing(0, 5, 7, 9).view(1, 1, 1, -1), window=5), [6, 7])


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_finite_bias_hides_nothing_from_a_query_that_has_it_everywhere(attend, low):
    """transformers gives such rows to its padding, whose results the next layer reads."""
    bias = torch.full((2, 1, 200), low)
    bias[1, 0, 150] = 0
    assert_means(attend([101, 200], mask=bias), [50, 150])


def test_lookahead_bounds_the_right_side_of_a_window(attend):
    assert_means(attend([100], 4, causal=False, window=3, lookahead=2), [96, 97, 97.5, 98])
    assert_means(attend([2], 4, causal=False, lookahead=1), [0, 0, 0.5, 0.5])
