"""What a cache's narrow types lose."""

import itertools

import pytest
import torch
from cache_keyword import using
from test_transformers_cache import CONFIG, bytes_of, error, filled, relative_error, states
from test_transformers_histories import FP4
from tiny_models import assert_close, tiny
from transformers import AutoConfig

from xqa.integrations.transformers import XQACache, enable
from xqa.integrations.transformers._lazy import attend

EIGHT_BITS = [torch.int8, torch.float8_e4m3fn]

pytestmark = pytest.mark.usefixtures("no_grad")


def with_key_bias(architecture, bias, **changes):
    """In the channel that rotates most slowly, where trained models have it."""
    model = tiny(architecture, head_dim=32, initializer_range=0.2, **changes)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[15::32] = bias
    return model


@pytest.mark.parametrize("dtype", [*EIGHT_BITS, FP4])
def test_one_large_key_channel_does_not_cost_the_others_their_bits(dtype):
    large, usual = (error(with_key_bias("qwen2", bias), prompt=200, dtype=dtype) for bias in (200.0, 0.0))
    assert large < 2 * usual


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2"])
def test_sinks_and_softcap_see_the_logits_that_the_model_meant(architecture, xqa_calls):
    model = with_key_bias(architecture, 6.0, attention_bias=True, num_experts_per_tok=2)  # no near tie can flip
    assert error(model, dtype=torch.int8) < 0.03
    assert sum(call["kv"].k.dtype == torch.int8 for call in xqa_calls) == 2 * 20


@pytest.mark.parametrize(("dtype", "bound"), [(torch.int8, 0.01), (torch.float8_e4m3fn, 0.04), (FP4, 0.12)])
def test_states_may_outgrow_the_prompt(dtype, bound):
    cache = XQACache(CONFIG, dtype=dtype)
    cache.update(*states(1, 100), 0)
    later = [100 * each for each in states(1, 5)]
    for held, given in zip(cache.update(*later, 0), later, strict=True):
        assert (held[:, :, 100:] - given).norm() < bound * given.norm()


def test_assigning_at_every_step_does_not_wear_the_keys_down():
    cache, (keys, values) = XQACache(CONFIG, dtype=torch.int8), states(1, 80)
    cache.update(keys, values, 0)
    for _ in range(50):
        layer = cache.layers[0]
        layer.keys, layer.values = layer.keys[:, :, :80], layer.values[:, :, :80]
        cache.update(*states(1, 1), 0)
    torch.testing.assert_close(layer.keys[:, :, :80], keys, atol=0.005, rtol=0)


@pytest.mark.parametrize("size", [1e-6, 1e-3, 1e5])
def test_four_bits_keep_values_of_any_size(size):
    cache, later = filled(*states(1, 100), dtype=FP4), [size * each for each in states(1, 200)]
    assert relative_error(cache.update(*later, 0)[1][:, :, 100:], later[1]) < 0.12


@pytest.mark.parametrize("tokens", [1, 5, 120])
def test_one_large_key_does_not_cost_the_other_tokens_their_bits(tokens):
    keys = torch.randn(1, 2, 130, 16)
    keys[:, :, 0] *= 1000
    held, _ = filled(keys[:, :, :tokens], dtype=torch.int8).update(keys[:, :, tokens:], keys[:, :, tokens:], 0)
    assert relative_error(held[:, :, 1:], keys[:, :, 1:]) < 0.01


@pytest.mark.parametrize("dtype", [torch.int8, FP4])
@pytest.mark.parametrize("real", [5, 140])
def test_padding_does_not_reach_a_request(real, dtype):
    def logits():
        cache = XQACache(model.config, dtype=dtype)
        for start, end in itertools.pairwise([0, 100 + real, 240 + real, 241 + real]):
            output = model(ids[:, start:end], attention_mask=ids[:, :end] != 0, **using(cache))
        return output.logits

    model = tiny(head_dim=16)
    enable(model)
    ids = torch.nn.functional.pad(torch.randint(1, 64, (1, 141 + real)), (100, 0))
    before = logits()
    model.model.embed_tokens.weight[0].normal_()
    assert_close(logits(), before)


@pytest.mark.parametrize("dtype", [*EIGHT_BITS, FP4])
@pytest.mark.parametrize("pair", [0, 15])
def test_a_large_pair_of_key_channels_does_not_cost_the_others_their_bits(pair, dtype):
    model = tiny(head_dim=32, initializer_range=0.2)
    before = error(model, prompt=200, dtype=dtype)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight[pair::16] *= 16
        layer.self_attn.q_proj.weight[pair::16] /= 16
    assert error(model, prompt=200, dtype=dtype) < 1.4 * before  # twice the KL divergence


def test_four_bits_take_less_than_a_third_of_the_room_and_spare_the_first_and_newest_tokens():
    keys = torch.randn(1, 3, 4096, 64).bfloat16()
    cache = filled(keys[:, :, :-1], dtype=FP4)
    held = cache.update(keys[:, :, -1:], keys[:, :, -1:], 0)
    attend(keys[:, :, :1].transpose(1, 2), *held)
    assert 3.2 * bytes_of(cache) < 2 * keys.nbytes
    errors = (held[0] - keys)[0].float().norm(dim=(0, 2)) / keys[0].float().norm(dim=(0, 2))
    assert max(errors[0], errors[-97:].max()) < 0.02 < errors[1:-112].min()


@pytest.mark.parametrize("dtype", [FP4, (FP4, None), (torch.int8, FP4), (None, torch.float8_e4m3fn)], ids=str)
@pytest.mark.parametrize("window", [None, 140])
def test_attention_in_place_reads_what_a_copy_holds(dtype, window):
    config = AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=window)
    cache = filled(*states(2, 150), config=config, dtype=dtype, block_size=7)
    for count in 1, 3, 70, 1, 200, 2:
        keys, values = cache.update(*states(2, count), 0)
        q, shown = torch.randn(2, count, 4, 32), torch.rand(2, count, 1, keys.shape[2]) < 0.8
        for options in (
            {},
            {"mask": shown & torch.tensor([True, False]).view(2, 1, 1, 1), "causal": False},
            {"mask": shown * 2.0, "sinks": torch.randn(4), "seq_starts": torch.tensor([0, 30])},
            {"window": 130, "softcap": 2.0},
            {"token_indices": torch.randint(-1, keys.shape[2], (2, count, 2, 9))},
        ):
            assert_close(attend(q, keys, values, **options), attend(q, keys.clone(), values.clone(), **options))
    stored = [each or torch.float32 for each in (dtype if isinstance(dtype, tuple) else (dtype, dtype))]
    assert [cache.layers[0]._store.pool.tensors[part].dtype for part in "kv"] == stored
