"""What the tests share: a float64 reference, seeded problems, and inputs whose answers are exact."""

from support.docs import run_examples
from support.exact import assert_means, ramp_cache, zero_queries
from support.problem import Problem, assert_rows_close
from support.spec import FP8, Spec, draw_spec, tree_mask
from support.target import Target

__all__ = [
    "FP8",
    "Problem",
    "Spec",
    "Target",
    "assert_means",
    "assert_rows_close",
    "draw_spec",
    "ramp_cache",
    "run_examples",
    "tree_mask",
    "zero_queries",
]
