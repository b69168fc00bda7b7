"""Scores on each path of the CPU implementation: who writes which slot, for any group and any cut."""

import math

import pytest
import torch
from support import ANYTHING, Problem, draw_spec

import xqa


def assert_scores_match_torchs(problem, **more):
    arguments, (_, lse) = (problem.q, problem.kv, problem.seq_lens), problem.run("torch")
    options = {name: value for name, value in problem.options.items() if name not in ("out", "sinks")} | more
    for function, given in [(xqa.index_scores, torch.randn(lse.shape)), (xqa.attention_scores, lse)]:
        want = function(*arguments, given, impl="torch", **options)
        got = function(*arguments, given, impl="cpu", **options)
        size = want.nan_to_num(neginf=0).abs().max().item() if want.numel() else 0
        tolerance = 2e-2 if problem.q.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(got, want, atol=tolerance * size, rtol=tolerance)
        assert torch.equal(got, function(*arguments, given, impl="cpu", **options))


@pytest.mark.parametrize("seed", range(7000, 7030))
def test_scores_beside_any_options(isa, seed):
    fixed = {"fp8_out": False, "out_scale": None, "append": False, "rope": None}
    cache = ["paged", "linear", "beams"][seed % 3]
    assert_scores_match_torchs(Problem(draw_spec(seed, **ANYTHING | fixed, cache=cache)))


@pytest.mark.parametrize("group, queries", [(1, 70), (3, 25), (7, 10), (64, 2), (71, 2), (130, 1)])
@pytest.mark.parametrize("listed", [None, 200], ids=["dense", "listed twice"])
def test_a_group_of_any_size_is_summed_once(isa, group, queries, listed):
    length = 100 if listed else 1500  # long enough to be cut between threads
    problem = Problem(heads=2 * group, q_lens=queries, seq_lens=(length,), dtype=torch.float32, listed=listed)
    assert_scores_match_torchs(problem)
    bias = torch.zeros(*problem.q.shape[:-1], length)
    bias[..., :64, 20:] = bias[..., 70:90] = -math.inf
    assert_scores_match_torchs(problem, mask=bias)
