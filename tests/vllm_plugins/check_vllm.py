"""The plugins in real vLLM. `tests/vllm_plugins/run` runs this file; its name keeps it out of the default run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Without these, vLLM reaches for outside addresses.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ASKED = {"VLLM_PLUGINS": "xqa"}


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | LOCAL | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    def run(environment, **changes):
        report = tmp_path_factory.mktemp("engine") / "report.json"
        status, log = python(
            HERE / "engine.py", report, json.dumps(changes), VLLM_ENABLE_V1_MULTIPROCESSING="0", **environment
        )
        assert status == 0, log
        return json.loads(report.read_text())

    return run


@pytest.fixture(scope="module")
def stock(engine):
    return engine({"VLLM_PLUGINS": ""})  # no plugin is even imported


def test_xqa_gives_stock_tokens_with_chunked_prefill_prefix_caching_and_speculation(engine, stock):
    ours = engine(ASKED)
    assert ours["tokens"] == stock["tokens"]
    assert {call["impl"] for call in ours["calls"]} == {"cpu"}
    assert ours["cached_tokens"] > 0
    assert 0 < ours["accepted"] < ours["drafted"]
    steps = [list(zip(call["q_lens"], call["seq_lens"], strict=True)) for call in ours["calls"]]
    assert any(4 < new < total for step in steps for new, total in step), "no prefill was continued"
    assert any(min(step)[0] <= 4 < max(step)[0] for step in steps), "no batch mixed prefill and decode"


def test_nothing_changes_for_a_user_who_has_not_asked(engine, stock):
    assert stock["platform"] == "CpuPlatform"
    assert not stock["calls"]
    assert engine({}) == stock


def test_a_sliding_window_gives_stock_tokens(engine, stock):
    mistral = {"architectures": ["MistralForCausalLM"], "sliding_window": 40}
    ours = engine(ASKED, hf_overrides=mistral)
    assert {call["window"] for call in ours["calls"]} == {40}
    assert ours["tokens"] == engine({}, hf_overrides=mistral)["tokens"] != stock["tokens"]


def test_an_fp8_cache_continues_a_list_as_the_full_one_does(engine, stock):
    ours = engine(ASKED, dtype="bfloat16", kv_cache_dtype="fp8")
    assert {(call["impl"], call["cache"]) for call in ours["calls"]} == {("cpu", "torch.float8_e4m3fn")}
    assert ours["tokens"][0] == stock["tokens"][0]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype=fp8_e5m2"),
        (
            {"hf_overrides": {"head_dim": 60}, "attention_backend": "CPU_ATTN"},
            "attention_backend=CPU_ATTN; head size 60",
        ),
    ],
)
def test_what_xqa_cannot_serve_is_refused_at_start_up_by_name(changes, name):
    status, log = python(HERE / "engine.py", os.devnull, json.dumps(changes), **ASKED)
    assert status != 0
    assert f"xqa cannot serve: {name}" in log
    assert "Loading" not in log.replace("Loading plugin", "")


def test_asking_in_vain_is_an_error():
    status, log = python(HERE / "engine.py", os.devnull, "{}", VLLM_TARGET_DEVICE="cpu", **ASKED)
    assert status != 0
    assert "Unset VLLM_TARGET_DEVICE" in log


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
