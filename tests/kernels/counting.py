"""What the simulator and the disassembler count for a call. As a script it prints the tables of docs/gpu-kernels.md."""

import ctypes
import json
import tempfile
from dataclasses import dataclass

import machine_code
import torch
from support.formats import FORMATS, FP8, Format
from support.isolation import run_isolated, simulated

import xqa

BF16 = torch.bfloat16
KERNELS = [("ampere", "sm_80"), ("ampere", "sm_90"), ("hopper", "sm_90")]
LLAMA = {"heads": 32, "kv_heads": 8}
LATENT = {"kv_heads": 1, "dim": 576, "v_dim": 512}
MLA_128 = {"heads": 128, "distinct": True, **LATENT}
LATENT_ROWS = "bf16_d576_v512_rows64"
WGMMA_KERNELS = [f"xqa_hopper_{LATENT_ROWS}", "xqa_hopper_bf16_d128_rows64"]

LONG = {"seq_lens": [32768], **LLAMA}
RAGGED = {"seq_lens": [65536] + [1024] * 31, **LLAMA}
SHORT = {"seq_lens": [1024], **LLAMA}
PADDED = {"seq_lens": [1024] * 8 + [0] * 248, **LLAMA}
PREFILL = {"seq_lens": [1536], "q_lens": [1536], **LLAMA}
DECODES = {"seq_lens": [2048] * 31, **LLAMA}
CHUNK = {"seq_lens": [2048], "q_lens": [16], **LLAMA}
MIXED = {"seq_lens": [2048] * 32, "q_lens": [1] * 31 + [16], **LLAMA}
SPARSE = {
    **{"seq_lens": [32768] * 8, "listed": 2048, "heads": 128, "with_qv": True},
    **{"dim": 64, "v_dim": 512, "v_form": Format(FP8, torch.float32, 128)},
}
SMALL_CALLS = {
    "short": SHORT,
    "short, FP8": {**SHORT, "form": Format(FP8)},
    "short, group 8": {**SHORT, "heads": 64},
    "short, group 8, FP8": {**SHORT, "heads": 64, "form": Format(FP8)},
    "4 drafts": {"seq_lens": [4096], "q_lens": [4], **LLAMA},
    "shard": {"seq_lens": [4096]},
    "latent, 16 heads": {"seq_lens": [4096], "heads": 16, **LATENT},
    "latent, 128 heads": {"seq_lens": [4096], "heads": 128, **LATENT},
}


@dataclass
class Counts:
    launches: list
    kv_bytes: int  # with their scales, of the tokens that are seen

    def named(self, *parts):
        return [launch for launch in self.launches if any(part in launch["kernel"] for part in parts)]

    @property
    def attention(self):
        (launch,) = self.named("ampere", "hopper")
        return launch

    def total(self, field):
        return sum(launch[field] for launch in self.launches)

    @property
    def instructions(self):
        return self.total("warp_instructions")

    @property
    def bytes_read_per_kv_byte(self):
        return self.total("global_read_bytes") / self.kv_bytes

    @property
    def dram_bytes_per_kv_byte(self):
        """What the attention kernel's reads miss in L2. Partial results are read by the merge."""
        return self.attention["l2_missed_bytes"] / self.kv_bytes

    @property
    def blocks_at_work(self):
        return sum(copied > 0 for copied in self.attention["block_copied_bytes"])

    def busiest_over_mean(self, field):
        """Idle blocks count towards the mean."""
        return max(self.attention[field]) * len(self.attention[field]) / sum(self.attention[field])

    def instructions_per_kib_beyond(self, shorter):
        return 1024 * (self.instructions - shorter.instructions) / (self.kv_bytes - shorter.kv_bytes)


def _pool(blocks, form, kv_heads, dim, layout):
    """Blocks of ones, and their scales."""
    shape = (blocks, 16, kv_heads) if layout == "NHD" else (blocks, kv_heads, 16)
    storage = form.storage or BF16
    if "float4" in str(storage):
        stored = torch.full((*shape, dim // 2), 0x22, dtype=torch.uint8).view(storage)
    else:
        stored = torch.ones(*shape, dim, dtype=BF16).to(storage)
    return stored, form.scale and torch.ones(*shape, dim // (form.group or dim)).to(form.scale)


def _count_here(
    seq_lens, heads=8, kv_heads=1, q_lens=None, dim=128, v_dim=None, form=None, v_form=None, layout="NHD", **options
):
    """bf16 queries and shuffled 16-token blocks, which repeat unless `distinct`. With `v_dim` alone, V lies in K."""
    torch.manual_seed(0)
    form = form or Format(BF16)
    needed = torch.arange(-(-max(seq_lens) // 16)) * 16 < torch.tensor(seq_lens)[:, None]
    blocks = int(needed.sum()) if options.pop("distinct", False) else 64
    table = torch.zeros(needed.shape, dtype=torch.int32)
    table[needed] = torch.randperm(int(needed.sum()), dtype=torch.int32) % blocks
    k, k_scales = _pool(blocks, form, kv_heads, dim, layout)
    values_in_keys = v_dim and not v_form
    v, v_scales = (
        (k[..., :v_dim], None) if values_in_keys else _pool(blocks, v_form or form, kv_heads, v_dim or dim, layout)
    )
    kv = xqa.KVBlockArray(k, v, table, layout=layout, k_token_scales=k_scales, v_token_scales=v_scales)

    tokens = sum(q_lens) if q_lens else len(seq_lens)
    q = torch.randn(tokens, heads, dim, dtype=BF16)
    if q_lens:
        options |= {"cu_seqlens_q": torch.tensor([0, *q_lens]).cumsum(0), "max_q_len": max(q_lens)}
    if options.pop("with_qv", False):
        options["qv"] = torch.randn(tokens, heads, v_dim, dtype=BF16)
    if options.pop("with_rope", False):
        new, angles = torch.randn(tokens, kv_heads, dim, dtype=BF16), torch.randn(max(seq_lens), dim // 2)
        options |= {"k": new, "v": new, "rope": xqa.Rope(angles.cos(), angles.sin())}
    listed = options.pop("listed", None)
    if listed:
        options["token_indices"] = torch.stack([torch.randperm(length)[:listed] for length in seq_lens]).int()

    function, driver = options.pop("function", xqa.decode_attention), ctypes.CDLL("libcuda.so.1")
    with tempfile.NamedTemporaryFile("r") as report:
        driver.ptxsimSetReport(report.name.encode())
        function(q, kv, torch.tensor(seq_lens, dtype=torch.int32), impl="jit", **options)
        driver.ptxsimSetReport(None)
        launches = [json.loads(line) for line in report]

    reach = listed or options.get("window") or options.get("chunk") or max(seq_lens)
    seen = sum(min(length, reach) for length in seq_lens) - options.get("shared_prefix", 0) * (len(seq_lens) - 1)
    stored = [tensor for tensor in (k, k_scales, None if values_in_keys else v, v_scales) if tensor is not None]
    return Counts(launches, seen * sum(tensor.nbytes for tensor in stored) // (blocks * 16))


def _count_all_here(calls):
    return [_count_here(**call) for call in calls]


def count(kernel, *calls, sms=0):
    """A Counts for each call, which is a dict of `_count_here`'s arguments."""
    kind, arch = kernel
    counts = run_isolated(
        _count_all_here, calls, env={**simulated("--arch", arch, "--sms", str(sms)), "XQA_KERNEL": kind}
    )
    assert all(each.named(kind) == each.named("ampere", "hopper") for each in counts)
    return counts


def further_tokens(kernel, length, **call):
    """Counts for one request of `length` tokens, and for one of twice that."""
    return count(kernel, *({"heads": 64, "kv_heads": 8, **call, "seq_lens": [n]} for n in (length, 2 * length)))


def instructions_per_token(kernel, form):
    """For one KV head, between two lengths that both keep the whole grid at work; and bytes read over KV bytes."""
    shorter, longer = further_tokens(kernel, 32768, form=form, layout="HND", heads=32)
    assert shorter.blocks_at_work == longer.blocks_at_work
    return (longer.instructions - shorter.instructions) / (8 * 32768), longer.bytes_read_per_kv_byte


def print_large_calls(kernel):
    for storage in (BF16, FP8):
        shorter, longer = further_tokens(kernel, 1024, form=Format(storage))
        half, whole = further_tokens(kernel, 32768, form=Format(storage))
        print(
            f"  {storage}: {longer.instructions_per_kib_beyond(shorter):.1f} instructions per KiB from 1k to 2k,"
            f" {whole.instructions_per_kib_beyond(half):.1f} from 32k to 64k;"
            f" {whole.total('shared_bank_conflicts')} conflicts"
        )
    calls = {"32 MB": {"seq_lens": [8192], "heads": 64, "kv_heads": 8}, "long": LONG, "ragged": RAGGED}
    for name, counts in zip(calls, count(kernel, *calls.values()), strict=True):
        print(
            f"  {name}: {counts.blocks_at_work} blocks, busiest {counts.busiest_over_mean('block_read_bytes'):.3f};"
            f" {counts.bytes_read_per_kv_byte:.3f} x KV read"
        )


def print_serving_calls(kernel):
    small = count(kernel, *SMALL_CALLS.values())
    for name, counts in zip(SMALL_CALLS, small, strict=True):
        print(f"  {name}: {counts.blocks_at_work} blocks; merge in {counts.launches[-1]['round_trips']} round trips")
    short = small[0].attention
    before = machine_code.instructions_before_first_copy(short["kernel"])
    print(f"  before the first copy: {short['round_trips_before_first_copy']} round trips, {before} instructions")
    large, appending = (
        each.attention for each in count(kernel, {"seq_lens": [64] * 256}, {**SHORT, "with_rope": True})
    )
    print(f"  with a batch of 256: {large['round_trips_before_first_copy']} round trips")
    print(f"  after the append: {appending['round_trips_after_dependency']} round trips")
    for name, counts in zip(("padded", "prefill"), count(kernel, PADDED, PREFILL), strict=True):
        by_bytes, by_work = map(counts.busiest_over_mean, ("block_read_bytes", "block_warp_instructions"))
        print(f"  {name}: busiest {by_bytes:.3f} by bytes, {by_work:.3f} by instructions")
    mixed, decodes, chunk = (counts.instructions for counts in count(kernel, MIXED, DECODES, CHUNK))
    print(f"  mixed: {mixed / (decodes + chunk):.3f} x its parts")
    print(
        f"  latent: {small[-1].attention['opcodes'].get('ldmatrix', 0) / (2 * 4096 // 16):.0f} ldmatrix for each tile"
    )
    for heads in (16, 128):
        (counts,) = count(kernel, {"seq_lens": [4096] * 8, "heads": heads, **LATENT})
        print(f"  mla-{heads}: {counts.blocks_at_work} blocks, {counts.bytes_read_per_kv_byte:.2f} x KV read")


def print_latent_traffic(kernel):
    batches = {"1 x 4k": [4096], "8 x 4k": [4096] * 8, "77 x 2k": [2048] * 77, "256 x 1k": [1024] * 256}
    batches["ragged"] = [512 + 997 * index % 3072 for index in range(100)]
    for name, lengths in batches.items():
        (counts,) = count(kernel, {"seq_lens": lengths, **MLA_128})
        print(f"  128 latent heads, {name}: {counts.dram_bytes_per_kv_byte:.3f} x KV from DRAM", flush=True)


def print_machine_code():
    for name in WGMMA_KERNELS:
        turn = machine_code.wgmma_turn(name)
        print(f"  {name}: a turn has {len(turn)} instructions, {machine_code.count('R2UR', turn)} R2UR")
    for kind in ("ampere", "hopper"):
        output, partial = map(len, machine_code.epilogues(f"xqa_{kind}_{LATENT_ROWS}"))
        print(f"  {kind}, latent epilogue: {output} instructions for an output, {partial} for a partial result")


def print_formats(kernel):
    for name, form in {"bf16": Format(BF16), "fp8": Format(FP8), "int8": Format(torch.int8), **FORMATS}.items():
        instructions, read = instructions_per_token(kernel, form)
        print(f"  {name}: {instructions:.1f} instructions for each token; {read:.3f} x KV read")
    calls = {
        "nvfp4, NHD": {**LONG, "form": FORMATS["nvfp4"]},
        "listed": {"seq_lens": [32768] * 16, "listed": 2048, **LLAMA},
        "sparse": SPARSE,
        "prefix": {"seq_lens": [8192 + 256] * 32, "shared_prefix": 8192, **LLAMA},
    }
    for name, counts in zip(calls, count(kernel, *calls.values()), strict=True):
        copied = sum(sum(launch["block_copied_bytes"]) for launch in counts.launches)
        print(f"  {name}: {copied / counts.kv_bytes:.3f} x KV copied, {counts.bytes_read_per_kv_byte:.3f} x read")


def main():
    for kernel in KERNELS:
        print(*kernel, flush=True)
        print_large_calls(kernel)
        if "sm_90" in kernel:
            print_serving_calls(kernel)
            print_latent_traffic(kernel)
    print("machine code")
    print_machine_code()
    print("formats")
    print_formats(("ampere", "sm_90"))


if __name__ == "__main__":
    main()
