"""Blackwell widens FP4 by an instruction of its own, which no other architecture's tests reach."""

import re
import subprocess
from collections import deque
from importlib.metadata import files
from itertools import pairwise

import pytest
import torch
from support import Problem, Spec
from support.formats import FORMATS, MXFP4, NVFP4
from support.isolation import run_isolated, simulated

DECODE = {"seq_lens": (5, 200), "heads": 8, "kv_heads": 2, "dim": 128}


def _check_here(specs):
    for spec in specs:
        Problem(spec).check("jit")


def instructions_for_a_whole_tile(listing):
    """The shortest way round the main loop that takes every product, and then the copy of a tile that lies whole."""
    code, labels = [], {}
    for label, text in re.findall(r"^(\.L\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*)", listing, re.MULTILINE):
        if label:
            labels[label] = len(code)
        else:
            code.append(text)

    def distance(start, end):
        steps, queue = {start: 0}, deque([start])
        while end not in steps:
            at = queue.popleft()
            branch = re.search(r"BRA.*\((\.L\w+)\)", code[at])
            onward = [] if re.match(r"BRA `|EXIT|RET", code[at]) else [at + 1]
            for to in {*onward, *([labels[branch[1]]] if branch else [])} - steps.keys():
                steps[to] = steps[at] + 1
                queue.append(to)
        return steps[end]

    products = [at for at, text in enumerate(code) if "HMMA" in text]
    copy = next(at for at in range(products[-1], len(code)) if "LDGSTS" in code[at])
    return sum(distance(*leg) for leg in pairwise([*products, copy, products[0]]))


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_nvfp4_is_right_and_takes_at_most_345_instructions_for_a_tile(arch, tmp_path):
    specs = [Spec(**DECODE, k_format=NVFP4.require())]
    run_isolated(_check_here, specs, env={**simulated("--arch", arch), "XQA_CACHE_DIR": tmp_path})
    (cubin,) = tmp_path.glob(f"xqa_ampere_*.{arch}a.*")
    (disassembler,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    listing = subprocess.run([disassembler, "-c", cubin], check=True, capture_output=True, text=True).stdout
    assert listing.count("F16.E2M1.UNPACK") == 64
    assert instructions_for_a_whole_tile(listing) <= 345


def test_the_other_forms_of_fp4():
    specs = [
        Spec(**DECODE, k_format=MXFP4.require(), q_lens=4),
        Spec(**DECODE, k_format=FORMATS["fp4"], dtype=torch.float16, channel_scales=True, qv=True),
    ]
    run_isolated(_check_here, specs, env=simulated("--arch", "sm_120"))
