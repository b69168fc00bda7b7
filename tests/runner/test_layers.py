"""Each folder of C++ and of Python depends only on those below it."""

import ast
import re
from pathlib import Path

import pytest

import xqa

CSRC = Path(__file__).parents[2] / "csrc"
MAY_INCLUDE = {
    "common": set(),
    "kernels": {"common"},
    "call": {"common", "xqa"},
    "runner": {"call", "common", "xqa"},
    "cpu": {"call", "common", "xqa"},
    "probes": {"cpu"},
    "cuda": {"call", "common", "kernels", "xqa"},
}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_go_one_way(folder):
    sources = [path.read_text() for path in (CSRC / folder).rglob("*") if path.is_file()]
    included = set(re.findall(r'#include "(\w+)/', "".join(sources)))
    assert sources and included <= {folder, *MAY_INCLUDE[folder]}


PACKAGE = CSRC.parent / "xqa"
PUBLIC = {*xqa.__all__, "__version__"}
FACADE = {"_attention", "_blocks", "_caches", "_formats", "_merge", "_module", "_numbers", "_options"}
MAY_IMPORT = {
    "_reference": {"_C", "_dispatch", "_numbers", "_torch"},
    "_torch": {"_dispatch"},
    "_dispatch": {"_C", "_attention", "_caches", "_reference", "_torch"},
    "_jit": {"_C", "_dispatch", "_torch", *FACADE},
    "_cli": {"_C", "_dispatch", "_jit", "_torch", "compat", *FACADE},
    "compat": {"_torch"},
    "distributed": {"_torch"},
    "integrations": {"_torch"},
}


def names_in(path):
    """Every dotted name that a file imports, or reaches from the name of a package."""
    package = ["xqa", *path.parent.relative_to(PACKAGE).parts]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    names = "\n".join(name for path in (PACKAGE / folder).rglob("*.py") for name in names_in(path))
    used = set(re.findall(r"^xqa\.(\w+)", names, re.MULTILINE))
    assert used and used - PUBLIC <= {folder, *MAY_IMPORT[folder]}


def test_one_file_knows_the_private_names_of_torch():
    users = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if any(re.match(r"torch(?!\.ops\.xqa)(\.\w+)*\._[a-zA-Z]", name) for name in names_in(path))
    }
    assert users == {"_torch/private.py"}
