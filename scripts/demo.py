"""One decode step of Llama-3-8B's shape over a paged cache: what ran, its error and its speed."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import xqa

BATCH, LENGTH, HEADS, KV_HEADS, DIM, BLOCK_SIZE = 16, 4096, 32, 8, 128, 16
LAYERS = 4  # each has its own cache, so that no step finds its keys in the processor's
TOLERANCE = 0.01


def make_cache(device: torch.device) -> xqa.KVBlockArray:
    blocks = BATCH * LENGTH // BLOCK_SIZE
    k, v = torch.randn(2, blocks, KV_HEADS, BLOCK_SIZE, DIM, dtype=torch.bfloat16, device=device)
    block_table = torch.randperm(blocks, dtype=torch.int32, device=device).view(BATCH, -1)
    return xqa.KVBlockArray(k, v, block_table, layout="HND")


def reference(q: torch.Tensor, kv: xqa.KVBlockArray) -> torch.Tensor:
    """Attention as it is defined, in float64."""
    outs = []
    for query, blocks in zip(q.double(), kv.block_table.long(), strict=True):
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2).double() for cache in (kv.k, kv.v))
        weights = (query.view(KV_HEADS, -1, DIM) @ k.mT / DIM**0.5).softmax(-1)
        outs.append((weights @ v).view(HEADS, DIM))
    return torch.stack(outs)


def median_seconds(step: Callable[[], object], device: torch.device) -> float:
    step()
    if device.type == "cuda":  # replayed as a serving engine does, so that Python's time is not counted
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    times = []
    for _ in range(20):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    caches = [make_cache(device) for _ in range(LAYERS)]
    q = torch.randn(BATCH, HEADS, DIM, dtype=torch.bfloat16, device=device)
    seq_lens = torch.full((BATCH,), LENGTH, dtype=torch.int32, device=device)

    choice = xqa.explain(q, caches[0], seq_lens)
    expected = reference(q, caches[0])
    error = float((xqa.decode_attention(q, caches[0], seq_lens) - expected).norm() / expected.norm())
    seconds = median_seconds(lambda: [xqa.decode_attention(q, kv, seq_lens) for kv in caches], device) / LAYERS
    cache_bytes = caches[0].k.nbytes + caches[0].v.nbytes

    name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"Llama-3-8B decode: {BATCH} requests of {LENGTH} tokens, {HEADS}/{KV_HEADS} heads of {DIM}, paged bf16")
    print(f"  device          {name}")
    print(f"  implementation  {choice.impl} ({choice.kernel})")
    print(f"  error           {error:.2%} (relative L2, against float64)")
    print(f"  time            {seconds * 1e3:.3f} ms a layer")
    print(f"  bandwidth       {cache_bytes / seconds / 1e9:.1f} GB/s of KV cache")
    if not error < TOLERANCE:
        sys.exit(f"The error is above {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
