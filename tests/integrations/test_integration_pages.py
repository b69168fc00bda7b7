"""The manual's examples run. vLLM's page is run by tests/vllm_plugins."""

import os
import re
import socket
import subprocess
import sys

import pytest
from support.docs import ROOT, run_examples

from xqa.integrations.transformers import _rules


@pytest.mark.parametrize("page", ["transformers", "transformers-cache"])
def test_transformers(page, monkeypatch, xqa_calls):
    monkeypatch.setattr(_rules, "_rules", list(_rules._rules))
    run_examples(f"docs/{page}.md")
    assert xqa_calls


def test_blocks(xqa_calls):
    run_examples("docs/blocks.md")
    assert len(xqa_calls) == 5


def test_compat(xqa_calls):
    run_examples("docs/compat.md")
    assert len(xqa_calls) == 3


def test_distributed_on_two_ranks():
    example = "".join(re.findall(r"```py\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL))
    assert "tokens_after" in example
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", example], env=os.environ | world | {"RANK": r}) for r in "01"]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
