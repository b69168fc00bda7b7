"""What was switched, and where each call then went."""

import logging
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch

from ._rules import Verdict

_log = logging.getLogger("xqa")


class Report(dict[str, Verdict]):
    """Each attention layer's verdict, by its name in the model, and counts of the switched layers' calls.

    `served` counts those that xqa ran, and `passed_on` the others by cause. A compiled call counts when it is traced.
    """

    def __init__(self, *args: Any, **kwargs: Verdict) -> None:
        super().__init__(*args, **kwargs)
        self.served = 0
        self.passed_on: Counter[str] = Counter()
        self._warned: set[str] = set()

    def __str__(self) -> str:
        names = defaultdict(list)
        for name, verdict in self.items():
            names[verdict].append(name)
        lines = [f"xqa serves {sum(map(bool, self.values()))} of {len(self)} attention layers"]
        for verdict, (first, *others) in names.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  {'switched' if verdict else 'left'} {first}{more}: {verdict.reason}")
        if self.served or self.passed_on:
            lines.append(f"xqa has served {self.served} of {self.served + self.passed_on.total()} calls")
            lines += [f"  passed on {count}: {cause}" for cause, count in self.passed_on.most_common()]
        return "\n".join(lines)


@torch.compiler.assume_constant_result  # so that Dynamo runs it, where tracing it would recompile for each count
def note(report: Report, cause: str | None, expected: bool = True) -> None:
    """Counts a call: served, or passed on for `cause`."""
    if cause is None:
        report.served += 1
        return
    report.passed_on[cause] += 1
    _log.debug("a call was left to stock attention: %s", cause)
    if not expected and cause not in report._warned:
        report._warned.add(cause)
        warnings.warn(f"xqa is leaving calls to transformers' own attention: {cause}", stacklevel=2)
