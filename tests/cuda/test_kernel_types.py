"""XQA_KERNEL states a preference, which gives way and says why. `kernel_type` is a demand."""

import os

import pytest
import torch
from support.isolation import Log, run_isolated, simulated
from support.ramp import ramp, ramp_inputs, value_of_each

import xqa

H100 = ("--arch", "sm_90")


def type_of_kernel(**options):
    return xqa.explain(*ramp_inputs([5]), impl="jit", **options).kernel.split("_")[1]


def types_by_environment():
    types = []
    for name in ("ampere", "hopper", ""):
        os.environ["XQA_KERNEL"] = name
        types.append(type_of_kernel())
    os.environ["XQA_KERNEL"] = "blackwell"
    with pytest.raises(ValueError, match="XQA_KERNEL must be 'ampere' or 'hopper', not 'blackwell'"):
        ramp("jit")
    return types


def test_the_environment_is_read_at_each_call():
    assert run_isolated(types_by_environment, env=simulated(*H100)) == ["ampere", "hopper", "ampere"]


def append_a_token(inputs, **options):
    """Token 4 becomes 9, so the mean of the five is 3."""
    new = torch.full_like(inputs[0], 9)
    return value_of_each(xqa.decode_attention(*inputs, k=0 * new, v=new, impl="jit", **options))[0]


def serve_without_tensor_maps():
    log = Log()
    explanation = xqa.explain(*ramp_inputs([5]), impl="jit")
    assert "_ampere_" in explanation.kernel and "cuTensorMapEncodeTiled failed" in explanation.note
    assert not log.warnings
    return [append_a_token(ramp_inputs([5])) for _ in range(2)], log.warnings


def test_a_refused_tensor_map_falls_back_with_one_warning():
    env = {**simulated(*H100, "--refuse-tensor-maps"), "XQA_KERNEL": "hopper"}
    values, (warning,) = run_isolated(serve_without_tensor_maps, env=env)
    assert values == [3.0, 3.0]
    assert "Ampere kernel" in warning and "cuTensorMapEncodeTiled failed" in warning


def types_by_name():
    return [(type_of_kernel(kernel_type=name), ramp("jit", kernel_type=name)) for name in ("ampere", "hopper")]


@pytest.mark.parametrize("preferred", ["ampere", "hopper"])
def test_a_named_type_overrides_the_environment(preferred):
    served = run_isolated(types_by_name, env={**simulated(*H100), "XQA_KERNEL": preferred})
    assert served == [("ampere", 2.0), ("hopper", 2.0)]


def refusal_of_hopper():
    inputs = ramp_inputs([5])
    explanation = xqa.explain(*inputs, impl="jit", kernel_type="hopper")
    with pytest.raises(xqa.UnsupportedError, match="kernel_type='hopper'") as caught:
        append_a_token(inputs, kernel_type="hopper")
    assert explanation.impl is None and explanation.reasons["jit"] in str(caught.value)
    assert torch.equal(inputs[1].v, ramp_inputs([5])[1].v)
    return str(caught.value)


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [(("--arch", "sm_80"), "needs sm_90"), ((*H100, "--refuse-tensor-maps"), "cuTensorMapEncodeTiled failed")],
)
def test_a_named_type_that_cannot_serve_is_refused_before_any_write(gpu, reason):
    assert reason in run_isolated(refusal_of_hopper, env=simulated(*gpu))


@pytest.mark.parametrize("impl", ["auto", "cpu", "torch"])
def test_a_type_is_refused_where_no_cuda_kernel_runs(impl):
    assert xqa.explain(*ramp_inputs([5]), impl=impl, kernel_type="ampere").impl is None
    with pytest.raises(xqa.UnsupportedError, match="kernel_type names a CUDA kernel"):
        ramp(impl, kernel_type="ampere")
