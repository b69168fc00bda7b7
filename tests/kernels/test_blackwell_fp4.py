"""Blackwell widens FP4 by an instruction of its own, which no other architecture's tests reach."""

import pytest
import torch
from machine_code import Listing
from support import Problem, Spec
from support.formats import FORMATS, MXFP4, NVFP4
from support.isolation import run_isolated, simulated

DECODE = {"seq_lens": (5, 200), "heads": 8, "kv_heads": 2, "dim": 128}


def _check_here(specs):
    for spec in specs:
        Problem(spec).check("jit")


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_nvfp4_is_right_and_takes_at_most_345_instructions_for_a_tile(arch, tmp_path):
    specs = [Spec(**DECODE, k_format=NVFP4.require())]
    run_isolated(_check_here, specs, env={**simulated("--arch", arch), "XQA_CACHE_DIR": tmp_path})
    (cubin,) = tmp_path.glob(f"xqa_ampere_*.{arch}a.*")
    listing = Listing.read(cubin)
    assert len(listing.find("F16.E2M1.UNPACK")) == 64
    products = listing.find("HMMA")
    whole_copy = next(index for index in listing.find("LDGSTS") if index > products[-1])
    assert len(listing.way(*products, whole_copy, products[0])) <= 345


def test_the_other_forms_of_fp4():
    specs = [
        Spec(**DECODE, k_format=MXFP4.require(), q_lens=4),
        Spec(**DECODE, k_format=FORMATS["fp4"], dtype=torch.float16, channel_scales=True, qv=True),
    ]
    run_isolated(_check_here, specs, env=simulated("--arch", "sm_120"))
