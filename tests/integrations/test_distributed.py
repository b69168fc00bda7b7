"""A cache sharded over gloo ranks on loopback gives the unsharded result."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist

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


def test_a_wrong_shard_raises_on_its_rank_and_gives_the_others_nan(results):
    first, second, third = (result["one wrong shard"] for result in results)
    assert "seq_lens" in second
    assert first.isnan().all()
    assert third.isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 4},
        {"sink_tokens": 2},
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
