"""A test that takes `target` or `impl` runs once for each `--impl`, and carries the marker `kernels`."""

import pytest
from support import Target

HOST_IMPLS = ["cpu", "torch"]


def pytest_addoption(parser):
    parser.addoption(
        "--impl",
        action="append",
        choices=["auto", "precompiled", "jit", *HOST_IMPLS],
        help="an implementation to test; may be repeated (default: cpu and torch, or auto and torch on a GPU)",
    )
    parser.addoption("--device", default="cpu", help="where the tensors live")


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels: runs on each --impl, with shapes small enough for the simulator")


def pytest_generate_tests(metafunc):
    own = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "impl" in metafunc.fixturenames and not any("impl" in names for names in own):
        config = metafunc.config
        impls = config.getoption("--impl") or (
            HOST_IMPLS if config.getoption("--device") == "cpu" else ["auto", "torch"]
        )
        metafunc.parametrize("impl", [pytest.param(impl, marks=pytest.mark.kernels) for impl in impls])


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def target(impl, device):
    return Target(impl, device)


@pytest.fixture(params=HOST_IMPLS)
def host(request):
    """Like `target`, for a test that is too large for the simulator or is not about kernels."""
    return Target(request.param, "cpu")
