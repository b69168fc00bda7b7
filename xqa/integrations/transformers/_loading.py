"""`attn_implementation="xqa"`: the model is built with its default attention, and then enabled.

The name cannot stay in the config. Models build their masks by it, those with attention of their own would misread
them, and `generate_batch` refuses a name that it does not know. So two methods of `PreTrainedModel` are wrapped; they
do nothing new for any other name.
"""

import warnings
from functools import wraps
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ._attention import NAME
from ._switch import enable

_stock_choice, _stock_post_init = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init


@wraps(_stock_choice)
def _choose(model: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
    if requested_attention != NAME:
        return _stock_choice(model, requested_attention, is_init_check)
    default = _stock_choice(model, None, is_init_check)
    _forget_the_name(model.config)
    model.config._attn_implementation_internal = default
    if next(model.children(), None) is None:
        model._xqa_requested = True
    else:  # set_attn_implementation
        _enable_or_warn(model)
    return default


@wraps(_stock_post_init)
def _post_init(model: Any) -> None:
    _stock_post_init(model)
    if "_xqa_requested" in vars(model):  # a subclass may add layers and come here again
        _enable_or_warn(model)


def _forget_the_name(config: PreTrainedConfig) -> None:
    """The parts of a composite model choose their own defaults, and are enabled with the whole."""
    if config._attn_implementation == NAME:
        config._attn_implementation_internal = None
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            _forget_the_name(getattr(config, key))


def _enable_or_warn(model: PreTrainedModel) -> None:
    report = enable(model)
    if not any(report.values()):
        warnings.warn(f"attn_implementation={NAME!r} has no effect: {report}", stacklevel=2)


PreTrainedModel.get_correct_attn_implementation = _choose
PreTrainedModel.post_init = _post_init
