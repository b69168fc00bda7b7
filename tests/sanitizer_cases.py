"""A few calls that reach every kernel, for compute-sanitizer, under which the whole suite would take hours."""

import sys

from support import FP8, Problem, Spec

CASES = [
    Spec(seq_lens=(5, 0, 1500), dim=128),
    Spec(seq_lens=(700, 33), kv_dtype=FP8, cache="linear", layout="HND", window=100, sink_tokens=4),
    Spec(seq_lens=(300, 40), q_lens=(16, 1), dim=128, rope="half"),
    Spec(seq_lens=(90, 300), q_lens=4, dim=72, block_size=5, draft_mask="tree", softcap=30.0, batch_invariant=True),
]

if __name__ == "__main__":
    for spec in CASES:
        Problem(spec, device=sys.argv[1]).check("jit")
    print(f"{len(CASES)} cases are right")
