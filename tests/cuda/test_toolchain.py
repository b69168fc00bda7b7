"""With part of the toolchain missing, a call goes to what can serve it, or says what to install."""

import os
import platform
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from support import Target
from support.isolation import HAS_DRIVER, Log, run_isolated, simulated
from support.ramp import ramp, ramp_inputs

import xqa
from xqa import _C
from xqa._jit import nvrtc, toolchain

NVRTC_12, NVRTC_13 = nvrtc.installed_libraries(12)[:1], nvrtc.installed_libraries(13)[:1]


def outcomes(nvrtc=None, cubins=toolchain.CUBIN_DIR):
    """The ramp's value or the refusal, from the precompiled kernels and from the JIT."""
    libraries = toolchain.nvrtc_candidates() if nvrtc is None else nvrtc
    _C.set_toolchain(cubins, toolchain.SOURCE_DIR, libraries, toolchain._log)
    results = []
    for impl in ("precompiled", "jit"):
        explanation = xqa.explain(*ramp_inputs([5]), impl=impl)
        try:
            results.append(ramp(impl))
            assert explanation.impl == impl
        except xqa.UnsupportedError as error:
            results.append(str(error))
            assert explanation.reasons[impl] in str(error)
    return results


def describe_missing_driver():
    with pytest.raises(xqa.UnsupportedError, match=r"no CUDA driver .* install an NVIDIA driver from 580 on"):
        _C.driver_version()
    return outcomes(), ramp("auto")


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
def test_without_a_driver_the_cpu_serves():
    refusals, value = run_isolated(describe_missing_driver)
    assert all("needs a CUDA device" in refusal for refusal in refusals)
    assert value == 2.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--arch", "sm_75"), "is sm_75, and the CUDA kernels need sm_80"),
        (("--driver-version", "11080"), "supports only CUDA 11.8: install an NVIDIA driver from 580 on"),
    ],
)
def test_hardware_that_is_too_old_is_named(options, message):
    for refusal in run_isolated(outcomes, env=simulated(*options)):
        assert message in refusal


def test_a_cuda_12_driver_without_nvrtc_12_is_told_both_ways_out():
    precompiled, jit = run_isolated(outcomes, NVRTC_13, env=simulated("--driver-version", "12040"))
    assert "precompiled kernels need CUDA 13" in precompiled and "driver from 580 on" in precompiled
    assert "driver from 580 on" in jit and "nvidia-cuda-nvrtc-cu12" in jit


def logged_outcomes(nvrtc):
    log = Log()
    return outcomes(nvrtc), log.compilations


@pytest.mark.skipif(not NVRTC_12, reason="needs nvidia-cuda-nvrtc-cu12")
def test_a_cuda_12_driver_is_served_by_nvrtc_12(tmp_path):
    env = {**simulated("--driver-version", "12040"), "XQA_CACHE_DIR": tmp_path}
    (_, jit), (compilation,) = run_isolated(logged_outcomes, NVRTC_13 + NVRTC_12, env=env)
    assert jit == 2.0
    assert "with NVRTC 12." in compilation


@pytest.mark.parametrize(("torch_cuda", "major"), [("12.4", "12"), ("13.0", "13"), (None, "13")])
def test_the_nvrtc_of_torchs_cuda_version_comes_first(torch_cuda, major):
    assert nvrtc.candidates(torch_cuda)[0].endswith(f"libnvrtc.so.{major}")


def test_without_nvrtc_the_precompiled_kernels_serve():
    precompiled, jit = run_isolated(outcomes, [], env=simulated())
    assert precompiled == 2.0
    assert "NVRTC is not installed: pip install" in jit


def test_without_cubins_or_a_compiler_on_the_path_the_jit_serves(tmp_path):
    broken = tmp_path / "libnvrtc.so.13"
    broken.write_text("not a library")
    env = {**simulated(), "XQA_CACHE_DIR": tmp_path, "PATH": ""}
    precompiled, jit = run_isolated(outcomes, [str(broken), nvrtc.best()], tmp_path, env=env)
    assert "this build has no precompiled kernels" in precompiled
    assert jit == 2.0


def test_a_damaged_shipped_cubin_is_never_loaded(tmp_path):
    shutil.copy(toolchain.CUBIN_DIR / "nvrtc-version", tmp_path)
    for cubin in toolchain.CUBIN_DIR.glob("*.sm_80.*"):
        (tmp_path / cubin.name).write_bytes(cubin.read_bytes()[:-1])
    precompiled, _ = run_isolated(outcomes, [], tmp_path, env=simulated())
    assert "is damaged: reinstall xqa" in precompiled


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_architecture_has_precompiled_kernels(arch):
    assert run_isolated(ramp, "precompiled", env=simulated("--arch", arch)) == 2.0


def shapes_left_to_the_jit():
    """Of those that docs/jit.md says are precompiled."""
    sixteen_bit = [(None, dim, rows) for dim in (64, 128, 256) for rows in (1, 16)] + [(None, 128, 32), (None, 128, 99)]
    eight_bit = [(torch.float8_e4m3fn, dim, rows) for dim in (64, 128) for rows in (1, 16)]
    missing = []
    for dtype, (cache_dtype, dim, rows) in product((torch.float16, torch.bfloat16), sixteen_bit + eight_bit):
        q, kv, seq_lens = ramp_inputs([5], heads=rows, dim=dim, dtype=dtype)
        kv = xqa.KVLinearBuffer(kv.k.to(cache_dtype or dtype), kv.v.to(cache_dtype or dtype), layout="HND")
        if xqa.explain(q, kv, seq_lens, impl="precompiled").impl is None:
            missing.append((dtype, cache_dtype, dim, rows))
    for dtype, rows in product((torch.float16, torch.bfloat16), (9, 32, 128)):
        q, kv, seq_lens = ramp_inputs([5], heads=rows, dim=576, dtype=dtype)
        kv = xqa.KVLinearBuffer(kv.k, kv.k[..., :512], layout="HND")
        if xqa.explain(q, kv, seq_lens, impl="precompiled").impl is None:
            missing.append((dtype, "latent", rows))
    return missing


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_manuals_shapes_are_precompiled(arch):
    assert run_isolated(shapes_left_to_the_jit, env=simulated("--arch", arch)) == []


def refuse_a_target(cubins):
    target = Target("precompiled")
    with pytest.raises(pytest.skip.Exception, match="not among the precompiled"):
        target.decode(*ramp_inputs([5], dim=24))
    _C.set_toolchain(cubins, toolchain.SOURCE_DIR, toolchain.nvrtc_candidates(), toolchain._log)
    with pytest.raises((xqa.UnsupportedError, pytest.skip.Exception), match="not among the precompiled") as caught:
        target.decode(*ramp_inputs([5]))
    return caught.typename


def test_the_tests_skip_a_kernel_that_does_not_ship_but_not_one_that_is_lost(tmp_path):
    shutil.copy(toolchain.CUBIN_DIR / "nvrtc-version", tmp_path)
    assert run_isolated(refuse_a_target, tmp_path, env=simulated()) == "UnsupportedError"


def kernels_under_tuning():
    _C.set_tuning(stages=2, tile_tokens=32, blocks_per_sm=1)
    tuned = xqa.explain(*ramp_inputs([5]), impl="jit").kernel, ramp("jit")
    _C.set_tuning()
    return tuned, xqa.explain(*ramp_inputs([5]), impl="jit").kernel


def test_tuning_overrides_the_table_until_it_is_reset():
    (tuned, value), default = run_isolated(kernels_under_tuning, env=simulated())
    assert tuned.endswith("_t2s2b1") and value == 2.0
    assert default != tuned


def python(code, *, launcher=(), **options):
    prelude = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
    command = [*launcher, sys.executable, "-c", prelude + code]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.split()


def test_import_opens_no_cuda_library_and_a_forked_child_can_launch():
    code = """
import os, torch
libraries = lambda: {line.split()[-1] for line in open("/proc/self/maps") if "libcuda" in line or "nvrtc" in line}
before = libraries()
from support import ramp
print(libraries() == before, flush=True)
if os.fork() == 0:
    print(ramp.ramp("precompiled"))
else:
    os.wait()
"""
    assert python(code, env={**os.environ, **simulated()}) == ["True", "2.0"]


def test_python_started_in_an_unbuilt_checkout_uses_the_installed_package(tmp_path):
    installed = Path(_C.__file__).parent
    shutil.copytree(installed, tmp_path / "xqa", ignore=shutil.ignore_patterns("*.so", "_cubins", "_kernels"))
    code = "import xqa.compat, support.ramp as r; print(xqa._attention.__file__, xqa.compat.__file__, r.ramp('cpu'))"
    output = python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(installed.parent)})
    assert " ".join(output) == f"{installed / '_attention.py'} {installed / 'compat' / '__init__.py'} 2.0"


@pytest.mark.skipif(not shutil.which("readelf") or platform.system() != "Linux", reason="needs readelf")
def test_the_extension_links_to_neither_torch_nor_cuda():
    section = subprocess.run(["readelf", "-d", _C.__file__], check=True, capture_output=True, text=True).stdout
    needed = [line.split("[")[1].split(".so")[0] for line in section.splitlines() if "(NEEDED)" in line]
    assert "libc" in needed
    assert not [name for name in needed if any(part in name for part in ("torch", "c10", "cuda", "nvrtc", "omp"))]
