"""Bounds on what the CUDA kernels execute and read, as the simulator and the compiler count it."""

import re

import pytest
from counting import BF16, FP8, KERNELS, LONG, RAGGED, count, one_and_two_thousand_tokens

from xqa import _C

H100_SMS = 132
on_every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids="-".join)
on_an_h100 = pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "sm_90" in kernel], ids="-".join)


@on_every_kernel
@pytest.mark.parametrize("storage, most", [(BF16, 50), (FP8, 120)], ids=["bf16", "fp8"])
def test_cost_of_further_tokens(kernel, storage, most):
    shorter, longer = one_and_two_thousand_tokens(kernel, storage)
    assert longer.instructions_per_kib_beyond(shorter) <= most
    for counts in (shorter, longer):
        assert len(counts.launches) <= 2
        assert 1 <= counts.bytes_read_per_kv_byte <= 1.05
        assert counts.total("shared_bank_conflicts") == 0


@on_an_h100
def test_long_and_ragged_batches_load_every_sm_evenly(kernel):
    for counts in count(kernel, LONG, RAGGED):
        assert len(counts.block_bytes) % H100_SMS == 0
        assert min(counts.block_bytes) >= 0.7 * counts.kv_bytes / len(counts.block_bytes)
        assert counts.busiest_over_mean <= 1.25
        assert counts.bytes_read_per_kv_byte <= 1.05


@on_an_h100
def test_a_window_costs_the_same_at_any_length(kernel):
    near, far = count(kernel, *({"seq_lens": [length], "window": 1024} for length in (2048, 1 << 20)))
    assert far.bytes_read_per_kv_byte <= 1.05
    assert far.total("warp_instructions") <= 1.01 * near.total("warp_instructions")


@on_an_h100
def test_64_rows_read_the_cache_once(kernel):
    (counts,) = count(kernel, {"seq_lens": [1000] * 4, "q_lens": [8] * 4})
    assert counts.bytes_read_per_kv_byte <= 1.15  # the queries and partial results of 64 rows are the rest
    assert counts.total("shared_bank_conflicts") == 0


@on_an_h100
def test_a_long_query_leaves_the_other_requests_their_own_cost(kernel):
    decodes, prefill = {"seq_lens": [2048] * 4, "q_lens": [1] * 4}, {"seq_lens": [128], "q_lens": [128]}
    mixed = {name: decodes[name] + prefill[name] for name in decodes}
    decodes, prefill, mixed = (counts.total("global_read_bytes") for counts in count(kernel, decodes, prefill, mixed))
    assert mixed <= 1.05 * (decodes + prefill)


@on_an_h100
def test_batch_invariance_still_splits_a_request(kernel):
    (counts,) = count(kernel, {"seq_lens": [16384], "batch_invariant": True})
    assert max(counts.block_bytes) <= counts.kv_bytes / 15


@pytest.mark.parametrize("arch", _C.PRECOMPILED_ARCHS)
def test_no_shipped_cubin_spills(arch):
    for spec in _C.precompiled_specs(arch):
        log = _C.precompiled_cubin(spec).log
        assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0"] * 3, spec.name
        assert "Performance Loss" not in log, spec.name
