"""The runner and the implementations meet only in DecoderXQAImpl."""

import re
from pathlib import Path

import pytest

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
