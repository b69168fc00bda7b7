"""The plugins in real engines. `tests/vllm_plugins/run` runs this file; its name keeps it out of the default run."""

import multiprocessing
import operator
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import tiny_models
import torch
from transformers import DynamicCache

HERE = Path(__file__).parent
# Without these, vLLM reaches for outside addresses.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ASKED = {"VLLM_PLUGINS": "xqa"}
STOCK = {}
MISTRAL = {"architectures": ["MistralForCausalLM"], "sliding_window": 40}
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
def start():
    """Engines with the same environment share a process, since importing vLLM is most of a small one's time."""
    workers, spawn = {}, multiprocessing.get_context("spawn")

    def submit(environment, **changes):
        if str(environment) not in workers:
            workers[str(environment)] = ProcessPoolExecutor(1, spawn, enter, (environment,))
        return workers[str(environment)].submit(run_engine, changes)

    yield submit
    for worker in workers.values():
        worker.shutdown(cancel_futures=True)


@pytest.fixture
def engine(start):
    return lambda environment, **changes: start(environment, **changes).result(timeout=900)


@pytest.fixture(scope="module", autouse=True)
def head_start(request):
    """These fixtures are futures, which run in other processes beside xqa's engines."""
    for name in "stock", "stock_deepseek", "stock_mistral", "example":
        if any(name in test.fixturenames for test in request.session.items):
            request.getfixturevalue(name)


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
def example(tmp_path_factory):
    (code,) = re.findall(r"```py\n(.*?)```", (HERE.parents[1] / "docs/vllm.md").read_text(), re.DOTALL)
    (script := tmp_path_factory.mktemp("manual") / "example.py").write_text(code)
    with ThreadPoolExecutor(1) as waiter:
        yield waiter.submit(python, script)


@pytest.fixture(scope="module")
def stock(start):
    return start(STOCK)


@pytest.fixture(scope="module")
def stock_mistral(start):
    return start(STOCK, hf_overrides=MISTRAL)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_models.deepseek_v3(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def sparse_deepseek(tmp_path_factory):
    return tiny_models.deepseek_v32(tmp_path_factory.mktemp("sparse"))


@pytest.fixture(scope="module")
def stock_deepseek(start, deepseek):
    # With AMX vLLM would prefer a backend that cannot do fp32.
    return start(STOCK, **deepseek, speculative_config=None, attention_backend="CPU_MLA")


def assert_every_kind_of_step_ran(ours):
    assert {call["impl"] for call in ours["calls"]} == {"cpu"}
    assert ours["cached_tokens"] > 0
    assert 0 < ours["accepted"] < ours["drafted"]
    steps = [list(zip(call["q_lens"], call["seq_lens"], strict=True)) for call in ours["calls"]]
    assert any(4 < new < total for step in steps for new, total in step), "no prefill was continued"
    assert any(min(step)[0] <= 4 < max(step)[0] for step in steps), "no batch mixed prefill and decode"


def assert_memory_is_as_vllm_believes(ours):
    assert ours["is_freed"]
    for call in ours["calls"]:
        peers = [peer for peer in ours["profiled"] if peer["value_shape"] == call["value_shape"]]
        assert any(all(map(operator.ge, peer["sizes"], call["sizes"])) for peer in peers), "the profile saw less"


def test_xqa_gives_stock_tokens_with_chunked_prefill_prefix_caching_and_speculation(engine, stock):
    ours = engine(ASKED, rounds=2)  # the second finds whole prompts in the cache
    assert ours["tokens"] == 2 * stock.result()["tokens"]
    assert_every_kind_of_step_ran(ours)
    assert_memory_is_as_vllm_believes(ours)


def test_latent_attention_does_so_too_and_never_expands_its_cache(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek, rounds=2)
    assert ours["tokens"] == 2 * stock_deepseek.result()["tokens"]
    assert_every_kind_of_step_ran(ours)
    assert_memory_is_as_vllm_believes(ours)
    assert all(call["value_shape"] == [1, 512] for call in ours["calls"])
    assert max(max(call["q_lens"]) for call in ours["calls"]) == 48


def test_a_latent_target_takes_an_ordinary_draft(engine, deepseek, stock_deepseek, tmp_path):
    ours = engine(ASKED, **deepseek, **tiny_models.eagle(tmp_path))
    assert ours["tokens"] == stock_deepseek.result()["tokens"]
    assert {tuple(call["value_shape"]) for call in ours["calls"]} == {(1, 512), (4, 32)}
    assert_memory_is_as_vllm_believes(ours)


def assert_sparse_as_in_transformers(ours, model):
    assert {(call["impl"], call["listed"]) for call in ours["calls"]} == {("cpu", 24)}
    assert ours["tokens"] == tiny_models.next_tokens(model, ours)
    assert ours["tokens"] != tiny_models.next_tokens(model, ours, index_topk=512), "the lists made no difference"


def test_sparse_deepseek_gives_transformers_tokens(engine, sparse_deepseek):
    ours = engine(ASKED, **sparse_deepseek, rounds=2)
    assert_sparse_as_in_transformers(ours, sparse_deepseek)
    assert {call["cache"] for call in ours["scorings"]} == {"torch.float32"}
    assert_every_kind_of_step_ran(ours)
    assert_memory_is_as_vllm_believes(ours)


def test_so_does_the_portable_class_which_vllm_compiles(engine, sparse_deepseek):
    portable = {"architectures": ["DeepseekV3ForCausalLM"]}
    traced = ASKED | {"VLLM_CPU_CI_ENV": "1"}  # by Dynamo alone: Inductor would take a minute more
    ours = engine(traced, **sparse_deepseek, hf_overrides=portable, enforce_eager=False)
    assert ours["compiled_graphs"] > 0
    assert_sparse_as_in_transformers(ours, sparse_deepseek)


def test_so_does_glm_with_shared_lists_and_little_room_for_scores(engine, tmp_path):
    glm = tiny_models.glm(tmp_path)
    ours = engine(ASKED, **glm, scores_mb=Fraction(1, 64))
    assert_sparse_as_in_transformers(ours, glm)
    assert max(call["sizes"][0] * call["sizes"][3] * 4 for call in ours["scorings"]) <= 2**20 / 64


def test_so_do_fp8_index_keys_and_multi_token_prediction(engine, sparse_deepseek, monkeypatch):
    def update_with_rounded(cache, keys, layer, update=DynamicCache.update_indexer):
        scales = keys.abs().amax(-1, keepdim=True) / 448
        return update(cache, (keys / scales).to(torch.float8_e4m3fn).float() * scales, layer)

    monkeypatch.setattr(DynamicCache, "update_indexer", update_with_rounded)
    drafts, keys = {"method": "mtp", "num_speculative_tokens": 2}, {"indexer_kv_dtype": "fp8"}
    ours = engine(ASKED, **sparse_deepseek, speculative_config=drafts, attention_config=keys)
    assert_sparse_as_in_transformers(ours, sparse_deepseek)
    assert {call["cache"] for call in ours["scorings"]} == {"torch.float8_e4m3fn"}
    assert ours["drafted"] > 0


def assert_only_long_prefills_were_handed_over(ours):
    assert ours["calls"] and ours["handed_over"]
    assert all(max(call["q_lens"]) <= 64 for call in ours["calls"])
    assert all(q_lens[0] > 64 for q_lens in ours["handed_over"])


def test_handing_over_long_prefills_gives_stock_tokens(engine, stock):
    ours = engine(ASKED, as_on_cuda=True, max_num_batched_tokens=200)
    assert ours["tokens"] == stock.result()["tokens"]
    assert_only_long_prefills_were_handed_over(ours)


def test_handing_over_long_latent_prefills_gives_stock_tokens(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek, as_on_cuda=True, max_num_batched_tokens=200)
    assert ours["tokens"] == stock_deepseek.result()["tokens"]
    assert_only_long_prefills_were_handed_over(ours)


def test_nothing_changes_for_a_user_who_has_not_asked(stock):
    assert stock.result()["platform"] == "CpuPlatform"
    assert not stock.result()["calls"]
    assert stock.result()["plugin_modules"] == ["xqa.integrations.vllm"]


def test_a_sliding_window_gives_stock_tokens(engine, stock, stock_mistral):
    ours = engine(ASKED, hf_overrides=MISTRAL)
    assert {call["window"] for call in ours["calls"]} == {40}
    assert ours["tokens"] == stock_mistral.result()["tokens"] != stock.result()["tokens"]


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
    assert [ours["tokens"][prompt] for prompt in prompts] == [stock.result()["tokens"][prompt] for prompt in prompts]


def test_deepseeks_fp8_tokens_start_each_answer_as_the_full_cache_does(engine, deepseek, stock_deepseek):
    ours = engine(ASKED, **deepseek, dtype="bfloat16", kv_cache_dtype="fp8_ds_mla")
    assert {(call["impl"], call["cache"]) for call in ours["calls"]} == {("cpu", "torch.float8_e4m3fn")}
    assert [tokens[0] for tokens in ours["tokens"]] == [tokens[0] for tokens in stock_deepseek.result()["tokens"]]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype not supported.*int4_per_token_head"),
        ({"attention_backend": "CPU_ATTN"}, "attention_backend=CPU_ATTN"),
        ({"hf_overrides": {"head_dim": 520}}, "kv_cache_dtype=auto with torch.float32 and head size 520"),
        ({"kv_cache_dtype": "fp8_ds_mla", "dtype": "bfloat16"}, "kv_cache_dtype not supported.*fp8_ds_mla"),
        ({"hf_overrides": {"index_topk": 8}}, "the sparse attention of LlamaForCausalLM"),
    ],
)
def test_what_xqa_cannot_serve_is_refused_at_start_up_by_name(engine, changes, name):
    with pytest.raises(ValueError, match=f"xqa cannot serve: {name}"):
        engine(ASKED, **changes, load_format="sharded_state")  # which would fail, were the weights reached


def test_the_manuals_example_in_worker_processes(example):
    status, log = example.result()
    assert status == 0, log
    assert "Using xqa for attention." in log
    assert "Paris" in log
