"""The block manager, against plain lists of tokens."""

import itertools
import random
import runpy

import pytest
import torch
from support.docs import ROOT
from tiny_models import tiny

import xqa

BLOCKS, BLOCK_SIZE = 14, 4


def manager(blocks=4):
    return xqa.BlockManager([torch.zeros(blocks, 1, BLOCK_SIZE, 8)], layout="HND")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_random_histories(layout, seed):
    draw, fresh, refusals = random.Random(seed), itertools.count(1), 0
    k = torch.zeros((BLOCKS, 1, BLOCK_SIZE, 8) if layout == "HND" else (BLOCKS, BLOCK_SIZE, 1, 8))
    v = k[..., :4]  # as in a latent cache
    blocks, expected = xqa.BlockManager([k, v], layout=layout), {}

    def append(name):
        new = [next(fresh) for _ in range(draw.choice([1, 1, 3, 9]))]
        blocks.allocate(name, len(new))
        kv = xqa.KVBlockArray(k, v, blocks.block_table([name]), layout=layout)
        xqa.append_kv(kv, torch.tensor(new).float().view(1, -1, 1, 1).repeat(1, 1, 1, 8), None, blocks.seq_lens([name]))
        expected[name] = expected.get(name, []) + new

    def fork(name):
        blocks.fork(name, child := next(fresh))
        expected[child] = expected[name]

    def truncate(name):
        blocks.truncate(name, length := draw.randint(0, len(expected[name])))
        expected[name] = expected[name][:length]

    def accept(name):
        drafts = draw.randint(0, min(len(expected[name]), 7))
        first, path = len(expected[name]) - drafts, draw.sample(range(drafts), draw.randint(0, drafts))
        blocks.accept(name, drafts, path)
        expected[name] = expected[name][:first] + [expected[name][first + draft] for draft in path]

    def free(name):
        blocks.free(name)
        del expected[name]

    for _ in range(300):
        name = draw.choice([*expected, next(fresh)])
        try:
            (draw.choice([append, append, append, fork, truncate, accept, free]) if name in blocks else append)(name)
        except xqa.OutOfBlocksError:
            refusals += 1
        table, lengths = blocks.block_table(expected), blocks.seq_lens(expected).tolist()
        held = [k[row, ..., 0].flatten()[:length].tolist() for row, length in zip(table, lengths, strict=True)]
        assert held == list(expected.values())
        assert blocks.free_blocks == BLOCKS - len(table[table >= 0].unique())
    assert refusals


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


def test_the_serving_example_gives_stock_tokens_from_a_pool_that_runs_out(monkeypatch):
    serve, refused = runpy.run_path(str(ROOT / "examples/serve.py"))["serve"], []
    monkeypatch.setattr(xqa.OutOfBlocksError, "__init__", lambda *arguments: refused.append(1))
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (15, 3, 12, 30)]
    stock = tiny()
    expected = [stock.generate(torch.tensor([each]), max_new_tokens=22)[0, len(each) :].tolist() for each in prompts]
    assert dict(serve(tiny(attention="paged_xqa"), prompts, 22, 5)) == dict(enumerate(expected))
    assert refused
