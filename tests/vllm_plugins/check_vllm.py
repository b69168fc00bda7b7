"""The plugins in real engines. `tests/vllm_plugins/run` runs this file; its name keeps it out of the default run."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Without these, vLLM reaches for outside addresses.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ASKED = {"VLLM_PLUGINS": "xqa"}
STOCK = {"VLLM_PLUGINS": ""}  # no plugin is even imported
LIST, SENTENCE = 0, 4  # among the engine's prompts


def enter(environment):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        del os.environ[name]
    os.environ.update(LOCAL | environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")


def run_engine(changes):
    import engine  # and with it vLLM, which reads its environment once

    try:
        return engine.run(**changes)
    except ValueError as error:  # pydantic's cannot be pickled
        raise ValueError(str(error)) from error


@pytest.fixture(scope="module")
def engine():
    """Engines with the same environment share a process, since importing vLLM is most of a small one's time."""
    workers, spawn = {}, multiprocessing.get_context("spawn")

    def run(environment, **changes):
        if str(environment) not in workers:
            workers[str(environment)] = ProcessPoolExecutor(1, spawn, enter, (environment,))
        return workers[str(environment)].submit(run_engine, changes).result(timeout=900)

    yield run
    for worker in workers.values():
        worker.shutdown()


def python(*arguments):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | LOCAL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def stock(engine):
    return engine(STOCK)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Settings for a small random model with DeepSeek-V3's latent, whose tokens are bytes."""
    import torch
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=128,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=64,
        max_position_embeddings=1024,
        # As in the real model. Without it, stock vLLM on a CPU does not give transformers' tokens.
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        },
        initializer_range=0.1,  # so that attention is far from uniform
    )
    folder = tmp_path_factory.mktemp("deepseek")
    DeepseekV3ForCausalLM(config).save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True, "max_model_len": 512}


@pytest.fixture(scope="module")
def stock_deepseek(engine, deepseek):
    # With AMX vLLM would prefer a backend that cannot do fp32.
    return engine(STOCK, **deepseek, speculative_config=None, attention_backend="CPU_MLA")


def assert_every_kind_of_step_ran(ours):
    assert {call["impl"] for call in ours["calls"]} == {"cpu"}
    assert ours["cached_tokens"] > 0
    assert 0 < ours["accepted"] < ours["drafted"]
    steps = [list(zip(call["q_lens"], call["seq_lens"], strict=True)) for call in ours["calls"]]
    assert any(4 < new < total for step in steps for new, total in step), "no prefill was continued"
    assert any(min(step)[0] <= 4 < max(step)[0] for step in steps), "no batch mixed prefill and decode"


def test_xqa_gives_stock_tokens_with_chunked_prefill_prefix_caching_and_speculation(engine, stock):
    ours = engine(ASKED)
    assert ours["tokens"] == stock["tokens"]
    assert_every_kind_of_step_ran(ours)


def test_latent_attention_does_so_too_and_never_expands_its_cache(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek)
    assert ours["tokens"] == stock_deepseek["tokens"]
    assert_every_kind_of_step_ran(ours)
    assert all(call["value_shape"] == [1, 512] for call in ours["calls"])
    assert max(max(call["q_lens"]) for call in ours["calls"]) == 48


def assert_only_long_prefills_were_handed_over(ours):
    assert ours["calls"] and ours["handed_over"]
    assert all(max(call["q_lens"]) <= 64 for call in ours["calls"])
    assert all(q_lens[0] > 64 for q_lens in ours["handed_over"])


def test_handing_over_long_prefills_gives_stock_tokens(engine, stock):
    ours = engine(ASKED, as_on_cuda=True, max_num_batched_tokens=200)
    assert ours["tokens"] == stock["tokens"]
    assert_only_long_prefills_were_handed_over(ours)


def test_handing_over_long_latent_prefills_gives_stock_tokens(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek, as_on_cuda=True, max_num_batched_tokens=200)
    assert ours["tokens"] == stock_deepseek["tokens"]
    assert_only_long_prefills_were_handed_over(ours)


def test_nothing_changes_for_a_user_who_has_not_asked(engine, stock):
    assert stock["platform"] == "CpuPlatform"
    assert not stock["calls"]
    assert engine({}) == stock


def test_a_sliding_window_gives_stock_tokens(engine, stock):
    mistral = {"architectures": ["MistralForCausalLM"], "sliding_window": 40}
    ours = engine(ASKED, hf_overrides=mistral)
    assert {call["window"] for call in ours["calls"]} == {40}
    assert ours["tokens"] == engine(STOCK, hf_overrides=mistral)["tokens"] != stock["tokens"]


# Rounding keys and values to NVFP4, in plain transformers too, moves a token's lead over the next by up to 3.5 logits.
# Each token of the sentence leads by over 4, but some of the list's by only 2.2.
@pytest.mark.parametrize(
    ("name", "stored", "prompts"),
    [
        ("fp8", "float8_e4m3fn", [LIST, SENTENCE]),
        ("int8_per_token_head", "int8", [LIST, SENTENCE]),
        ("nvfp4", "float4_e2m1fn_x2", [SENTENCE]),
    ],
)
def test_a_quantised_cache_repeats_its_prompt_as_the_full_one_does(engine, stock, name, stored, prompts):
    ours = engine(ASKED, dtype="bfloat16", kv_cache_dtype=name)
    assert {(call["impl"], call["cache"]) for call in ours["calls"]} == {("cpu", f"torch.{stored}")}
    assert [ours["tokens"][prompt] for prompt in prompts] == [stock["tokens"][prompt] for prompt in prompts]


def test_deepseeks_fp8_tokens_start_each_answer_as_the_full_cache_does(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek, dtype="bfloat16", kv_cache_dtype="fp8_ds_mla")
    assert {(call["impl"], call["cache"]) for call in ours["calls"]} == {("cpu", "torch.float8_e4m3fn")}
    assert [tokens[0] for tokens in ours["tokens"]] == [tokens[0] for tokens in stock_deepseek["tokens"]]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype=int4_per_token_head"),
        (
            {"hf_overrides": {"head_dim": 60}, "attention_backend": "CPU_ATTN"},
            "attention_backend=CPU_ATTN; head size 60",
        ),
        ({"kv_cache_dtype": "fp8_ds_mla", "dtype": "bfloat16"}, "kv_cache_dtype=fp8_ds_mla"),
    ],
)
def test_what_xqa_cannot_serve_is_refused_at_start_up_by_name(engine, changes, name):
    with pytest.raises(ValueError, match=f"xqa cannot serve: {name}"):
        engine(ASKED, **changes, load_format="sharded_state")  # which would fail, were the weights reached


def test_asking_in_vain_is_an_error(engine):
    with pytest.raises(RuntimeError, match="Unset VLLM_TARGET_DEVICE"):
        engine(ASKED | {"VLLM_TARGET_DEVICE": "cpu"})


def test_the_backend_is_offered_as_custom_but_never_takes_the_name_from_another_plugin():
    script = """
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
import xqa.integrations.vllm

load_general_plugins()
assert AttentionBackendEnum.CUSTOM.get_class().__name__ == "XQABackend"
register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
xqa.integrations.vllm.register_backend()
assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
"""
    status, log = python("-c", script)
    assert status == 0, log


def test_the_manuals_example_in_worker_processes(tmp_path):
    (example,) = re.findall(r"```py\n(.*?)```", (HERE.parents[1] / "docs/vllm.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    status, log = python(tmp_path / "example.py")
    assert status == 0, log
    assert "Using xqa for attention." in log
    assert "Paris" in log
