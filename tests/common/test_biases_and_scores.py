"""Masks and scores at their edges: huge biases, long requests, wide vectors and faults."""

import math

import pytest
import torch
from support import Problem, Spec, assert_means, mean, ramp_cache, zero_queries

import xqa

FLOAT = torch.finfo(torch.float32)


@pytest.mark.parametrize("length", [20, 700], ids=["whole", "split"])
@pytest.mark.parametrize("bias", [FLOAT.min, -1e9, FLOAT.max], ids=["lowest", "-1e9", "highest"])
def test_a_huge_bias_everywhere_is_finite_and_swallows_the_logits(target, length, bias):
    torch.manual_seed(0)
    kv, q = ramp_cache([length], device=target.device), torch.randn(1, 8, 64).half()
    kv.k.normal_()
    mask = torch.full((1, 1, length), bias)
    out, lse = target.decode(q, kv, [length], mask=mask, return_lse=True)
    assert_means(out, [mean(range(length))])
    assert (lse.cpu() == mask[0, 0, 0]).all()
    assert (target.call(xqa.attention_scores, q, kv, [length], lse, mask=mask)[..., :length] == 4).all()


def test_huge_biases_keep_their_order(target):
    mask = torch.full((1, 1, 700), FLOAT.min)
    mask[..., 100:102], mask[..., 600:604] = 0.9 * FLOAT.min, 0.8 * FLOAT.min
    assert_means(target.decode(zero_queries(1), ramp_cache([700], device=target.device), [700], mask=mask), [601.5])


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_long_request_finds_each_token_that_its_mask_shows(target, dtype):
    lengths, shown = [4500, 2100], [[0, 17, 1999, 2047, 2048, 4095, 4096, 4499], [1, 63, 64, 2099]]
    kv, mask = ramp_cache(lengths, device=target.device), torch.zeros(2, 1, 4501, dtype=torch.bool)
    for request, tokens in enumerate(shown):
        mask[request, 0, tokens] = True
    out = target.decode(zero_queries(2), kv, lengths, mask=mask if dtype == torch.bool else mask.log())
    assert_means(out, [mean(torch.tensor(tokens).half().tolist()) for tokens in shown])


def test_a_token_listed_twice_has_one_score_in_a_group_of_any_size(target):
    q, kv = zero_queries(1, heads=136), ramp_cache([300], kv_heads=1, device=target.device)
    listed = [[7, 299, *[-1] * 200, 7, 300]]
    scores = target.call(xqa.attention_scores, q, kv, [300], torch.zeros(1, 136), token_indices=listed).cpu()
    assert scores.nonzero()[:, -1].tolist() == [7, 299] and scores.sum() == 2 * 136


def test_an_index_score_of_zero_is_not_an_unseen_token(target):
    q, kv = zero_queries(1), ramp_cache([20], device=target.device)
    scores = target.call(xqa.index_scores, q, kv, [20], -torch.ones(1, 8), window=5)
    assert scores[0].tolist() == [[-math.inf] * 15 + [0] * 5 + [-math.inf] * 12] * 2


def test_scores_of_latent_tokens(target):
    spec = Spec(seq_lens=(70, 200), q_lens=2, heads=24, kv_heads=1, dim=576, v_dim=512, values_in_keys=True)
    Problem(spec, target.device).check_scores(target.impl, xqa.attention_scores)


@pytest.mark.parametrize("fault", ["length", "table", "mask"])
def test_every_score_of_a_faulty_request_is_nan(target, fault):
    kv, lengths = ramp_cache([20, 700, 5], device=target.device), [20, 9999 if fault == "length" else 700, 5]
    kv.block_table[1, 40] -= 9999 * (fault == "table")
    options = {"mask": torch.ones(1, 1, 699, dtype=torch.bool)} if fault == "mask" else {}
    arguments = xqa.index_scores, zero_queries(3), kv, lengths, torch.ones(3, 8)
    if target.gives_nan:
        scores = target.call(*arguments, **options)
        assert scores[1].isnan().all() and not scores[::2].isnan().any()
    else:
        with pytest.raises(ValueError, match=r"seq_lens|block_table|mask"):
            target.call(*arguments, **options)
