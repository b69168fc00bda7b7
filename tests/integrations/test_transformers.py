"""Tiny random models: other architectures, every cache, and everything that must fall back."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import transformers
from cache_keyword import using
from tiny_models import (
    ARCHITECTURES,
    CACHES,
    IDS,
    PADDED,
    SIZES,
    SPARSE,
    assert_close,
    generate,
    needs_sparse_layers,
    step,
    tiny,
)
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import xqa
from xqa.integrations.transformers import (
    LayerRule,
    _attention,
    _indexer,
    _kernels,
    _masks,
    disable,
    enable,
    register_rule,
    report_of,
)

ENCODER_DECODER = {"vocab_size": 64, "d_model": 32, "init_std": 0.3, "pad_token_id": 0} | {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}


def served(*architectures):
    sparse = ("deepseek_v32", "glm_moe_dsa")
    return [pytest.param(name, marks=[needs_sparse_layers] * (name in sparse)) for name in architectures]


@pytest.mark.filterwarnings("ignore:.*indexer states")
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("architecture", served(*ARCHITECTURES))
def test_left_padded_generation_matches_eager(architecture, beams, cache, xqa_calls):
    if (architecture, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("stock cannot build this mask")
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
    assert any(call["q"].shape[1] > 1 and "mask" in call for call in xqa_calls)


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


MASKS = {
    "a hole": (1, torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1], [1] * 8])),
    "right padding before the new token": (1, torch.tensor([[1, 1, 1, 1, 1, 0, 0, 1], [1] * 8])),
    "a tree": (3, edited(causal(3), (..., 2, 8), False)),
    "queries that see ahead": (2, torch.ones(2, 1, 2, 9, dtype=torch.bool)),
    "a mask per head": (1, edited(causal(1).repeat(1, 4, 1, 1), (0, 2, 0, 0), False)),
    "a bias": (1, edited(torch.zeros(2, 1, 1, 8), (..., 0), -1.5)),
    "-1e9": (1, edited(torch.zeros(1, 1, 1, 8), (..., slice(2, 5)), -1e9)),
    "spare slots": (3, edited(edited(causal(3), (0, ..., slice(2)), False), (..., slice(8, None)), False)),
}


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("cache", ["linear", "paged"])
@pytest.mark.parametrize("case", MASKS)
def test_any_mask_is_served(case, cache, bounded, xqa_calls, monkeypatch):
    if bounded:
        monkeypatch.setattr(_masks, "_LONG", 0)
    model, (tokens, mask) = tiny(attention="sdpa"), MASKS[case]
    expected = step(model, DynamicCache(), tokens, attention_mask=mask)
    enable(model)
    assert_close(step(model, CACHES[cache](model.config), tokens, attention_mask=mask), expected)
    assert len(xqa_calls) == 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_long_static_cache_is_read_between_its_bounds(attention, xqa_calls):
    model = tiny(attention=attention)
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED, **using(transformers.StaticCache(model.config, 2000))), expected)
    assert (xqa_calls[-1]["seq_starts"].tolist(), xqa_calls[-1]["seq_lens"].tolist()) == ([0, 3], [14, 14])


@pytest.mark.parametrize("chunk", [3, 4])
def test_drafts_across_a_chunk_boundary(chunk, xqa_calls):
    model = tiny("llama4_text", attention_chunk_size=chunk)
    expected = step(model, DynamicCache(config=model.config), 3)
    enable(model)
    assert_close(step(model, DynamicCache(config=model.config), 3), expected)
    assert len(xqa_calls) == 2


def test_a_mask_edited_in_place_between_two_layers(xqa_calls, monkeypatch):
    def show_the_oldest(layer, args, kwargs):
        if kwargs["attention_mask"].shape[2] == 1:
            kwargs["attention_mask"].data[..., :3] = 0

    def logits():
        return step(model, DynamicCache(), attention_mask=edited(torch.zeros(2, 1, 1, 8), (..., slice(3)), -torch.inf))

    monkeypatch.setattr(_masks, "_LONG", 0)
    model = tiny()
    model.model.layers[1].register_forward_pre_hook(show_the_oldest, with_kwargs=True)
    expected = logits()
    enable(model)
    assert_close(logits(), expected)
    assert len(xqa_calls) == 2


def test_an_image_span_after_a_prompt(xqa_calls):
    """Gemma 3 lets an image's tokens see each other, later ones included."""
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES, vision_config=vision | {"image_size": 4, "patch_size": 2}, mm_tokens_per_image=4
    )
    config.image_token_index = 63
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), torch.tensor([[7, 63, 63, 63, 63, 9]] * 2)
    types = torch.nn.functional.pad(ids == 63, (7, 0)).long()
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 4, 4), "token_type_ids": types}

    @torch.no_grad()
    def logits():
        model(IDS, **using(cache := DynamicCache()))
        return model(**inputs, **using(cache)).logits

    expected = logits()
    enable(model)
    assert_close(logits(), expected)
    assert [bool(call["mask"][0, 1, 0, 11]) for call in xqa_calls] == [True, True]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_position_bias_is_served(attention, cache, xqa_calls):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 8, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention).eval()
    model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.normal_()
    expected = generate(model, **PADDED, cache_implementation=cache)
    enable(model)
    assert_close(generate(model, **PADDED, cache_implementation=cache), expected)
    assert len(xqa_calls) == 4 * 8


@pytest.mark.parametrize("options", [{"output_attentions": True}, {"something_new": 1}])
def test_an_argument_that_xqa_lacks_falls_back_and_is_named(options, xqa_calls):
    model = tiny()
    expected = step(model, DynamicCache(), **options)
    enable(model)
    with pytest.warns(UserWarning, match=f"does not take {next(iter(options))}$"):
        assert_close(step(model, DynamicCache(), **options), expected)
    assert not xqa_calls


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "falcon"])
def test_attention_weights_of_a_layer_that_keeps_the_keyword_to_itself(architecture):
    def weights():
        options = {"max_new_tokens": 2, "output_attentions": True, "return_dict_in_generate": True}
        return model.generate(**PADDED, **options).attentions[1]

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    expected = weights()
    if not any(enable(model).values()):
        pytest.skip("in this transformers the layer does not use the attention interface")
    with pytest.warns(UserWarning, match="attention.weights|output_attentions"):
        assert_close(weights(), expected)
    assert len(expected) == 2


def test_a_head_past_the_kernels_limit_stays_on_stock(xqa_calls):
    model = tiny(head_dim=1040, initializer_range=0.05)
    expected = generate(model, **PADDED)
    enable(model)
    with pytest.warns(UserWarning, match="xqa cannot take the call.*1040"):
        assert_close(generate(model, **PADDED), expected)
    assert not xqa_calls


def test_a_device_without_kernels_stays_on_stock_and_says_why(xqa_calls, monkeypatch):
    questions, answer = [], xqa.Explanation("torch", "plain PyTorch", {"cpu": "this processor is too old"})
    monkeypatch.setattr(xqa, "explain", lambda *call, **options: questions.append(call) or answer)
    monkeypatch.setattr(_kernels, "_ask", functools.cache(_kernels._ask.__wrapped__))
    model = tiny()
    expected = generate(model, **PADDED)
    report = enable(model)
    with pytest.warns(UserWarning, match="no kernel serves the call: this processor is too old"):
        assert_close(generate(model, **PADDED), expected)
    assert (report.served, len(xqa_calls), len(questions)) == (0, 0, 1)


def test_the_core_gives_the_reason_for_another_device():
    q = torch.empty(1, 1, 1, 16, device="meta")
    assert _kernels.kernel_obstacle(q, q, q, {"impl": "auto"}).startswith(
        "no kernel serves the call: xqa has no kernels"
    )


@pytest.mark.parametrize("names", [("sdpa",), ("sdpa", "xqa")], ids=["imported first", "imported last"])
def test_a_library_that_wraps_attention_runs_once_for_each_call(names, xqa_calls, monkeypatch, recwarn):
    def wrapping(function):
        def wrapper(module, query, key, value, mask, dropout, **kwargs):
            return function(module, 2 * query, key, value, mask, dropout, **kwargs)

        return wrapper

    for name in names:
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, name, wrapping(ALL_ATTENTION_FUNCTIONS[name]))
    model = tiny(attention="sdpa")
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert len(xqa_calls) == (2 * 7 if "xqa" in names else 0)
    assert any("wrapped or replaced" in str(warning.message) for warning in recwarn) == ("xqa" not in names)


def test_a_replaced_eager_function_runs(monkeypatch):
    model, home = tiny(), transformers.models.llama.modeling_llama
    enable(model)
    eager = home.eager_attention_forward
    monkeypatch.setattr(home, "eager_attention_forward", lambda layer, q, *rest, **kw: eager(layer, 2 * q, *rest, **kw))
    with pytest.warns(UserWarning, match="wrapped or replaced"):
        assert_close(generate(model, **PADDED), generate(tiny(), **PADDED))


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
    if (architecture, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("stock cannot build this mask")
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
@pytest.mark.parametrize("architecture", served("deepseek_v3", "deepseek_v32", "glm_moe_dsa"))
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


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result / 2 if func is torch.nn.functional.linear else result


@pytest.mark.parametrize("change", ["hook", "global hook", "tensor subclass", "expansion"])
def test_a_latent_projection_that_is_more_than_a_matrix_still_runs(change, xqa_calls, request):
    model = tiny("deepseek_v3")
    layer = model.model.layers[0].self_attn

    def hook(module, inputs, output):
        return output.tanh() if module is layer.kv_b_proj else None

    class Halving(type(layer)):
        def expand_kv(self, latent, rotary):
            return super().expand_kv(latent / 2, rotary)

    if change == "hook":
        layer.kv_b_proj.register_forward_hook(hook)
    elif change == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)
    elif change == "tensor subclass":
        layer.kv_b_proj._parameters["weight"] = layer.kv_b_proj.weight.detach().as_subclass(Quantised)
    else:
        layer.__class__ = Halving
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert ["qv" in call for call in xqa_calls] == [False, change != "global hook"] * 7


@pytest.mark.parametrize("cache", ["linear", "paged"])
def test_a_latent_without_rotary_channels(cache, xqa_calls):
    """Every fourth layer of Mistral Large 4 has none, so its cache holds values of width 0."""
    home = pytest.importorskip("transformers.models.mistral_large4.modeling_mistral_large4")
    sizes = SIZES | SPARSE | {"num_hidden_layers": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("mistral_large4_text", **sizes, moe_intermediate_size=8)
    model = home.MistralLarge4TextModel(config).eval()

    @torch.no_grad()
    def states(cache):
        model(IDS, **using(cache))
        return model(IDS[:, :1], **using(cache)).last_hidden_state

    expected = states(DynamicCache(config=config))
    enable(model)
    assert_close(states(CACHES[cache](config)), expected)
    assert ["qv" in call for call in xqa_calls] == [True, True, True, False]


def test_a_latent_past_the_kernels_limit_is_expanded(xqa_calls):
    model = tiny("deepseek_v3", kv_lora_rank=1040, initializer_range=0.05)
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert ["qv" in call for call in xqa_calls] == [False] * 2 * 7


@needs_sparse_layers
@pytest.mark.parametrize("cache", ["default", "static"])
@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_runs_on_index_scores(architecture, cache, monkeypatch):
    model, calls, index_scores = tiny(architecture), [], xqa.index_scores
    monkeypatch.setattr(xqa, "index_scores", lambda *call, **options: calls.append(1) or index_scores(*call, **options))
    expected = generate(model, **PADDED, **using(CACHES[cache](model.config)))
    enable(model)
    assert_close(generate(model, **PADDED, **using(CACHES[cache](model.config))), expected)
    assert len(calls) == 2 * 8


def test_an_indexer_with_another_formula_gets_its_own_result():
    q, keys, weights = torch.randn(2, 1, 3, 16), torch.randn(2, 5, 16), torch.randn(2, 1, 1, 3)

    def scores(keys):
        logits = torch.matmul(q, keys.transpose(-1, -2).float().unsqueeze(1))
        return torch.matmul(weights, torch.nn.functional.relu(logits) * 3.0), torch.sigmoid(logits), logits.sum(2)

    assert_close(scores(_indexer._Deferred(keys, "auto")), scores(keys))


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


@pytest.mark.parametrize(("attention", "add"), [("sdpa", torch.Tensor.add_), ("eager", torch.add)])
def test_generate_batch_keeps_an_edit_of_its_mask_and_leaves_xqa_on(attention, add, xqa_calls):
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
