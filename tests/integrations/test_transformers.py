"""Tiny random models: other architectures, every cache, and everything that must fall back."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from cache_keyword import using
from tiny_models import ARCHITECTURES, CACHES, IDS, PADDED, assert_close, generate, step, tiny
from transformers import DynamicCache

from xqa.integrations.transformers import (
    LayerRule,
    Verdict,
    XQACache,
    _attention,
    _rules,
    can_replace_layer,
    disable,
    enable,
    register_rule,
    report_of,
)

ENCODER_DECODER = {"vocab_size": 64, "d_model": 32, "init_std": 0.3, "pad_token_id": 0} | {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}


@pytest.mark.filterwarnings("ignore:.*indexer states")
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
    with pytest.warns(UserWarning, match="the mask"):
        assert_close(step(model, CACHES[cache](model.config), tokens, attention_mask=mask), expected)
    assert not xqa_calls


@pytest.mark.parametrize("chunk", [3, 4])
def test_drafts_across_a_chunk_boundary(chunk, xqa_calls):
    model = tiny("llama4_text", attention_chunk_size=chunk)
    expected = step(model, DynamicCache(config=model.config), 3)
    enable(model)
    assert_close(step(model, DynamicCache(config=model.config), 3), expected)
    assert [call.get("chunk") for call in xqa_calls] == [chunk, None]  # the second layer is not chunked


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
    with pytest.warns(UserWarning, match=next(iter(options))):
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
    with pytest.warns(UserWarning, match="gradients"):
        assert_close(gradient(model), gradient(tiny()))
    assert not xqa_calls


@pytest.mark.parametrize("padding", [0, 30])
@pytest.mark.parametrize("cache", ["default", "static", "paged"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "llama4_text", "deepseek_v3"])
def test_a_long_prompt_is_served_on_a_cpu(architecture, cache, padding, xqa_calls, monkeypatch):
    monkeypatch.setattr(_attention, "_FASTER_AT_PREFILL", (torch.float32,))  # on whatever CPU this is
    model = tiny(architecture, attention="eager" if architecture == "gemma2" else "sdpa")
    ids = torch.randint(1, 64, (2, 70))
    ids[1, :padding] = 0
    prompt = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    expected = generate(model, **prompt)
    report = enable(model)
    cache = transformers.StaticCache(model.config, 90) if cache == "static" else CACHES[cache](model.config)
    assert_close(generate(model, **prompt, **using(cache)), expected)
    assert [call["q"].shape[1] for call in xqa_calls] == [70] * 2 + [1] * 2 * 7
    assert not report.passed_on


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper_reads_its_encoder_through_xqa(cache, xqa_calls):
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        **ENCODER_DECODER, num_mel_bins=4, max_source_positions=12, decoder_start_token_id=1, begin_suppress_tokens=None
    )
    config.update({"eos_token_id": 64})
    model, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 4, 24)
    expected = generate(model, input_features=sound, cache_implementation=cache)
    enable(model)
    assert_close(generate(model, input_features=sound, cache_implementation=cache), expected)
    assert sum(call["kv"].k.shape[2] == 12 for call in xqa_calls) >= 2 * 8


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("architecture", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
@pytest.mark.filterwarnings("ignore:.*indexer states")
def test_a_latent_cache_is_expanded_for_the_prompt_alone(architecture, cache, xqa_calls, monkeypatch):
    model, expansions = tiny(architecture), []
    kind = type(model.model.layers[0].self_attn)
    enable(model)
    expand_kv = kind.expand_kv
    monkeypatch.setattr(kind, "expand_kv", lambda *arguments: expansions.append(1) or expand_kv(*arguments))
    generate(model, **PADDED, **using(CACHES[cache](model.config)))
    assert len(expansions) == (0 if cache == "static" else 2)
    assert {(call["kv"].v.shape[1], call["qv"].shape[3]) for call in xqa_calls} == {(1, 16)}
    assert all(("token_indices" in call) == (architecture != "deepseek_v3") for call in xqa_calls)


def test_a_latent_projection_that_is_more_than_a_matrix_still_runs(xqa_calls):
    model = tiny("deepseek_v3")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert ["qv" in call for call in xqa_calls] == [False, True] * 7


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "deepseek_v32"])
def test_loading_with_the_name_is_enabling(architecture, tmp_path, xqa_calls):
    stock = tiny(architecture)
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="xqa")
    assert_close(generate(model, **PADDED), generate(stock, **PADDED))
    assert report_of(model).served == len(xqa_calls) == 2 * 7
    assert report_of(model) == enable(model)


def test_the_name_reaches_the_parts_of_a_composite_model(xqa_calls):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_index=63)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="xqa").eval()
    actual = generate(model, **PADDED)
    assert len(xqa_calls) == 2 * 7
    disable(model)
    assert_close(actual, generate(model, **PADDED))


def test_the_name_may_be_set_later(xqa_calls):
    model = tiny()
    expected = generate(model, **PADDED)
    model.set_attn_implementation("xqa")
    assert_close(generate(model, **PADDED), expected)
    assert len(xqa_calls) == 2 * 7


def test_the_name_warns_on_a_model_that_it_cannot_serve():
    with pytest.warns(UserWarning, match="(?s)no effect.*attention interface"):
        model = tiny("bloom", attention="xqa")
    assert_close(generate(model, **PADDED), generate(tiny("bloom"), **PADDED))


def test_a_surprising_fallback_warns_once_and_every_call_is_counted():
    model, (_, holes) = tiny(), INEXPRESSIBLE["a hole"]
    report = enable(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(model, DynamicCache())
        assert not caught
        step(model, DynamicCache(), attention_mask=holes)
        step(model, DynamicCache(), attention_mask=holes)
    assert [str(warning.message) for warning in caught] == [
        "xqa is leaving calls to transformers' own attention: the mask has holes or a bias"
    ]
    assert str(report).endswith(
        "xqa has served 2 of 12 calls\n  passed on 6: prefill\n  passed on 4: the mask has holes or a bias"
    )


def test_a_model_switched_away_after_enabling_says_so(xqa_calls):
    transformers.AttentionInterface.register("another", transformers.AttentionInterface()["sdpa"])
    model = tiny()
    enable(model)
    model.set_attn_implementation("another")
    with pytest.warns(UserWarning, match="switched to 'another'"):
        step(model, DynamicCache())
    assert not xqa_calls


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt_oss", "deepseek_v3"])
def test_generate_batch_reads_the_paged_cache_in_place(architecture, xqa_calls):
    model = tiny(architecture, attention="eager" if architecture == "gpt_oss" else "sdpa")
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (3, 21, 9, 14)]
    prompts.append([*prompts[1][:17], 5])  # it shares blocks

    def tokens():
        outputs = model.generate_batch(
            prompts,
            generation_config=transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                page_size=4, num_blocks=64, max_batch_tokens=16
            ),
            progress_bar=False,
        )
        return [output.generated_tokens for output in outputs.values()]

    expected = tokens()
    report = enable(model)
    assert tokens() == expected
    assert list(map(len, expected)) == [6] * 5
    packed = [call for call in xqa_calls if "cu_seqlens_q" in call]
    assert len(packed) >= 2 * 6
    assert report.passed_on.keys() <= {"prefill"}
    in_place = [call for call in packed if "seq_starts" not in call]
    assert bool(in_place) == (architecture != "mistral")  # whose layers all slide
    assert len({call["kv"].k.untyped_storage().data_ptr() for call in in_place}) <= 1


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
    config = transformers.BartConfig(**ENCODER_DECODER, forced_eos_token_id=None)
    model = transformers.BartForConditionalGeneration(config).eval()
    expected = generate(model, **PADDED)
    report = enable(model)
    assert str(report) == (
        "xqa serves 4 of 6 attention layers\n"
        "  left model.encoder.layers.0.self_attn and 1 more: it is neither causal nor a decoder's cross attention\n"
        "  switched model.decoder.layers.0.self_attn and 1 more: causal self-attention\n"
        "  switched model.decoder.layers.0.encoder_attn and 1 more: cross attention"
    )
    assert_close(generate(model, **PADDED), expected)
    assert len(xqa_calls) == 4 * 8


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
        report_of(tiny())
