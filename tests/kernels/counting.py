"""What the simulator counts for a decode call. As a script it prints the table of docs/gpu-kernels.md."""

import ctypes
import json
import tempfile
from dataclasses import dataclass

import torch
from support.isolation import run_isolated, simulated

import xqa

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
KERNELS = [("ampere", "sm_80"), ("ampere", "sm_90"), ("hopper", "sm_90")]
LONG = {"seq_lens": [32768], "heads": 32, "kv_heads": 8}
RAGGED = {"seq_lens": [65536] + [1024] * 31, "heads": 32, "kv_heads": 8}


@dataclass
class Counts:
    launches: list
    kv_bytes: int

    def total(self, field):
        return sum(launch[field] for launch in self.launches)

    @property
    def block_bytes(self):
        return self.launches[0]["block_read_bytes"]

    @property
    def bytes_read_per_kv_byte(self):
        return self.total("global_read_bytes") / self.kv_bytes

    @property
    def busiest_over_mean(self):
        return max(self.block_bytes) * len(self.block_bytes) / sum(self.block_bytes)

    def instructions_per_kib_beyond(self, shorter):
        instructions = self.total("warp_instructions") - shorter.total("warp_instructions")
        return 1024 * instructions / (self.kv_bytes - shorter.kv_bytes)


def _count_here(seq_lens, heads=8, kv_heads=1, q_lens=None, storage=BF16, **options):
    """bf16 queries, dim 128 and shuffled 16-token blocks. The counts do not need the blocks to be distinct."""
    torch.manual_seed(0)
    k, v = torch.randn(2, 64, 16, kv_heads, 128).to(storage)
    table = torch.randint(64, (len(seq_lens), -(-max(seq_lens) // 16)), dtype=torch.int32)
    q = torch.randn(sum(q_lens) if q_lens else len(seq_lens), heads, 128, dtype=BF16)
    if q_lens:
        options |= {"cu_seqlens_q": torch.tensor([0, *q_lens]).cumsum(0), "max_q_len": max(q_lens)}
    kv = xqa.KVBlockArray(k, v, table, layout="NHD")

    driver = ctypes.CDLL("libcuda.so.1")
    with tempfile.NamedTemporaryFile("r") as report:
        driver.ptxsimSetReport(report.name.encode())
        xqa.decode_attention(q, kv, torch.tensor(seq_lens, dtype=torch.int32), impl="jit", **options)
        driver.ptxsimSetReport(None)
        launches = [json.loads(line) for line in report]
    visible = sum(min(length, options.get("window", length)) for length in seq_lens)
    return Counts(launches, visible * kv_heads * 2 * 128 * storage.itemsize)


def _count_all_here(calls):
    return [_count_here(**call) for call in calls]


def count(kernel, *calls):
    """A Counts for each call, which is a dict of `_count_here`'s arguments."""
    kind, arch = kernel
    counts = run_isolated(_count_all_here, calls, env={**simulated("--arch", arch), "XQA_KERNEL": kind})
    assert all(kind in each.launches[0]["kernel"] for each in counts)
    return counts


def one_and_two_thousand_tokens(kernel, storage):
    """Eight query heads for each of eight KV heads."""
    return count(kernel, *({"seq_lens": [n], "heads": 64, "kv_heads": 8, "storage": storage} for n in (1024, 2048)))


def main():
    for kernel in KERNELS:
        print(*kernel)
        for storage in (BF16, FP8):
            shorter, longer = one_and_two_thousand_tokens(kernel, storage)
            whole, half = count(
                kernel, *({**LONG, "heads": 64, "seq_lens": [n], "storage": storage} for n in (65536, 32768))
            )
            print(
                f"  {storage}: {longer.instructions_per_kib_beyond(shorter):.1f} instructions per KiB from 1k to 2k,"
                f" {whole.instructions_per_kib_beyond(half):.1f} from 32k to 64k;"
                f" {longer.bytes_read_per_kv_byte:.3f} x KV read; {longer.total('shared_bank_conflicts')} conflicts"
            )
        for name, counts in zip(("long", "ragged"), count(kernel, LONG, RAGGED), strict=True):
            print(
                f"  {name}: {len(counts.block_bytes)} blocks, busiest {counts.busiest_over_mean:.3f} x the mean;"
                f" {counts.bytes_read_per_kv_byte:.3f} x KV read"
            )


if __name__ == "__main__":
    main()
