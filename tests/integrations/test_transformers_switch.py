"""Switching a model to xqa and back, the report, and `generate_batch`."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from tiny_models import (
    ENCODER_DECODER,
    PADDED,
    SIZES,
    assert_close,
    generate,
    served,
    step,
    tiny,
)
from transformers import DynamicCache

from xqa.integrations.transformers import (
    LayerRule,
    disable,
    enable,
    register_rule,
    report_of,
)


@pytest.mark.parametrize("architecture", served("llama", "gpt_oss", "deepseek_v32"))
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


def test_the_name_keeps_a_models_softcap_on_prompts_and_steps(xqa_calls):
    assert_close(generate(tiny("gemma2", "xqa"), **PADDED), generate(tiny("gemma2", "eager"), **PADDED))
    assert {call["softcap"] for call in xqa_calls} == {2.0}


def test_the_name_may_be_set_later(xqa_calls):
    model = tiny()
    expected = generate(model, **PADDED)
    model.set_attn_implementation("xqa")
    assert_close(generate(model, **PADDED), expected)
    assert len(xqa_calls) == 2 * 7


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_setting_another_implementation_switches_xqa_off(name, xqa_calls):
    model = tiny(attention="xqa")
    model.set_attn_implementation(name)
    generate(model, **PADDED)
    generate(transformers.AutoModelForCausalLM.from_config(model.config).eval(), **PADDED)
    assert not xqa_calls


def test_a_config_that_names_xqa_builds_any_number_of_models(xqa_calls):
    config = transformers.LlamaConfig(**SIZES, attn_implementation="xqa")
    build = transformers.AutoModelForCausalLM.from_config
    for model in build(config), transformers.LlamaForCausalLM(config), build(copy.deepcopy(config)):
        step(model.eval(), DynamicCache())
        assert report_of(model).served == 2
    assert "xqa" not in config.to_json_string(use_diff=False)
    step(build(config, attn_implementation="sdpa").eval(), DynamicCache())
    assert len(xqa_calls) == 3 * 2


def test_the_name_warns_on_a_model_that_it_cannot_serve():
    with pytest.warns(UserWarning, match="(?s)no effect.*attention interface"):
        model = tiny("bloom", attention="xqa")
    assert_close(generate(model, **PADDED), generate(tiny("bloom"), **PADDED))


def test_a_surprising_fallback_warns_once_and_every_call_is_counted():
    model = tiny()
    report = enable(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(model, DynamicCache())
        assert not caught
        step(model, DynamicCache(), output_attentions=True)
        step(model, DynamicCache(), output_attentions=True)
    assert [str(warning.message) for warning in caught] == [
        "xqa is leaving calls to transformers' own attention: the layer's rule does not take output_attentions"
    ]
    assert str(report).endswith(
        "xqa has served 2 of 12 calls\n  passed on 6: prefill\n"
        "  passed on 4: the layer's rule does not take output_attentions"
    )


def test_a_model_switched_away_after_enabling_says_so(xqa_calls):
    transformers.AttentionInterface.register("another", transformers.AttentionInterface()["sdpa"])
    model = tiny()
    enable(model)
    model.config._attn_implementation = "another"
    with pytest.warns(UserWarning, match="switched to 'another'"):
        step(model, DynamicCache())
    assert not xqa_calls


HAS_PAGE_POOLS = hasattr(transformers.ContinuousBatchingConfig, "page_size")


def generate_batch(model, prompts):
    page = {"page_size" if HAS_PAGE_POOLS else "block_size": 4}
    outputs = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**page, num_blocks=64, max_batch_tokens=16),
        progress_bar=False,
    )
    return [output.generated_tokens for output in outputs.values()]


@pytest.mark.parametrize(
    ("attention", "add", "mode"),
    [
        ("sdpa", torch.Tensor.add_, torch.no_grad),
        pytest.param(
            "sdpa",
            torch.Tensor.add_,
            torch.inference_mode,
            marks=pytest.mark.skipif(not HAS_PAGE_POOLS, reason="this transformers' own loop fails in inference mode"),
        ),
        ("eager", torch.add, torch.no_grad),
    ],
)
def test_generate_batch_keeps_an_edit_of_its_mask_and_leaves_xqa_on(attention, add, mode, xqa_calls):
    def favour_the_first_token(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        if mask is None:  # transformers is probing the model
            return None
        return args, kwargs | {"attention_mask": add(mask, 9 * (torch.arange(mask.shape[3]) == 0))}

    model, prompts = tiny(attention=attention), [[5, 9, 3, 7], [8, 2]]
    unedited = generate_batch(model, prompts)
    hook = model.model.layers[0].self_attn.register_forward_pre_hook(favour_the_first_token, with_kwargs=True)
    expected = generate_batch(model, prompts)
    enable(model)
    with mode():
        assert generate_batch(model, prompts) == expected != unedited
    hook.remove()
    xqa_calls.clear()
    step(model, DynamicCache())
    assert len(xqa_calls) == 2


@pytest.mark.skipif(not HAS_PAGE_POOLS, reason="this transformers keeps the calls of generate_batch")
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt_oss", "deepseek_v3"])
def test_generate_batch_reads_the_paged_cache_in_place(architecture, xqa_calls):
    model = tiny(architecture, attention="eager" if architecture == "gpt_oss" else "sdpa")
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (3, 21, 9, 14)]
    prompts.append([*prompts[1][:17], 5])  # it shares blocks
    expected = generate_batch(model, prompts)
    report = enable(model)
    assert generate_batch(model, prompts) == expected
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
        (lambda: tiny(attention="flex_attention"), "'flex_attention'"),
        (lambda: transformers.BloomModel(transformers.BloomConfig(vocab_size=8)), "attention interface"),
    ],
)
def test_layers_that_cannot_be_replaced(build, reason):
    report = enable(build())
    assert len(report) == 2
    assert all(not verdict and reason in verdict.reason for verdict in report.values())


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
