"""A real model gives SDPA's fp32 tokens through xqa."""

import copy
import runpy
from pathlib import Path

import peft
import pytest
import torch
from cache_keyword import using
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import xqa
from xqa.integrations.transformers import XQACache, disable, enable

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
LAYERS = 30
NEW_TOKENS = 8
STORY = "Once upon a time, in a village by the sea, there lived an old"
LIST = "red, green, blue, red, green, blue, yellow, red, green,"

MODES = {
    "greedy": ([STORY], {}),
    "left-padded": ([STORY, "Paris is"], {}),
    "beam": ([STORY, "Paris is"], {"num_beams": 3, "num_return_sequences": 2}),
    "prompt lookup": ([LIST], {"prompt_lookup_num_tokens": 3}),
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def loaded():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")


@pytest.fixture
def model(loaded):
    yield loaded
    disable(loaded)


def generate(model, tokenizer, prompts, **options):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return model.generate(**inputs, **lengths, do_sample=False, **options).tolist()


def assert_stock_tokens_on_each_cache(model, tokenizer, xqa_calls, prompts, options):
    expected = generate(model, tokenizer, prompts, **options)
    assert not xqa_calls
    assert list(map(bool, enable(model).values())) == [True] * LAYERS
    for cache, kind in ((None, xqa.KVLinearBuffer), (XQACache(model.config, block_size=4), xqa.KVBlockArray)):
        xqa_calls.clear()
        assert generate(model, tokenizer, prompts, **using(cache), **options) == expected
        assert {type(call["kv"]) for call in xqa_calls} == {kind}
        if {"prompt_lookup_num_tokens", "assistant_model"} & set(options):
            assert any(call["q"].shape[1] > 1 for call in xqa_calls)
        else:
            assert len(xqa_calls) == LAYERS * (NEW_TOKENS - 1)


@pytest.mark.parametrize("mode", MODES)
def test_generation(model, tokenizer, xqa_calls, mode):
    assert_stock_tokens_on_each_cache(model, tokenizer, xqa_calls, *MODES[mode])


def test_generation_with_an_assistant_whose_drafts_are_rejected(model, tokenizer, xqa_calls):
    config = copy.deepcopy(model.config)
    config.update({"num_hidden_layers": 1, "hidden_size": 72, "intermediate_size": 8})
    assistant = AutoModelForCausalLM.from_config(config).eval()
    assistant.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    assert_stock_tokens_on_each_cache(model, tokenizer, xqa_calls, [STORY], {"assistant_model": assistant})


def test_generation_with_a_lora_adapter(model, tokenizer, xqa_calls):
    without_adapter = generate(model, tokenizer, [STORY])
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora).eval()
    try:
        assert_stock_tokens_on_each_cache(adapted, tokenizer, xqa_calls, *MODES["left-padded"])
        assert generate(adapted, tokenizer, [STORY]) != without_adapter
    finally:
        adapted.unload()


def test_t5_with_its_position_bias(xqa_calls):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)
    prompts = ["translate English to German: The house by the sea is very old.", "translate English to French: Hello"]
    expected = generate(model, tokenizer, prompts, num_beams=2)
    assert "Haus" in tokenizer.decode(expected[0])
    report = enable(model)
    assert generate(model, tokenizer, prompts, num_beams=2) == expected
    assert report.served == len(xqa_calls) == 2 * 6 * NEW_TOKENS


def test_eight_bit_caches_predict_text_as_well_as_the_full_one(tokenizer, xqa_calls):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    enable(model)
    text = " The ship left the harbour at dawn, and the crew watched the town grow small behind them."
    ids = tokenizer(STORY + " sailor." + text * 4, return_tensors="pt").input_ids

    @torch.no_grad()
    def loss(dtype):
        cache = XQACache(model.config, dtype=dtype)
        model(ids[:, :1], **using(cache))  # one token is the worst prompt to take the keys' mean from
        logits = torch.cat([model(part, **using(cache)).logits for part in ids[:, 1:-1].split(32, 1)], dim=1)
        assert xqa_calls[-1]["kv"].k.dtype == (dtype or torch.bfloat16)
        return torch.nn.functional.cross_entropy(logits[0].float(), ids[0, 2:]).item()

    full = loss(None)
    assert loss(torch.int8) == pytest.approx(full, rel=0.03)
    assert loss(torch.float8_e4m3fn) == pytest.approx(full, rel=0.03)


def test_example_takes_every_decode_step_through_xqa_on_each_cache(xqa_calls, capsys):
    main = runpy.run_path(str(ROOT / "examples/generate.py"))["main"]
    assert main(["--tokens", "10", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("(the same tokens as SDPA)") == 2
    steps = LAYERS * 9
    assert [type(call["kv"]) for call in xqa_calls] == [xqa.KVLinearBuffer] * steps + [xqa.KVBlockArray] * steps


def test_benchmark_runs_xqa_for_its_own_contenders_alone(xqa_calls, capsys):
    main = runpy.run_path(str(ROOT / "benchmarks/transformers_decode.py"))["main"]
    main(["--context", "64", "--batch", "1", "--steps", "1", "--dtype", "float32", "--device", "cpu"])
    assert len(capsys.readouterr().out.splitlines()) == 2 + 7
    assert len(xqa_calls) == 5 * 3 * LAYERS


@pytest.mark.parametrize(
    ("script", "arguments", "lines"),
    [
        ("benchmarks/transformers_turn.py", "--prompt 8 --new 3 --drafts 2 --turns 1", 5),
        (
            "benchmarks/transformers_caches.py",
            f"--models {MODEL} --texts compound --caches fp4 --context 8 --scored 2",
            4,
        ),
        ("examples/serve.py", "Hello --tokens 3", 2),
    ],
)
def test_the_other_scripts_run_through_xqa(script, arguments, lines, xqa_calls, capsys):
    runpy.run_path(str(ROOT / script))["main"]([*arguments.split(), "--device", "cpu"])
    assert len(capsys.readouterr().out.splitlines()) == lines
    assert len(xqa_calls) >= 2 * LAYERS
