"""XQACache. From the top: the cache, its layers, a layer's store, and the pools that a store keeps its tokens in."""

from . import export  # noqa: F401  (it registers the cache with torch.export)
from .cache import XQACache, prepare

__all__ = ["XQACache", "prepare"]
