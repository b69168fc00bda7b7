"""What a cache costs, and where its options reach."""

import copy
import gc
import io
import itertools
import sys
import weakref
from pathlib import Path

import pytest
import torch
from cache_keyword import using
from test_transformers_histories import FP4, IS_OLDEST, pickled, saved, shallow_copy
from tiny_models import IDS, PADDED, assert_close, generate, step, tiny
from transformers import AutoConfig, DynamicCache, DynamicLayer, LlamaConfig

from xqa.integrations.transformers import XQACache, disable, enable
from xqa.integrations.transformers._cache.store import Store
from xqa.integrations.transformers._lazy import attend

CONFIG = LlamaConfig(num_hidden_layers=1)
FORMS = [{}, {"block_size": 4}, {"dtype": torch.int8}, {"dtype": FP4, "block_size": 5}]

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def allocations(monkeypatch):
    """A weak reference to the keys of each store that is made. Only a new store copies a cache."""
    made, initialise = [], Store.__init__

    def recording(store, *arguments):
        initialise(store, *arguments)
        made.append(weakref.ref(store.pool.tensors["k"]))

    monkeypatch.setattr(Store, "__init__", recording)
    return made


def states(batch, tokens):
    return [torch.rand(batch, 2, tokens, dim) * 2 - 1 for dim in (32, 16)]


def bytes_of(cache):
    """Of every tensor that the cache keeps alive."""
    storages, seen, unvisited = {}, set(), [cache]
    while unvisited:
        each = unvisited.pop()
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif id(each) not in seen and not isinstance(each, type):
            seen.add(id(each))
            unvisited += gc.get_referents(each)
    return sum(storages.values())


def filled(keys, values=None, config=CONFIG, **form):
    cache = XQACache(config, **form)
    for index in range(len(cache.layers)):
        cache.update(keys, keys if values is None else values, index)
    return cache


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()


def prefilled(model, cache=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    step(model, cache)
    return cache


def next_logits(model, cache, *tokens):
    return model(torch.tensor([tokens] * 2), **using(cache)).logits


def error(model, steps=20, prompt=80, **form):
    """Of an XQACache's logits, relative to stock's."""
    ids = torch.randint(1, 64, (2, prompt + steps), generator=torch.Generator().manual_seed(0))
    logits = []
    for switch, cache in (disable, DynamicCache(config=model.config)), (enable, XQACache(model.config, **form)):
        switch(model)
        model(ids[:, :prompt], **using(cache))
        logits.append(torch.cat([model(token, **using(cache)).logits for token in ids[:, prompt:].split(1, dim=1)]))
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
    cache = filled(*states(2, 3), **form)
    for length in range(4, 9):
        cache.update(*states(2, 1), 0)
        assert cache.layers[0].keys.shape[2] == length
    for length in range(9, 17):
        keys, _ = cache.update(*states(2, 1), 0)
        assert keys.shape[2] == length
    assert len(allocations) == 1


@pytest.mark.parametrize("options", [{"num_beams": 8}, {"do_sample": True, "num_return_sequences": 8}], ids=str)
def test_paged_beams_and_samples_share_their_prompt(options):
    def size(**options):
        cache = XQACache(model.config, block_size=16)
        model.generate(torch.randint(1, 64, (1, 1200)), max_new_tokens=3, **using(cache), **options)
        return bytes_of(cache)

    model = tiny(attention="sdpa")
    enable(model)
    assert size(**options) < 1.5 * size()


@pytest.mark.parametrize("dtype", [None, torch.int8, FP4])
def test_repeats_share_their_prompt_as_they_grow(dtype):
    cache = filled(torch.randn(1, 3, 4096, 64).bfloat16(), block_size=16, dtype=dtype)
    one, prompt = bytes_of(cache), copy.deepcopy(cache).layers[0].values
    cache.batch_repeat_interleave(8)
    cache.update(*torch.randn(2, 8, 3, 1, 64).bfloat16(), 0)
    assert bytes_of(cache) < 1.5 * one
    cache.update(*torch.randn(2, 8, 3, 100, 64).bfloat16(), 0)
    assert bytes_of(cache) < 2 * one
    assert torch.equal(cache.layers[0].values[:, :, :3900], prompt[:, :, :3900].expand(8, -1, -1, -1))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("how", ["keep", "assign", "crop"])
def test_keeping_a_tenth_of_the_tokens_frees_the_rest(how, form):
    cache = filled(*states(1, 4000), capacity=4096, **form)
    before, (layer,) = bytes_of(cache), cache.layers
    if how == "keep":
        cache.keep(torch.arange(0, 4000, 10))
    elif how == "crop":
        cache.crop(-3600)
    else:
        layer.keys, layer.values = layer.keys[:, :, ::10], layer.values[:, :, ::10]
        cache.update(*states(1, 1), 0)
    assert bytes_of(cache) < 0.2 * before


@pytest.mark.parametrize(("form", "bound"), list(zip(FORMS, [0, 0, 1e-6, 0.01], strict=True)), ids=str)
def test_each_row_and_head_keeps_its_own_tokens(form, bound):
    cache, tokens = filled(*states(2, 300), **form), 1 + torch.rand(2, 2, 180).argsort()[..., :100]
    (layer,) = cache.layers
    expected = [each.take_along_dim(tokens[..., None], dim=2) for each in (layer.keys, layer.values)]
    for wrong in tokens + 300, -tokens, tokens[..., :0], tokens.float(), tokens.repeat(2, 1, 1):
        with pytest.raises((TypeError, ValueError), match="tokens"):
            cache.keep(wrong)
    cache.keep(tokens)
    assert max(map(relative_error, (layer.keys, layer.values), expected)) <= bound


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_reorder_touches_only_the_tokens_held(form):
    cache = filled(*states(4, 100), capacity=32768, **form)
    cache.reorder_cache(torch.tensor([1, 1, 0, 3]))
    with torch.profiler.profile(profile_memory=True) as profile:
        cache.reorder_cache(torch.tensor([1, 1, 0, 3]))
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 0.1 * bytes_of(cache)


@pytest.mark.parametrize("form", [FORMS[0], {"dtype": FP4, "block_size": 4}], ids=str)
def test_an_interrupt_at_any_line_of_a_reorder_leaves_the_old_rows_or_the_new(form):
    def interrupt(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt if "_cache" in frame.f_code.co_filename else None

    keys = torch.randn(2, 2, 70, 16) + torch.tensor([5.0, -5.0]).view(2, 1, 1, 1)
    for line in itertools.count(0, 5):  # noqa: B007  (`interrupt` reads it)
        cache, lines = filled(keys, config=LlamaConfig(num_hidden_layers=2), capacity=256, **form), itertools.count()
        sys.settrace(interrupt)
        try:
            cache.reorder_cache(torch.tensor([1, 0]))
            break
        except KeyboardInterrupt:
            held = torch.stack([each for layer in cache.layers for each in (layer.keys, layer.values)])
            assert min((held - rows).abs().max() for rows in (keys, keys.flip(0))) < 1.5
        finally:
            sys.settrace(None)
    assert line > 50


@pytest.mark.parametrize("form", FORMS[1:3], ids=str)
@pytest.mark.parametrize("prompt", [0, 6])
@pytest.mark.parametrize(
    "write",
    [
        lambda keys: keys[:, :, 2:5].zero_(),
        lambda keys: keys.transpose(1, 2).unbind(1)[1].mul_(2),
        lambda keys: torch.ones(2, 2, 32, out=keys[:, :, 3]),
        lambda keys: keys.__setitem__((torch.tensor([1]), 0, torch.tensor([4])), 3.0),
    ],
)
def test_a_write_to_what_update_returns_counts(write, prompt, form):
    old, new, q, results = states(2, prompt), states(2, 6), torch.randn(2, 1, 4, 32), []
    for cache in XQACache(CONFIG, **form), DynamicCache(config=CONFIG):
        if prompt:
            cache.update(*old, 0)
        keys, values = cache.update(*map(torch.clone, new), 0)
        write(keys)
        results.append((attend(q, keys, values), cache.update(*new, 0)[0].clone()))
    torch.testing.assert_close(*results, atol=0.05, rtol=0)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_values_may_have_no_channels(form):
    keys, q = states(2, 150)[0], torch.randn(2, 1, 4, 32)
    cache = filled(keys[:, :, :-1], keys[:, :, :-1, :0], **form)
    held, values = saved(cache).update(keys[:, :, -1:], keys[:, :, -1:, :0], 0)
    assert values.shape == values.clone().shape == (2, 2, 150, 0)
    assert relative_error(held, keys) < 0.1
    assert_close(attend(q, held, held), attend(q, held.clone(), held.clone()))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_heads_may_be_wider_than_the_kernels_take(form):
    keys = torch.randn(2, 1, 130, 1024)
    held, _ = filled(keys[:, :, :-1], **form).update(keys[:, :, -1:], keys[:, :, -1:], 0)
    assert relative_error(held, keys) < 0.06


def test_a_sliding_layer_lets_a_long_prompt_go():
    cache = XQACache(AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=8))
    cache.update(*states(1, 2000), 0)
    cache.update(*states(1, 1), 0)
    assert cache.layers[0]._store.pool.slots < 300


@pytest.mark.parametrize(("method", "arguments"), [("batch_select_indices", [torch.tensor([1])]), ("reset", [])])
def test_storage_that_is_left_behind_is_freed(method, arguments, allocations):
    if IS_OLDEST and method == "reset":
        pytest.skip("this transformers zeroes a layer in place")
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


@pytest.mark.parametrize("form", [*FORMS, {"dtype": (torch.int8, FP4), "budget": 64}], ids=str)
def test_a_saved_cache_names_only_its_public_class_and_keeps_its_bits(form, tmp_path):
    cache = filled(*states(2, 200), **form)
    torch.save(cache, tmp_path / "cache.pt")
    assert b"xqa.integrations.transformers\nXQACache" in (tmp_path / "cache.pt").read_bytes()
    assert (tmp_path / "cache.pt").read_bytes().count(b"xqa.") == 1
    new, loaded = states(2, 1), torch.load(tmp_path / "cache.pt")
    assert all(map(torch.equal, loaded.update(*new, 0), cache.update(*new, 0)))


def test_a_newer_format_is_refused():
    cache = filled(*states(1, 4))
    state = cache.__getstate__()
    state["format_version"] += 1
    with pytest.raises(ValueError, match="format 2"):
        XQACache(CONFIG).__setstate__(state)


@pytest.mark.parametrize("name", ["linear", "paged", "int8", "sliding fp8", "fp4", "empty"])
def test_a_cache_that_was_saved_without_a_format_version_opens_whole(name):
    """The file was made by commit 194e299, and has each cache's keys and values beside it."""
    cache, *expected = torch.load(Path(__file__).with_name("caches-0.1.0.pt"), weights_only=False)[name]
    cache, new = saved(cache), [torch.full((1, 1, 1, dim), 3.0).bfloat16() for dim in (32, 16)]
    for held, old, added in zip(cache.update(*new, 0), expected, new, strict=True):
        assert old is None or torch.equal(held[:, :, :-1], old)
        assert relative_error(held[:, :, -1:], added) < 0.05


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
    assert {tensor.device.type for tensor in layer._store.pool.tensors.values()} == {"meta"}
    assert (layer._store.pool.tensors["k"].dtype, layer.get_seq_length()) == (form.get("dtype", torch.float32), 6)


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
        {"dtype": (torch.int8,)},
        {"budget": 1},
        {"budget": 8, "config": AutoConfig.for_model("deepseek_v32", num_hidden_layers=1)},
        {"dtype": FP4, "config": AutoConfig.for_model("gpt2", n_embd=36)},
        {"block_size": 4, "config": AutoConfig.for_model("mamba")},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_options_fail_when_the_cache_is_made(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        XQACache(**{"config": CONFIG} | wrong)


@pytest.mark.parametrize("name", ["capacity", "block_size", "budget"])
@pytest.mark.parametrize("count", [2**30, 2**31, 2**64])
def test_a_size_past_the_limit_names_it(name, count):
    with pytest.raises(ValueError, match=f"{name} .*{2**30 - 1}"):
        XQACache(CONFIG, **{name: count})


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
    if IS_OLDEST and architecture == "deepseek_v4":
        pytest.skip("this transformers stores its keys in a way of their own, so the options are refused")
    model = tiny(architecture, **changes, initializer_range=0.1)
    with pytest.warns(UserWarning, match=r"block_size.* compressed or indexer states of layers \[0, 1\]"):
        assert error(model, 3, block_size=4) < 1e-5 < error(model, 3, block_size=4, dtype=torch.int8) < 0.05
