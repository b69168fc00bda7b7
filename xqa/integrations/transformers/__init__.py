"""Decode a transformers model through xqa: `enable(model)`, then `model.generate(...)` as before."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("xqa.integrations.transformers needs: pip install 'transformers>=5.17'") from error

from ._cache import XQACache
from ._report import Report
from ._rules import LayerRule, Step, Verdict, can_replace_layer, register_rule
from ._switch import disable, enable, report_of

__all__ = [
    "LayerRule",
    "Report",
    "Step",
    "Verdict",
    "XQACache",
    "can_replace_layer",
    "disable",
    "enable",
    "register_rule",
    "report_of",
]
