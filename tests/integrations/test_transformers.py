"""Tiny random models: other architectures, every cache, and everything that must fall back."""

import functools

import pytest
import torch
import transformers
from cache_keyword import using
from tiny_models import (
    ARCHITECTURES,
    CACHES,
    ENCODER_DECODER,
    IDS,
    PADDED,
    SIZES,
    assert_close,
    generate,
    served,
    step,
    tiny,
)
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import xqa
from xqa.integrations.transformers import (
    _attention,
    _kernels,
    _masks,
    enable,
)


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


def test_a_device_without_kernels_stays_on_stock_and_says_why(monkeypatch):
    def refusing(*call, impl, **options):
        assert impl == "cpu", "this would run in plain PyTorch"
        raise xqa.UnsupportedError("this processor is too old")

    monkeypatch.setattr(xqa, "decode_attention", refusing)
    questions, answer = [], xqa.Explanation("torch", "plain PyTorch", {"cpu": "this processor is too old"})
    monkeypatch.setattr(xqa, "explain", lambda *call, **options: questions.append(call) or answer)
    monkeypatch.setattr(_kernels, "_ask", functools.cache(_kernels._ask.__wrapped__))
    model = tiny()
    expected = generate(model, **PADDED)
    report = enable(model)
    with pytest.warns(UserWarning, match="no kernel serves the call: this processor is too old"):
        assert_close(generate(model, **PADDED), expected)
    assert (report.served, len(questions)) == (0, 1)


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


@pytest.mark.parametrize("cache", CACHES)
def test_a_usual_step_goes_the_short_way_and_meets_every_obstacle(cache, xqa_calls, monkeypatch):
    model, judged, serve = tiny(attention="sdpa"), [], _attention._Call.serve
    expected = generate(model, **PADDED)
    report = enable(model)
    monkeypatch.setattr(_attention._Call, "serve", lambda call: judged.append(call.query.shape[2]) or serve(call))
    assert_close(generate(model, **PADDED, **using(CACHES[cache](model.config))), expected)
    assert judged == [7, 7] and report.served == len(xqa_calls) == 2 * (7 + (cache == "static"))

    layer, q, k = model.model.layers[0].self_attn, torch.randn(2, 4, 1, 12), torch.randn(2, 2, 9, 12)
    with torch.no_grad():
        _attention.attention(layer, q, k, k, None)
        count = report.served
        with pytest.warns(match="does not take dropout"):
            _attention.attention(layer, q, k, k, None, dropout=0.5)
        with pytest.warns(match="broadcasts"):
            _attention.attention(layer, q, k[:1], k[:1], None)
        with pytest.warns(match="rearranges"):
            _attention.attention(layer, q, k, k.mT.contiguous().mT, None)
        with pytest.warns(match="cannot take the call.*float64"):
            _attention.attention(layer, q.double(), k.double(), k.double(), None)
        with pytest.warns(match="the mask is not"):
            _attention.attention(layer, q, k, k, torch.ones(2, 1, 1, 1, dtype=torch.bool))
    with pytest.warns(match="gradients"):
        _attention.attention(layer, q.requires_grad_(), k, k, None)
    assert report.served == count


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
