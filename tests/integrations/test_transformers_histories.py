"""Whatever a program does to a cache, it gets what transformers' own would give."""

import copy
import io
import pickle
import random
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoConfig, DynamicCache, __version__

from xqa.integrations.transformers import XQACache
from xqa.integrations.transformers._cache import prepare

IS_OLDEST = __version__.startswith("5.17.")
FP4 = torch.float4_e2m1fn_x2
FORMS = [
    None,  # the default cache of an enabled model
    {"capacity": 20},
    {"capacity": 20, "block_size": 4},
    {"block_size": 1},
    {"dtype": torch.int8},
    {"capacity": 20, "dtype": torch.float8_e4m3fn, "block_size": 5},
    {"dtype": FP4, "block_size": 3},
    {"dtype": (None, torch.int8), "block_size": 2},
]
# States are at most 1, and at most 2 once a mean is out. Each is rounded again when the mean moves.
TOLERANCE = {None: 0.0, (None, torch.int8): 0.03, torch.int8: 0.03, torch.float8_e4m3fn: 0.15, FP4: 0.6}
CONFIGS = {
    "full": AutoConfig.for_model("llama", num_hidden_layers=1),
    "sliding": AutoConfig.for_model("mistral", num_hidden_layers=1, sliding_window=9),
    "hybrid": AutoConfig.for_model("falcon_h1", num_hidden_layers=1),
}


@dataclass
class Pair:
    ours: DynamicCache
    stock: DynamicCache
    batch: int = 3

    def __iter__(self):
        return iter((self.ours, self.stock))


class History:
    """Does the same to our caches and to stock ones, and keeps what a program might keep."""

    def __init__(self, config, form, seed):
        torch.manual_seed(seed)
        self.draw, self.form, self.tolerance = random.Random(seed), form, TOLERANCE[(form or {}).get("dtype")]
        ours = DynamicCache(config=config) if form is None else XQACache(config, **form)
        self.pairs, self.kept = [Pair(ours, DynamicCache(config=config))], []
        self.records = config.model_type == "falcon_h1" or seed % 2
        if self.records:
            for cache in self.pairs[0]:
                cache.activate_past_recording()
        self.update(self.pairs[0])

    def update(self, pair):
        if self.form is None:
            prepare(pair.ours, None)
        tokens = self.draw.choice([1, 1, 1, 2, 7, 40])
        new = [(torch.rand(pair.batch, 2, tokens, dim) * 2 - 1).bfloat16() for dim in (32, 16)]
        if self.draw.random() < 0.3:  # equal rows share their blocks
            new = [states[:1].expand_as(states) for states in new]
        with torch.inference_mode(self.draw.random() < 0.1), torch.no_grad():
            ours, stock = (cache.update(*new, 0) for cache in pair)
        if IS_OLDEST and pair.stock.layers[0].is_sliding:  # while recording, it returns more than its own mask covers
            stock = tuple(states[:, :, -(8 + tokens) :] for states in stock)
        self.assert_same([states.clone() for states in ours], stock)
        return ours, stock

    def crop(self, pair):
        layer = pair.stock.layers[0]
        held, beyond_the_window = layer.keys.shape[2], layer.is_sliding and layer.get_seq_length() >= 9
        if self.records or not beyond_the_window:
            tokens = self.draw.randrange(min(held - 7 if beyond_the_window else held, 12))
            for cache in pair:
                cache.crop(-tokens)

    def choose_rows(self, pair):
        method, argument = self.draw.choice(
            [
                *[("reorder_cache", torch.randint(pair.batch, (pair.batch,)))] * 4,
                ("batch_select_indices", torch.randint(pair.batch, (2,))),
                ("batch_repeat_interleave", 2 if pair.batch < 3 else 1),
            ]
        )
        for cache in pair:
            getattr(cache, method)(argument)
        pair.batch = len(pair.stock.layers[0].keys)

    def fork(self, pair):
        how = self.draw.choice([shallow_copy, shallow_copy, copy.deepcopy, pickled, saved])
        self.pairs = [*self.pairs[-2:], Pair(*map(how, pair), pair.batch)]

    def keep_keys(self, pair):
        self.kept = [*self.kept[-1:], (pair, [(cache.layers[0].keys, cache.layers[0].values) for cache in pair])]

    def keep_an_update(self, pair):
        self.kept = [*self.kept[-1:], (None, self.update(pair))]

    def let_go(self, pair):
        self.pairs, self.kept = [pair], []

    def roll_back(self, pair):
        for owner, states in self.kept[:1]:
            if owner is pair and not pair.stock.layers[0].is_sliding:
                for cache, (keys, values) in zip(pair, states, strict=True):
                    cache.layers[0].keys, cache.layers[0].values = keys, values
                pair.batch = len(keys)

    def start_from_our_rounding(self, pair):
        """Each edit may round a narrow cache again, and the tolerance is not for a sum of many."""
        if self.tolerance:
            self.look(pair)
            ours, stock = (cache.layers[0] for cache in pair)
            stock.keys, stock.values = ours.keys.clone(), ours.values.clone()

    def assign(self, pair):
        self.start_from_our_rounding(pair)
        evict = not pair.stock.layers[0].is_sliding and self.draw.random() < 0.5
        for (layer,) in (cache.layers for cache in pair):
            if evict:
                layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]
            else:
                layer.values = -layer.values

    def edit_in_place(self, pair):
        """After an update, a stock layer's tensors are its alone."""
        self.kept = [(owner, states) for owner, states in self.kept if owner is not None]  # see the manual
        self.update(pair)
        self.start_from_our_rounding(pair)
        with torch.inference_mode():
            for cache in pair:
                cache.layers[0].keys[:, :, 0].neg_()
                cache.layers[0].values.neg_()

    def edit_an_update(self, pair):
        self.kept = [(owner, states) for owner, states in self.kept if owner is not None]
        for keys, _ in self.update(pair):
            with torch.inference_mode():
                keys[:, 0].split(1, dim=1)[-1].zero_()
        self.start_from_our_rounding(pair)

    def offload(self, pair):
        for cache in pair:
            cache.layers[0].offload()
            cache.layers[0].prefetch()

    def look(self, pair):
        assert pair.ours.get_seq_length() == pair.stock.get_seq_length()
        assert pair.ours.get_mask_sizes(3, 0) == pair.stock.get_mask_sizes(3, 0)
        self.assert_same(*((cache.layers[0].keys, cache.layers[0].values) for cache in pair))

    def assert_same(self, ours, stock):
        torch.testing.assert_close(ours, stock, atol=self.tolerance, rtol=0)

    def run(self, steps):
        common = [self.update, self.update, self.crop, self.choose_rows]
        rare = [self.fork, self.keep_keys, self.keep_an_update, self.let_go, self.roll_back, self.assign]
        rare += [self.edit_in_place, self.edit_an_update, self.offload, self.look]
        for _ in range(steps):
            action = self.draw.choice([*common, *common, *rare])
            action(self.draw.choice(self.pairs))
            for _, (ours, stock) in self.kept:
                self.assert_same([states.clone() for states in ours], stock)
        for pair in self.pairs:
            self.look(pair)


def shallow_copy(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


def pickled(cache):
    return pickle.loads(pickle.dumps(cache))


def saved(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(cache, XQACache))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("layer", CONFIGS)
def test_random_histories(layer, form, seed):
    if IS_OLDEST and layer == "hybrid":
        pytest.skip("this transformers cannot crop a hybrid layer that has no convolution states")
    History(CONFIGS[layer], form, seed).run(120)


def test_an_append_that_is_refused_for_another_cause_than_its_width_raises(monkeypatch):
    def refuse(*arguments, **options):
        raise ValueError("an earlier append_kv on this GPU dropped a token")

    monkeypatch.setattr("xqa.append_kv", refuse)
    states = torch.zeros(1, 2, 3, 16)
    with pytest.raises(ValueError, match="dropped a token"):
        XQACache(CONFIGS["full"], block_size=4).update(states, states, 0)
