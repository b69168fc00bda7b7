"""Whatever happens to the cache on disk, the answer is right."""

import os
import resource
import shutil
import signal
import stat
import subprocess
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support.isolation import Log, run_in_processes, run_isolated, simulated
from support.ramp import logged_ramp, ramp

from xqa import _C, _cli
from xqa._jit import nvrtc, toolchain


def jit_ramp(cache, body=logged_ramp, *arguments, **env):
    return run_isolated(body, *arguments, env={**simulated(), "XQA_CACHE_DIR": cache, **env})


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    cache = tmp_path_factory.mktemp("home") / "caches" / "xqa"
    assert jit_ramp(cache) == (2.0, 1, [])
    return cache


@pytest.fixture
def moved(filled, tmp_path):
    return Path(shutil.copytree(filled, tmp_path / "another place"))


def ramp_and_new_mappings_of_nvrtc():
    maps = Path("/proc/self/maps")
    before = maps.read_text().count("libnvrtc")
    return logged_ramp(), maps.read_text().count("libnvrtc") - before


def test_a_moved_cache_hits_without_opening_nvrtc(moved):
    assert jit_ramp(moved, ramp_and_new_mappings_of_nvrtc) == ((2.0, 0, []), 0)


def test_entries_are_private_to_the_user(filled):
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (filled.parent, filled, *filled.iterdir())]
    assert modes == [0o700, 0o700, 0o600]


def test_sixteen_processes_share_one_cold_cache(tmp_path):
    results = run_in_processes(16, logged_ramp, env={**simulated(), "XQA_CACHE_DIR": tmp_path})
    assert [(value, warnings) for value, _, warnings in results] == [(2.0, [])] * 16
    assert len(list(tmp_path.iterdir())) == 1
    assert jit_ramp(tmp_path) == (2.0, 0, [])


def flip_a_byte(data):
    return data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], flip_a_byte], ids=["emptied", "halved", "flipped"]
)
def test_a_damaged_entry_is_compiled_again_with_one_warning(moved, damage):
    (entry,) = moved.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    value, compilations, (warning,) = jit_ramp(moved)
    assert (value, compilations) == (2.0, 1)
    assert "damaged" in warning and entry.name in warning
    assert jit_ramp(moved) == (2.0, 0, [])


def ramp_with_room_for_4_kib(when_full):
    signal.signal(signal.SIGXFSZ, when_full)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return logged_ramp()


def test_a_process_killed_while_it_writes_leaves_no_entry(tmp_path, monkeypatch):
    with pytest.raises(BrokenProcessPool):
        jit_ramp(tmp_path, ramp_with_room_for_4_kib, signal.SIG_DFL)
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [4096]
    assert jit_ramp(tmp_path) == (2.0, 1, [])

    monkeypatch.setenv("XQA_CACHE_DIR", str(tmp_path))
    assert _cli.main(["cache", "clear"]) == 0
    assert not list(tmp_path.iterdir())


def test_on_a_full_disk_kernels_stay_in_memory(tmp_path):
    value, compilations, (warning,) = jit_ramp(tmp_path, ramp_with_room_for_4_kib, signal.SIG_IGN)
    assert (value, compilations) == (2.0, 1)
    assert "stays in memory" in warning and str(tmp_path) in warning
    assert not list(tmp_path.iterdir())


def ramp_and_one_more_kernel_twice():
    log = Log()
    compiled = [_C.jit_compile(_C.merge_spec(80)).compiled for _ in range(2)]
    return ramp("jit"), compiled, log.warnings


@pytest.mark.parametrize("home", [None, "/proc/self"], ids=["unset", "read-only even for root"])
def test_without_a_usable_home_kernels_stay_in_memory_with_one_warning(home):
    value, compiled, (warning,) = jit_ramp(None, ramp_and_one_more_kernel_twice, HOME=home, XDG_CACHE_HOME=None)
    assert (value, compiled) == (2.0, [True, False])
    assert "XQA_CACHE_DIR" in warning


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [("/own", "/xdg", "/own"), ("", "/xdg", "/xdg/xqa"), ("", "", "/me/.cache/xqa"), ("", "xdg", "/me/.cache/xqa")],
)
def test_the_cache_folder_follows_the_environment(monkeypatch, own, xdg, expected):
    for name, value in {"XQA_CACHE_DIR": own, "XDG_CACHE_HOME": xdg, "HOME": "/me"}.items():
        monkeypatch.setenv(name, value)
    assert _C.jit_cache_dir() == Path(expected)


def use_toolchain(sources=toolchain.SOURCE_DIR, library=None):
    _C.set_toolchain(toolchain.CUBIN_DIR, sources, [str(library or nvrtc.best())], print)


def compiles(spec):
    return _C.jit_compile(spec).compiled


def check_staleness(folder):
    merge = _C.merge_spec(80)
    use_toolchain()
    assert [compiles(merge), compiles(merge)] == [True, False]
    assert compiles(_C.merge_spec(86)), "another architecture"

    for name in ("common", "kernels"):
        shutil.copytree(toolchain.SOURCE_DIR / name, folder / name)
    use_toolchain(folder)
    assert not compiles(merge), "the same headers in another place"
    assert _C.precompiled_cubin(merge).image
    for header in (folder / "common" / "problem.h", folder / "kernels" / "merge.cuh"):
        header.write_text(header.read_text() + "// edited\n")
        use_toolchain(folder)
        assert compiles(merge), header
    with pytest.raises(_C.UnsupportedError, match="not among the precompiled"):
        _C.precompiled_cubin(merge)

    # Only the version is this library's own: the loader finds the rest in the real one.
    source, newer = "int nvrtcVersion(int* a, int* b) { *a = 13; *b = 99; return 0; }", folder / "libnvrtc.so.13"
    link = ["-shared", "-fPIC", "-o", newer, "-Wl,--no-as-needed", nvrtc.best(), "-Wl,-soname,libnewer.so"]
    subprocess.run(["cc", "-xc", "-", "-xnone", *link], input=source, text=True, check=True)
    use_toolchain(library=newer)
    assert compiles(merge), "another NVRTC"


def test_a_changed_header_architecture_or_nvrtc_misses(tmp_path):
    run_isolated(check_staleness, tmp_path, env={"XQA_CACHE_DIR": tmp_path / "cache"})


def compilations_with_softcap():
    log = Log()
    return ramp("jit", softcap=30.0), log.compilations


def test_a_changed_option_misses_and_is_logged(moved):
    value, (message,) = jit_ramp(moved, compilations_with_softcap)
    assert value == 2.0
    assert "compiled xqa_ampere_bf16_d64" in message and "softcap" in message and "sm_80" in message


def test_an_entry_under_another_name_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("XQA_CACHE_DIR", str(tmp_path))
    assert compiles(_C.merge_spec(80)) and compiles(_C.merge_spec(86))
    os.replace(*sorted(tmp_path.iterdir()))
    assert compiles(_C.merge_spec(86))
