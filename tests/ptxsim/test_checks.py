"""Each check catches a planted fault under every seed, names its source line, and passes the correct twin.

A case is one kernel body. The twin is compiled from the same text with OK set, and `// here` marks the lines of which
the report must name at least one.
"""

import re
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
from simulator import DriverError, TensorMap, aligned, gpu, zeros

PRELUDE = r"""
struct alignas(64) Map { char bytes[128]; };
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define COPY(to, from) PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(SHARED(to)), "l"(from))
#define COMMIT() PTX("cp.async.commit_group;")
#define WAIT(groups) PTX("cp.async.wait_group %0;", "n"(groups))
#define PROXY_FENCE() PTX("fence.proxy.async.shared::cta;")
#define INIT(b, count) PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(SHARED(bar + b)), "r"(count))
#define ARRIVE(b) PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(SHARED(bar + b)))
#define EXPECT(b, n) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(SHARED(bar + b)), "r"(n))
#define TRY "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; "
#define AWAIT(b, parity) PTX(TRY "@!p bra again; }", "r"(SHARED(bar + b)), "r"(+parity))
#define TRY_ONCE(b, parity) PTX(TRY "}", "r"(SHARED(bar + b)), "r"(+parity))
#define SET_UP(full, empty) if (t == 0) { INIT(0, full); INIT(1, empty); } __syncthreads()
#define TMA(to, at) PTX("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes" \
    " [%0], [%1, {%2}], [%3];", "r"(SHARED(to)), "l"(&map), "r"(at), "r"(SHARED(bar)))
#define BULK_STORE() PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512; cp.async.bulk.commit_group;", \
    "l"(out), "r"(SHARED(s)))
#define BULK_WAIT() PTX("cp.async.bulk.wait_group 0;")
#define DESCRIPTOR "l"(SHARED(s) >> 4 | 8ull << 16)
#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define WGMMA_FENCE() asm volatile("wgmma.fence.sync.aligned;" : SUMS :: "memory")
#define WGMMA() asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0," \
    " 0; wgmma.commit_group.sync.aligned;" : SUMS : DESCRIPTOR : "memory")
#define WGMMA_WAIT(groups) asm volatile("wgmma.wait_group.sync.aligned " #groups ";" : SUMS :: "memory")
#define WGMMA_INPUT() float d[4] = {}; s[t] = 0; PROXY_FENCE(); __syncthreads()
extern "C" __global__ void kernel(int* out, int* in, int* flag, int zero, const __grid_constant__ Map map) {
  extern __shared__ __align__(1024) int s[];
  auto* bar = reinterpret_cast<unsigned long long*>(s + 256);
  const int t = threadIdx.x, b = blockIdx.x;
"""
SHARED_BYTES = 1040
IN = np.arange(256, dtype=np.int32)
T = IN[:128]


@dataclass
class Case:
    report: str
    body: str
    result: object = None  # What the twin leaves in `out`.
    grid: int = 1
    overlapping: bool = False


LAST_BLOCK_SUMS = """
    if (t == 0) out[1 + b] = b;
    if (t == 0) {{ {release}; s[0] = {count}; {acquire}; }}
    __syncthreads();
    if (s[0] == 3 && t == 64) out[0] = out[1] + out[2] + out[3] + out[4];  // here"""


def last_block_sums(release="__threadfence()", count="atomicAdd(flag, 1)", acquire="__threadfence()"):
    body = LAST_BLOCK_SUMS.format(release=release, count=count, acquire=acquire)
    return Case("race between blocks", body, [6, 0, 1, 2, 3], grid=4)


CASES = {
    "read past a tensor": Case("out of bounds", "out[t] = in[t + 128 + !OK];  // here", T + 128),
    "write before a tensor": Case("out of bounds", "out[t - !OK] = t;  // here", T),
    "write to an input": Case("write to read-only memory", "(OK ? out : in)[t] = t;  // here", T),
    "past shared memory": Case("out of bounds.*shared", "s[t + 132 + !OK] = t;  // here"),
    "past local memory": Case(
        "out of bounds.*local",
        "int a[64]; for (int i = 0; i < 64; ++i) a[i] = in[i];\nout[t] = a[zero + (OK ? 63 : 64)];  // here",
        [63] * 128,
    ),
    "past the parameters": Case("out of bounds.*parameter", "out[t] = map.bytes[t + !OK];  // here"),
    "cp.async past a tensor": Case("out of bounds", "COPY(s + t, in + t + 128 + !OK);  // here"),
    "misaligned vector": Case("misaligned", "if (t == 0) *(int4*)out = *(int4*)(in + (OK ? 4 : 2));  // here", IN[4:8]),
    "misaligned matrix row": Case(
        "misaligned",
        """s[t] = t; __syncthreads(); unsigned row = SHARED(s) + t % 8 * 16 + (OK ? 0 : 8); int value;
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(value) : "r"(row));  // here
        out[t] = value;""",
        T % 32,
    ),
    "no __syncthreads": Case(
        "shared-memory race",
        "s[t] = t;  // here\nif (OK) __syncthreads(); else __syncwarp();\nout[t] = s[t ^ 32];",
        T ^ 32,
    ),
    "no __syncwarp": Case("shared-memory race", "s[t] = t;  // here\nif (OK) __syncwarp();\nout[t] = s[t ^ 1];", T ^ 1),
    "shuffle is no barrier": Case(
        "shared-memory race",
        "s[t] = t;  // here\nint u = __shfl_xor_sync(~0u, t, 1); if (OK) __syncwarp();\nout[t] = s[u];",
        T ^ 1,
    ),
    "__syncwarp of the wrong lanes": Case(
        "shared-memory race",
        "s[t] = t;  // here\n__syncwarp(0xFFFFu << (t & 16));\nout[t] = s[t ^ (OK ? 8 : 16)];",
        T ^ 8,
    ),
    "write after read": Case(
        "shared-memory race",
        "s[t] = t; __syncthreads();\nout[t] = s[t ^ 32];  // here\nif (OK) __syncthreads();\ns[t] = -1;",
        T ^ 32,
    ),
    "two writers": Case("shared-memory race", "((char*)s)[OK ? t : t / 2] = t;  // here"),
    "bar.arrive does not wait": Case(
        "shared-memory race",
        """s[t] = t;  // here
        if (t < 64) PTX("bar.sync 1, 128;"); else PTX("bar.arrive 1, 128;");
        if (OK ? t < 64 : t >= 64) out[t] = s[t ^ 64];""",
        T[:64] + 64,
    ),
    "plain read of a counter": Case(
        "shared-memory race",
        """if (t == 0) s[0] = 0; __syncthreads(); atomicAdd(s, 1); if (OK) __syncthreads();
        out[t] = s[zero];  // here""",
        [128] * 128,
    ),
    "no cp.async wait": Case(
        "shared-memory race",
        "COPY(s + t, in + t);  // here\nCOMMIT(); if (OK) WAIT(0); __syncthreads(); out[t] = s[t];",
        T,
    ),
    "cp.async wait a group short": Case(
        "shared-memory race",
        """COPY(s + t, in + t);  // here
        COMMIT(); COPY(s + 128 + t, in + t); COMMIT(); WAIT(OK ? 1 : 2); out[t] = s[t];""",
        T,
    ),
    "cp.async never committed": Case(
        "shared-memory race", "COPY(s + t, in + t);  // here\nif (OK) COMMIT(); WAIT(0); out[t] = s[t];", T
    ),
    "barrier before the cp.async wait": Case(
        "shared-memory race",
        "COPY(s + t, in + t);  // here\nCOMMIT(); __syncwarp(); WAIT(0); if (OK) __syncwarp(); out[t] = s[t ^ 1];",
        T ^ 1,
    ),
    "cp.async over unread data": Case(
        "shared-memory race",
        "s[t] = t; __syncwarp(); out[t] = s[t ^ 1]; if (OK) __syncwarp();\nCOPY(s + t, in + t);  // here",
        T ^ 1,
    ),
    "mbarrier does not track the cp.async": Case(
        "shared-memory race",
        """SET_UP(128, 1); COPY(s + t, in + t);  // here
        if (OK) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(SHARED(bar))); else ARRIVE(0);
        AWAIT(0, 0); out[t] = s[t ^ 64];""",
        T ^ 64,
    ),
    "cp.async.mbarrier.arrive is no arrival without .noinc": Case(
        "deadlock",
        """SET_UP(128, 1); COPY(s + t, in + t); PTX("cp.async.mbarrier.arrive.shared.b64 [%0];", "r"(SHARED(bar)));
        if (OK) ARRIVE(0);
        AWAIT(0, 0); out[t] = s[t ^ 64];  // here""",
        T ^ 64,
    ),
    "mbarrier used before its initialisation is seen": Case(
        "shared-memory race|no mbarrier has been initialised",
        "if (t == 0) INIT(0, 128); if (OK) __syncthreads();\nARRIVE(0);  // here",
    ),
    "no mbarrier wait": Case(
        "shared-memory race",
        """SET_UP(1, 1); if (t == 0) { EXPECT(0, 512); TMA(s, 4); }  // here
        __syncthreads(); if (OK) AWAIT(0, 0); out[t] = s[t];""",
        T + 4,
    ),
    "wrong parity": Case(
        "shared-memory race",
        "SET_UP(1, 1); if (t == 0) { EXPECT(0, 512); TMA(s, 0); }  // here\nAWAIT(0, !OK); out[t] = s[t];",
        T,
    ),
    "try_wait's answer ignored": Case(
        "shared-memory race",
        """SET_UP(1, 1); if (t == 0) { EXPECT(0, 512); TMA(s, 0); }  // here
        if (OK) AWAIT(0, 0); else TRY_ONCE(0, 0); out[t] = s[t];""",
        T,
    ),
    "too few bytes expected": Case(
        "shared-memory race",
        """SET_UP(1, 1); if (t == 0) { EXPECT(0, OK ? 1024 : 512); TMA(s, 0); TMA(s + 128, 128); }  // here
        AWAIT(0, 0); out[t] = s[128 + t];""",
        T + 128,
    ),
    "too many bytes expected": Case(
        "deadlock.*lacks 0 arrivals and 16 bytes",
        "SET_UP(1, 1); if (t == 0) { EXPECT(0, OK ? 512 : 528); TMA(s, 0); }\nAWAIT(0, 0);  // here",
    ),
    "stage released by one lane for all": Case(
        "shared-memory race",
        """SET_UP(1, 4); if (t == 0) { EXPECT(0, 512); TMA(s, 0); }
        AWAIT(0, 0); out[t] = s[t]; if (OK) __syncwarp(); if (t % 32 == 0) ARRIVE(1);
        if (t == 0) { AWAIT(1, 0); EXPECT(0, 512); TMA(s, 128); }  // here
        AWAIT(0, 1); out[t] += s[t];""",
        2 * T + 128,
    ),
    "mbarrier overwritten": Case(
        "overwritten", "SET_UP(128, 1); if (t == 0) s[OK ? 255 : 256] = 0; __syncthreads();\nARRIVE(0);  // here"
    ),
    "mbarrier never initialised": Case("no mbarrier has been", "if (OK) { SET_UP(128, 1); }\nARRIVE(0);  // here"),
    "mbarrier initialised twice": Case("initialised again", "if (t == 0) { INIT(0, 1); INIT(OK, 1); }  // here"),
    "misaligned mbarrier": Case(
        "misaligned mbarrier", "bar = (unsigned long long*)(s + (OK ? 2 : 1));\nSET_UP(1, 1);  // here"
    ),
    "too many arrivals": Case(
        "2 arrivals where phase 0 lacks 1",
        """SET_UP(1 + OK, 1);
        if (t == 0) PTX("mbarrier.arrive.shared.b64 _, [%0], 2;", "r"(SHARED(bar)));  // here""",
    ),
    "exit with a store in flight": Case("in flight", "if (t == 0) { BULK_STORE(); if (OK) BULK_WAIT(); }  // here"),
    "phase overrun": Case(
        "mbarrier overrun", "SET_UP(1, 1); if (t == 0) { ARRIVE(0); if (OK) AWAIT(0, 0); ARRIVE(0); }  // here"
    ),
    "exit with a load in flight": Case(
        "in flight", "SET_UP(1, 1); if (t == 0) { EXPECT(0, 512); TMA(s, 0); }  // here\nif (OK) AWAIT(0, 0);"
    ),
    "misaligned TMA destination": Case(
        "misaligned", "SET_UP(1, 1); if (t == 0) { EXPECT(0, 512); TMA(s + (OK ? 32 : 16), 0); }  // here\nAWAIT(0, 0);"
    ),
    "TMA over a store, unfenced": Case(
        "missing fence.proxy.async",
        """s[t] = -1; if (OK) PROXY_FENCE(); SET_UP(1, 1);
        if (t == 0) { EXPECT(0, 512); TMA(s, 0); }  // here
        AWAIT(0, 0); out[t] = s[t];""",
        T,
    ),
    "proxy fence too early": Case(
        "missing fence.proxy.async",
        """if (!OK) PROXY_FENCE(); s[t] = t; if (OK) PROXY_FENCE(); __syncthreads();
        if (t == 0) { BULK_STORE(); BULK_WAIT(); }  // here""",
        T,
    ),
    "bulk store's source reused": Case(
        "shared-memory race",
        """s[t] = t; PROXY_FENCE(); __syncthreads(); if (t == 0) { BULK_STORE(); if (OK) BULK_WAIT(); }
        __syncthreads(); s[t] = -1;  // here""",
        T,
    ),
    "wgmma input unfenced": Case(
        "missing fence.proxy.async",
        """float d[4] = {}; s[t] = 0;  // here
        if (OK) PROXY_FENCE(); __syncthreads(); WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); out[t] = d[0] + 1;""",
        [1] * 128,
    ),
    "proxy fence before the cp.async has landed": Case(
        "missing fence.proxy.async",
        """float d[4] = {}; COPY(s + t, flag + t);  // here
        COMMIT(); if (!OK) PROXY_FENCE(); WAIT(0); if (OK) PROXY_FENCE(); __syncthreads();
        WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); out[t] = d[0] + 1;""",
        [1] * 128,
    ),
    "wgmma input unfenced after an mbarrier": Case(
        "missing fence.proxy.async",
        """float d[4] = {}; SET_UP(128, 1); COPY(s + t, flag + t);  // here
        PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(SHARED(bar))); AWAIT(0, 0); if (OK) PROXY_FENCE();
        WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); out[t] = d[0] + 1;""",
        [1] * 128,
    ),
    "wgmma input overwritten after one warp's wait": Case(
        "shared-memory race",
        """WGMMA_INPUT(); WGMMA_FENCE(); WGMMA(); if (!OK) __syncthreads(); WGMMA_WAIT(0); if (OK) __syncthreads();
        if (t == 32) s[0] = 1;  // here
        out[t] = d[0] + 1;""",
        [1] * 128,
    ),
    "no wgmma wait": Case(
        "missing wgmma.wait_group",
        """WGMMA_INPUT(); WGMMA_FENCE(); WGMMA(); if (OK) WGMMA_WAIT(0); else WGMMA_WAIT(1);
        out[t] = d[0] + 1;  // here""",
        [1] * 128,
    ),
    "no wgmma.fence": Case(
        "missing wgmma.fence",
        """WGMMA_INPUT(); WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); d[0] += t; if (OK) WGMMA_FENCE();
        WGMMA(); WGMMA_WAIT(0); out[t] = d[0];  // here""",
        T,
    ),
    "wgmma's operand overwritten": Case(
        "shared-memory race",
        """WGMMA_INPUT(); WGMMA_FENCE(); WGMMA(); if (OK) WGMMA_WAIT(0); __syncthreads();
        s[t] = 1;  // here
        WGMMA_WAIT(0); out[t] = d[0] + 1;""",
        [1] * 128,
    ),
    "wgmma by part of a warpgroup": Case(
        "partial collective",
        "WGMMA_INPUT(); if (OK || t < 96) { WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); out[t] = d[0]; }  // here",
    ),
    "warps differ in their descriptors": Case(
        "partial collective.*descriptors",
        """WGMMA_INPUT(); int* tile = s + (OK ? 0 : t / 96 * 4);
        { int* s = tile; WGMMA_FENCE(); WGMMA(); WGMMA_WAIT(0); out[t] = d[0]; }  // here""",
    ),
    "no release": last_block_sums(release="if (OK) __threadfence()"),
    "no acquire": last_block_sums(acquire="if (OK) __threadfence()"),
    "release at block scope": last_block_sums(release="if (OK) __threadfence(); else __threadfence_block()"),
    "counter at block scope": last_block_sums(
        count="OK ? atomicAdd(flag, 1) : atomicAdd_block(flag, 1)", acquire="__threadfence();  // here\n"
    ),
    "relaxed instead of acq_rel": Case(
        "race between blocks",
        """if (t == 32) out[1 + b] = b; __syncthreads(); int count = 0;
        if (t == 0 && OK) asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(count) : "l"(flag) : "memory");
        if (t == 0 && !OK) count = atomicAdd(flag, 1);
        if (count == 3) out[0] = out[1] + out[2] + out[3] + out[4];  // here""",
        [6, 0, 1, 2, 3],
        grid=4,
    ),
    "release covers one thread only": Case(
        "race between blocks|global-memory race",
        """if (t == 1) out[1 + b] = b; __threadfence(); if (OK) __syncthreads();
        if (t == 0 && atomicAdd(flag, 1) == 3) { __threadfence();
        out[0] = out[1] + out[2] + out[3] + out[4]; }  // here""",
        [6, 0, 1, 2, 3],
        grid=4,
    ),
    "blocks write one place": Case("race between blocks", "if (t == 0) out[OK ? b : 0] = b + 1;  // here", [1, 2], 2),
    "warps share global memory": Case(
        "global-memory race", "flag[t] = t;  // here\nif (OK) __syncthreads();\nout[t] = flag[t ^ 32];", T ^ 32
    ),
    "stale read-only cache": Case(
        "non-coherent",
        "flag[t] = t;  // here\n__syncthreads();\nout[t] = OK ? flag[t ^ 1] : __ldg(flag + (t ^ 1));",
        T ^ 1,
    ),
    "shuffle that half a warp skips": Case(
        "partial collective",
        "if (t % 32 < 16) out[t] = __shfl_xor_sync(OK ? 0xFFFF : ~0u, t, 1);  // here\n__syncthreads();",
        T[:16] ^ 1,
    ),
    "shuffle from an exited lane": Case(
        "partial collective",
        "if (t % 32 >= 16) return;\nout[t] = __shfl_xor_sync(~0u, t, OK ? 1 : 16);  // here",
        T[:16] ^ 1,
    ),
    "lane outside its mask": Case(
        "partial collective", "out[t] = __ballot_sync(OK ? ~0u : ~1u, t == 1);  // here", [2]
    ),
    "matrix instruction with exited lanes": Case(
        "partial collective",
        """if (t >= (OK ? 96 : 100)) return; int value;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(value) : "r"(t));  // here
        out[t] = value;""",
    ),
    "barrier that part of a warp skips": Case(
        "partial collective",
        'if (t < (OK ? 32 : 16)) PTX("bar.sync 1, 32;");  // here\nout[t] = t; __syncthreads();  // here',
        T,
    ),
    "warps differ in a barrier's count": Case(
        "thread count", 'if (t < 64) PTX("bar.sync 1, %0;", "r"(OK || t < 32 ? 64 : 96));  // here'
    ),
    "lanes differ in a barrier's number": Case(
        "lanes disagree", 'PTX("bar.sync %0, 64;", "r"(1 + (OK ? t / 64 : t % 2)));  // here'
    ),
    "bar.arrive for no threads": Case(
        "above 0", 'PTX("bar.arrive %0, %1;", "r"(t / 32), "r"(zero + 32 * OK));  // here'
    ),
    "bar.red meets bar.sync": Case(
        "another form",
        r"""if (t < (OK ? 128 : 32)) asm volatile(  // here
          "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p; }"
          : "=r"(out[t]) : "r"(1 + t / 64), "r"(zero + 64), "r"(+(t % 4 == 0 && t < 80)));  // here
        else PTX("bar.sync %0, 64;", "r"(1 + t / 64));  // here""",
        [16] * 64 + [4] * 64,
    ),
    "warps at different barriers": Case(
        "deadlock", 'PTX("bar.sync %0, 128;", "r"(OK ? 1 : 1 + t / 64));  // here\nout[t] = t;', T
    ),
    "spinning on another block": Case(
        "deadlock",
        "if (t == 0) { atomicAdd(flag, 1); while (*(volatile int*)flag < (OK ? 1 : 2)) {} }  // here",
        grid=2,
    ),
    "read before the grid dependency": Case(
        "before griddepcontrol.wait",
        """if (OK) PTX("griddepcontrol.wait;");
        int value = in[t];  // here
        PTX("griddepcontrol.wait;"); out[t] = value;""",
        T,
        overlapping=True,
    ),
    "TMA before the grid dependency": Case(
        "before griddepcontrol.wait",
        """if (OK && t == 32) PTX("griddepcontrol.wait;"); SET_UP(1, 1);
        if (t == 0) { EXPECT(0, 512); TMA(s, 0); }  // here
        AWAIT(0, 0);""",
        overlapping=True,
    ),
    "trap": Case("traps", "if (zero == OK) __trap();  // here"),
}


def source_of(case, ok):
    return f"#define OK {int(ok)}{PRELUDE}{case.body}\n}}"


def launch(case, ok, seed):
    device, out, values = gpu("sm_90"), zeros(128), aligned(IN)
    values.flags.writeable = False
    arguments = out, values, zeros(128), 0, TensorMap(device, values, [128])
    shape = {"grid": case.grid, "block": 128, "shared": SHARED_BYTES}
    device.launch(device.compile(source_of(case, ok)), *arguments, **shape, seed=seed, overlapping=case.overlapping)
    return out


@pytest.mark.parametrize("name", CASES)
def test_fault_is_reported_at_its_line(name):
    case = CASES[name]
    marked = {i + 1 for i, line in enumerate(source_of(case, False).splitlines()) if line.endswith("// here")}
    for seed in range(3):
        with pytest.raises(DriverError, match=f"(?s){case.report}") as caught:
            launch(case, False, seed)
        assert marked & {int(line) for line in re.findall(r"test\.cu:(\d+)", str(caught.value))}


@pytest.mark.parametrize("name", CASES)
def test_correct_twin_passes(name):
    case = CASES[name]
    for seed in range(8):
        out = launch(case, True, seed)
        if case.result is not None:
            np.testing.assert_array_equal(out[: len(case.result)], case.result)


WAIT, RELEASE = 'PTX("griddepcontrol.wait;");', 'PTX("griddepcontrol.launch_dependents;");'


@pytest.mark.parametrize(
    ("previous", "early", "same_memory", "passes"),
    [
        (WAIT + RELEASE, "in", True, True),
        (WAIT, "in", True, True),
        (WAIT + RELEASE, "flag", True, False),
        (WAIT + RELEASE, "in", False, False),
        (RELEASE + WAIT, "in", True, False),
        ("", "in", True, False),
    ],
)
def test_an_input_may_be_read_early_only_behind_a_launch_that_waited(previous, early, same_memory, passes):
    device, out, values = gpu("sm_90"), zeros(128), aligned(IN)
    values.flags.writeable = False
    arguments = out, values, zeros(128), 0, TensorMap(device, values, [128])
    bodies = previous, f"const int value = {early}[t]; {WAIT} out[t] = value;"
    first, second = (device.compile(source_of(Case("", body), True)) for body in bodies)
    device.launch(first, *arguments, overlapping=True)
    with nullcontext() if passes else pytest.raises(DriverError, match=r"before griddepcontrol\.wait"):
        device.launch(second, *arguments, block=128, overlapping=True, adopts=not same_memory)
        np.testing.assert_array_equal(out, T)
