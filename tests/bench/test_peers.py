"""Each peer gets arguments that mean the workload. GPU libraries are stood in for by xqa's drop-in calls."""

from types import SimpleNamespace

import pytest
import torch

import xqa
from xqa._cli.bench import measure, peers
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.workloads import Workload
from xqa.compat import flash_attn, flash_attn_3, flash_mla, flashinfer

CPU, BF16 = torch.device("cpu"), torch.bfloat16
RAGGED = Workload("ragged", 8, 2, 64, (150, 20, 20))
DRAFTS = Workload("drafts", 8, 2, 64, (40, 40), q_len=3)
MIXED = Workload("mixed", 8, 2, 64, (40, 40), q_len=(1, 5))
LATENT = Workload("latent", 16, 1, 576, (70, 9), value_dim=512, latent=True)
SPARSE = Workload("sparse", 16, 1, 576, (200, 70), value_dim=512, latent=True, listed=64)
PREFIX = Workload("prefix", 8, 2, 64, (150, 140), shared_prefix=130)


class PlannedDecode:
    """Stands in for FlashInfer's wrapper, reading its index arrays as its documentation says."""

    def __init__(self, workspace, kv_layout, use_tensor_cores):
        self.layout = kv_layout

    def plan(self, indptr, indices, last_page_len, heads, kv_heads, dim, page_size, **options):
        self.table = torch.nn.utils.rnn.pad_sequence(indices.split(indptr.diff().tolist()), batch_first=True)
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len

    def run(self, q, cache, **scales):
        kv = xqa.KVBlockArray(*cache, self.table, layout=self.layout, **scales)
        return xqa.decode_attention(q.unflatten(0, (len(self.table), -1)), kv, self.lengths)


STAND_INS = {
    "flashinfer.decode": SimpleNamespace(
        xqa_batch_decode_with_kv_cache=flashinfer.xqa_batch_decode_with_kv_cache,
        BatchDecodeWithPagedKVCacheWrapper=PlannedDecode,
    ),
    "flash_attn": flash_attn,
    "flash_attn_interface": flash_attn_3,
    "flash_mla": flash_mla,
}


def errors_of(contenders, workload, dtype=BF16):
    given, errors = Inputs(workload, CPU, dtype), {}
    for contender in (each for each in contenders if each.enters(workload)):
        with contender.setting():
            prepared = contender.prepare(given)
            prepared.call()  # a second call owes the same answer
            errors[contender.name] = given.error_of(prepared.result(prepared.call()), contender.format)
    return errors


@pytest.mark.parametrize(
    ("workload", "count"), [(RAGGED, 12), (DRAFTS, 14), (MIXED, 3), (LATENT, 2), (SPARSE, 1)], ids=str
)
def test_gpu_peers(workload, count, monkeypatch):
    monkeypatch.setattr(peers, "optional_module", STAND_INS.get)
    monkeypatch.setattr(peers.flashinfer, "workspace", lambda device, user: torch.zeros(8, dtype=torch.uint8))
    # PyTorch's fused CPU kernel, which stands in for its flash backend, wants values as wide as the keys.
    left_out = ("cuDNN", "flash") if workload.latent else ("cuDNN",)
    entrants = [each for each in peers.peers_on(torch.device("cuda"), BF16) if not each.library.endswith(left_out)]
    errors = errors_of(entrants, workload)
    assert len(errors) == count
    assert max(errors.values()) < measure.TOLERANCE, errors


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("name", peers.ON_CPU)
def test_cpu_peers_that_are_installed(name, dtype):
    module = peers.optional_module(name) or pytest.skip(f"needs {name}")
    contenders = list(module.contenders(dtype))
    errors = [errors_of(contenders, workload, dtype) for workload in (RAGGED, DRAFTS, MIXED, LATENT, PREFIX)]
    assert {name for each in errors for name in each} == {contender.name for contender in contenders}
    assert max(error for each in errors for error in each.values()) < measure.PEER_TOLERANCE, errors
