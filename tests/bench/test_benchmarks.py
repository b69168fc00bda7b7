"""`xqa bench`, on tiny shapes. Nothing here depends on a time."""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.docs import ROOT

import xqa
from xqa import _C, _cli
from xqa._cli.bench import add_arguments, aims, command, contenders, floor, inputs, measure, peers, report
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.peers.flashinfer import FLASHINFER_XQA
from xqa._cli.bench.workloads import CACHES, GROUPS, WORKLOADS, Workload

CPU, BF16, WIDE = torch.device("cpu"), torch.bfloat16, xqa.KVFormat.of("bf16")
RAGGED = Workload("ragged", 8, 2, 64, (150, 20, 20))
FIGURES = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/figures.py")))
HEADLINE = contenders.xqa_contender("hnd", BF16)


@pytest.fixture(autouse=True)
def small_hardware_cache(monkeypatch):
    monkeypatch.setattr(inputs, "DISTINCT_VECTORS", 256)
    monkeypatch.setattr(measure, "MOST_COPIES", 2)
    monkeypatch.setattr(measure, "HOT_CALLS", 2)
    monkeypatch.setattr(floor, "cpu_probes", partial(floor.cpu_probes, steps=1000))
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
        for name in ("padding", "chunk", "listed", "shown", "shared_prefix")
        if (value := getattr(work, name))
    }
    return replace(
        work, lengths=(48, 48 if work.mask or work.shown or work.scores or work.hot else 20), q_len=q_len, **options
    )


@pytest.fixture
def small_grid(monkeypatch):
    for name, group in GROUPS.items():
        monkeypatch.setitem(GROUPS, name, [shrunk(work) for work in group])
    for name, work in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, shrunk(work))


def test_the_whole_grid_gives_tables_json_and_a_plot(small_grid, tmp_path, capsys):
    results = results_of(tmp_path)
    assert [result["workload"]["name"] for result in results] == list(WORKLOADS)
    for result, work in zip(results, WORKLOADS.values(), strict=True):
        assert result["dtype"] == ("torch.float32" if work.hot else "torch.bfloat16")
        ours = [row for row in result["rows"] if row["library"] == "xqa"]
        variants = ["hnd", *(f"hnd, {name}" for name in work.controls()), "nhd", "linear", "fp8", "fp8-scaled", "int8"]
        variants += ["deepseek"] * (work.dim == 576)
        assert [row["variant"] for row in ours] == variants and not result["skipped"]
        assert (len(result["rows"]) > len(ours)) == (
            work.name not in ("listed", "sparse", "chunk", "indexer", "scores")
        )
        assert all(0 < row["error"] < 0.01 and row["seconds"] > 0 for row in ours)
    assert "hnd x SDPA" in capsys.readouterr().out
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--heads 16 --batch 2 --length 9 70 --q-len 2", Workload("custom", 16, 8, 128, [9, 9, 70, 70], 2)),
        ("--length 9 --head-dim 96 --value-dim 128", Workload("custom", 32, 8, 96, [9], value_dim=128)),
        ("--length 9 --value-dim 64 --latent", Workload("custom", 32, 8, 128, [9], value_dim=64, latent=True)),
        ("--length 9 --q-len 3 --append --dtype fp32", Workload("custom", 32, 8, 128, [9], 3, appends=True)),
        ("--length 40 --q-len 3 --window 9", Workload("custom", 32, 8, 128, [40], 3, window=9)),
    ],
)
def test_a_shape_from_flags(flags, expected, tmp_path):
    (result,) = results_of(tmp_path, *flags.split(), "--cache", "nhd", "fp8")
    assert Workload(**result["workload"]) == expected
    assert [row["variant"] for row in result["rows"][:2]] == ["nhd", "fp8"]
    assert not result["skipped"]


@pytest.mark.parametrize(
    "flags",
    ["", "--append --q-len 5", "--latent --dim 576 --value-dim 512 --kv-heads 1 --listed 16", "--chunk 19 --q-len 4"],
)
def test_every_format_gives_the_answer_for_what_it_stores(flags, tmp_path):
    (result,) = results_of(tmp_path, "--length", 40, "--cache", "all", *flags.split())
    variants = {name for name in CACHES if name != "deepseek" or "latent" in flags}
    assert variants <= {row["variant"] for row in result["rows"]}


@pytest.mark.parametrize("name", CACHES[3:])
def test_a_cache_holds_the_bytes_that_are_counted(name):
    work, format = Workload("", 4, 1, 576, (32,), value_dim=512, latent=name == "deepseek"), xqa.KVFormat.of(name)
    kv = Inputs(work, CPU).paged(format, "HND", 16)
    held = [kv.k, kv.v, kv.k_token_scales, kv.v_token_scales]
    assert work.bytes_read(format) == sum(each.nbytes for each in held if each is not None)


def test_copies_of_a_listed_call_never_read_the_same_memory():
    given, read = Inputs(replace(RAGGED, listed=6), CPU), []
    for number in range(7):
        (_, kv, _), options = contenders.decode_arguments(given.numbered_copy(number), "hnd")
        read += [(kv.k.data_ptr(), token) for token in options["token_indices"][1, 0].tolist()]
    assert len(set(read)) == 7 * 6 and len({cache for cache, _ in read}) == 3


def test_a_prefix_is_shared_blocks_whether_or_not_the_call_says_so():
    work = replace(RAGGED, shared_prefix=18)
    for each, said in [(work, 18), (*work.controls().values(), None)]:
        (_, kv, _), options = contenders.decode_arguments(Inputs(each, CPU), "hnd")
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
        "--head-dim 64 a-model",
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
        runpy.run_path(str(ROOT / "benchmarks"), run_name="__main__")
    assert "xqa bench: error: argument --length: must be at least 1" in capsys.readouterr().err


def test_other_commands_import_only_its_flags():
    code = "import sys, xqa._cli; print(*sorted(name for name in sys.modules if name.startswith('xqa._cli.bench.')))"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert loaded.split() == ["xqa._cli.bench.workloads"]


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
        (q, kv, seq_lens), _ = contenders.decode_arguments(inputs, "hnd")
        return contenders.Prepared(lambda: xqa.decode_attention(q, kv, seq_lens - 1))

    given, probes = Inputs(RAGGED, CPU), floor.make_probes(CPU, BF16)
    wrong = contenders.Contender("peer", "short", WIDE, one_token_short)
    result = measure.measure(given, [wrong], probes, rounds=1)
    assert not result.rows
    assert "off by" in result.skipped["peer, short"]
    with pytest.raises(RuntimeError, match="off by"):
        measure.measure(given, [replace(wrong, library="xqa")], probes, rounds=1)


@pytest.mark.parametrize("name", ["append", "append-prefill"])
def test_an_append_that_writes_nothing_is_never_timed(name, monkeypatch):
    monkeypatch.setattr(xqa, "append_kv", lambda *arguments, **options: None)
    with pytest.raises(RuntimeError, match="off by"):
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
        ("static", 8, 4 * 32 * 128 * 2048),
        ("indexer", 128, 2 * 64 * 128 * 4 * 131072),
        ("scores", 128, 2 * 32 * 128 * 16 * 4096),
        ("chunk", 128, 4 * 32 * 128 * 8 * 4096),
        ("prefix", 64, 4 * 32 * 128 * 32 * 8448),
    ],
)
def test_the_floor_counts_only_what_must_be_done(name, mebibytes, operations):
    work = WORKLOADS[name]
    size = work.bytes_appended(WIDE, WIDE) if work.appends else work.bytes_read(WIDE)
    assert (size, work.operations) == (mebibytes << 20, operations)


# The multiply-adds in one step of each loop: its chains, their lanes, and each lane's products.
PRODUCTS = {
    "portable": {"fp32 portable": 14 * 4},
    "avx2": {"fp32 vfmadd": 14 * 8, "int16 vpmaddwd": 14 * 8 * 2},
    "avx512": {"fp32 vfmadd": 14 * 16, "int16 vpmaddwd": 14 * 16 * 2},
    "avx512_bf16": {"bf16 vdpbf16ps": 14 * 16 * 2},
    "amx": {"bf16 tdpbf16ps": 4 * 16 * 16 * 32},
}


@pytest.mark.parametrize("isa", PRODUCTS)
def test_the_floor_is_that_of_the_chosen_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("XQA_CPU_ISA", isa)
    try:
        counted = {name: _C.probe_multiply(name, 10, 3) / 30 for name in _C.probe_multipliers()}
    except ValueError as error:
        assert "supports only" in str(error)
        pytest.skip(str(error))
    assert PRODUCTS[isa].items() <= counted.items()
    values = torch.arange(16.0 * 131)
    sums = {_C.probe_read(values.data_ptr(), values.nbytes, streams, 256, 2) for streams in floor.STREAMS}
    assert sums == {float(values.sum())}


def test_the_fastest_probe_is_the_floor_unless_it_skips_work():
    slow, fast = floor.Probe(lambda: 7, 1, 7), floor.Probe(lambda: 7, 1e9, 7)
    assert floor.fastest([slow, fast, slow]) is fast
    with pytest.raises(RuntimeError, match="skipped work"):
        floor.fastest([replace(fast, result=8)])


def measured(monkeypatch, work, entrants, seconds, operations=10):
    """With made-up times. In a second the probes read a bf16 cache, or do so many calls' operations, or twice that."""
    works = {floor.BANDWIDTH: work.bytes_read(WIDE), floor.FLOAT_RATE: operations * work.operations}
    works[floor.INTEGER_RATE] = 2 * works[floor.FLOAT_RATE]
    times = [[0.9, 1, 1.1]] * 3 + [[each] * 3 for each in seconds]
    monkeypatch.setattr(measure, "interleave", lambda timers, rounds: times)
    probes = {name: floor.Probe(float, each, 0) for name, each in works.items()}
    return measure.measure(Inputs(work, CPU), entrants, probes, rounds=3)


def test_integer_caches_are_held_to_the_integer_peak(monkeypatch):
    entrants = [contenders.xqa_contender(name, BF16) for name in ("hnd", "fp8", "int8-scaled", "nvfp4")]
    result = measured(monkeypatch, RAGGED, entrants, [8] * 4, operations=0.25)
    assert [row.floor_share for row in result.rows] == [0.5, 0.5, 0.25, 0.25]


def test_a_run_fails_if_a_contender_beats_the_floor_by_more_than_noise(monkeypatch, tmp_path, capsys):
    for seconds, status in (0.88, 0), (0.84, 1):
        result = measured(monkeypatch, RAGGED, [HEADLINE], [seconds])
        monkeypatch.setattr(command, "measure", lambda *arguments, result=result: result)
        assert bench(tmp_path, "--length", 9) == status
    assert "xqa, hnd reaches 119%" in capsys.readouterr().err


def test_ratios_and_aims_from_known_times(monkeypatch):
    fp8 = contenders.xqa_contender("fp8", BF16)
    entrants = [HEADLINE, fp8, *(replace(each, library=FLASHINFER_XQA) for each in (HEADLINE, fp8))]
    result = measured(monkeypatch, RAGGED, entrants, [2, 1, 4, 3])
    assert [(row.floor_share, row.over_best_peer) for row in result.rows[:2]] == [(0.5, 2), (0.5, 3)]
    assert [" ".join(line.split()) for line in aims.verdicts(aims.gpu_aims([result]))] == [
        "MISSED share of measured bandwidth on large calls: 0.50 (ragged), against at least 0.9",
        "reached hnd's speed over the best peer: 2.00 (ragged), against at least 1",
        "reached fp8's speed over the best peer: 3.00 (ragged), against at least 1",
        "reached speed over FlashInfer's XQA: 2.00 (ragged), against at least 1.5",
    ]
    assert "hnd x FlashInfer XQA: 2.00 (2.00 ragged), on 1 workloads" in report.summary([result])
    masked = measured(monkeypatch, replace(RAGGED, name="mask", mask="bool"), [HEADLINE], [2.4, 2])
    verdicts = aims.verdicts(FIGURES.cpu_aims([masked]))
    assert verdicts == ["MISSED   time over plain attention: 1.20 (mask), against at most 1.1"]


def test_a_slow_contender_sits_rounds_out(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        clock[0] += seconds
        return seconds

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    samples = measure.interleave([partial(taking, seconds) for seconds in (0.01, 0.45, 9)], rounds=7)
    assert samples == [[0.01] * 7, [0.45] * 3, [9]]


def test_a_calls_memory_is_seen_even_where_it_was_freed_before():
    sizes = [FIGURES.extra_bytes_of(lambda: torch.ones(4 << 20)) for _ in range(3)]
    assert all(12 << 20 < size < 24 << 20 for size in sizes)


def test_the_probes_of_a_gpu_do_their_work():
    assert floor.torch_probes(CPU, torch.float32, 1 << 20, side=16)[floor.BANDWIDTH].work == 1 << 20


def test_kernel_types_and_tunings_give_the_same_answer(impl, device):
    if impl != "jit":
        pytest.skip("only the JIT takes a tuning")
    hopper = os.environ.get("PTXSIM_ARCH") == "sm_90" or (
        device != "cpu" and torch.cuda.get_device_capability()[0] == 9
    )
    given = Inputs(RAGGED, torch.device(device))
    kernel_type, kernels = "hopper" if hopper else "ampere", set()
    for tuning in (contenders.TUNINGS[0], contenders.TUNINGS[-1]):
        contender = contenders.xqa_contender("hnd", BF16, kernel_type, **tuning)
        with contender.setting():
            prepared = contender.prepare(given)
            assert given.error_of(prepared.call(), given.wide) < measure.TOLERANCE
        kernels.add(prepared.kernel)
    assert len(kernels) > 1 and all(kernel_type in kernel for kernel in kernels)


@pytest.mark.parametrize(
    ("capability", "flags", "count", "last"),
    [
        ((8, 0), "", 7, "deepseek"),
        ((9, 0), "", 11, "fp8 hopper"),
        ((9, 0), "--kernel-type hopper", 2, "fp8 hopper"),
        ((9, 0), "--sweep", 96, "hnd hopper shortest_run=64"),
        ((12, 0), "--sweep --cache fp8", 48, "fp8 shortest_run=64"),
    ],
)
def test_a_gpu_gets_rows_for_the_kernel_types_that_it_has(capability, flags, count, last, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    chosen = command.choose_contenders(parser.parse_args([*flags.split(), "--no-peers"]), torch.device("cuda"), BF16)
    chosen = [each for each in chosen if each.enters(WORKLOADS["mla-16"])]
    assert (len({each.name for each in chosen}), chosen[-1].variant) == (count, last)


def test_one_command_fills_every_table_of_the_manual(small_grid, tmp_path, monkeypatch, capsys):
    main = FIGURES.main
    before, page = (ROOT / "docs/performance.md").read_text(), tmp_path / "page.md"
    page.write_text(re.sub(r"(-->\n)(\|.*\n)*", r"\1", before))
    monkeypatch.setitem(main.__globals__, "PAGE", page)
    monkeypatch.setattr(peers, "optional_module", lambda name: None)
    if torch.cuda.is_available():
        monkeypatch.setitem(main.__globals__, "gpu_host", lambda: "| Attending | 2 |")
    main(["--rounds", "1", "--write"])
    after = page.read_text()
    assert after.count("-->\n| ") == before.count("-->") == 8 and "| Attending | 2 |" in after
    assert all(f"| `{name}` |" in before for name in WORKLOADS)
    assert all(f"| `{name}` |" in after for name in FIGURES.ENTRIES) and "| PyTorch, transformers' indexer |" in after
    printed = capsys.readouterr().out
    assert "time over plain attention" in printed and "torch op's time over SDPA's" in printed
