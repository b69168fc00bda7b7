"""The report's counts of instructions, copies and round trips, on PTX short enough to count by hand."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from simulator import Gpu, TensorMap, gpu, zeros

PROLOGUE = """.version 8.0 .target sm_90a .address_size 64
.entry kernel(.param .u64 zeros, .param .u64 results, .param .align 64 .b8 map[128]) {
.reg .b64 in, out, a, b; .reg .b32 i, x; .reg .pred p, first; .shared .align 128 .b8 s[2048]; .shared .b64 m;
ld.param.u64 in, [zeros]; ld.param.u64 out, [results]; setp.eq.u32 first, %tid.x, 0;"""
LOAD = "ld.global.u64 a, [in];"
CHASE = "add.u64 a, a, in; ld.global.u64 a, [a];"
ANOTHER = "ld.global.u64 b, [in+8]; add.u64 b, b, 1;"
USE = "add.u64 a, a, 1;"
TEST = "setp.eq.u64 p, a, 0;"
REPEAT = "add.u32 i, i, 1; setp.lt.u32 p, i, 6; @p bra LOOP;"
COPY = "cp.async.cg.shared.global [s], [in], 16;"
INIT = "@first mbarrier.init.shared.b64 [m], 1; bar.sync 0;"
AWAIT = "{ SPIN: mbarrier.try_wait.parity.shared.b64 p, [m], 0; @!p bra SPIN; }"
EXPECT = "@first mbarrier.arrive.expect_tx.shared.b64 _, [m], 256;"
BULK = "@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [in], 256, [m];"
TENSOR = """mov.u64 b, map; cvta.param.u64 b, b;
@first cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [s], [b, {-16}], [m];"""


def report(
    folder: Path, body: str, block: int = 1, device: Gpu | None = None, words: int = 64, **shape: int
) -> dict[str, Any]:
    path, device = folder / "report.jsonl", device or gpu("sm_90")
    arguments = zeros(words), zeros(64), TensorMap(device, zeros(64, np.int32), [64])
    kernel = device.load(f"{PROLOGUE} {body} ret; }}".encode())
    device.library.ptxsimSetReport(bytes(path))
    try:
        device.launch(kernel, *arguments, block=block, **shape)
    finally:
        device.library.ptxsimSetReport(None)
    return json.loads(path.read_text().splitlines()[-1])


def test_instructions_by_block_and_by_mnemonic(tmp_path: Path) -> None:
    body = "mov.u32 i, %ctaid.x; LOOP: div.u32 x, i, 3; bar.sync 0;" + REPEAT + "cp.async.commit_group;"
    line = report(tmp_path, body, grid=2, block=64)
    assert line["block_warp_instructions"] == [2 * (6 + 5 * 6), 2 * (6 + 5 * 5)]
    once, in_loop = {"ld": 8, "mov": 4, "cp.async.commit_group": 4, "ret": 4}, 2 * (6 + 5)
    assert line["opcodes"] == once | dict.fromkeys(("div", "bar", "add", "bra"), in_loop) | {"setp": 4 + in_loop}


@pytest.mark.parametrize("seed", range(4))
def test_spinning_is_not_counted(tmp_path: Path, seed: int) -> None:
    line = report(tmp_path, INIT + EXPECT + TENSOR + AWAIT, block=128, seed=seed)
    opcodes = line["opcodes"]
    assert opcodes["mbarrier.try_wait"] == opcodes["bra"] == opcodes["cp.async.bulk.tensor"] == 4
    assert line["block_warp_instructions"] == [sum(opcodes.values())] == [4 * 12]


@pytest.mark.parametrize(
    ("body", "copied"),
    [
        (LOAD + "st.shared.u64 [s], a;", [0, 0]),
        (COPY + "mul.lo.u32 x, %ctaid.x, 3; cp.async.ca.shared.global [s+16], [in], 8, x;", [16, 19]),
        (INIT + EXPECT + BULK + AWAIT, [256, 256]),
        (INIT + EXPECT + TENSOR + AWAIT, [192, 192]),
    ],
)
def test_copied_bytes_leave_out_what_is_filled(tmp_path: Path, body: str, copied: list[int]) -> None:
    assert report(tmp_path, body, grid=2)["block_copied_bytes"] == copied


ROUND_TRIPS = {
    "parameters": ("st.global.u64 [out], in;", 0),
    "independent loads": (LOAD + USE + ANOTHER, 1),
    "addresses": (LOAD + CHASE + CHASE + USE, 3),
    "predicate": (LOAD + TEST + "@p" + " " + ANOTHER, 2),
    "branch taken": (LOAD + TEST + "@p bra ON; trap; ON:" + ANOTHER, 2),
    "branch not taken": (LOAD + TEST + "@!p bra END;" + ANOTHER + "END:", 2),
    "branch after a use": (LOAD + USE + "@first bra ON; trap; ON:" + ANOTHER, 2),
    "branch before the use": (LOAD + "@first bra ON; trap; ON:" + ANOTHER + USE, 1),
    "global store": (LOAD + "st.global.u64 [out], a;" + ANOTHER, 2),
    "shared store": (LOAD + "st.shared.u64 [s], a;" + ANOTHER, 1),
    "through shared memory": (LOAD + "st.shared.u64 [s], a; ld.shared.u64 a, [s];" + CHASE + USE, 2),
    "shuffle": ("ld.global.u32 x, [in]; shfl.sync.idx.b32 x, x, 0, 31, 1; cvt.u64.u32 a, x;" + CHASE + USE, 2),
    "atomic used": ("atom.global.add.u64 a, [out], 1;" + USE, 1),
    "atomic unused": ("atom.global.add.u64 a, [out], 1;", 0),
    "loop that consumes": ("mov.u32 i, 0; LOOP:" + LOAD + USE + REPEAT, 6),
    "loop that loads ahead": (LOAD + "mov.u32 i, 0; LOOP: mov.u64 b, a;" + LOAD + "add.u64 b, b, 1;" + REPEAT, 3),
    "copies awaited": (2 * (COPY + "cp.async.wait_all;"), 2),
    "copies together": (COPY + COPY.replace("[s]", "[s+16]") + "cp.async.wait_all;", 1),
    "copy left in flight": (COPY + "cp.async.commit_group; cp.async.wait_group 1;" + ANOTHER, 1),
    "copy behind an mbarrier": (INIT + COPY + "cp.async.mbarrier.arrive.noinc.shared.b64 [m];" + AWAIT + ANOTHER, 2),
    "bulk copy": (INIT + EXPECT + BULK + AWAIT + ANOTHER, 2),
}


@pytest.mark.parametrize("case", ROUND_TRIPS)
def test_round_trips(tmp_path: Path, case: str) -> None:
    body, expected = ROUND_TRIPS[case]
    assert report(tmp_path, body)["round_trips"] == expected


@pytest.mark.parametrize("meeting", ["bar.sync 0;", "@first mbarrier.arrive.shared.b64 _, [m];" + AWAIT])
def test_barriers_pass_on_the_deepest_arrival(tmp_path: Path, meeting: str) -> None:
    first_warp = "@!first bra MEET;" + LOAD + CHASE + "st.shared.u64 [s], a; MEET:"
    second_warp = "setp.lt.u32 p, %tid.x, 32; @p ret;" + ANOTHER
    assert report(tmp_path, INIT + first_warp + meeting + second_warp, block=64)["round_trips"] == 3


def test_way_to_the_first_copy_is_the_worst_blocks(tmp_path: Path) -> None:
    def before_first_copy(body: str) -> tuple[int | None, int | None]:
        line = report(tmp_path, body, grid=3)
        return line["round_trips_before_first_copy"], line["instructions_before_first_copy"]

    assert before_first_copy(LOAD + USE) == (None, None)
    assert before_first_copy(COPY + "cp.async.wait_all;" + COPY) == (0, 3)
    detour = "setp.ne.u32 p, %ctaid.x, 1; @p bra GO;" + LOAD + CHASE + "add.u64 in, in, a; GO:"
    assert before_first_copy(detour + COPY) == (2, 9)


WAIT = "griddepcontrol.wait;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (LOAD + USE, None),
        (WAIT + LOAD + CHASE + CHASE + USE, 3),
        (LOAD + CHASE + WAIT + CHASE + USE, 1),
        (LOAD + CHASE + WAIT + ANOTHER + USE, 1),
        (WAIT + LOAD + WAIT + CHASE + USE, 2),
    ],
)
def test_round_trips_after_the_grid_dependency(tmp_path: Path, body: str, expected: int | None) -> None:
    assert report(tmp_path, body)["round_trips_after_dependency"] == expected


def test_l2_misses_what_blocks_that_advance_together_do_not_share(tmp_path: Path) -> None:
    device, lines = Gpu("sm_90", sms=1), 8192  # and a 132nd of 50 MiB, which is 3,103 lines

    def missed_sectors(lead: int) -> int:
        """Two blocks read a sector of each line, in a circle. The second begins `lead` lines further on."""
        body = f"""mov.u32 i, 0; LOOP: mad.lo.u32 x, %ctaid.x, {lead}, i; and.b32 x, x, {lines - 1};
            mad.wide.u32 a, x, 128, in; ld.global.u32 x, [a];
            add.u32 i, i, 1; setp.lt.u32 p, i, {lines}; @p bra LOOP;"""
        return report(tmp_path, body, device=device, words=32 * lines, grid=2)["l2_missed_bytes"] // 32

    assert missed_sectors(0) == lines
    assert missed_sectors(1500) == lines + 1500  # the first 1,500 are gone when the second block comes round
    assert missed_sectors(1600) == 2 * lines  # 3,200 lines pass between the two reads of one


def test_l2_holds_sectors_and_what_was_written(tmp_path: Path) -> None:
    body = LOAD + ANOTHER + "ld.global.u64 b, [in+32]; st.global.u64 [out], b; ld.global.u64 b, [out];"
    assert report(tmp_path, body)["l2_missed_bytes"] == 64
