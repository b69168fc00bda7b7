"""The block manager, against plain lists of tokens."""

import copy
import itertools
import random
import runpy
from collections import Counter
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
import torch
from support.docs import ROOT
from tiny_models import SIZES, tiny

import xqa

BLOCK_SIZE = 4


def manager(blocks=4):
    return xqa.BlockManager([torch.zeros(blocks, 1, BLOCK_SIZE, 8)], layout="HND")


class History:
    """Drives a manager beside a plain model: each request's key and tokens, and what has been offered for reuse.

    As in a real model, what a slot holds depends on the key and on every token up to it.
    """

    def __init__(self, layout, seed, pool_blocks):
        self.draw, self.layout, self.names, self.pool_blocks = (
            random.Random(seed),
            layout,
            itertools.count(),
            pool_blocks,
        )
        self.k = torch.zeros((pool_blocks, 1, BLOCK_SIZE, 8) if layout == "HND" else (pool_blocks, BLOCK_SIZE, 1, 8))
        self.v = self.k[..., :4]  # as in a latent cache
        self.blocks = xqa.BlockManager([self.k, self.v], layout=layout)
        self.requests, self.offered, self.states, self.events = {}, set(), {}, Counter()

    def state_of(self, key, ids):
        return self.states.setdefault((key, *ids), len(self.states) + 1)

    def some_ids(self, count):
        return self.draw.choices([0, 1], [9, 1], k=count)

    def reuse(self, name):
        key, ids = self.draw.choice([None, "tenant"]), self.some_ids(self.draw.randint(0, 14))
        length = self.blocks.reuse(name, ids, key=key)
        assert length % BLOCK_SIZE == 0 and (
            length == 0 or (length < len(ids) and (key, *ids[:length]) in self.offered)
        )
        held = [self.state_of(key, ids[: end + 1]) for end in range(length)]
        self.requests[name] = SimpleNamespace(key=key, ids=ids[:length], held=held, freed=set())
        self.events["reused"] += length > 0

    def append(self, name):
        request = self.requests.get(name) or SimpleNamespace(key=None, ids=[], held=[], freed=set())
        ids = request.ids + self.some_ids(count := self.draw.choice([1, 1, 3, 9]))
        needed, free = self.blocks.blocks_needed(name, count), self.blocks.free_blocks
        with pytest.raises(xqa.OutOfBlocksError) if needed > free else nullcontext():
            self.blocks.allocate(name, count)
            assert self.blocks.free_blocks == free - needed
            new = [self.state_of(request.key, ids[: end + 1]) for end in range(len(request.ids), len(ids))]
            kv = xqa.KVBlockArray(self.k, self.v, self.blocks.block_table([name]), layout=self.layout)
            keys = torch.tensor(new).float().view(1, -1, 1, 1).repeat(1, 1, 1, 8)
            xqa.append_kv(kv, keys, None, self.blocks.seq_lens([name]))
            request.ids, request.held, self.requests[name] = ids, request.held + new, request
        self.events["full"] += needed > free

    def remember(self, name):
        request = self.requests[name]
        self.blocks.remember(name, request.ids)
        self.offered |= {(request.key, *request.ids[:end]) for end in range(len(request.ids) + 1)}

    def fork(self, name):
        self.blocks.fork(name, child := next(self.names))
        self.requests[child] = copy.deepcopy(self.requests[name])

    def shorten(self, request, length):
        request.ids, request.held = request.ids[:length], request.held[:length]
        request.freed = {column for column in request.freed if column * BLOCK_SIZE < length}

    def truncate(self, name):
        request = self.requests[name]
        length = self.draw.randint(0, len(request.ids))
        is_lost = length % BLOCK_SIZE and length // BLOCK_SIZE in request.freed
        with pytest.raises(ValueError, match="free_behind") if is_lost else nullcontext():
            self.blocks.truncate(name, length)
            self.shorten(request, length)

    def accept(self, name):
        request = self.requests[name]
        drafts = self.draw.randint(0, min(len(request.ids), 7))
        first, path = len(request.ids) - drafts, self.draw.sample(range(drafts), self.draw.randint(0, drafts))
        is_lost = any(token // BLOCK_SIZE in request.freed for token in range(first, first + drafts))
        with pytest.raises(ValueError, match="free_behind") if is_lost else suppress(xqa.OutOfBlocksError):
            self.blocks.accept(name, drafts, path)
            kept = [request.held[first + draft] for draft in path]
            self.shorten(request, first)
            for state in kept:  # a new id, which stands for this draft at this place
                request.ids.append(2 + next(self.names))
                request.held.append(self.states.setdefault((request.key, *request.ids), state))

    def free_behind(self, name):
        request, window, sinks = self.requests[name], self.draw.randint(1, 9), self.draw.choice([0, 0, 1, 5])
        self.blocks.free_behind(name, window, sinks)
        length = len(request.ids)
        seen = {token // BLOCK_SIZE for token in [*range(sinks), *range(length + 1 - window, length + 1)]}
        request.freed |= set(range(length // BLOCK_SIZE)) - seen
        self.events["freed"] += bool(request.freed)

    def free(self, name):
        self.blocks.free(name)
        del self.requests[name]

    def step(self):
        name = self.draw.choice([*self.requests, next(self.names)])
        known = [self.append] * 3 + [self.remember, self.free] * 2 + [self.fork, self.truncate, self.accept]
        self.draw.choice([*known, self.free_behind] if name in self.blocks else [self.append, self.reuse, self.reuse])(
            name
        )

        table, lengths = self.blocks.block_table(self.requests), self.blocks.seq_lens(self.requests).tolist()
        assert lengths == [len(request.ids) for request in self.requests.values()]
        assert self.blocks.free_blocks == self.pool_blocks - len(table[table >= 0].unique())
        for row, request in zip(table, self.requests.values(), strict=True):
            columns, stored = row.tolist(), self.k[row, ..., 0].flatten().tolist()
            for token, state in enumerate(request.held):
                column = token // BLOCK_SIZE
                assert columns[column] == -1 if column in request.freed else stored[token] == state


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("layout", "pool_blocks"), [("HND", 9), ("NHD", 14)])
def test_random_histories(layout, pool_blocks, seed):
    history = History(layout, seed, pool_blocks)
    for _ in range(1000):
        history.step()
    assert all(history.events[event] for event in ("reused", "full", "freed"))


def run_and_leave(blocks, ids, key=None):
    """How many tokens were reused."""
    reused = blocks.reuse("passing", ids, key=key)
    blocks.allocate("passing", len(ids) - reused)
    blocks.remember("passing", ids)
    blocks.free("passing")
    return reused


def test_only_full_blocks_of_the_same_beginning_and_key_are_reused():
    blocks, ids = manager(32), list(range(14))
    assert [run_and_leave(blocks, each) for each in (ids, torch.tensor(ids), ids[:12], [*ids[:7], 99, 8])] == [
        0,
        12,
        8,
        4,
    ]
    assert run_and_leave(blocks, [99, *ids[1:]]) == run_and_leave(blocks, ids[4:]) == 0
    assert run_and_leave(blocks, [-1] * 5) == run_and_leave(blocks, [-2] * 5) == 0  # whose Python hashes are equal
    assert [run_and_leave(blocks, ids, key) for key in ("a", "b", "a")] == [0, 0, 12]
    assert blocks.free_blocks == 32


def test_the_least_recently_used_blocks_go_first_and_only_when_the_pool_needs_them():
    blocks, first, second = manager(5), [1] * 9, [2] * 9
    assert [run_and_leave(blocks, ids) for ids in (first, second, second, first)] == [0, 0, 8, 8]
    with pytest.raises(xqa.OutOfBlocksError):
        blocks.allocate("too long", 21)
    blocks.allocate("other", 8)  # takes the block that is not remembered, and the end of the older prefix
    assert [blocks.reuse(name, ids) for name, ids in enumerate([first, second])] == [8, 4]


def test_a_window_needs_only_its_own_blocks():
    k = torch.zeros(4, 1, BLOCK_SIZE, 8)
    blocks, q = xqa.BlockManager([k], layout="HND"), torch.zeros(1, 1, 8)
    for position in range(200):
        blocks.allocate("a", 1)
        kv, new = xqa.KVBlockArray(k, k, blocks.block_table("a"), layout="HND"), torch.full((1, 1, 8), float(position))
        out = xqa.decode_attention(q, kv, blocks.seq_lens("a"), k=new, window=7, sink_tokens=1)
        blocks.free_behind("a", 7, sink_tokens=1)
    assert out[0, 0, 0] == pytest.approx(sum(range(193, 200)) / 8)


def test_tables_reach_a_gpu_from_pinned_memory_without_waiting(monkeypatch):
    blocks, steps = manager(), []
    blocks.allocate("a", 6)
    monkeypatch.setattr(torch.Tensor, "device", torch.device("cuda"), raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: steps.append("pin") or tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, **options: steps.append(options) or tensor)
    blocks.accept("a", 2, [1])
    assert (blocks.block_table("a").tolist(), blocks.seq_lens("a").tolist()) == ([[0, 1]], [5])
    assert steps == ["pin", {"non_blocking": True}] * 3


def test_a_fork_shares_every_block_until_it_writes():
    blocks = manager()
    blocks.allocate("a", 6)
    blocks.fork("a", "b")
    assert blocks.free_blocks == 2
    blocks.allocate("b", 1)
    assert blocks.block_table("ab").tolist() == [[0, 1], [0, 2]]


def test_a_full_pool_changes_nothing():
    blocks = manager(3)
    blocks.allocate("a", 6)
    blocks.fork("a", "b")
    for request in ("b", "new"):
        with pytest.raises(xqa.OutOfBlocksError, match="2 blocks are needed, but 1 of 3 are free"):
            blocks.allocate(request, 5)
    assert "new" not in blocks
    assert (blocks.block_table("ab").tolist(), blocks.seq_lens("ab").tolist()) == ([[0, 1]] * 2, [6, 6])


@pytest.mark.parametrize(
    ("method", "arguments", "error", "text"),
    [
        ("allocate", ("a", -1), ValueError, "tokens"),
        ("allocate", ("a", 1.5), TypeError, "tokens"),
        ("fork", ("a", "a"), ValueError, "already exists"),
        ("truncate", ("a", 7), ValueError, "length must be from 0 to 6"),
        ("accept", ("a", 7, [0]), ValueError, "drafts"),
        ("accept", ("a", 3, [0, 3]), ValueError, "path"),
        ("accept", ("a", 3, [1, 1]), ValueError, "twice"),
        ("accept", ("a", 2, [True, False]), TypeError, "path must be an integer, not bool"),
        ("accept", ("a", 2, torch.tensor([True, False])), TypeError, "path must be an integer, not torch.bool"),
        ("truncate", ("a", True), TypeError, "length"),
        ("blocks_needed", ("a", -1), ValueError, "tokens"),
        ("free_behind", ("a", 0), ValueError, "window must be 1 or more"),
        ("reuse", ("a", [1]), ValueError, "already exists"),
        ("reuse", ("b", torch.ones(1, 9, dtype=torch.int64)), TypeError, "token_ids"),
        ("remember", ("a", [0.5]), TypeError, "token_ids"),
        ("remember", ("a", [1] * 8), ValueError, "token_ids must be from 0 to 6"),
        ("free", ("b",), KeyError, "no request 'b'"),
    ],
)
def test_wrong_arguments_are_named(method, arguments, error, text):
    blocks = manager()
    blocks.allocate("a", 6)
    with pytest.raises(error, match=text):
        getattr(blocks, method)(*arguments)
    assert (blocks.seq_lens("a").tolist(), blocks.free_blocks) == ([6], 2)


@pytest.mark.parametrize("shapes", [[], [(2, 1, 4, 8), (3, 1, 4, 8)], [(2, 1, 0, 8)], [(2, 4, 8)]])
def test_pools_must_agree(shapes):
    with pytest.raises((TypeError, ValueError), match="pools"):
        xqa.BlockManager(map(torch.zeros, shapes), layout="HND")


@pytest.mark.parametrize(
    ("architecture", "new_tokens"), [("llama", 22), ("qwen2", 22), ("gemma2", 22), ("gpt_oss", 22), ("mistral", 52)]
)
def test_the_serving_example_gives_stock_tokens_from_a_pool_that_runs_out(architecture, new_tokens, monkeypatch):
    """Mistral's window spares it that, although its longest request is longer than the pool."""
    serve, refused, reused = runpy.run_path(str(ROOT / "examples/serve.py"))["serve"], [], {}
    monkeypatch.setitem(serve.__wrapped__.__globals__, "PROMPT_CHUNK", 24)
    monkeypatch.setattr(xqa.OutOfBlocksError, "__init__", lambda *arguments: refused.append(1))
    if architecture == "qwen2":  # whose config has none
        monkeypatch.delitem(SIZES, "head_dim")
    stock = tiny(architecture)
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (30, 3, 12, 15)]
    prompts.insert(1, prompts[0][:20])
    answers = [stock.generate(torch.tensor([each]), max_new_tokens=new_tokens)[0, len(each) :] for each in prompts]
    served = dict(serve(tiny(architecture, "paged_xqa"), prompts, new_tokens, 5, reused))
    assert served == {request: answer.tolist() for request, answer in enumerate(answers)}
    assert reused == {0: 0, 1: 16, 2: 0, 3: 0, 4: 0}
    assert bool(refused) == (architecture != "mistral")
