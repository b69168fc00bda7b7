"""What a rule asks for takes effect, whichever attention runs the call."""

import pytest
import torch
from cache_keyword import using
from tiny_models import CACHES, IDS, PADDED, assert_close, generate, step, tiny
from transformers import DynamicCache

import xqa
from xqa.integrations.transformers import LayerRule, Verdict, XQACache, _rules, can_replace_layer, enable, register_rule

pytestmark = pytest.mark.filterwarnings("ignore:xqa is leaving")
RIGHT_PADDED = torch.tensor([[1] * 6 + [0], [1] * 5 + [0] * 2])


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(_rules, "_rules", list(_rules._rules))


class EveryLayer(LayerRule):
    def can_replace_layer(self, layer, model):
        return Verdict(True, "mine")


def with_options(attention, **extra):
    @register_rule
    class Extra(EveryLayer):
        def options(self, layer, kwargs):
            options = super().options(layer, kwargs)
            return None if options is None else options | extra

    model = tiny(attention=attention)
    enable(model)
    return model


def windowed():
    return tiny("mistral", head_dim=12, sliding_window=3)


def test_a_registered_rule_is_asked_first(xqa_calls):
    @register_rule
    class KeepTheFirstLayer(LayerRule):
        def can_replace_layer(self, layer, model):
            return Verdict(False, "mine") if layer.layer_idx == 0 else None

    model = tiny()
    expected = generate(model, **PADDED)
    assert can_replace_layer(model.model.layers[0].self_attn, model) == Verdict(False, "mine")
    assert list(map(bool, enable(model).values())) == [False, True]
    assert_close(generate(model, **PADDED, **using(XQACache(model.config, block_size=4))), expected)
    assert len(xqa_calls) == 7


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_window_gives_the_model_that_has_one(attention, cache):
    model = with_options(attention, window=3)
    assert_close(generate(model, **PADDED, **using(CACHES[cache](model.config))), generate(windowed(), **PADDED))


@pytest.mark.parametrize("mask", [None, RIGHT_PADDED], ids=["whole", "right-padded"])
@pytest.mark.parametrize("cause", ["none", "gradients", "attention weights"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_window_holds_on_stock_attention(attention, cause, mask, xqa_calls):
    model = with_options(attention, window=3)
    with torch.set_grad_enabled(cause == "gradients"):
        logits = model(IDS, attention_mask=mask, output_attentions=cause == "attention weights").logits
        assert_close(logits[:, :5], windowed()(IDS, attention_mask=mask).logits[:, :5])
    assert bool(xqa_calls) == (cause == "none")


def test_an_option_that_stock_attention_lacks_is_refused_there():
    with pytest.raises(RuntimeError, match=r"cannot apply the rule's softcap.*gradients"):
        with_options("sdpa", softcap=2.0)(IDS)
    assert_close(with_options("sdpa", batch_invariant=True)(IDS).logits, tiny()(IDS).logits)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "extra", [{"token_indices": torch.arange(7).expand(2, 7, 7)}, {"mask": torch.zeros(1, 1, 1, 7)}]
)
def test_a_rule_does_not_show_what_the_models_mask_hides(extra, gradients):
    with torch.set_grad_enabled(gradients):
        assert_close(with_options("sdpa", **extra)(**PADDED).logits[:, 3:], tiny()(**PADDED).logits[:, 3:])


@pytest.mark.parametrize("way", ["linear", "paged", "stock"])
def test_a_rule_chooses_tokens_for_each_kv_head_by_the_queries(way, xqa_calls):
    chosen = []

    @register_rule
    class Heaviest(EveryLayer):
        def step_options(self, layer, step):
            if step.q.shape[1] > 1:
                return {}
            _, lse = xqa.decode_attention(step.q, step.kv, step.seq_lens, **step.options, return_lse=True)
            scores = xqa.attention_scores(step.q, step.kv, step.seq_lens, lse, **step.options)
            chosen.append(scores.topk(3).indices)
            return {"token_indices": chosen[-1]}

    model, stock = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1)
    enable(model)
    actual = step(model, CACHES.get(way, CACHES["linear"])(model.config), output_attentions=way == "stock")

    with torch.no_grad():
        stock(IDS, **using(cache := DynamicCache()))
        (weights,) = stock(IDS[:, -1:], **using(cache), output_attentions=True).attentions
    heaviest = weights.unflatten(1, (2, 2)).sum(dim=2).topk(3).indices
    assert torch.equal(chosen[0].transpose(1, 2), heaviest) and not torch.equal(*heaviest.unbind(1))
    mask = torch.full((2, 2, 1, 8), -torch.inf).scatter(3, heaviest, 0.0).repeat_interleave(2, dim=1)
    assert_close(actual, step(stock, DynamicCache(), attention_mask=mask))
    assert any("token_indices" in call for call in xqa_calls) == (way != "stock")
