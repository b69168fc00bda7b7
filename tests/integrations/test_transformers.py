"""Tiny random models: other architectures, every cache, and everything that must fall back."""

import copy
import pickle

import pytest
import torch
import transformers
from cache_keyword import using
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from xqa.integrations.transformers import (
    LayerRule,
    Verdict,
    XQACache,
    _rules,
    can_replace_layer,
    disable,
    enable,
    register_rule,
)

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # large enough for attention to decide the tokens
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
ARCHITECTURES = {
    "llama": {"head_dim": 12},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32, **EXPERTS},
}
CACHES = {
    "default": lambda config: None,
    "static": lambda config: StaticCache(config, 32),
    "linear": lambda config: XQACache(config, 9),
    "paged": lambda config: XQACache(config, 9, block_size=3),
}
IDS = torch.tensor([[5, 9, 3, 5, 9, 3, 5], [0, 0, 0, 7, 8, 2, 4]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}


def tiny(architecture="llama", attention="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES.get(architecture, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def generate(model, **options):
    output = model.generate(
        max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, torch.stack(output.logits)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@torch.no_grad()
def step(model, cache, tokens=1, **options):
    """The logits of `tokens` more tokens after a prefill."""
    model(IDS, **using(cache))
    return model(IDS[:, -tokens:], **using(cache), **options).logits


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_left_padded_generation_matches_eager(architecture, beams, cache, xqa_calls):
    model = tiny(architecture)
    expected = generate(model, **PADDED, num_beams=beams)
    assert all(enable(model).values())
    assert_close(generate(model, **PADDED, num_beams=beams, **using(CACHES[cache](model.config))), expected)
    assert sum(call["q"].shape[1] == 1 for call in xqa_calls) == 2 * 7


@pytest.mark.parametrize("cache", ["default", "linear", "paged"])
@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt_oss"])
def test_assisted_generation_matches_eager(architecture, cache, xqa_calls):
    model = tiny(architecture)
    expected = generate(model, input_ids=IDS[:1])
    assistant = tiny()
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    enable(model)
    actual = generate(model, input_ids=IDS[:1], assistant_model=assistant, **using(CACHES[cache](model.config)))
    assert_close(actual, expected)
    assert any(call["q"].shape[1] > 1 and call["window"] == 5 for call in xqa_calls)


@pytest.mark.parametrize("cache", ["default", "linear", "paged"])
def test_a_model_that_starts_with_recurrent_layers(cache, xqa_calls):
    model = tiny("recurrent_gemma", num_hidden_layers=3, attention_window_size=5)
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED, **using(CACHES[cache](model.config))), expected)
    assert len(xqa_calls) == 7


def causal(queries):
    return torch.ones(2, 1, queries, 7 + queries, dtype=torch.bool).tril(7)


def edited(mask, index, value):
    mask[index] = value
    return mask


INEXPRESSIBLE = {
    "a hole": (1, torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1], [1] * 8])),
    "right padding before the new token": (1, torch.tensor([[1, 1, 1, 1, 1, 0, 0, 1], [1] * 8])),
    "a tree": (3, edited(causal(3), (..., 2, 8), False)),
    "queries that see ahead": (2, torch.ones(2, 1, 2, 9, dtype=torch.bool)),
    "a mask per head": (1, edited(causal(1).repeat(1, 4, 1, 1), (0, 2, 0, 0), False)),
    "a bias": (1, edited(torch.zeros(2, 1, 1, 8), (..., 0), -1.5)),
}


@pytest.mark.parametrize("cache", ["linear", "paged"])
@pytest.mark.parametrize("case", INEXPRESSIBLE)
def test_a_mask_that_xqa_cannot_express_falls_back(case, cache, xqa_calls):
    model, (tokens, mask) = tiny(attention="sdpa"), INEXPRESSIBLE[case]
    expected = step(model, DynamicCache(), tokens, attention_mask=mask)
    enable(model)
    assert_close(step(model, CACHES[cache](model.config), tokens, attention_mask=mask), expected)
    assert not xqa_calls


def test_drafts_across_a_chunk_boundary_are_not_taken_for_a_window(xqa_calls):
    model = tiny("llama4_text")
    expected = step(model, DynamicCache(config=model.config), 3)
    enable(model)
    assert_close(step(model, DynamicCache(config=model.config), 3), expected)
    assert len(xqa_calls) == 1  # the layer that is not chunked


def test_a_mask_edited_in_place_is_read_again(xqa_calls):
    model, mask = tiny(attention="sdpa"), causal(1)
    enable(model)
    step(model, DynamicCache(), attention_mask=mask)
    mask[..., :3] = False
    actual = step(model, DynamicCache(), attention_mask=mask)
    assert len(xqa_calls) == 4
    disable(model)
    assert_close(actual, step(model, DynamicCache(), attention_mask=mask))


@pytest.mark.parametrize(
    "options", [{"output_attentions": True}, {"position_bias": torch.arange(8.0).view(1, 1, 1, 8)}]
)
def test_an_argument_that_xqa_lacks_falls_back(options, xqa_calls):
    model = tiny(attention="eager" if "output_attentions" in options else "sdpa")
    expected = step(model, DynamicCache(), **options)
    enable(model)
    assert_close(step(model, DynamicCache(), **options), expected)
    assert not xqa_calls


def test_gradients_are_unchanged(xqa_calls):
    def gradient(model):
        cache = DynamicCache(config=model.config)
        model(IDS, **using(cache))
        model(IDS[:, -1:], **using(cache)).logits.sum().backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    model = tiny()
    enable(model)
    assert_close(gradient(model), gradient(tiny()))
    assert not xqa_calls


@pytest.mark.parametrize("mask", [None, torch.tensor([[1] * 8, [0, 0, 1, 1, 1, 1, 1, 1]])])
def test_a_compiled_step_has_no_graph_break(mask):
    model, cache = tiny(attention="sdpa"), DynamicCache()
    expected = step(model, DynamicCache(), attention_mask=mask)
    enable(model)
    with torch.no_grad():
        model(IDS, **using(cache))
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_close(compiled(IDS[:, -1:], **using(cache), attention_mask=mask).logits, expected)


def test_generate_appends_in_place(xqa_calls):
    model = tiny()
    enable(model)
    generate(model, **PADDED)
    assert len({call["kv"].k.data_ptr() for call in xqa_calls}) == 2


def test_a_layer_with_a_position_bias_is_not_reported_as_served():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=4)
    assert not any(enable(transformers.T5ForConditionalGeneration(config)).values())


def test_report_says_what_was_left_and_why(xqa_calls):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=64, d_model=32, init_std=0.3, forced_eos_token_id=None, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    expected = generate(model, **PADDED)
    report = enable(model)
    assert str(report) == (
        "xqa serves 2 of 6 attention layers\n"
        "  left model.encoder.layers.0.self_attn and 3 more: it is not causal self-attention\n"
        "  switched model.decoder.layers.0.self_attn and 1 more: causal self-attention"
    )
    assert_close(generate(model, **PADDED), expected)
    assert len(xqa_calls) == 2 * 8


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny(head_dim=520), "head dim, 520"),
        (lambda: tiny(attention="flex_attention"), "'flex_attention'"),
        (lambda: transformers.BloomModel(transformers.BloomConfig(vocab_size=8)), "attention interface"),
    ],
)
def test_layers_that_cannot_be_replaced(build, reason):
    report = enable(build())
    assert len(report) == 2
    assert all(not verdict and reason in verdict.reason for verdict in report.values())


def test_a_registered_rule_is_asked_first(monkeypatch, xqa_calls):
    monkeypatch.setattr(_rules, "_rules", list(_rules._rules))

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


def test_enabling_survives_repeats_and_copies_and_can_be_undone(xqa_calls):
    model = tiny()
    expected, stock_config = generate(model, **PADDED), model.config.to_dict()
    assert enable(model) == enable(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        xqa_calls.clear()
        assert_close(generate(twin, **PADDED), expected)
        assert len(xqa_calls) == 2 * 7
    assert model.config.to_dict() == stock_config

    disable(model)
    xqa_calls.clear()
    assert_close(generate(model, **PADDED), expected)
    assert not xqa_calls
    assert not model._forward_pre_hooks


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="model"):
        enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="impl"):
        enable(tiny(), impl="fast")
    with pytest.raises(TypeError, match="rule"):
        register_rule(LayerRule())
    with pytest.raises(ValueError, match=r"enable\(model\)"):
        tiny(attention="xqa")(IDS)
