import pytest
from support.cpus import NEEDS, SUPPORTED


@pytest.fixture(params=NEEDS)
def isa(request, monkeypatch):
    if request.param not in SUPPORTED:
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("XQA_CPU_ISA", request.param)
    return request.param
