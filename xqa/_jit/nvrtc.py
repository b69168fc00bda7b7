"""Where NVRTC may be. The build runs this file too, so it imports nothing from the package."""

import os
import sys
from pathlib import Path

_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


def installed_libraries(major: int) -> list[str]:
    """The copies in NVIDIA's wheels, then those in a conda environment or a CUDA toolkit."""
    folders = [Path(entry, _WHEEL_FOLDERS[major]) for entry in sys.path]
    folders.append(Path(sys.prefix, "lib"))
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders += [Path(toolkit, "lib64") for toolkit in toolkits if toolkit]
    libraries = (os.path.abspath(folder / f"libnvrtc.so.{major}") for folder in folders)
    return list(dict.fromkeys(filter(os.path.isfile, libraries)))


def candidates(torch_cuda: str | None = None) -> list[str]:
    """Paths and library names, best first. The CUDA version that torch was built for is sure to suit the driver."""
    majors = (12, 13) if torch_cuda and torch_cuda.startswith("12.") else (13, 12)
    return [library for major in majors for library in (*installed_libraries(major), f"libnvrtc.so.{major}")]


def best() -> str:
    """The one that a build uses."""
    return next((library for library in candidates() if os.path.isabs(library)), "libnvrtc.so.13")


if __name__ == "__main__":
    print(best())
