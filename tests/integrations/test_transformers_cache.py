"""XQACache holds what transformers' own cache would hold, whatever is done to it."""

import copy
import random
import weakref

import pytest
import torch
from transformers import DynamicCache, LlamaConfig

from xqa.integrations.transformers import XQACache

CONFIG = LlamaConfig(num_hidden_layers=1)
FORMS = [
    {},
    {"block_size": 4},
    {"block_size": 1},
    {"dtype": torch.int8},
    {"dtype": torch.float8_e4m3fn, "block_size": 5},
]
# Relative to states of at most 1: a few roundings to INT8's step of 1/96, or to FP8's three bits.
TOLERANCE = {None: 0.0, torch.int8: 0.03, torch.float8_e4m3fn: 0.15}

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def states(batch, tokens):
    return [(torch.rand(batch, 2, tokens, dim) * 2 - 1).bfloat16() for dim in (16, 8)]


def assert_holds(cache, stock, tolerance=0.0):
    assert cache.get_seq_length() == stock.get_seq_length()
    for part in ("keys", "values"):
        actual, expected = (getattr(each.layers[0], part) for each in (cache, stock))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_random_histories(form, seed):
    torch.manual_seed(seed)
    draw, batch, tolerance = random.Random(seed), 3, TOLERANCE[form.get("dtype")]
    cache, stock = XQACache(CONFIG, 20, **form), DynamicCache(config=CONFIG)
    for _ in range(40):
        new = states(batch, draw.choice([1, 1, 2, 7, 50]))
        torch.testing.assert_close(
            [returned.clone() for returned in cache.update(*new, 0)], stock.update(*new, 0), atol=tolerance, rtol=0
        )
        method, argument = draw.choice(
            [
                *[("reorder_cache", torch.randint(batch, (batch,)))] * 4,
                *[("crop", -draw.randrange(min(stock.get_seq_length(), 12)))] * 3,
                ("batch_select_indices", torch.randint(batch, (3,))),
                ("batch_repeat_interleave", 2 if batch < 4 else 1),
            ]
        )
        for each in (cache, stock):
            getattr(each, method)(argument)
        batch = len(stock.layers[0].keys)
        assert_holds(cache, stock, tolerance)


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_a_copy_goes_its_own_way(form):
    cache, stock = XQACache(CONFIG, **form), DynamicCache(config=CONFIG)
    prompt, more = states(2, 6), states(2, 1)
    cache.update(*prompt, 0)
    branch = copy.deepcopy(cache)
    branch.update(*more, 0)
    cache.update(*states(2, 1), 0)
    stock.update(*prompt, 0)
    stock.update(*more, 0)
    assert_holds(branch, stock)


@pytest.mark.parametrize(("method", "arguments"), [("reorder_cache", [torch.tensor([1, 0])]), ("reset", [])])
def test_storage_that_is_left_behind_is_freed(method, arguments):
    cache = XQACache(CONFIG)
    buffer = weakref.ref(cache.update(*states(2, 6), 0)[0]._base)
    getattr(cache, method)(*arguments)
    assert buffer() is getattr(cache.layers[0].keys, "_base", None)


def test_keys_that_a_user_replaced_are_kept():
    caches = XQACache(CONFIG), DynamicCache(config=CONFIG)
    prompt, more = states(2, 6), states(2, 1)
    for cache in caches:
        with torch.inference_mode():
            cache.update(*prompt, 0)
        cache.update(*more, 0)
        layer = cache.layers[0]
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, 3:]
        cache.update(*more, 0)
    assert_holds(*caches)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_another_batch_size_is_refused(form):
    cache = XQACache(CONFIG, **form)
    cache.update(*states(2, 6), 0)
    with pytest.raises(ValueError, match="the cache holds"):
        cache.update(*states(1, 1), 0)
    assert cache.get_seq_length() == 6


@pytest.mark.parametrize("wrong", [{"capacity": -1}, {"block_size": 0}, {"dtype": torch.float16}, {"config": "llama"}])
def test_wrong_arguments_are_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        XQACache(**{"config": CONFIG} | wrong)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_cache_filled_in_inference_mode_goes_on_outside_it(form):
    cache, stock = XQACache(CONFIG, **form), DynamicCache(config=CONFIG)
    prompt, token = states(2, 7), states(2, 1)
    for each in (cache, stock):
        with torch.inference_mode():
            each.update(*prompt, 0)
        each.reorder_cache(torch.tensor([1, 1]))
        each.update(*token, 0)
    assert_holds(cache, stock, TOLERANCE[form.get("dtype")])
