"""A cache sharded over gloo ranks on loopback gives the unsharded result."""

import copy
import datetime
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ANYTHING, Problem, draw_spec, tree_mask

import xqa
import xqa.distributed

LENGTHS = torch.tensor([40, 7, 0, 23])
GROUPS = {"three ranks": [0, 1, 2], "two ranks": [1, 2], "two ranks, the first empty": [0, 2]}
BOUNDS = {"three ranks": [0, 16, 16, 40], "two ranks": [0, 8, 40], "two ranks, the first empty": [0, 0, 40]}
SINKS = torch.tensor([0.0, 1.0, -1.0, 3.0])
OPTIONS = {
    "plain": {},
    "logits": {"scale": 0.3, "softcap": 2.0, "sinks": SINKS},
    "padded": {"seq_starts": LENGTHS // 2},
    "window": {"window": 9, "sink_tokens": 10},
    "drafts": {"cu_seqlens_q": torch.tensor([0, 3, 4, 4, 4]), "draft_mask": tree_mask([-1, 0, 0]).expand(4, 3, 3)},
}


def problem():
    torch.manual_seed(0)
    return torch.randn(4, 4, 16), torch.randn(4, 40, 2, 16), torch.randn(4, 40, 2, 8)


def shard(k, v, begin, end, paged):
    k, v = k[:, begin:end], v[:, begin:end]
    if not paged or begin == end:
        return xqa.KVLinearBuffer(k, v, layout="NHD")
    table = torch.arange(4 * (end - begin) // 8).view(4, -1)
    return xqa.KVBlockArray(k.reshape(-1, 8, 2, 16), v.reshape(-1, 8, 2, 8), table, layout="NHD")


def run_rank(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=3, rank=rank)
    q, k, v = problem()
    results = {}
    for name, members in GROUPS.items():
        group = dist.new_group(members) if len(members) < 3 else None
        if rank not in members:
            continue
        begin, end = BOUNDS[name][members.index(rank) :][:2]
        kv, lengths = shard(k, v, begin, end, paged=rank == 2), (LENGTHS - begin).clamp(0, end - begin)
        for case, options in OPTIONS.items():
            if "seq_starts" in options:
                options = {"seq_starts": (options["seq_starts"] - begin).clamp(min=0)}
            if case in ("window", "drafts"):
                options = options | {
                    "tokens_before": LENGTHS.clamp(max=begin),
                    "tokens_after": (LENGTHS - end).clamp(min=0),
                }
            with mock.patch.object(xqa.distributed, "dist", wraps=dist) as spy:
                result = xqa.distributed.decode_attention(q, kv, lengths, group=group, return_lse=True, **options)
            results[name, case] = result, [call[0] for call in spy.method_calls if not call[0].startswith("get_")]

    kv, out = xqa.KVLinearBuffer(k, v, layout="NHD"), torch.zeros(4, 1, 4, 8)
    try:
        xqa.distributed.decode_attention(q[:, None], kv, LENGTHS + (rank == 1), out=out)
        results["one wrong shard"] = out
    except ValueError as error:
        results["one wrong shard"] = str(error)
    try:
        xqa.distributed.decode_attention(q, kv, LENGTHS, out=v.view(-1)[:128].view(4, 4, 8))
    except ValueError as error:
        results["out in the cache"] = str(error), torch.equal(v, problem()[2])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"):
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=3)
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("group", GROUPS)
def test_every_rank_gets_the_unsharded_result_from_one_collective(results, group, case):
    q, k, v = problem()
    expected = xqa.decode_attention(q, shard(k, v, 0, 40, False), LENGTHS, return_lse=True, **OPTIONS[case])
    for rank in GROUPS[group]:
        actual, collectives = results[rank][group, case]
        torch.testing.assert_close(actual, expected)
        assert collectives == ["all_gather"]


def sharded(monkeypatch, calls):
    """Makes each rank's call in turn. The last one's collective then has every rank's state."""
    states = []

    def all_gather(outputs, state, group):
        states.append(state)
        for output, known in zip(outputs, states, strict=False):
            output.copy_(known)

    fake = mock.Mock(all_gather=all_gather, get_rank=lambda _: len(states), get_world_size=lambda _: len(calls))
    monkeypatch.setattr(xqa.distributed, "dist", fake)
    return [xqa.distributed.decode_attention(**call, return_lse=True) for call in calls][-1]


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_any_options_and_formats_cut_anywhere(first_seed, monkeypatch):
    """Shards end inside windows, sink tokens, drafts and padding. Each is a range of one cache's tokens."""
    refused = {"alibi": False, "append": False, "rope": None, "chunk": None, "listed": None}
    refused |= {"lookahead": None, "shared_prefix": 0}
    for seed in range(first_seed, first_seed + 50):
        problem = Problem(draw_spec(seed, **ANYTHING | refused, cache="paged", block_size=1, dtype=torch.float32))
        kv, lengths, rng = problem.kv, problem.seq_lens, random.Random(seed)
        starts, longest = problem.options.get("seq_starts", 0 * lengths), int(lengths.max())
        cuts = sorted(max(rng.choice([rng.randint(0, longest), 2, longest - rng.randint(0, 4)]), 0) for _ in range(2))
        calls = []
        for begin, end in itertools.pairwise([0, *cuts, max(longest, 2)]):
            part = copy.copy(kv)
            part.block_table = kv.block_table[:, begin:end]
            local = {"seq_lens": (lengths - begin).clamp(0, end - begin), "seq_starts": (starts - begin).clamp(min=0)}
            local["tokens_before"] = (lengths.clamp(max=begin) - starts).clamp(min=0)
            local["tokens_after"] = (lengths - end).clamp(min=0)
            if "mask" in problem.options:
                local["mask"] = problem.options["mask"][..., begin:end]
            calls.append({"q": problem.q, "kv": part, **problem.options, **local})
        problem.check_result(*sharded(monkeypatch, calls))


def test_indices_may_be_unsigned(monkeypatch):
    q, k, v = problem()
    kv, indices = shard(k, v, 0, 40, False), {"seq_lens": LENGTHS, "seq_starts": LENGTHS // 2}
    indices["cu_seqlens_q"] = torch.tensor([0, 3, 4, 4, 4])
    expected = xqa.decode_attention(q, kv, window=9, return_lse=True, **indices)
    unsigned = {name: x.to(torch.uint32) for name, x in (indices | {"tokens_after": 0 * LENGTHS}).items()}
    torch.testing.assert_close(sharded(monkeypatch, [{"q": q, "kv": kv, "window": 9, **unsigned}]), expected)


def test_lists_name_each_shards_own_tokens(monkeypatch):
    q, k, v = problem()
    listed = torch.tensor([[39, 3, 16, 15, -1]]).expand(4, -1)
    calls = [
        {
            "q": q,
            "kv": shard(k, v, begin, end, False),
            "seq_lens": (LENGTHS - begin).clamp(0, end - begin),
            "token_indices": listed - begin,
        }
        for begin, end in [(0, 16), (16, 40)]
    ]
    expected = xqa.decode_attention(q, shard(k, v, 0, 40, False), LENGTHS, token_indices=listed, return_lse=True)
    torch.testing.assert_close(sharded(monkeypatch, calls), expected)


@pytest.mark.parametrize(
    "change, text",
    [
        ({"tokens_after": -LENGTHS}, "tokens_after must not be negative"),
        ({"tokens_after": LENGTHS[:1]}, "tokens_after must have the shape"),
        ({"seq_lens": LENGTHS + 1}, r"seq_lens\[0\] is 41"),
        ({"seq_starts": -LENGTHS}, r"seq_starts\[0\] is -40"),
        ({"window": 0}, "window"),
    ],
)
def test_a_wrong_place_is_refused(change, text, monkeypatch):
    q, k, v = problem()
    call = {"q": q, "kv": shard(k, v, 0, 40, False), "seq_lens": LENGTHS, "window": 4, "tokens_after": 0 * LENGTHS}
    with pytest.raises(ValueError, match=text):
        sharded(monkeypatch, [call | change])


def test_a_wrong_shard_raises_on_its_rank_and_gives_the_others_nan(results):
    first, second, third = (result["one wrong shard"] for result in results)
    assert "seq_lens" in second
    assert first.isnan().all()
    assert third.isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 4},
        {"sink_tokens": 2, "window": 4, "tokens_after": LENGTHS},
        {"chunk": 4},
        {"shared_prefix": 4},
        {"token_indices": LENGTHS[:, None], "window": 4, "tokens_after": LENGTHS},
        {"alibi_slopes": SINKS},
        {"rope": xqa.Rope(torch.ones(40, 8), torch.ones(40, 8))},
        {"draft_mask": torch.ones(4, 1, 1, dtype=torch.bool)},
        {"cu_seqlens_q": torch.arange(5)},
        {"k": torch.ones(4, 2, 16), "v": torch.ones(4, 2, 8)},
        {"q": torch.ones(4, 2, 4, 16)},
        {"out": torch.empty(4, 4, 16)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_sharding_would_get_wrong_is_refused(options):
    q, k, v = problem()
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        xqa.distributed.decode_attention(**{"q": q, "kv": shard(k, v, 0, 40, False), "seq_lens": LENGTHS} | options)


def test_out_may_not_overlap_the_cache(results):
    for result in results:
        message, cache_is_untouched = result["out in the cache"]
        assert message.startswith("out ") and cache_is_untouched


def test_a_cyclic_shard_is_refused():
    q, k, v = problem()
    with pytest.raises(ValueError, match="cyclic_from"):
        xqa.distributed.decode_attention(q, xqa.KVLinearBuffer(k, v, layout="NHD", cyclic_from=0), LENGTHS)
