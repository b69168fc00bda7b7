"""Random combinations of every option, against the float64 reference, on caches that are poison wherever unused."""

from dataclasses import replace

import pytest
import torch
from support import FP8, Problem, draw_spec

HALF, BF16 = torch.float16, torch.bfloat16
PLAIN = {"v_dim": None, "values_in_keys": False, "kv_dtype": None, "misalign": 0}
PLAIN |= {"draft_mask": None, "softcap": None, "alibi": False}

# What a GPU kernel is compiled for. Each family costs one compilation, and its seeds draw everything else.
FAMILIES = {
    "plain": {"dtype": BF16, "dim": 128, "max_rows": 8},
    "drafts": {"dtype": HALF, "dim": 64, "max_rows": 32, "draft_mask": "tree"},
    "any_mask": {"dtype": HALF, "dim": 24, "max_rows": 16, "draft_mask": "any", "alibi": True},
    "several_row_tiles": {"dtype": BF16, "dim": 32, "max_rows": 80},
    "fp8": {"dtype": BF16, "dim": 128, "max_rows": 16, "kv_dtype": FP8, "softcap": 2.0},
    "int8": {"dtype": HALF, "dim": 80, "v_dim": 48, "max_rows": 8, "kv_dtype": torch.int8, "alibi": True},
    "latent": {"dtype": BF16, "dim": 96, "v_dim": 64, "values_in_keys": True, "max_rows": 16},
    "misaligned": {"dtype": HALF, "dim": 72, "max_rows": 8, "misalign": 1},
    "everything": {
        **{"dtype": HALF, "dim": 64, "v_dim": 32, "max_rows": 64, "kv_dtype": FP8, "misalign": 4},
        **{"draft_mask": "any", "softcap": 5.0, "alibi": True},
    },
}


def check(spec, target):
    try:
        Problem(spec, target.device).check(target.impl)
    except Exception as error:
        raise AssertionError(f"{error}\n{spec}") from error


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family, seed):
    check(draw_spec(100 * list(FAMILIES).index(family) + seed, **(PLAIN | FAMILIES[family])), target)


@pytest.mark.parametrize("first_seed", range(1000, 1600, 50))
def test_any_combination(host, first_seed):
    for seed in range(first_seed, first_seed + 50):
        check(draw_spec(seed), host)


@pytest.mark.parametrize("seed", range(2000, 2030))
def test_any_combination_on_long_requests(host, seed):
    spec = draw_spec(seed, dim=24)
    check(replace(spec, seq_lens=tuple(17 * length for length in spec.seq_lens), window=spec.window and 1100), host)


@pytest.mark.parametrize("dim, v_dim", [(1, 1), (3, 5), (20, 7), (130, 33), (576, 512)])
def test_any_dims(host, dim, v_dim):
    for seed in range(5):
        rope = {"rope": None} if dim < 2 else {}
        check(draw_spec(seed, dim=dim, v_dim=v_dim, values_in_keys=False, rotated_dim=2, scale=None, **rope), host)
