"""Bounds on what the CUDA kernels execute and read, as the simulator and the compiler count it."""

import re

import counting
import machine_code
import pytest
import torch
from counting import BF16, KERNELS, LLAMA, SMALL_CALLS, count, further_tokens, instructions_per_token
from support import Problem
from support.formats import FP8, FP8_PER_TOKEN, NVFP4, Format
from support.isolation import run_isolated, simulated

from xqa import _C

H100_SMS = 132
AMPERE_ON_AN_H100 = ("ampere", "sm_90")
on_every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids="-".join)
on_an_h100 = pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "sm_90" in kernel], ids="-".join)


@on_every_kernel
@pytest.mark.parametrize("storage, most", [(BF16, 50), (FP8, 120)], ids=["bf16", "fp8"])
def test_cost_of_further_tokens(kernel, storage, most):
    shorter, longer = further_tokens(kernel, 1024, form=Format(storage))
    assert longer.instructions_per_kib_beyond(shorter) <= most
    for counts in (shorter, longer):
        assert len(counts.launches) <= 2
        assert counts.total("shared_bank_conflicts") == 0


@on_every_kernel
def test_from_32_mb_on_little_is_read_beside_the_cache(kernel):
    calls = [{"seq_lens": [8192], "heads": 64, "kv_heads": 8}, {"seq_lens": [8192], "q_lens": [4], **LLAMA}]
    for counts in count(kernel, *calls, {**calls[0], "seq_lens": [16384], "form": Format(FP8)}):
        assert counts.kv_bytes == 32 << 20
        assert 1 <= counts.bytes_read_per_kv_byte <= 1.05


@on_an_h100
def test_long_and_ragged_batches_load_every_sm_evenly(kernel):
    for counts in count(kernel, counting.LONG, counting.RAGGED):
        block_bytes = counts.attention["block_read_bytes"]
        assert len(block_bytes) % H100_SMS == 0
        assert min(block_bytes) >= 0.7 * counts.kv_bytes / len(block_bytes)
        assert counts.busiest_over_mean("block_read_bytes") <= 1.25
        assert counts.bytes_read_per_kv_byte <= 1.05


@on_an_h100
def test_small_calls_spread_out_and_merge_in_two_trips(kernel):
    for (name, call), counts in zip(SMALL_CALLS.items(), count(kernel, *SMALL_CALLS.values()), strict=True):
        assert counts.blocks_at_work >= (120 if call.get("kv_heads") == 8 else 60), name
        (merge,) = counts.named("merge")
        assert merge["round_trips"] <= 2, name


@on_an_h100
def test_little_comes_before_the_first_copy(kernel):
    (counts,) = count(kernel, counting.SHORT)
    assert counts.attention["round_trips_before_first_copy"] <= 2
    assert machine_code.instructions_before_first_copy(counts.attention["kernel"]) <= 400


@on_an_h100
def test_batches_up_to_256_wait_on_memory_twice_before_the_first_copy(kernel):
    packed = {"seq_lens": [20, 0, 0, 70] * 50, "q_lens": [1, 0, 0, 2] * 50}
    for counts in count(kernel, {"seq_lens": [100] * 33}, {"seq_lens": [20] * 256}, packed, sms=16):
        assert all(launch["round_trips_before_first_copy"] == 2 for launch in counts.named(kernel[0]))


@on_an_h100
def test_the_schedule_and_the_table_do_not_wait_for_the_append(kernel):
    (counts,) = count(kernel, {"seq_lens": [1024], "with_rope": True})
    assert counts.attention["round_trips"] == 4
    assert counts.attention["round_trips_after_dependency"] == 2


@on_an_h100
def test_128_latent_heads_take_their_tokens_from_dram_once(kernel):
    """Four SMs have 1.5 MiB of L2, which is 1,379 tokens. The queries of a piece weigh as much as 128 tokens."""
    calls = ({"seq_lens": lens, **counting.MLA_128} for lens in ([2048] * 3, [2900, 40, 1500]))
    for counts in count(kernel, *calls, sms=4):
        assert 1 <= counts.dram_bytes_per_kv_byte <= 1.15


@pytest.mark.parametrize("name", counting.WGMMA_KERNELS)
def test_the_softmax_runs_while_a_product_is_in_flight(name):
    turn = machine_code.wgmma_turn(name)
    overlapped = machine_code.while_a_product_is_in_flight(turn)
    # ptxas may leave the last few exponentials until after the wait.
    assert machine_code.count(r"MUFU\.EX2", overlapped) > 0.75 * machine_code.count(r"MUFU\.EX2", turn)


def test_the_latent_wgmma_loop_is_short():
    turn = machine_code.wgmma_turn(counting.WGMMA_KERNELS[0])
    assert machine_code.count("HGMMA", turn) == 18 + 8
    assert len(turn) <= 300
    assert machine_code.count("R2UR", turn) <= 8


@pytest.mark.parametrize("kind", ["ampere", "hopper"])
def test_the_latent_epilogue_is_short(kind):
    for way in machine_code.epilogues(f"xqa_{kind}_{counting.LATENT_ROWS}"):
        assert machine_code.count("FMUL", way) >= 128  # a lane's share of the outputs
        assert len(way) <= 500


def test_append_waits_on_memory_three_times_at_most():
    uniform = {"seq_lens": [9] * 3, "with_rope": True}
    for counts in count(AMPERE_ON_AN_H100, uniform, {**uniform, "seq_lens": [9] * 60, "q_lens": [1, 2] * 30}):
        (append,) = counts.named("append")
        assert append["round_trips"] <= 3


@on_an_h100
@pytest.mark.parametrize("call", [counting.PADDED, counting.PREFILL], ids=["padded", "prefill"])
def test_no_block_has_much_more_than_its_share(kernel, call):
    (counts,) = count(kernel, call)
    assert counts.busiest_over_mean("block_read_bytes") <= 1.25
    assert counts.busiest_over_mean("block_warp_instructions") <= 1.25


@on_an_h100
def test_a_chunk_leaves_the_decodes_their_own_cost(kernel):
    mixed, decodes, chunk = count(kernel, counting.MIXED, counting.DECODES, counting.CHUNK)
    assert mixed.instructions <= 1.15 * (decodes.instructions + chunk.instructions)
    assert mixed.total("global_read_bytes") <= 1.05 * sum(each.total("global_read_bytes") for each in (decodes, chunk))


@on_an_h100
def test_latent_attention_multiplies_keys_and_queries_once(kernel):
    (counts,) = count(kernel, {"seq_lens": [1024], "heads": 128, **counting.LATENT})
    opcodes, tiles = counts.attention["opcodes"], 2 * 1024 // 16
    assert opcodes.get("ldmatrix", 0) <= 136 * tiles
    assert opcodes.get("mma", 0) == (0 if "hopper" in kernel else 8 * (36 + 32) * tiles)


@on_an_h100
@pytest.mark.parametrize("option", ["window", "chunk"])
def test_a_window_or_a_chunk_costs_the_same_at_any_length(kernel, option):
    near, far = count(kernel, {"seq_lens": [2048], "window": 1024}, {"seq_lens": [1 << 20], option: 1024})
    assert sum(far.attention["block_copied_bytes"]) == far.kv_bytes
    assert far.instructions <= (1.01 if option == "window" else 1.2) * near.instructions


@on_an_h100
def test_64_rows_read_the_cache_once(kernel):
    (counts,) = count(kernel, {"seq_lens": [1024] * 4, "q_lens": [8] * 4})
    queries = counts.blocks_at_work * 64 * 128 * 2  # which wgmma has copied too
    assert counts.kv_bytes <= sum(counts.attention["block_copied_bytes"]) <= counts.kv_bytes + queries
    assert counts.total("shared_bank_conflicts") == 0


@on_an_h100
def test_a_shared_prefix_is_read_once_for_64_rows(kernel):
    (counts,) = count(kernel, {"seq_lens": [8192 + 256] * 32, "heads": 4, "shared_prefix": 8192})
    prefix, rest = (sum(launch["block_copied_bytes"]) for launch in counts.named(kernel[0]))
    assert rest == 32 * 256 * 512
    assert 2 * 8192 * 512 <= prefix <= 2 * 8192 * 512 + H100_SMS * 64 * 256  # with wgmma's queries


@pytest.mark.parametrize("length", [32768, 327680])
def test_only_listed_tokens_are_copied(length):
    (counts,) = count(AMPERE_ON_AN_H100, {"seq_lens": [length] * 4, "listed": 2048, **LLAMA})
    assert sum(counts.attention["block_copied_bytes"]) == counts.kv_bytes
    assert counts.bytes_read_per_kv_byte <= 1.2


def test_sparse_latent_tokens_are_copied_once_for_64_rows():
    (counts,) = count(AMPERE_ON_AN_H100, {**counting.SPARSE, "seq_lens": [4096], "listed": 256})
    assert sum(counts.attention["block_copied_bytes"]) == 2 * 256 * 656


def test_token_scales_cost_few_instructions_and_no_further_bytes():
    (fp8, _), (per_token, _), (nvfp4, read) = (
        instructions_per_token(AMPERE_ON_AN_H100, form) for form in (Format(FP8), FP8_PER_TOKEN, NVFP4)
    )
    assert per_token <= 1.2 * fp8
    assert nvfp4 <= 1.7 * fp8
    assert read <= 1.1


@on_an_h100
def test_batch_invariance_still_splits_a_request(kernel):
    (counts,) = count(kernel, {"seq_lens": [16384], "batch_invariant": True})
    assert max(counts.attention["block_read_bytes"]) <= counts.kv_bytes / 15


def test_batch_invariance_takes_scratch_by_the_device_and_not_by_the_batch():
    sms, slots_of_a_unit, slot_bytes = 2, 64, 8 * (128 + 8) * 4
    call = {"seq_lens": [32768] + [0] * 199, "q_lens": [0] + [1] * 198 + [100], "batch_invariant": True}
    (counts,) = count(AMPERE_ON_AN_H100, call, sms=sms)
    units = [launch["grid"][0] for launch in counts.named("merge")]
    assert sum(units) >= 200 * 8
    assert max(units) * slots_of_a_unit * slot_bytes <= sms * (4 << 20)


def bits_of_a_batch():
    lengths = (1100,) + (0,) * 60 + (2600, 1100)
    return Problem(seq_lens=lengths, heads=64, kv_heads=1, dim=128, batch_invariant=True).run("jit")


def test_waves_leave_the_bits_as_they_are():
    in_waves, at_once = (run_isolated(bits_of_a_batch, env=simulated("--arch", "sm_90", "--sms", sms)) for sms in "19")
    torch.testing.assert_close(in_waves, at_once, rtol=0, atol=0)


@pytest.mark.parametrize("arch", _C.PRECOMPILED_ARCHS)
def test_no_shipped_cubin_spills(arch):
    for spec in _C.precompiled_specs(arch):
        log = _C.precompiled_cubin(spec).log
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0"] * 3, spec.name
        assert "Performance Loss" not in log, spec.name
