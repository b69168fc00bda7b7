import pytest
from support import ramp_cache, zero_queries


@pytest.fixture(params=["paged", "linear"])
def attend(request, target):
    """Attention over the ramp, on each kind of cache."""

    def attend(seq_lens, *q_len, **options):
        kv = ramp_cache(seq_lens, request.param, device=target.device)
        return target.decode(zero_queries(len(seq_lens), *q_len), kv, seq_lens, **options)

    return attend
