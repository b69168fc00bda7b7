import pytest
import torch
from support import FP8, Problem, Spec

import xqa

LENGTHS = (2500, 3, 1100, 0, 300)
BITS = {"rtol": 0, "atol": 0}


def test_repeats_are_bit_equal(target):
    problem = Problem(Spec(seq_lens=(2500, 37)), target.device)
    torch.testing.assert_close(problem.run(target.impl), problem.run(target.impl), **BITS)


@pytest.mark.parametrize(
    "fields",
    [{}, {"q_lens": 2, "window": 700, "sink_tokens": 5, "sinks": True, "kv_dtype": FP8}, {"q_lens": (1, 2, 1, 0, 9)}],
    ids=["plain", "options", "packed"],
)
def test_batch_invariant_bits_do_not_depend_on_the_other_requests(target, fields):
    problem = Problem(Spec(seq_lens=LENGTHS, kv_heads=1, heads=4, batch_invariant=True, **fields), target.device)
    out, lse = problem.run(target.impl)
    kv, options = problem.kv, dict(problem.options)
    for index in (0, 2, 4):
        own = rows = slice(index, index + 1)
        if "cu_seqlens_q" in options:
            rows = problem.requests[index].queries
            options |= {"cu_seqlens_q": [0, rows.stop - rows.start], "max_q_len": rows.stop - rows.start}
        table = kv.block_table[own, : LENGTHS[index] // 16 + 1]
        alone = xqa.KVBlockArray(kv.k, kv.v, table, layout=kv.layout, k_scale=kv.k_scale, v_scale=kv.v_scale)
        got = target.decode(problem.q[rows], alone, problem.seq_lens[own], return_lse=True, **options)
        torch.testing.assert_close(got, (out[rows], lse[rows]), **BITS)


def test_batch_invariant_bits_of_a_lone_row_do_not_depend_on_the_size_of_the_call(host):
    """One request would fit in a processor's caches, and all of them would not."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(16, 2, 256), torch.randn(2, 1, 2, 300, 256).expand(-1, 16, -1, -1, -1)
    among, alone = (
        host.decode(q[:rows], xqa.KVLinearBuffer(k[:rows], v[:rows], layout="HND"), [300] * rows, batch_invariant=True)
        for rows in (16, 1)
    )
    torch.testing.assert_close(alone, among[:1], **BITS)
