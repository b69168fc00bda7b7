"""The benchmark's plumbing, on tiny shapes. Nothing here depends on a time."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import xqa
from xqa import _cli
from xqa._bench import contenders, floor, measure, peers, report, targets
from xqa._bench.workloads import WORKLOADS, Inputs, Workload
from xqa.compat import flash_attn, flashinfer

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SINGLE = Workload("ragged", 8, 2, 64, (150, 20, 20))
DRAFTS = Workload("drafts", 8, 2, 64, (40, 40), q_len=3)


@pytest.fixture(autouse=True)
def small_hardware_cache(monkeypatch):
    for module in (floor, measure):
        monkeypatch.setattr(module, "cold_bytes", lambda device: 1 << 17)


def error_of(contender, inputs):
    with contender.setting():
        prepared = contender.prepare(inputs)
        return inputs.error_of(prepared.result(prepared.call()))


def run_command(folder, *arguments):
    assert not _cli.main(
        ["bench", "--device", "cpu", "--rounds", "1", "--no-optional-peers", "--out", str(folder), *arguments]
    )
    return json.loads((folder / "cpu.json").read_text())


def test_the_whole_grid_gives_tables_json_and_a_plot(tmp_path, monkeypatch, capsys):
    for name, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, replace(workload, lengths=(48, 20)))
    record = run_command(tmp_path)
    assert [result["workload"]["name"] for result in record["results"]] == list(WORKLOADS)
    for result in record["results"]:
        assert [row["variant"] for row in result["rows"]] == [*contenders.CACHES, "folded"]
        assert all(0 < row["error"] < 0.01 and row["seconds"] > 0 for row in result["rows"])
    assert set(record["scaling"]) == {"thread_speedup", "ten_times_the_length", "tiny_call_seconds"}
    assert "speed over folded SDPA" in capsys.readouterr().out
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


def test_a_shape_from_flags_and_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    (result,) = run_command(tmp_path, "--heads", "16", "--batch", "2", "--length", "9", "70", "--q-len", "2")["results"]
    assert Workload(**result["workload"]) == Workload("custom", 16, 8, 128, [9, 9, 70, 70], 2)
    assert set(result["rates"]) == {floor.BANDWIDTH, floor.PEAK_RATE}


@pytest.mark.parametrize("arguments", [["--heads", "7"], ["--length", "0"], ["--sweep"], ["--workload", "none"]])
def test_wrong_flags_are_refused(arguments, tmp_path, capsys):
    with pytest.raises((SystemExit, AssertionError)):
        run_command(tmp_path, *arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_wrong_answer_is_never_timed():
    inputs = Inputs(SINGLE, CPU)

    def one_token_short(inputs):
        call = contenders.prepare_xqa(inputs, cache="HND", storage=BF16).call
        return contenders.Prepared(lambda: xqa.decode_attention(*call.args[:2], inputs.seq_lens - 1))

    probes = floor.torch_probes(CPU, torch.float32, 1 << 16)
    wrong = contenders.Contender("peer", "short", BF16, one_token_short)
    result = measure.measure(inputs, [wrong], probes, rounds=1)
    assert not result.rows
    assert "off by" in result.skipped["peer, short"]
    with pytest.raises(measure.WrongAnswer):
        measure.measure(inputs, [replace(wrong, library="xqa")], probes, rounds=1)


def test_ratios_and_targets_from_known_times(monkeypatch):
    size = SINGLE.kv_bytes(BF16)
    probes = {floor.BANDWIDTH: floor.Probe(int, size), floor.PEAK_RATE: floor.Probe(int, 10 * SINGLE.operations)}
    ours, _, _, fp8, _ = contenders.xqa_contenders(BF16)
    peer = replace(ours, library=peers.FLASHINFER_XQA)
    monkeypatch.setattr(measure, "interleave", lambda timers, rounds: [[1.0], [1.0], [2.0], [1.0], [4.0], [3.0]])
    entrants = [ours, fp8, peer, replace(fp8, library=peer.library)]
    result = measure.measure(Inputs(SINGLE, CPU), entrants, probes, rounds=1)

    assert [(row.floor_share, row.over_best_peer) for row in result.rows[:2]] == [(0.5, 2), (0.5, 3)]
    held = list(targets.gpu_targets([result]))
    assert [(target.value, target.reached) for target in held] == [(0.5, False), (2, True), (2, True)]
    assert report.verdicts(held).count("MISSED") == 1


class PlannedDecode:
    """Stands in for FlashInfer's wrapper, reading its index arrays as its documentation says."""

    def __init__(self, workspace, kv_layout, use_tensor_cores):
        self.layout = kv_layout

    def plan(self, indptr, indices, last_page_len, heads, kv_heads, dim, page_size, **options):
        self.table = torch.nn.utils.rnn.pad_sequence(indices.split(indptr.diff().tolist()), batch_first=True)
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len

    def run(self, q, cache, **scales):
        kv = xqa.KVBlockArray(*cache, self.table, layout=self.layout, **scales)
        return xqa.decode_attention(q.unflatten(0, (len(self.table), -1)), kv, self.lengths)


@pytest.mark.parametrize("workload", [SINGLE, DRAFTS], ids=["single", "drafts"])
def test_gpu_peers_get_arguments_that_mean_the_workload(workload, monkeypatch):
    """With xqa's drop-in calls in the libraries' places."""
    decode = SimpleNamespace(
        xqa_batch_decode_with_kv_cache=flashinfer.xqa_batch_decode_with_kv_cache,
        BatchDecodeWithPagedKVCacheWrapper=PlannedDecode,
    )
    monkeypatch.setattr(peers, "optional_module", {"flashinfer.decode": decode, "flash_attn": flash_attn}.get)
    monkeypatch.setattr(peers, "flashinfer_workspace", lambda device, user: torch.zeros(8, dtype=torch.uint8))
    entrants = [peer for peer in peers.gpu_peers(BF16) if peer.library != "SDPA cuDNN"]
    result = measure.measure(Inputs(workload, CPU), entrants, floor.torch_probes(CPU, torch.float32, 1 << 16), rounds=1)
    assert list(result.skipped) == ["FlashAttention 2, linear"] * (workload is SINGLE)
    assert len(result.rows) + len(result.skipped) == 12
    assert all(row.error < measure.TOLERANCE for row in result.rows)


def test_kernel_types_and_tunings_give_the_same_answer(impl, device):
    if impl != "jit":
        pytest.skip("only the JIT takes a tuning")
    hopper = os.environ.get("PTXSIM_ARCH") == "sm_90" or (
        device != "cpu" and torch.cuda.get_device_capability()[0] == 9
    )
    kernels, inputs = contenders.GPU_KERNELS[: 1 + hopper], Inputs(SINGLE, torch.device(device))
    sweep = contenders.sweep_contenders(BF16, kernels)
    for contender in [*contenders.kernel_contenders(BF16, kernels, impl)[::2], sweep[0], sweep[-5]]:
        assert error_of(contender, inputs) < measure.TOLERANCE
