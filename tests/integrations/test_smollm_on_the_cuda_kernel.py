"""Real Q, K and V have outliers and attention sinks that random ones lack. They go through the simulated kernel."""

import json
import subprocess
import sys

import torch
from cache_keyword import using
from support import assert_rows_close, reference
from support.docs import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

from xqa.integrations.transformers import XQACache, enable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The tide rose over the flats, and the birds moved inland to the salt marsh. " * 8, "Paris is"]
REPLAY = """
import sys, torch, xqa
calls = torch.load(sys.argv[1], weights_only=False)
torch.save([xqa.decode_attention(**call | {"impl": "jit"}) for call in calls], sys.argv[2])
"""


def expected(q, kv, seq_lens, mask, scale, **others):
    outs = []
    assert not mask.all()
    for row, length in enumerate(seq_lens.tolist()):
        rows = kv.block_table[row] if hasattr(kv, "block_table") else [row]
        k, v = (pool[rows].transpose(1, 2).flatten(0, 1)[:length] for pool in (kv.k, kv.v))
        seen = mask[row, 0, :, :length]
        outs.append(reference.attention(q[row], k, v, seen, None, scale=scale)[0])
    return torch.stack(outs)


def test_every_layer_of_a_decode_step_in_bf16_on_each_cache(xqa_calls, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    inputs = AutoTokenizer.from_pretrained(MODEL, padding_side="left")(PROMPTS, return_tensors="pt", padding=True)
    enable(model)
    for block_size in (None, 16):
        cache = XQACache(model.config, 160, block_size=block_size)
        model.generate(**inputs, **using(cache), max_new_tokens=2, do_sample=False)
    steps = [call for call in xqa_calls if call["q"].shape[1] == 1]  # a CPU may have served the prompt too
    assert len(steps) == 2 * 30

    calls, outs, report = (tmp_path / name for name in ("calls.pt", "outs.pt", "launches.jsonl"))
    torch.save(steps, calls)
    simulator = [ROOT / "tests/ptxsim/run", "--arch", "sm_80", "--report", report]
    subprocess.run([*simulator, sys.executable, "-c", REPLAY, calls, outs], check=True)

    kernels = [json.loads(line)["kernel"] for line in report.read_text().splitlines()]
    assert sum("ampere" in kernel.lower() for kernel in kernels) == 2 * 30
    for call, out in zip(steps, torch.load(outs), strict=True):
        assert_rows_close(out, expected(**call))
