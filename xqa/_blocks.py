"""Which blocks of a paged cache belong to which request."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


class OutOfBlocksError(RuntimeError):
    """The pool has too few free blocks. The call that raised this changed nothing."""


@dataclass
class _Request:
    length: int = 0
    blocks: list[int] = field(default_factory=list)


class BlockManager:
    """Hands out the blocks of a paged cache. Forks share blocks, and get a copy of one before they write to it.

    A request is named by any hashable value. The bookkeeping is on the host, and never waits for a GPU.

    Args:
        pools: Every tensor that has a row for each block: all layers' keys, values and token scales.
        layout: Theirs, "HND" or "NHD", as in `KVBlockArray`.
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
        # torch cannot index all of its narrow types.
        self._pools = [pool.view(torch.uint8) if pool.itemsize == 1 else pool for pool in by_token]
        self._requests: dict[Hashable, _Request] = {}
        self._owners = [0] * blocks
        self._free = list(reversed(range(blocks)))

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def __contains__(self, request: Hashable) -> bool:
        return request in self._requests

    def allocate(self, request: Hashable, tokens: int) -> None:
        """Lengthens a request, new or known, by `tokens` slots that are its own to write."""
        state = self._requests.get(request) or _Request()
        length = state.length + _count("tokens", tokens)
        self._make_writable(state, state.length, length)
        state.length = length
        self._requests[request] = state

    def fork(self, request: Hashable, child: Hashable) -> None:
        """Starts `child` with the tokens of `request`. It takes no block until one of the two writes."""
        state = self._known(request)
        if child in self._requests:
            raise ValueError(f"request {child!r} already exists")
        self._requests[child] = _Request(state.length, state.blocks.copy())
        for block in state.blocks:
            self._owners[block] += 1

    def truncate(self, request: Hashable, length: int) -> None:
        """Keeps the first `length` tokens of a request."""
        state = self._known(request)
        state.length = _count("length", length, most=state.length)
        kept = self._blocks_for(state.length)
        for block in reversed(state.blocks[kept:]):
            self._owners[block] -= 1
            if not self._owners[block]:
                self._free.append(block)
        del state.blocks[kept:]

    def accept(self, request: Hashable, drafts: int, path: Iterable[int]) -> None:
        """Of a request's last `drafts` tokens, keeps those numbered in `path`, moved together in that order."""
        state = self._known(request)
        first = state.length - _count("drafts", drafts, most=state.length)
        sources = [first + _count("each entry of path", draft, most=drafts - 1) for draft in path]
        if len(set(sources)) < len(sources):
            raise ValueError("path names a draft twice")

        moves = {target: source for target, source in enumerate(sources, first) if target != source}
        if moves:
            self._make_writable(state, min(moves), max(moves) + 1)
            self._copy(self._places(state, moves.values()), self._places(state, moves))
        self.truncate(request, first + len(sources))

    def free(self, request: Hashable) -> None:
        """Forgets a request. Its blocks return to the pool, unless a fork still reads them."""
        self.truncate(request, 0)
        del self._requests[request]

    def block_table(self, requests: Iterable[Hashable]) -> Tensor:
        """The `block_table` of a `KVBlockArray` for this batch, padded with -1."""
        rows = [self._known(request).blocks for request in requests]
        width = max([1, *map(len, rows)])
        return self._integers([row + [-1] * (width - len(row)) for row in rows]).view(len(rows), width)

    def seq_lens(self, requests: Iterable[Hashable]) -> Tensor:
        """The lengths of this batch, which include the slots that were last allocated."""
        return self._integers([self._known(request).length for request in requests])

    def _known(self, request: Hashable) -> _Request:
        if request not in self._requests:
            raise KeyError(f"there is no request {request!r}")
        return self._requests[request]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _integers(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._pools[0].device)

    def _places(self, state: _Request, tokens: Iterable[int]) -> tuple[list[int], ...]:
        places = [divmod(token, self.block_size) for token in tokens]
        return [state.blocks[column] for column, _ in places], [offset for _, offset in places]

    def _make_writable(self, state: _Request, start: int, end: int) -> None:
        """Gives the request blocks of its own for these tokens, or raises before anything has changed."""
        if start == end:
            return
        columns, held = self._blocks_for(end), len(state.blocks)
        written = range(start // self.block_size, min(columns, held))
        shared = [column for column in written if self._owners[state.blocks[column]] > 1]
        needed = len(shared) + max(columns - held, 0)
        if needed > len(self._free):
            raise OutOfBlocksError(f"{needed} blocks are needed, but {len(self._free)} of {len(self._owners)} are free")

        for column in shared:
            self._copy((state.blocks[column],), (self._free[-1],))
            self._owners[state.blocks[column]] -= 1
            state.blocks[column] = self._take()
        state.blocks += [self._take() for _ in range(held, columns)]

    def _take(self) -> int:
        block = self._free.pop()
        self._owners[block] = 1
        return block

    def _copy(self, source: tuple[int | list[int], ...], target: tuple[int | list[int], ...]) -> None:
        contents = [pool[source] for pool in self._pools]  # all before any write, since V may be a view of K
        for pool, content in zip(self._pools, contents, strict=True):
            pool[target] = content


def _count(name: str, value: int, most: int | None = None) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if count < 0 or (most is not None and count > most):
        raise ValueError(f"{name} must be {'0 or more' if most is None else f'from 0 to {most}'}, got {count}")
    return count
