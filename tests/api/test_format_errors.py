"""Measures the table of bytes and errors in docs/formats.md."""

import re

import pytest
import torch
from support.docs import ROOT
from support.formats import E5M2, FP8, FP8_PER_32, FP8_PER_TOKEN, INT8_PER_TOKEN, LARGEST, MXFP4, NVFP4, Format

import xqa

ROWS = {
    **{"bf16": Format(torch.bfloat16), "INT8": Format(torch.int8), "FP8": Format(FP8), "E5M2": Format(E5M2)},
    **{"INT8 for each token": INT8_PER_TOKEN, "FP8 for each token": FP8_PER_TOKEN, "MXFP8": FP8_PER_32},
    **{"NVFP4": NVFP4, "MXFP4": MXFP4},
}


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    k, v = torch.randn(2, 8, 4096, 8, 128).bfloat16()
    q, lengths = torch.randn(8, 32, 128).bfloat16(), torch.full((8,), 4096)
    want = xqa.decode_attention(q.float(), xqa.KVLinearBuffer(k.float(), v.float(), layout="NHD"), lengths)
    return q, k, v, lengths, want


@pytest.mark.parametrize("name", ROWS)
def test_row(name, inputs):
    q, k, v, lengths, want = inputs
    form, parts, scales = ROWS[name].require(), {}, {}
    for side, values in ("k", k), ("v", v):
        parts[side] = torch.empty(*k.shape[:-1], form.width(128), dtype=form.storage)
        if form.scale is not None:
            parts[f"{side}_token_scales"] = torch.empty(*k.shape[:-1], form.groups(128), dtype=form.scale)
        elif name in ("INT8", "FP8"):
            scales[f"{side}_scale"] = values.abs().max().item() / LARGEST[form.storage]
    kv = xqa.KVLinearBuffer(**parts, **scales, layout="NHD")
    xqa.append_kv(kv, k, v, lengths)
    errors = 100 * (xqa.decode_attention(q, kv, lengths, impl="torch") - want).norm(dim=-1) / want.norm(dim=-1)

    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    size, *stated = map(
        float, re.search(rf"^\| {name} \|.* (\d+) \| (\S+)% \| (\S+)% \|$", page, re.MULTILINE).groups()
    )
    assert size == sum(part[0, 0, 0].nbytes for part in parts.values())
    assert stated == pytest.approx([errors.mean().item(), errors.max().item()], rel=0.1)
