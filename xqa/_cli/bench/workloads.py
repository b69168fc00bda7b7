"""The shapes and caches to time."""

from dataclasses import MISSING, dataclass, fields, replace
from itertools import groupby
from typing import Literal

import xqa

MOST_DRAFTS = 64
# Three arrangements of a cache in the queries' type, and then each narrow format, paged HND.
CACHES = ["hnd", "nhd", "linear", *(name for name, format in xqa.KVFormat.NAMED.items() if format.is_narrow)]
DEFAULT_CACHES = ["hnd", "nhd", "linear", "fp8", "fp8-scaled", "int8", "deepseek"]


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    dim: int
    lengths: tuple[int, ...]
    q_len: int | tuple[int, ...] = 1  # of all requests, or of each
    value_dim: int | None = None
    latent: bool = False  # the values are the keys' leading channels
    padding: int = 0  # empty requests after the others, as a graph has them
    appends: bool = False  # storing the new tokens is timed, and not attention
    window: int | None = None
    chunk: int | None = None
    listed: int | None = None  # each request's queries read only so many of its tokens, chosen at random
    shared_prefix: int = 0  # so many first tokens are the same, and in a paged cache the same blocks
    declares_prefix: bool = True
    mask: Literal["bool", "bias"] | None = None  # hides an eighth of the tokens from all heads, or biases each head
    shown: int | None = None  # a bool mask shows only a run of so many tokens
    scores: Literal["index", "attention"] | None = None  # are timed, and not attention
    hot: bool = False  # one call is repeated, so that its cache stays in the processor's and the host's time counts

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def q_lens(self) -> tuple[int, ...]:
        return (self.q_len,) * self.batch if isinstance(self.q_len, int) else self.q_len

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.dim

    @property
    def rows(self) -> int:
        """That meet each key."""
        return self.heads // self.kv_heads * max(self.q_lens)

    @property
    def chosen(self) -> int | None:
        return self.listed or self.shown

    @property
    def features(self) -> set[str]:
        """What a peer must offer to take part."""
        present = {
            "drafts": max(self.q_lens) > 1,
            "prefill": max(self.q_lens) > MOST_DRAFTS,
            "prefix": self.shared_prefix,
            "mixed": not isinstance(self.q_len, int),
            "latent": self.latent,
            "value_dim": self.out_dim != self.dim and not self.latent,
            "window": self.window,
            "chunk": self.chunk,
            "listed": self.listed,
            "mask": self.mask or self.shown,
        }
        other_call = "append" if self.appends else self.scores
        return {other_call} if other_call else {feature for feature, has in present.items() if has}

    def first_seen(self, position: int) -> int:
        return max(
            position + 1 - self.window if self.window else 0, position - position % self.chunk if self.chunk else 0
        )

    def token_bytes(self, format: xqa.KVFormat) -> int:
        try:
            keys = format.vector_bytes(self.dim)
            values = 0 if format.rotary_dtype else format.vector_bytes(self.out_dim)
        except ValueError as error:
            raise xqa.UnsupportedError(error) from None
        return self.kv_heads * (keys if self.latent or self.scores else keys + values)

    def bytes_read(self, format: xqa.KVFormat) -> int:
        """Of the cache, by attention that reads each token once."""
        requests = zip(self.lengths, self.q_lens, strict=True)
        tokens = sum(self.chosen or length - self.first_seen(length - q_len) for length, q_len in requests)
        return (tokens - self.shared_prefix * (self.batch - 1)) * self.token_bytes(format)

    def bytes_appended(self, format: xqa.KVFormat, given: xqa.KVFormat) -> int:
        return sum(self.q_lens) * (self.token_bytes(given) + self.token_bytes(format))

    @property
    def operations(self) -> int:
        if self.appends:
            return 0
        requests = zip(self.lengths, self.q_lens, strict=True)
        positions = (position for length, q_len in requests for position in range(length - q_len, length))
        pairs = sum(self.chosen or position + 1 - self.first_seen(position) for position in positions)
        return 2 * self.heads * (self.dim + (0 if self.scores else self.out_dim)) * pairs

    def controls(self) -> dict[str, "Workload"]:
        """The calls that show what an option costs or saves, which are timed in the same rounds."""
        if self.chosen:
            dense = replace(self, lengths=(self.chosen,) * self.batch, listed=None, shown=None)
            return {f"a dense call of {self.chosen}": dense}
        if self.chunk:
            return {f"a window of {self.chunk}": replace(self, chunk=None, window=self.chunk)}
        if self.mask or self.scores == "attention":
            return {"plain attention": replace(self, mask=None, scores=None)}
        return {"no shared_prefix": replace(self, declares_prefix=False)} if self.shared_prefix else {}

    def times_batch(self, factor: int) -> "Workload":
        def repeated(values: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(value for value in values for _ in range(factor))

        return replace(
            self,
            name=f"{self.name} x{factor}",
            lengths=repeated(self.lengths),
            q_len=self.q_len if isinstance(self.q_len, int) else repeated(self.q_len),
            padding=self.padding * factor,
        )

    def alike_requests(self) -> list[slice]:
        """The batch, cut wherever the length or the count of queries changes."""
        q_lens = self.q_lens
        runs = [list(run) for _, run in groupby(range(self.batch), lambda row: (self.lengths[row], q_lens[row]))]
        return [slice(run[0], run[-1] + 1) for run in runs]

    def __str__(self) -> str:
        def requests(run: slice) -> str:
            new = f" ({self.q_lens[run.start]} new)" if self.q_lens[run.start] > 1 or self.appends else ""
            return f"{run.stop - run.start} x {self.lengths[run.start]} tokens{new}"

        shape = f"{self.heads}/{self.kv_heads} heads x {self.dim}, {' + '.join(map(requests, self.alike_requests()))}"
        options = [each for each in fields(self) if each.default is not MISSING and each.name != "q_len"]
        given = [f"{each.name}={value}" for each in options if (value := getattr(self, each.name)) != each.default]
        return ", ".join([f"{self.name}: {shape}", *given])


GROUPS = {
    "dense": [
        Workload("llama-8b", 32, 8, 128, (4096,) * 16),
        Workload("long", 32, 8, 128, (32768,)),
        Workload("llama-70b", 64, 8, 128, (4096,) * 8),
        Workload("qwen-7b", 28, 4, 128, (4096,) * 16),
        Workload("mha", 32, 32, 128, (2048,) * 4),
        Workload("mqa", 16, 1, 128, (32768,) * 8),
        Workload("gpt-oss", 64, 8, 64, (4096,) * 16),
        Workload("drafts", 32, 8, 128, (4096,) * 8, q_len=4),
        Workload("ragged", 32, 8, 128, (65536,) + (1024,) * 31),
        Workload("short", 32, 8, 128, (1024,)),
    ],
    "serving": [
        Workload("shard", 8, 1, 128, (4096,)),
        Workload("mixed", 32, 8, 128, (2048,) * 32, q_len=(1,) * 31 + (16,)),
        Workload("padded", 32, 8, 128, (1024,) * 8, padding=248),
        Workload("prefill", 32, 8, 128, (2048,), q_len=2048),
        Workload("append", 32, 8, 128, (16,) * 64, appends=True),
        Workload("append-prefill", 32, 8, 128, (2048,), q_len=2048, appends=True),
    ],
    "latent": [Workload(f"mla-{heads}", heads, 1, 576, (4096,) * 8, value_dim=512, latent=True) for heads in (16, 128)],
    "options": [
        Workload("listed", 32, 8, 128, (32768,), listed=2048),
        Workload("sparse", 128, 1, 576, (32768,) * 8, value_dim=512, latent=True, listed=2048),
        Workload("prefix", 32, 8, 128, (8192 + 256,) * 32, shared_prefix=8192),
        Workload("chunk", 32, 8, 128, (12288,) * 8, chunk=4096),
    ],
    "masks": [
        Workload("mask", 32, 8, 128, (4096,) * 16, mask="bool"),
        Workload("bias", 32, 8, 128, (4096,) * 16, mask="bias"),
        Workload("static", 32, 8, 128, (32768,), shown=2048),
    ],
    "scoring": [
        Workload("indexer", 64, 1, 128, (131072,) * 4, latent=True, scores="index"),
        Workload("scores", 32, 8, 128, (4096,) * 16, scores="attention"),
    ],
    "small": [
        Workload("tiny", 8, 2, 64, (16,), hot=True),
        Workload("tiny-latent", 8, 1, 64, (16,), latent=True, hot=True),
        Workload("hot-128", 12, 12, 64, (128,), hot=True),
        Workload("hot-1k", 12, 12, 64, (1024,), hot=True),
        Workload("one-token", 12, 12, 64, (1,) * 512, hot=True),
    ],
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
