"""Python started in a checkout finds the source folder first. If that is not built, use the installed modules."""

import os
import sys
from importlib.machinery import PathFinder

import xqa

_folders = [*xqa.__path__, *(os.path.join(entry, "xqa") for entry in sys.path)]
_built = next((folder for folder in _folders if PathFinder.find_spec("xqa._C", [folder])), None)
if _built is None:
    raise ImportError("xqa's extension is not built: run `pip install .` in the checkout")
xqa.__path__ = [_built]
