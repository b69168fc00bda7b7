"""Which blocks of a paged cache belong to which request."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from xqa._numbers import count_of, indexable

_NO_BLOCK = -1
_Name = tuple[Hashable, bytes]  # of a full block: its request's key or the block before it, and its own token ids


class OutOfBlocksError(RuntimeError):
    """The pool has too few free blocks. The call that raised this changed nothing."""


@dataclass
class _Request:
    key: Hashable = None
    length: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    freed: range = range(0)  # the columns that `free_behind` last emptied


@dataclass(eq=False)
class _Prefix:
    """A remembered block. It stands for every token up to its end, since its name holds the `_Prefix` before it."""

    block: int


class BlockManager:
    """Hands out the blocks of a paged cache. Forks share blocks, and get a copy of one before they write to it.

    `pools` are all tensors that have a row for each block, in this `layout`. See docs/blocks.md.
    """

    def __init__(self, pools: Iterable[Tensor], *, layout: str) -> None:
        if layout not in ("HND", "NHD"):
            raise ValueError(f"layout must be 'HND' or 'NHD', not {layout!r}")
        pools = list(pools)
        if not all(isinstance(pool, Tensor) and pool.dim() == 4 for pool in pools):
            raise TypeError("pools must be a list of tensors with 4 dimensions")
        by_token = [pool.transpose(1, 2) if layout == "HND" else pool for pool in pools]
        sizes = {tuple(pool.shape[:2]) for pool in by_token}
        if len(sizes) != 1 or by_token[0].shape[1] == 0:
            raise ValueError(f"pools must agree on a number of blocks and a positive block size, got {sorted(sizes)}")

        ((blocks, self.block_size),) = sizes
        self._pools = [indexable(pool) for pool in by_token]
        self._requests: dict[Hashable, _Request] = {}
        self._owners = [0] * blocks
        self._free = list(reversed(range(blocks)))
        self._prefixes: dict[_Name, _Prefix] = {}
        self._names: dict[int, _Name] = {}  # of the remembered blocks
        self._idle: OrderedDict[int, None] = OrderedDict()  # those that no request holds, least recently used first

    @property
    def free_blocks(self) -> int:
        """Those that no request holds, remembered or not."""
        return len(self._free) + len(self._idle)

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests

    def blocks_needed(self, request: Hashable, tokens: int) -> int:
        """How many of `free_blocks` `allocate(request, tokens)` would take."""
        state = self._requests.get(request) or _Request()
        return self._plan(state, state.length, state.length + count_of("tokens", tokens))[1]

    def allocate(self, request: Hashable, tokens: int) -> None:
        """Lengthens a request, new or known, by `tokens` slots that are its own to write."""
        state = self._requests.get(request) or _Request()
        length = state.length + count_of("tokens", tokens)
        self._make_writable(state, state.length, length)
        state.length = length
        self._requests[request] = state

    def fork(self, request: Hashable, child: Hashable) -> None:
        """Starts `child` with the tokens of `request`. It takes no block until one of the two writes."""
        state = self._known(request)
        self._start(child, replace(state, blocks=state.blocks[:]))

    def reuse(self, request: Hashable, token_ids: Iterable[int], *, key: Hashable = None) -> int:
        """Starts a request with the remembered blocks that its tokens begin with, and returns its length.

        The last token is always left to compute. Only requests with an equal `key` share blocks.
        """
        state, before = _Request(key), key
        for ids in self._full_blocks(_token_ids(token_ids)[:-1]):
            if (before := self._prefixes.get((before, ids))) is None:
                break
            state.blocks.append(before.block)
        state.length = len(state.blocks) * self.block_size
        self._start(request, state)
        return state.length

    def remember(self, request: Hashable, token_ids: Iterable[int]) -> None:
        """Offers for `reuse` the full blocks of a request's first tokens, which have these ids and are written."""
        state, token_ids = self._known(request), _token_ids(token_ids)
        count_of("the number of token_ids", len(token_ids), most=state.length)
        before = state.key
        for block, ids in zip(state.blocks, self._full_blocks(token_ids), strict=False):
            if (name := (before, ids)) not in self._prefixes:
                if block == _NO_BLOCK:
                    return
                self._forget(block)  # it may still follow a block that has been given up
                self._prefixes[name], self._names[block] = _Prefix(block), name
            before = self._prefixes[name]

    def truncate(self, request: Hashable, length: int) -> None:
        """Keeps the first `length` tokens of a request."""
        state = self._known(request)
        length = count_of("length", length, most=state.length)
        if length % self.block_size:
            self._require_held(state, length - 1, length)
        kept = self._blocks_for(length)
        self._release(reversed(state.blocks[kept:]))  # so that a prefix is given up from its end
        del state.blocks[kept:]
        state.length, state.freed = length, range(state.freed.start, min(state.freed.stop, kept))

    def accept(self, request: Hashable, drafts: int, path: Iterable[int]) -> None:
        """Of a request's last `drafts` tokens, keeps those numbered in `path`, moved together in that order."""
        state = self._known(request)
        first = state.length - count_of("drafts", drafts, most=state.length)
        sources = [first + count_of("each entry of path", draft, most=drafts - 1) for draft in path]
        if len(set(sources)) < len(sources):
            raise ValueError("path names a draft twice")
        self._require_held(state, first, state.length)

        moves = {target: source for target, source in enumerate(sources, first) if target != source}
        if moves:
            self._make_writable(state, min(moves), max(moves) + 1)
            self._move(state, [*moves.values()], [*moves])
        self.truncate(request, first + len(sources))

    def free_behind(self, request: Hashable, window: int, sink_tokens: int = 0) -> None:
        """Frees the blocks that no later token sees through this window. Call it after the step's attention."""
        state, first = self._known(request), self._blocks_for(count_of("sink_tokens", sink_tokens))
        end = (state.length + 1 - count_of("window", window, least=1)) // self.block_size
        for column in range(max(first, state.freed.stop) if first == state.freed.start else first, end):
            self._release([state.blocks[column]])
            state.blocks[column] = _NO_BLOCK
        state.freed = range(first, end)

    def free(self, request: Hashable) -> None:
        """Forgets a request. Its blocks return to the pool, unless another request still reads them."""
        self.truncate(request, 0)
        del self._requests[request]

    def block_table(self, requests: Iterable[Hashable]) -> Tensor:
        """The `block_table` of a `KVBlockArray` for this batch, with -1 where there is no block."""
        rows = [self._known(request).blocks for request in requests]
        width = max([1, *map(len, rows)])
        table = array("i", [_NO_BLOCK]) * (len(rows) * width)
        for start, row in zip(range(0, len(table), width), rows, strict=True):
            table[start : start + len(row)] = row
        return _sent(table, self._pools[0].device).view(len(rows), width)

    def seq_lens(self, requests: Iterable[Hashable]) -> Tensor:
        """The lengths of this batch, which include the slots that were last allocated."""
        return _sent(array("i", [self._known(request).length for request in requests]), self._pools[0].device)

    def _known(self, request: Hashable) -> _Request:
        if request not in self._requests:
            raise KeyError(f"there is no request {request!r}")
        return self._requests[request]

    def _start(self, request: Hashable, state: _Request) -> None:
        if request in self._requests:
            raise ValueError(f"request {request!r} already exists")
        self._requests[request] = state
        for block in state.blocks:
            if block != _NO_BLOCK:
                self._owners[block] += 1
                self._idle.pop(block, None)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _full_blocks(self, ids: "array[int]") -> Iterator[bytes]:
        size = self.block_size
        return (ids[end - size : end].tobytes() for end in range(size, len(ids) + 1, size))

    def _require_held(self, state: _Request, start: int, end: int) -> None:
        if start < end and _NO_BLOCK in state.blocks[start // self.block_size : self._blocks_for(end)]:
            raise ValueError(f"token {start} is needed, but free_behind has freed its block or a later one")

    def _plan(self, state: _Request, start: int, end: int) -> tuple[range, int]:
        """To write these tokens: the columns that the request has for them, and how many blocks it must take."""
        columns, held = self._blocks_for(end), len(state.blocks)
        written = range(start // self.block_size, min(columns, held) if start < end else 0)
        return written, sum(self._owners[state.blocks[column]] > 1 for column in written) + max(columns - held, 0)

    def _make_writable(self, state: _Request, start: int, end: int) -> None:
        """Gives the request blocks of its own for these tokens, or raises before anything has changed."""
        written, needed = self._plan(state, start, end)
        if needed > (free := self.free_blocks):
            raise OutOfBlocksError(f"{needed} blocks are needed, but {free} of {len(self._owners)} are free")
        for column in written:
            if self._owners[block := state.blocks[column]] > 1:
                copy = self._take()
                for pool in self._pools:
                    pool[copy] = pool[block]
                self._owners[block] -= 1
                state.blocks[column] = copy
            else:
                self._forget(block)
        state.blocks.extend([self._take() for _ in range(len(state.blocks), self._blocks_for(end))])

    def _take(self) -> int:
        block = self._free.pop() if self._free else self._idle.popitem(last=False)[0]
        self._forget(block)
        self._owners[block] = 1
        return block

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != _NO_BLOCK:
                self._owners[block] -= 1
                if not self._owners[block] and block in self._names:
                    self._idle[block] = None
                elif not self._owners[block]:
                    self._free.append(block)

    def _forget(self, block: int) -> None:
        if block in self._names:
            del self._prefixes[self._names.pop(block)]

    def _move(self, state: _Request, sources: list[int], targets: list[int]) -> None:
        tokens = sources + targets
        blocks = [state.blocks[token // self.block_size] for token in tokens]
        places = array("i", blocks + [token % self.block_size for token in tokens])
        # [block or offset, source or target, token]
        on = {device: _sent(places, device).view(2, 2, -1) for device in {pool.device for pool in self._pools}}
        contents = [pool[on[pool.device][:, 0].unbind()] for pool in self._pools]  # all first, since V may view K
        for pool, content in zip(self._pools, contents, strict=True):
            pool[on[pool.device][:, 1].unbind()] = content


def _sent(values: "array[int]", device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the stream. torch keeps a pinned source until its copy is done."""
    if not values:
        return torch.empty(0, dtype=torch.int32, device=device)
    on_host = torch.frombuffer(values, dtype=torch.int32)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


def _token_ids(ids: Iterable[int]) -> "array[int]":
    try:
        return array("q", ids.tolist() if isinstance(ids, Tensor) else list(ids))
    except (TypeError, OverflowError) as error:
        raise TypeError(f"token_ids must be one request's integers: {error}") from None
