"""Runs the examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_examples(page, **names):
    """Runs a page's `python` blocks in order, in one namespace, and returns it. A block fenced as `py` is not run."""
    path = ROOT / page
    text = path.read_text(encoding="utf-8")
    examples = list(_EXAMPLE.finditer(text))
    assert examples, f"{page} has no example"
    namespace = {"__name__": "__main__", **names}
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback shows the page's own line
        exec(compile(lines_before + example[1], str(path), "exec"), namespace)
    return namespace
