"""The one binary on CPUs without AVX-512 and without AVX2, under QEMU."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)


@pytest.mark.parametrize(("model", "isa"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_no_illegal_instruction(model, isa):
    # Without NumPy, whose BLAS may be set to the real CPU's instructions.
    code = "import runpy, sys; sys.modules['numpy'] = None; runpy.run_module('support.ramp', run_name='__main__')"
    command = ["qemu-x86_64", "-cpu", model, sys.executable, "-c", code]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "XQA_CPU_ISA": ""}
    output = subprocess.run(command, env=env, capture_output=True, text=True)
    assert output.stdout.split() == [isa, "2.0", "2.0", "2.0"], output.stderr
