"""What the tests share: a float64 reference, seeded problems, and inputs whose answers are exact."""

from support.docs import run_examples
from support.exact import assert_means, mean, ramp_cache, zero_queries
from support.formats import FP8
from support.problem import Problem, assert_rows_close
from support.spec import ANYTHING, MAYBE, SOME, Spec, draw_spec, tree_mask
from support.target import Target

__all__ = [
    "ANYTHING",
    "FP8",
    "MAYBE",
    "SOME",
    "Problem",
    "Spec",
    "Target",
    "assert_means",
    "assert_rows_close",
    "draw_spec",
    "mean",
    "ramp_cache",
    "run_examples",
    "tree_mask",
    "zero_queries",
]
