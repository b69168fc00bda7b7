"""Python started in a checkout finds the source folder first. If that is not built, use the installed package."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _is_built(package: Path) -> bool:
    return PathFinder.find_spec("xqa._C", [str(package)]) is not None


def _switch_to_installed_package() -> None:
    for entry in sys.path:
        spec = PathFinder.find_spec("xqa", [entry])
        if spec and spec.loader and _is_built(Path(entry, "xqa")):
            sys.modules["xqa"] = package = module_from_spec(spec)
            spec.loader.exec_module(package)
            return
    raise ImportError("xqa's extension is not built: run `pip install .` in the checkout")


if not _is_built(Path(__file__).parent):
    _switch_to_installed_package()
