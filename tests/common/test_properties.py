"""Random combinations of every option, against the float64 reference, on caches that are poison wherever unused."""

from dataclasses import replace

import pytest
import torch
from support import ANYTHING, FP8, MAYBE, SOME, Problem, draw_spec
from support.formats import E5M2, FORMATS, FP8_PER_32, FP8_PER_TOKEN, INT8_PER_TOKEN, MXFP4, NVFP4, WIDE, Format

import xqa

HALF, BF16 = torch.float16, torch.bfloat16
PLAIN = {"v_dim": None, "values_in_keys": False, "kv_dtype": None, "misalign": 0}
PLAIN |= {"draft_mask": None, "softcap": None, "alibi": False}
PLAIN |= dict.fromkeys(["spare_rows", "slopes_per_request", "rope_positions", "lists_per_head"], MAYBE)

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
    # Formats
    "e5m2": {"dtype": HALF, "dim": 64, "max_rows": 8, "k_format": Format(E5M2)},
    "nvfp4": {"dtype": BF16, "dim": 128, "max_rows": 8, "k_format": NVFP4},
    "mxfp4": {"dtype": HALF, "dim": 96, "v_dim": 64, "max_rows": 32, "k_format": MXFP4, "token_scales": "strided"},
    "bare_fp4": {"dtype": HALF, "dim": 72, "max_rows": 8, "k_format": FORMATS["fp4"], "misalign": 1},
    "int8_per_token": {"dtype": HALF, "dim": 128, "max_rows": 16, "k_format": INT8_PER_TOKEN, "token_scales": "inline"},
    "fp8_per_token": {"dtype": BF16, "dim": 64, "max_rows": 80, "k_format": FP8_PER_TOKEN, "softcap": 2.0},
    "wide_keys": {"dtype": BF16, "dim": 64, "max_rows": 8, "k_format": WIDE, "v_format": NVFP4},
    "wide_values": {"dtype": HALF, "dim": 64, "max_rows": 16, "k_format": FP8_PER_32, "v_format": WIDE},
    "channel_scales": {"dtype": BF16, "dim": 64, "max_rows": 8, "kv_dtype": torch.int8, "channel_scales": True},
    "fp8_out": {"dtype": BF16, "dim": 128, "max_rows": 8, "fp8_out": True, "out_scale": SOME},
    "out_scale": {"dtype": BF16, "dim": 128, "max_rows": 8, "out_scale": SOME},
    # Tokens
    "not_causal": {"dtype": BF16, "dim": 32, "max_rows": 80, "causal": False, "chunk": MAYBE},
    "chunks": {"dtype": HALF, "dim": 64, "max_rows": 32, "chunk": SOME, "draft_mask": "tree"},
    "lists": {"dtype": BF16, "dim": 128, "max_rows": 8, "listed": SOME, "causal": MAYBE},
    "shared_prefix": {"dtype": BF16, "dim": 64, "max_rows": 8, "shared_prefix": SOME, "causal": MAYBE},
    "qv": {"dtype": HALF, "dim": 32, "v_dim": 96, "max_rows": 16, "qv": True},
    # Together
    "everything_listed": {
        **{"dtype": HALF, "dim": 64, "v_dim": 32, "max_rows": 16, "k_format": INT8_PER_TOKEN, "v_format": MXFP4},
        **{"listed": SOME, "shared_prefix": SOME, "chunk": SOME, "qv": True, "channel_scales": True},
        **{"draft_mask": "any", "softcap": 5.0, "alibi": True, "out_scale": MAYBE},
    },
    "everything_shared": {
        **{"dtype": BF16, "dim": 64, "v_dim": 32, "max_rows": 32, "k_format": NVFP4, "values_in_keys": True},
        **{"shared_prefix": SOME, "chunk": SOME, "qv": True, "channel_scales": True},
        **{"draft_mask": "any", "softcap": 5.0, "alibi": True, "fp8_out": True, "out_scale": SOME},
    },
    # Masks
    "lookahead": {"dtype": BF16, "dim": 32, "max_rows": 80, "causal": False, "lookahead": SOME, "shared_prefix": MAYBE},
    "mask": {"dtype": BF16, "dim": 128, "max_rows": 8, "mask": SOME, "causal": MAYBE},
    "mask_on_row_tiles": {"dtype": HALF, "dim": 64, "max_rows": 80, "mask": SOME, "shared_prefix": MAYBE},
    "everything_masked": {
        **{"dtype": HALF, "dim": 64, "v_dim": 32, "max_rows": 16, "k_format": INT8_PER_TOKEN, "mask": SOME},
        **{"listed": MAYBE, "chunk": SOME, "qv": True, "draft_mask": "any", "softcap": 5.0, "alibi": True},
    },
}

SCORED = {"append": False, "rope": None}
SCORE_FAMILIES = {
    "indexer": {"dtype": BF16, "dim": 128, "max_rows": 64, "k_format": FP8_PER_TOKEN, "values_in_keys": True},
    "few_rows": {"dtype": HALF, "dim": 64, "max_rows": 8, "causal": MAYBE, "lookahead": MAYBE},
    "large_groups": {"dtype": BF16, "dim": 32, "heads": 130, "kv_heads": 1, "max_rows": 2, "shared_prefix": MAYBE},
    "everything": FAMILIES["everything_masked"],
}
both_scores = pytest.mark.parametrize("function", [xqa.index_scores, xqa.attention_scores], ids=["index", "attention"])

# DeepSeek's tokens, by their bytes. Each is read in place, through views of one pool.
LATENT = {"dtype": BF16, "kv_heads": 1, "max_rows": 16, "token_scales": "inline", "scale": None}
DEEPSEEK = {
    656: {"dim": 64, "v_dim": 512, "qv": True, "k_format": WIDE, "v_format": Format(FP8, torch.float32, 128)},
    528: {"dim": 512, "values_in_keys": True, "k_format": FP8_PER_32},
    288: {"dim": 512, "values_in_keys": True, "k_format": NVFP4},
}


def check(spec, target, scores=None):
    try:
        problem = Problem(spec, target.device)
        problem.check(target.impl) if scores is None else problem.check_scores(target.impl, scores)
    except Exception as error:
        raise AssertionError(f"{error}\n{spec}") from error


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family, seed):
    check(draw_spec(100 * list(FAMILIES).index(family) + seed, **(PLAIN | FAMILIES[family])), target)


def uncycled(spec):
    return replace(spec, cache={"cyclic": "linear", "cyclic_beams": "beams"}.get(spec.cache, spec.cache))


@both_scores
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", SCORE_FAMILIES)
def test_score_family(target, family, seed, function):
    seed += 100 * list(SCORE_FAMILIES).index(family) + 50 * (function is xqa.index_scores)
    check(uncycled(draw_spec(seed, **(PLAIN | SCORED | SCORE_FAMILIES[family]))), target, function)


@both_scores
@pytest.mark.parametrize("first_seed", range(5000, 5150, 50))
def test_any_scores(host, first_seed, function):
    for seed in range(first_seed, first_seed + 50):
        check(uncycled(draw_spec(seed, **ANYTHING, **SCORED)), host, function)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", DEEPSEEK)
def test_deepseek_tokens(target, size, seed):
    spec = draw_spec(size + seed, **(PLAIN | LATENT | DEEPSEEK[size]), listed=64 if seed % 2 else None)
    assert [pool.shape[-1] for pool in Problem(spec).storage.pools] == [size]
    check(spec, target)


@pytest.mark.parametrize("first_seed", range(4000, 4600, 50))
def test_any_format_and_tokens(host, first_seed):
    for seed in range(first_seed, first_seed + 50):
        check(draw_spec(seed, **ANYTHING), host)


@pytest.mark.parametrize("first_seed", range(1000, 1300, 50))
def test_any_combination(host, first_seed):
    for seed in range(first_seed, first_seed + 50):
        check(draw_spec(seed), host)


@pytest.mark.parametrize("seed", range(2000, 2030))
def test_any_combination_on_long_requests(host, seed):
    spec = draw_spec(seed, dim=32, **ANYTHING)
    sizes = {name: getattr(spec, name) for name in ("chunk", "listed", "shared_prefix") if getattr(spec, name)}
    longer = {name: 17 * size for name, size in sizes.items()} | {"seq_lens": tuple(17 * n for n in spec.seq_lens)}
    check(replace(spec, **longer, window=spec.window and 1100), host)


@pytest.mark.parametrize("dim, v_dim", [(1, 1), (3, 5), (20, 7), (130, 33), (576, 512)])
def test_any_dims(host, dim, v_dim):
    for seed in range(5):
        rope = {"rope": None} if dim < 2 else {}
        check(
            draw_spec(seed, dim=dim, v_dim=v_dim, values_in_keys=False, rotated_dim=2, scale=None, **rope, **ANYTHING),
            host,
        )
