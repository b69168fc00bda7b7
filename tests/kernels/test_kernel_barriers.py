"""Takes each barrier, wait and fence out of the kernels in turn. The simulator must object every time."""

import re
import shutil

import pytest
import torch
from support import Problem
from support.formats import INT8_PER_TOKEN
from support.isolation import run_isolated, simulated

import xqa
from xqa import _C
from xqa._jit import toolchain

SYNCHRONISATION = re.compile(
    r"\b("
    r"(?:__syncthreads|__syncwarp|sync[A-Z]\w+|fenceAsyncProxy|wgmmaFence|waitForPreviousKernel)\(\)"
    r"|syncBarrier\(\d.*\)|(?:waitForCopies|wgmmaWait)<.*>\(\)|control\(\)\.\w+\[slot_\]\.wait\(.*\)"
    r");"
)

LATENT = {"kv_heads": 1, "dim": 576, "v_dim": 512, "values_in_keys": True}
# Rings that wrap, several pieces in a block, a partly used tile, and more requests than a warp has lanes.
DECODES = {"seq_lens": (20, 37, 700) + (1,) * 30, "dim": 128, "append": True}
SLICES = {"seq_lens": (150, 37, 5) + (1,) * 3, "heads": 64, **LATENT}
MERGE_IN_TURNS = {"seq_lens": (2600,) + (0,) * 40, "heads": 64, "kv_heads": 1, "dim": 128, "batch_invariant": True}
APPEND_IN_TURNS = {
    **{"seq_lens": (1,), "heads": 600, "kv_heads": 600, "dim": 16, "dtype": torch.float16},
    **{"k_format": INT8_PER_TOKEN, "append": True},
}
WGMMA = {"seq_lens": (37, 1000) + (8,) * 31, "q_lens": 8, "heads": 8, "kv_heads": 1, "append": True}
FEW_REQUESTS = {**WGMMA, "seq_lens": (37, 100)}
NO_PIECE = {"seq_lens": (0,), "append": True}
NO_APPEND = {"seq_lens": (20,)}
SCORES = {"seq_lens": (300, 20, 90), "heads": 128, "kv_heads": 1, "scores": True}

# For each file's sites, the kernel type and the problems that need them. The likeliest comes first.
PROBLEMS = {
    "append.cuh": ("ampere", [APPEND_IN_TURNS]),
    "blank.cuh": ("ampere", [SCORES]),
    "scores.cuh": ("ampere", [SCORES]),
    "merge.cuh": ("ampere", [MERGE_IN_TURNS]),
    "mma_attention.cuh": ("ampere", [SLICES]),
    "hopper.cuh": ("hopper", [FEW_REQUESTS, WGMMA, NO_PIECE, NO_APPEND]),
    "pipeline.cuh": ("hopper", [WGMMA]),
    "results.cuh": ("ampere", [SLICES]),
    "wgmma_attention.cuh": ("hopper", [WGMMA, SLICES]),
    "the rest": ("ampere", [DECODES, SLICES, NO_PIECE, SCORES]),
}


def sites():
    for path in sorted((toolchain.SOURCE_DIR / "kernels").glob("*.cuh")):
        source = path.read_text()
        for match in SYNCHRONISATION.finditer(source):
            line = source.count("\n", 0, match.start()) + 1
            yield pytest.param(path.name, match.span(1), id=f"{path.name}:{line}")


def first_objection(sources, problems):
    _C.set_toolchain(toolchain.CUBIN_DIR, sources, toolchain.nvrtc_candidates(), toolchain._log)
    try:
        for fields in problems:
            if fields.pop("scores", False):
                Problem(**fields).check_scores("jit", xqa.index_scores)
            else:
                Problem(**fields).check("jit")
    except RuntimeError as error:
        return str(error)
    return None


def simulate(sources, kernel, problems):
    # On few SMs, a block has many pieces and tiles.
    environment = {**simulated("--arch", "sm_90", "--sms", "2", "--seed", "1"), "XQA_KERNEL": kernel}
    return run_isolated(first_objection, sources, problems, env=environment)


@pytest.mark.parametrize("name", ["append.cuh", "merge.cuh", "hopper.cuh", "wgmma_attention.cuh", "the rest"])
def test_the_kernels_as_they_are_pass(name):
    assert simulate(toolchain.SOURCE_DIR, *PROBLEMS[name]) is None


@pytest.mark.parametrize("name, span", list(sites()))
def test_without_it_the_launch_fails(tmp_path, name, span):
    for folder in ("kernels", "common"):
        shutil.copytree(toolchain.SOURCE_DIR / folder, tmp_path / folder)
    path = tmp_path / "kernels" / name
    source = path.read_text()
    path.write_text(source[: span[0]] + source[span[1] :])

    objection = simulate(tmp_path, *PROBLEMS.get(name, PROBLEMS["the rest"]))
    assert "cuLaunchKernel" in (objection or "")
