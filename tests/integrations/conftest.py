import pytest
import torch

import xqa


@pytest.fixture
def xqa_calls(monkeypatch):
    """The arguments of every call that `xqa.decode_attention` runs. One that it refuses is left out."""
    calls, decode_attention = [], xqa.decode_attention

    def recording(q, kv, seq_lens, **options):
        result = decode_attention(q, kv, seq_lens, **options)
        calls.append({"q": q, "kv": kv, "seq_lens": seq_lens, **options})
        return result

    monkeypatch.setattr(xqa, "decode_attention", recording)
    return calls


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def pytest_ignore_collect(config):
    """No test here has that marker, and importing transformers would cost each such run several seconds."""
    return config.option.markexpr == "kernels" or None
