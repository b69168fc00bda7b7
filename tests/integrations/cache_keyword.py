import inspect

from transformers import LlamaModel

_KEYWORD = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def using(cache):
    """The keyword argument for a cache, which transformers renamed after 5.17."""
    return {_KEYWORD: cache}
