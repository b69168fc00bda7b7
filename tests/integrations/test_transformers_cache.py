"""What a cache costs, where its options reach, and what its narrow types lose."""

import io
import weakref

import pytest
import torch
from cache_keyword import using
from test_transformers_histories import FP4, pickled, shallow_copy
from tiny_models import IDS, PADDED, assert_close, generate, step, tiny
from transformers import AutoConfig, DynamicCache, DynamicLayer, LlamaConfig

from xqa.integrations.transformers import XQACache, _store, disable, enable

CONFIG = LlamaConfig(num_hidden_layers=1)
FORMS = [{}, {"block_size": 4}, {"dtype": torch.int8}, {"dtype": FP4, "block_size": 5}]
EIGHT_BITS = [torch.int8, torch.float8_e4m3fn]

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def allocations(monkeypatch):
    """A weak reference to the keys of each store that is made. Only a new store copies a cache."""
    made, initialise = [], _store.Store.__init__

    def recording(store, *arguments):
        initialise(store, *arguments)
        made.append(weakref.ref(store.tensors["k"]))

    monkeypatch.setattr(_store.Store, "__init__", recording)
    return made


def states(batch, tokens):
    return [torch.rand(batch, 2, tokens, dim) * 2 - 1 for dim in (32, 16)]


def prefilled(model, cache=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    step(model, cache)
    return cache


def next_logits(model, cache, *tokens):
    return model(torch.tensor([tokens] * 2), **using(cache)).logits


def error(model, steps=20, **form):
    """Of an XQACache's logits, relative to stock's."""
    ids = torch.randint(1, 64, (2, 80 + steps), generator=torch.Generator().manual_seed(0))
    logits = []
    for switch, cache in (disable, DynamicCache(config=model.config)), (enable, XQACache(model.config, **form)):
        switch(model)
        model(ids[:, :80], **using(cache))
        logits.append(torch.cat([model(token, **using(cache)).logits for token in ids[:, 80:].split(1, dim=1)]))
    return ((logits[1] - logits[0]).norm() / logits[0].norm()).item()


@pytest.mark.parametrize("form", [None, *FORMS[:2]], ids=str)
def test_forks_of_one_prompt_do_not_see_each_other(form):
    def forks(cache):
        first = prefilled(model, cache)
        second = shallow_copy(first)
        next_logits(model, first, 1, 2, 3)
        next_logits(model, second, 4, 5, 6)
        return next_logits(model, first, 7), next_logits(model, second, 7)

    model = tiny()
    expected = forks(None)
    enable(model)
    assert_close(forks(None if form is None else XQACache(model.config, **form)), expected)


def test_a_layer_and_its_keys_may_be_held_across_steps():
    model = tiny()
    enable(model)
    cache = DynamicCache(config=model.config)
    layer = cache.layers[0]
    prefilled(model, cache)
    taken, before = layer.keys, layer.keys.clone()
    cache.crop(-4)
    next_logits(model, cache, 9, 8)
    assert torch.equal(taken, before)
    assert layer.keys.shape[2] == 6


def test_an_eviction_policy_may_assign_keys_and_values():
    def evict(cache):
        for layer in prefilled(model, cache).layers:
            layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]
        return next_logits(model, cache, 7)

    model = tiny()
    expected = evict(DynamicCache(config=model.config))
    enable(model)
    assert_close(evict(XQACache(model.config, block_size=4)), expected)


@pytest.mark.parametrize("form", [None, *FORMS], ids=str)
@pytest.mark.parametrize("mode", ["greedy", "assisted"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_decoding_never_copies_the_cache(architecture, mode, form, allocations):
    model, assistant = tiny(architecture, head_dim=16), tiny("qwen2")
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    enable(model)
    options = {"input_ids": IDS[:1], "assistant_model": assistant} if mode == "assisted" else PADDED
    generate(model, **options, **using(None if form is None else XQACache(model.config, **form)))
    assert len(allocations) == 2


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_neither_does_a_loop_that_looks_at_it(form, allocations):
    cache = XQACache(CONFIG, **form)
    for length in range(1, 9):
        cache.update(*states(2, 1), 0)
        assert cache.layers[0].keys.shape[2] == length
    for length in range(9, 17):
        keys, _ = cache.update(*states(2, 1), 0)
        assert keys.shape[2] == length
    assert len(allocations) == 1


def test_paged_beams_share_their_blocks(allocations):
    model = tiny()
    enable(model)
    cache = XQACache(model.config, block_size=2)
    generate(model, input_ids=IDS[:1], num_beams=3, **using(cache))
    assert len(allocations) == 2
    assert len(cache.layers[0]._store.table[:, 0].unique()) == 1


def test_a_sliding_layer_lets_a_long_prompt_go():
    cache = XQACache(AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=8))
    cache.update(*states(1, 2000), 0)
    cache.update(*states(1, 1), 0)
    assert cache.layers[0]._store.slots < 300


@pytest.mark.parametrize(("method", "arguments"), [("reorder_cache", [torch.tensor([1, 0])]), ("reset", [])])
def test_storage_that_is_left_behind_is_freed(method, arguments, allocations):
    cache = XQACache(CONFIG)
    cache.update(*states(2, 6), 0)
    getattr(cache, method)(*arguments)
    assert allocations[0]() is None


@pytest.mark.parametrize("form", [None, *FORMS], ids=str)
def test_a_saved_cache_holds_no_spare_room(form):
    def size(cache):
        file = io.BytesIO()
        torch.save(prefilled(model, cache), file)
        return file.tell()

    model = tiny(head_dim=256)
    stock = size(None)
    enable(model)
    assert size(None if form is None else XQACache(model.config, 500, **form)) < 1.1 * stock


def test_the_buffer_behind_keys_holds_nothing_else():
    cache = XQACache(CONFIG, 50)
    keys, _ = cache.update(*states(2, 6), 0)
    assert torch.tensor([]).set_(keys.untyped_storage()).count_nonzero() == keys.numel()


def test_the_default_cache_is_saved_as_a_stock_one():
    model = tiny()
    enable(model)
    assert {type(layer) for layer in pickled(prefilled(model)).layers} == {DynamicLayer}


@pytest.mark.parametrize("form", FORMS[1:], ids=str)
def test_a_stored_layer_moves_between_devices_as_it_is_stored(form):
    cache = XQACache(CONFIG, **form)
    cache.update(*states(2, 6), 0)
    layer = cache.layers[0]
    layer.device = torch.device("meta")
    layer.prefetch()
    assert {tensor.device.type for tensor in layer._store.tensors.values()} == {"meta"}
    assert (layer._store.tensors["k"].dtype, layer.get_seq_length()) == (form.get("dtype", torch.float32), 6)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_another_batch_size_is_refused(form):
    cache = XQACache(CONFIG, **form)
    cache.update(*states(2, 6), 0)
    with pytest.raises(ValueError, match="the cache holds"):
        cache.update(*states(1, 1), 0)
    assert cache.get_seq_length() == 6


@pytest.mark.parametrize(
    "wrong",
    [
        {"capacity": -1},
        {"capacity": True},
        {"block_size": 0},
        {"dtype": torch.float16},
        {"config": "llama"},
        {"dtype": FP4, "config": LlamaConfig(head_dim=24)},
        {"block_size": 4, "config": AutoConfig.for_model("mamba")},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_options_fail_when_the_cache_is_made(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        XQACache(**{"config": CONFIG} | wrong)


def test_options_are_refused_by_a_layer_that_stores_keys_in_its_own_way(monkeypatch):
    class Own(DynamicLayer):
        def update(self, *states): ...

    monkeypatch.setitem(DynamicCache.__init__.__globals__["DYNAMIC_LAYER_TYPE_MAPPING"], "full_attention", Own)
    with pytest.raises(ValueError, match="capacity, dtype cannot take effect: layer 0, a Own"):
        XQACache(CONFIG, 8, dtype=torch.int8)
    assert type(XQACache(CONFIG).layers[0]) is Own


def test_options_reach_the_attention_half_of_a_hybrid_layer(xqa_calls):
    assert 1e-5 < error(tiny("falcon_h1"), 3, block_size=4, dtype=torch.int8) < 0.05
    assert [(call["kv"].k.dtype, call["kv"].k.shape[2]) for call in xqa_calls[-6:]] == [(torch.int8, 4)] * 6


V4 = {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "n_routed_experts": 2, "num_experts_per_tok": 1}
V4 |= {"moe_intermediate_size": 8, "index_n_heads": 2, "index_head_dim": 16, "num_key_value_heads": 1, "head_dim": 32}


@pytest.mark.filterwarnings("ignore:xqa is leaving")
@pytest.mark.parametrize(("architecture", "changes"), [("deepseek_v32", {"index_topk": 100}), ("deepseek_v4", V4)])
def test_options_reach_a_compressed_layer_and_say_what_they_miss(architecture, changes):
    model = tiny(architecture, **changes, initializer_range=0.1)
    with pytest.warns(UserWarning, match=r"block_size.* compressed or indexer states of layers \[0, 1\]"):
        assert error(model, 3, block_size=4) < 1e-5 < error(model, 3, block_size=4, dtype=torch.int8) < 0.05


def with_key_bias(architecture, bias, **changes):
    """In the channel that rotates most slowly, where trained models have it."""
    model = tiny(architecture, head_dim=32, initializer_range=0.2, **changes)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[15::32] = bias
    return model


@pytest.mark.parametrize("dtype", [*EIGHT_BITS, FP4])
def test_one_large_key_channel_does_not_cost_the_others_their_bits(dtype):
    assert error(with_key_bias("qwen2", 200.0), dtype=dtype) < 2 * error(with_key_bias("qwen2", 0.0), dtype=dtype)


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2"])
def test_sinks_and_softcap_see_the_logits_that_the_model_meant(architecture, xqa_calls):
    model = with_key_bias(architecture, 6.0, attention_bias=True)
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
