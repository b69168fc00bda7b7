"""Decode attention over linear and paged KV caches, on CUDA GPUs and CPUs."""

from xqa import _checkout  # noqa: F401  (first: in an unbuilt checkout it switches to the installed package)

# isort: split

from xqa._attention import append_kv, attention_scores, decode_attention, index_scores
from xqa._blocks import BlockManager, OutOfBlocksError
from xqa._budget import KeySummaries, choose_tokens, summarize_keys
from xqa._C import MAX_TOKENS, UnsupportedError
from xqa._caches import KVBlockArray, KVLinearBuffer, Rope
from xqa._dispatch.explain import Explanation, explain
from xqa._formats import Encoded, KVFormat
from xqa._jit import toolchain
from xqa._jit.warmup import warmup
from xqa._merge import merge_states
from xqa._module import DecodeAttention

__version__ = "0.1.0"

__all__ = [
    "MAX_TOKENS",
    "BlockManager",
    "DecodeAttention",
    "Encoded",
    "Explanation",
    "KVBlockArray",
    "KVFormat",
    "KVLinearBuffer",
    "KeySummaries",
    "OutOfBlocksError",
    "Rope",
    "UnsupportedError",
    "append_kv",
    "attention_scores",
    "choose_tokens",
    "decode_attention",
    "explain",
    "index_scores",
    "merge_states",
    "summarize_keys",
    "warmup",
]

toolchain.configure()
