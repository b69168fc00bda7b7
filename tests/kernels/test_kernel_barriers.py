"""Takes each barrier, wait and fence out of the kernels in turn. The simulator must object every time."""

import re
import shutil

import pytest
from support import Problem
from support.isolation import run_isolated, simulated

from xqa import _C, _toolchain

SYNCHRONISATION = re.compile(
    r"\b("
    r"(?:__syncthreads|__syncwarp|syncTeam|syncComputeWarps|fenceAsyncProxy|wgmmaFence|waitForPreviousKernel)\(\)"
    r"|syncBarrier\(\d.*\)|waitForCopies<.*>\(\)|control\(\)\.\w+\[slot_\]\.wait\(.*\)"
    r'|asm volatile\("wgmma\.wait_group.*\)'
    r");"
)
HOPPER_ONLY = ("hopper.cuh", "pipeline.cuh", "ptx_hopper.cuh", "wgmma_attention.cuh")

# Between them: rings that wrap, several pieces in a block, a partly used tile, an append, a merge of many parts
# in more than one turn, and a team of several warps.
PROBLEMS = {
    "ampere": [
        {"seq_lens": (20, 37, 700), "dim": 128, "append": True},
        {"seq_lens": (7000,) + (1,) * 11, "heads": 32, "kv_heads": 1, "dim": 128},
    ],
    "hopper": [{"seq_lens": (37, 1000), "q_lens": 8, "heads": 8, "kv_heads": 1}],
}


def sites():
    for path in sorted((_toolchain.SOURCE_DIR / "kernels").glob("*.cuh")):
        source = path.read_text()
        for match in SYNCHRONISATION.finditer(source):
            line = source.count("\n", 0, match.start()) + 1
            yield pytest.param(path.name, match.span(1), id=f"{path.name}:{line}")


def first_objection(sources, kernel):
    _C.set_toolchain(_toolchain.CUBIN_DIR, sources, _toolchain.nvrtc_candidates(), _toolchain._log)
    try:
        for fields in PROBLEMS[kernel]:
            Problem(**fields).check("jit")
    except RuntimeError as error:
        return str(error)
    return None


def simulate(sources, kernel):
    environment = {**simulated("--arch", "sm_90", "--seed", "1"), "XQA_KERNEL": kernel}
    return run_isolated(first_objection, sources, kernel, env=environment)


@pytest.mark.parametrize("kernel", PROBLEMS)
def test_the_kernels_as_they_are_pass(kernel):
    assert simulate(_toolchain.SOURCE_DIR, kernel) is None


@pytest.mark.parametrize("name, span", list(sites()))
def test_without_it_the_launch_fails(tmp_path, name, span):
    for folder in ("kernels", "common"):
        shutil.copytree(_toolchain.SOURCE_DIR / folder, tmp_path / folder)
    path = tmp_path / "kernels" / name
    source = path.read_text()
    path.write_text(source[: span[0]] + source[span[1] :])

    objection = simulate(tmp_path, "hopper" if name in HOPPER_ONLY else "ampere")
    assert "cuLaunchKernel" in (objection or "")
