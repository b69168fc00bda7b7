"""Drives CMake. Everything else about the package is in pyproject.toml."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NVRTC = runpy.run_path(str(ROOT / "xqa" / "_jit" / "nvrtc.py"))


def find_tool(name: str) -> str | None:
    """An environment need not be activated, so look beside its Python too."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


class CMakeBuild(build_ext):
    def run(self) -> None:
        cmake, ninja = find_tool("cmake"), find_tool("ninja")
        if cmake is None:
            raise SystemExit("xqa needs CMake to build: pip install cmake ninja")

        package = Path(self.get_ext_fullpath("xqa._C")).resolve().parent
        build = Path(self.build_temp).resolve()
        # An isolated build's tools are in a new place each time, which a kept CMake cache would not follow.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        settings = [
            *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DXQA_PACKAGE_DIR={package}",
            f"-DXQA_NVRTC={NVRTC['best']()}",
        ]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        subprocess.run([cmake, "-S", ROOT, "-B", build, *settings], check=True)
        subprocess.run([cmake, "--build", build, "--parallel", jobs, "--target", "_C", "xqa_cubins"], check=True)

        if not self.inplace:
            shutil.rmtree(package / "_kernels", ignore_errors=True)
            for folder in ("common", "kernels"):
                shutil.copytree(ROOT / "csrc" / folder, package / "_kernels" / folder)


setup(ext_modules=[Extension("xqa._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
