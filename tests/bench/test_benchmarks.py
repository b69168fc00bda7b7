"""`xqa bench`, on tiny shapes. Nothing here depends on a time."""

import argparse
import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import xqa
from xqa import _C, _cli
from xqa._cli.bench import add_arguments, aims, command, contenders, floor, inputs, measure, report
from xqa._cli.bench.formats import CACHES, Format
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.peers.flashinfer import FLASHINFER_XQA
from xqa._cli.bench.workloads import GROUPS, WORKLOADS, Workload

CPU, BF16 = torch.device("cpu"), torch.bfloat16
RAGGED = Workload("ragged", 8, 2, 64, (150, 20, 20))
HEADLINE = contenders.xqa_contender(CACHES["hnd"], BF16)


@pytest.fixture(autouse=True)
def small_hardware_cache(monkeypatch):
    monkeypatch.setattr(inputs, "DISTINCT_VECTORS", 256)
    monkeypatch.setattr(measure, "MOST_COPIES", 2)
    for module in (floor, measure):
        monkeypatch.setattr(module, "cold_bytes", lambda device: 1 << 17)


def bench(folder, *arguments):
    common = ["--device", "cpu", "--rounds", "1", "--no-optional-peers", "--out", str(folder)]
    return _cli.main(["bench", *map(str, arguments), *common])


def results_of(folder, *arguments):
    assert bench(folder, *arguments) == 0
    return json.loads((folder / "cpu.json").read_text())["results"]


def shrunk(work):
    q_len = min(work.q_len, 20) if isinstance(work.q_len, int) else (1, 16)
    options = {
        name: min(value, 18)
        for name in ("padding", "chunk", "listed", "shared_prefix")
        if (value := getattr(work, name))
    }
    return replace(work, lengths=(48, 20), q_len=q_len, **options)


def test_the_whole_grid_gives_tables_json_and_a_plot(tmp_path, monkeypatch, capsys):
    for name, group in GROUPS.items():
        monkeypatch.setitem(GROUPS, name, [shrunk(work) for work in group])
    for name, work in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, shrunk(work))
    results = results_of(tmp_path)
    assert [result["workload"]["name"] for result in results] == list(WORKLOADS)
    for result, work in zip(results, WORKLOADS.values(), strict=True):
        ours = [row for row in result["rows"] if row["library"] == "xqa"]
        variants = ["paged HND", *(f"paged HND, {name}" for name in work.controls()), "paged NHD", "linear"]
        variants += ["paged FP8", "paged INT8", *["paged 656-byte tokens"] * work.latent]
        assert [row["variant"] for row in ours] == variants and not result["skipped"]
        assert (len(result["rows"]) > len(ours)) == (work.name not in ("listed", "sparse", "chunk"))
        assert all(0 < row["error"] < 0.01 and row["seconds"] > 0 for row in ours)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("paged HND x SDPA", "ten times the length", "a tiny call"))
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--heads 16 --batch 2 --length 9 70 --q-len 2", Workload("custom", 16, 8, 128, [9, 9, 70, 70], 2)),
        ("--length 9 --dim 96 --value-dim 128", Workload("custom", 32, 8, 96, [9], value_dim=128)),
        ("--length 9 --value-dim 64 --latent", Workload("custom", 32, 8, 128, [9], value_dim=64, latent=True)),
        ("--length 9 --q-len 3 --append --dtype fp32", Workload("custom", 32, 8, 128, [9], 3, appends=True)),
        ("--length 40 --q-len 3 --window 9", Workload("custom", 32, 8, 128, [40], 3, window=9)),
    ],
)
def test_a_shape_from_flags(flags, expected, tmp_path):
    (result,) = results_of(tmp_path, *flags.split(), "--cache", "nhd", "fp8")
    assert Workload(**result["workload"]) == expected
    assert [row["variant"] for row in result["rows"][:2]] == ["paged NHD", "paged FP8"]
    assert not result["skipped"]


@pytest.mark.parametrize(
    "flags",
    ["", "--append --q-len 5", "--latent --dim 576 --value-dim 512 --kv-heads 1 --listed 16", "--chunk 19 --q-len 4"],
)
def test_every_format_gives_the_answer_for_what_it_stores(flags, tmp_path, capsys):
    (result,) = results_of(tmp_path, "--length", 40, "--cache", "all", *flags.split())
    variants = {cache.variant for name, cache in CACHES.items() if name != "deepseek" or "latent" in flags}
    assert variants <= {row["variant"] for row in result["rows"]}
    assert " x paged INT8\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name, cache in CACHES.items() if cache.format])
def test_a_format_stores_the_values_nearly_in_the_bytes_that_are_counted(name):
    format, vectors = CACHES[name].format, torch.arange(-64, 64).expand(3, -1).contiguous() / 32
    stored = format.store(vectors)
    assert (stored.real - vectors).norm() < 0.15 * vectors.norm()
    assert 3 * format.vector_bytes(128) == sum(each.nbytes for each in (stored.data, stored.scales) if each is not None)


def test_copies_of_a_listed_call_never_read_the_same_memory():
    given, read = Inputs(replace(RAGGED, listed=6), CPU), []
    for number in range(7):
        (_, kv, _), options = contenders.decode_arguments(given.numbered_copy(number), CACHES["hnd"])
        read += [(kv.k.data_ptr(), token) for token in options["token_indices"][1, 0].tolist()]
    assert len(set(read)) == 7 * 6 and len({cache for cache, _ in read}) == 3


def test_a_prefix_is_shared_blocks_whether_or_not_the_call_says_so():
    work = replace(RAGGED, shared_prefix=18)
    for each, said in [(work, 18), (*work.controls().values(), None)]:
        (_, kv, _), options = contenders.decode_arguments(Inputs(each, CPU), CACHES["hnd"])
        assert options.get("shared_prefix") == said
        assert [len(set(column)) for column in kv.block_table.T[:2].tolist()] == [1, 3]


def test_a_model_gives_a_workload_for_each_kind_of_layer(tmp_path):
    latent = {"kv_lora_rank": 128, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 4, **latent}))
    assert [Workload(**result["workload"]) for result in results_of(tmp_path, tmp_path, "--length", 30)] == [
        Workload("layer-1", 4, 1, 160, [30], value_dim=128, latent=True),
        Workload("layer-2", 4, 4, 96, [30], value_dim=64),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--heads 7",
        "--q-len 5000",
        "--sweep",
        "--kernel-type ampere",
        "--latent --value-dim 256",
        "--dim 64 a-model",
        "--listed 5000",
        "--shared-prefix 4096",
    ],
)
def test_flags_that_cannot_take_effect_are_refused(flags, tmp_path, capsys):
    assert bench(tmp_path, *flags.split()) == 1
    assert flags.split()[0] in capsys.readouterr().err


def test_it_runs_under_its_other_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--length", "0"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks"), run_name="__main__")
    assert "xqa bench: error: argument --length: must be at least 1" in capsys.readouterr().err


def test_other_commands_import_only_its_flags():
    code = "import sys, xqa._cli; print(*sorted(name for name in sys.modules if name.startswith('xqa._cli.bench.')))"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert loaded.split() == ["xqa._cli.bench.formats", "xqa._cli.bench.workloads"]


def test_figures_are_kept_when_a_later_workload_fails(tmp_path, monkeypatch):
    def fail_on_the_second(inputs, *arguments):
        if inputs.workload.name == "custom":
            raise RuntimeError("an illegal address")
        return measure.measure(inputs, *arguments)

    monkeypatch.setattr(command, "measure", fail_on_the_second)
    assert bench(tmp_path, "--workload", "shard", "--length", 9, "--cache", "hnd") == 1
    assert [each["workload"]["name"] for each in json.loads((tmp_path / "cpu.json").read_text())["results"]] == [
        "shard"
    ]


def test_a_wrong_answer_is_never_timed():
    def one_token_short(inputs):
        (q, kv, seq_lens), _ = contenders.decode_arguments(inputs, CACHES["hnd"])
        return contenders.Prepared(lambda: xqa.decode_attention(q, kv, seq_lens - 1))

    given, probes = Inputs(RAGGED, CPU), floor.make_probes(CPU, BF16)
    wrong = contenders.Contender("peer", "short", Format(BF16), one_token_short)
    result = measure.measure(given, [wrong], probes, rounds=1)
    assert not result.rows
    assert "off by" in result.skipped["peer, short"]
    with pytest.raises(measure.WrongAnswer):
        measure.measure(given, [replace(wrong, library="xqa")], probes, rounds=1)


@pytest.mark.parametrize("name", ["append", "append-prefill"])
def test_an_append_that_writes_nothing_is_never_timed(name, monkeypatch):
    monkeypatch.setattr(xqa, "append_kv", lambda *arguments, **options: None)
    with pytest.raises(measure.WrongAnswer):
        measure.enter(HEADLINE, Inputs(shrunk(WORKLOADS[name]), CPU))


@pytest.mark.parametrize(
    ("name", "mebibytes", "operations"),
    [
        ("llama-8b", 256, 4 * 32 * 128 * 16 * 4096),
        ("padded", 32, 4 * 32 * 128 * 8 * 1024),
        ("prefill", 8, 4 * 32 * 128 * 2048 * 2049 // 2),
        ("mla-128", 36, 2 * 128 * (576 + 512) * 8 * 4096),
        ("append-prefill", 16, 0),
        ("listed", 8, 4 * 32 * 128 * 2048),
        ("chunk", 128, 4 * 32 * 128 * 8 * 4096),
        ("prefix", 64, 4 * 32 * 128 * 32 * 8448),
    ],
)
def test_the_floor_counts_only_what_must_be_done(name, mebibytes, operations):
    work = WORKLOADS[name]
    assert (measure.bytes_moved(work, Format(BF16), Format(BF16)), work.operations) == (mebibytes << 20, operations)


@pytest.mark.parametrize(
    ("isa", "products"),
    [("portable", 12 * 4), ("avx2", 12 * 8), ("avx512", 16 * 16), ("avx512_bf16", 16 * 32), ("amx", 4 * 16 * 16 * 32)],
)
def test_the_floor_is_that_of_the_chosen_instruction_set(isa, products, monkeypatch):
    monkeypatch.setenv("XQA_CPU_ISA", isa)
    try:
        counted = _C.probe_multiply(10, True, 3)
    except ValueError as error:
        assert "supports only" in str(error)
        pytest.skip(str(error))
    assert counted == 10 * 3 * products
    assert floor.cpu_probes(BF16, 5 * floor.BLOCK_BYTES)[floor.SHUFFLED_BANDWIDTH].call() == 5 * floor.BLOCK_BYTES / 4


def test_ratios_and_aims_from_known_times(monkeypatch):
    size = measure.bytes_moved(RAGGED, Format(BF16), Format(BF16))
    probes = floor.torch_probes(CPU, torch.float32, size, side=16)
    probes[floor.PEAK_RATE] = replace(probes[floor.PEAK_RATE], work=10 * RAGGED.operations)
    fp8 = contenders.xqa_contender(CACHES["fp8"], BF16)
    entrants = [HEADLINE, fp8, *(replace(each, library=FLASHINFER_XQA) for each in (HEADLINE, fp8))]
    entrants += [replace(HEADLINE, variant=f"paged HND {kernel_type}") for kernel_type in ("ampere", "hopper")]
    monkeypatch.setattr(measure, "interleave", lambda timers, rounds: [[time] for time in (1, 1, 2, 1, 4, 3, 2, 1.6)])
    result = measure.measure(Inputs(RAGGED, CPU), entrants, probes, rounds=1)
    assert [(row.floor_share, row.over_best_peer) for row in result.rows[:2]] == [(0.5, 2), (0.5, 3)]

    assert [" ".join(line.split()) for line in aims.verdicts([result])] == [
        "MISSED share of measured bandwidth on large calls: 0.50 at worst (ragged), against 0.9",
        "reached speed over the best of FlashInfer XQA: 2.00 at worst (ragged, paged HND), against 1",
        "reached speed over FlashInfer's XQA on ragged: 2.00 at worst (ragged), against 1.5",
        "the Hopper type x the Ampere type: 1.25 (1.25 ragged)",
    ]
    alone = replace(result, workload=replace(RAGGED, name="short"), rows=[replace(result.rows[1], variant="paged HND")])
    alone.rows[0].over_best_peer, alone.rows[0].seconds = None, 6e-6
    assert [line.split()[0] for line in aims.verdicts([alone])] == ["not", "not", "not", "reached"]
    assert "paged HND x FlashInfer XQA: 2.00 (2.00 ragged), on 1 workloads" in report.summary([result, alone])


def test_kernel_types_and_tunings_give_the_same_answer(impl, device):
    if impl != "jit":
        pytest.skip("only the JIT takes a tuning")
    hopper = os.environ.get("PTXSIM_ARCH") == "sm_90" or (
        device != "cpu" and torch.cuda.get_device_capability()[0] == 9
    )
    given, compiled = Inputs(RAGGED, torch.device(device)), contenders.xqa_contender(CACHES["hnd"], BF16, impl)
    kernel_type, kernels = "hopper" if hopper else "ampere", set()
    for tuning in (contenders.TUNINGS[0], contenders.TUNINGS[-1]):
        contender = contenders.with_kernel(compiled, kernel_type, **tuning)
        with contender.setting():
            prepared = contender.prepare(given)
            assert given.error_of(prepared.call(), given.wide) < measure.TOLERANCE
        kernels.add(prepared.kernel)
    assert len(kernels) > 1 and all(kernel_type in kernel for kernel in kernels)


@pytest.mark.parametrize(
    ("capability", "flags", "count", "last"),
    [
        ((8, 0), "", 6, "paged 656-byte tokens"),
        ((9, 0), "", 10, "paged FP8 hopper"),
        ((9, 0), "--kernel-type hopper", 2, "paged FP8 hopper"),
        ((9, 0), "--sweep", 96, "paged HND hopper shortest_run=64"),
        ((12, 0), "--sweep --cache fp8", 48, "paged FP8 auto shortest_run=64"),
    ],
)
def test_a_gpu_gets_rows_for_the_kernel_types_that_it_has(capability, flags, count, last, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    chosen = command.choose_contenders(parser.parse_args([*flags.split(), "--no-peers"]), torch.device("cuda"), BF16)
    assert (len({each.name for each in chosen}), chosen[-1].variant) == (count, last)
