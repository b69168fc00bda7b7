"""Changes to cache layers that Ctrl-C cannot leave half made."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from .pool import Write


class Change(NamedTuple):
    """A layer's new attributes, and the writes to its memory that go with them. Making it twice does no harm."""

    layer: Any
    attributes: dict[str, Any]
    writes: list[Write]


def all_or_nothing(plans: list[Callable[[], Change]]) -> None:
    """Plans and makes each change in turn, and after an interrupt the rest. Planning must change nothing."""
    steps: list[Any] = plans[::-1]

    def finish() -> None:
        while steps:
            if not isinstance(steps[-1], Change):
                steps[-1] = steps[-1]()
            layer, attributes, writes = steps[-1]
            for tensor, index, contents in writes:
                tensor[index] = contents
            vars(layer).update(attributes)
            steps.pop()

    try:
        finish()
    except KeyboardInterrupt:
        finish()
        raise


def after_stock(stock: type, state: dict[str, Any], method: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The attributes of a stock layer after one of its methods, which runs on a twin."""
    twin: Any = object.__new__(stock)
    vars(twin).update({name: copy.copy(x) if isinstance(x, (dict, list)) else x for name, x in state.items()})
    getattr(twin, method)(*args, **kwargs)
    return vars(twin)


def plan_stock(layer: Any, method: str, argument: Any) -> Change:
    return Change(layer, after_stock(type(layer), vars(layer), method, argument), [])
