import math

import pytest
import torch
from support import Problem, Spec

import xqa


def test_parts_of_a_cache_merge_to_the_whole(target):
    problem = Problem(Spec(seq_lens=(100, 100)), target.device)
    parts = [
        target.decode(problem.q, problem.kv, ends, seq_starts=starts, return_lse=True)
        for starts, ends in [([0, 0], [0, 33]), ([0, 33], [70, 99]), ([70, 99], [100, 100])]
    ]
    problem.check_result(*xqa.merge_states(*(torch.stack(states) for states in zip(*parts, strict=True))))


@pytest.mark.parametrize("offset", [0.0, -1e4, 1e4])
def test_weights_follow_the_lses(offset):
    out, lse = xqa.merge_states(torch.tensor([[1.0], [5.0]]), torch.tensor([offset, offset]))
    assert out.tolist() == [3]
    assert lse.item() == pytest.approx(offset + math.log(2))


@pytest.mark.parametrize("mark", [-math.inf, math.inf], ids=["ours", "flash_attention"])
def test_empty_parts_are_left_out_whatever_they_hold(mark):
    outs = torch.tensor([[math.nan, math.inf], [2, math.nan]]).half()[..., None]
    out, lse = xqa.merge_states(outs, torch.tensor([[mark, mark], [1.5, -math.inf]]))
    assert (out.dtype, out.tolist(), lse.tolist()) == (torch.float16, [[2], [0]], [1.5, -math.inf])


def test_fp8_results_merge():
    out, _ = xqa.merge_states(torch.tensor([[448.0], [64]]).to(torch.float8_e4m3fn), torch.zeros(2))
    assert (out.dtype, out.item()) == (torch.float8_e4m3fn, 256)


def test_a_faulty_part_is_not_hidden():
    out, lse = xqa.merge_states(torch.tensor([[math.nan], [2]]), torch.tensor([math.nan, 0]))
    assert out.isnan().all() and lse.isnan()


def test_no_parts():
    out, lse = xqa.merge_states(torch.zeros(0, 1, 2), torch.zeros(0, 1))
    assert (out.tolist(), lse.tolist()) == ([[0, 0]], [-math.inf])


@pytest.mark.parametrize(
    "outs, lses, error, name",
    [
        (torch.zeros(2, 3, 4), torch.zeros(2, 1), ValueError, "lses"),
        (torch.zeros(4), torch.zeros(()), ValueError, "outs"),
        (torch.zeros(2, 4), torch.zeros(2, device="meta"), ValueError, "lses is on device meta"),
        (torch.zeros(2, 4), torch.zeros(2).half(), TypeError, "lses"),
        (torch.zeros(2, 4).int(), torch.zeros(2), TypeError, "outs"),
        ([torch.zeros(4)], torch.zeros(1), TypeError, "outs"),
    ],
)
def test_wrong_call(outs, lses, error, name):
    with pytest.raises(error, match=name):
        xqa.merge_states(outs, lses)
