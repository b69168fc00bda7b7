"""Whole kernels: control flow, address spaces, collectives, poison, seeds and the report."""

import ctypes
import json

import numpy as np
import pytest
from simulator import DriverError, TensorMap, aligned, gpu, zeros

T = np.arange(64)
LANE, WARP = T % 32, T // 32 * 32
POISON = 0x7FFF7FFF


def run(body, preamble="", arch="sm_90", **shape):
    """`in` holds 0, 1, 2..., which hides constants from the compiler."""
    source = f"""{preamble}
    extern "C" __global__ void kernel(int* out, int* in) {{
      extern __shared__ __align__(1024) int s[]; const int t = threadIdx.x; {body} }}"""
    out, device = zeros(64), gpu(arch)
    device.launch(device.compile(source), out, aligned(np.arange(4096, dtype=np.int32)), **{"block": 64, **shape})
    return out


def run_ptx(body):
    text = f""".version 8.0 .target sm_80 .address_size 64
    .entry kernel(.param .u64 out) {{ .reg .b32 %r<2>; .reg .b64 %rd; .reg .pred %p;
    {body}
    ld.param.u64 %rd, [out]; st.global.b32 [%rd], %r0; }}"""
    out, device = zeros(1), gpu("sm_90")
    device.launch(device.load(text.encode()), out, block=1)
    return out[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, t, 5, 8)", T // 8 * 8 + 5),
        ("__shfl_up_sync(~0u, t, 3, 16)", np.where(T % 16 < 3, T, T - 3)),
        ("__shfl_down_sync(~0u, t, 3, 8)", np.where(T % 8 > 4, T, T + 3)),
        ("__shfl_xor_sync(0xFFu << (t & 24), t, 5)", T ^ 5),
        ("__ballot_sync(~0u, t % 8 == 1)", 0x02020202),
        ("__all_sync(~0u, t < 40) + 2 * __any_sync(~0u, t == 40)", 1 + T // 32),
        ("__reduce_add_sync(~0u, t)", 496 + 32 * WARP),
        ("__reduce_min_sync(~0u, 40 - t)", 9 - WARP),
        ("__reduce_max_sync(~0u, 40u - t) + __reduce_or_sync(~0u, t)", np.where(T < 32, 40 + 31, -1 + 63)),
        ("__match_all_sync(~0u, t / 40, in + t)", np.where(T < 32, -1, 0)),
        ("__match_any_sync(~0u, t / 4)", (15 << LANE // 4 * 4).astype(np.int32)),
        ("t % 32 < 5 ? __activemask() : 0", np.where(LANE < 5, 31, 0)),
        ("__syncthreads_count(t % 3 == 0) + 100 * __syncthreads_and(t) + 1000 * !!__syncthreads_or(t)", 1022),
    ],
)
def test_collective(expression, expected):
    np.testing.assert_array_equal(run(f"out[t] = {expression};"), expected)


def test_diverged_lanes_come_back_together():
    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    loop = "int steps = 0; for (int n = t + 1; n != 1; ++steps) n = n % 2 ? 3 * n + in[1] : n / in[2];"
    np.testing.assert_array_equal(run(loop + "out[t] = steps + __activemask();"), [collatz(t + 1) - 1 for t in T])


def test_lanes_of_one_warp_can_take_turns_at_a_lock():
    body = """if (t == 0) s[0] = s[1] = 0; __syncthreads();
    while (atomicCAS(s, 0, 1) != 0) {}
    __threadfence_block(); out[t] = s[1]++; __threadfence_block(); atomicExch(s, 0);"""
    assert sorted(run(body, shared=8)) == list(T)


def test_syncwarp_meets_across_branches():
    body = """s[t] = t;
    if (t % 2) { asm volatile("bar.warp.sync -1; // odd" ::: "memory"); out[t] = s[t - 1]; }
    else { asm volatile("bar.warp.sync -1; // even" ::: "memory"); atomicAdd(out + t, s[t + 1]); }"""
    np.testing.assert_array_equal(run(body, shared=256), T ^ 1)


def test_exited_warps_do_not_hold_up_a_barrier():
    body = "if (t >= 64) return; s[t] = t; __syncthreads(); out[t] = s[63 - t];"
    np.testing.assert_array_equal(run(body, block=160, shared=256), 63 - T)


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_calls_tables_and_generic_pointers(arch):
    preamble = """__constant__ int squares[] = {0, 1, 4, 9}; __device__ short negatives[] = {-1, -2};
    struct Pair { int a; long long b; };
    __device__ __noinline__ Pair read(const int* p, int i) { if (i == 7) return {7, 0}; return {p[i], 1ll << 40}; }"""
    body = """int own[4]; for (int i = 0; i < 4; ++i) own[i] = t + in[i];
    __shared__ int fixed[64]; fixed[t] = 5; s[t] = 6;
    const int* places[] = {own, squares, in, fixed + t - 3, s + t - 3};
    const Pair pair = read(places[t % 5], in[3]);
    out[t] = pair.a + (pair.b >> 40) + negatives[t % 2] + read(in, in[7]).a;"""
    expected = np.choose(T % 5, [T + 3, 9, 3, 5, 6]) + 7 - T % 2
    np.testing.assert_array_equal(run(body, preamble, arch, shared=256), expected)


def test_structure_passed_by_value():
    source = """struct P { char c; double d; int table[5]; };
    __device__ __noinline__ int pick(const P& p, int i) { return p.table[i]; }
    extern "C" __global__ void kernel(char first, const __grid_constant__ P p, int* out) {
      const int i = (blockIdx.z * 2 + blockIdx.y) * 16 + threadIdx.z * 8 + threadIdx.y * 4 + threadIdx.x;
      out[i] = first + p.c + int(p.d) + pick(p, i % 5); }"""
    layout = np.dtype([("c", "i1"), ("d", "f8"), ("table", "i4", 5)], align=True)
    value, out, device = np.array((-3, 20.5, [0, 100, 200, 300, 400]), layout)[()], zeros(64), gpu("sm_80")
    device.launch(device.compile(source), np.int8(1), value, out, grid=(1, 2, 2), block=(4, 2, 2))
    np.testing.assert_array_equal(out, 18 + T % 5 * 100)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        ("expf(x / 4096)", lambda x: np.exp(x / 4096)),
        ("log1pf(x)", np.log1p),
        ("sinf(x)", np.sin),
        ("cos(double(x))", np.cos),
        ("tanhf(x / 65536)", lambda x: np.tanh(x / 65536)),
        ("powf(x, 0.3f)", lambda x: x**0.3),
        ("fmodf(x, 7.f) + sqrtf(x)", lambda x: x % 7 + np.sqrt(x)),
    ],
)
def test_math_library(function, reference):
    out = run(f"const float x = t * t * t; out[t] = __float_as_int({function});")
    np.testing.assert_allclose(out.view(np.float32), reference(T**3.0), rtol=1e-6)


def test_indexed_branch_and_nested_scopes():
    assert (
        run_ptx("""mov.b32 %r1, 2; list: .branchtargets A, B, C; brx.idx %r1, list;
        A: mov.b32 %r0, 10; bra END; B: mov.b32 %r0, 20; bra END; C: mov.b32 %r0, 30;
        { .reg .b32 %r0; mov.b32 %r0, 1; bra END; trap; END: } add.s32 %r0, %r0, 1; END:""")
        == 31
    )


def test_registers_and_memory_start_as_poison():
    assert run_ptx("setp.eq.u32 %p, %laneid, 1; @%p mov.b32 %r0, 0;") == POISON
    assert run_ptx(".local .b32 word; ld.local.b32 %r0, [word];") == POISON
    run("s[t] = 0;", shared=256)
    np.testing.assert_array_equal(run("out[t] = s[t];", shared=256), POISON)


@pytest.mark.parametrize(
    "body",
    ["sad.u32 %r0, 1, 2, 3;", "add.fast.s32 %r0, 1, 2;", "add.s32 %r0, 1, 2, 3;", "mov.b32 %r0, %clock;", "add.s32"],
)
def test_what_is_not_understood_is_refused(body):
    with pytest.raises(DriverError, match=r"INVALID_PTX.*line [34]"):
        run_ptx(body)


@pytest.mark.parametrize(("body", "shape"), [("blockIdx.x", {"grid": 8, "block": 1}), ("t / 32", {"block": 256})])
def test_seed_picks_the_order(body, shape):
    body = f"if (t % 32 == 0) out[atomicAdd(in, 1)] = {body};"
    orders = [tuple(run(body, seed=seed, **shape)[:8]) for seed in (0, 1, 2, 0)]
    assert len(set(orders)) == 3
    assert orders[0] == orders[3]
    assert sorted(orders[0]) == list(range(8))


def test_copies_fill_with_zeros():
    body = """asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, policy; cp.async.wait_all; }"
      :: "r"(unsigned(__cvta_generic_to_shared(s + 4 * t))), "l"(t % 5 ? in + 4 * t : nullptr),
         "r"(t % 5 * 4) : "memory");
    out[t] = s[4 * t + 2];"""
    np.testing.assert_array_equal(run(body, shared=1024), np.where(T % 5 > 2, 4 * T + 2, 0))


@pytest.mark.parametrize("size", [4, 8, 16])
def test_copies_of_each_size_can_ignore_their_source(size):
    body = f"""((int4*)s)[t] = {{-1, -1, -1, -1}};
    asm volatile("{{ .reg .pred p; setp.eq.u64 p, %1, 0; prefetch.global.L2 [%1];"
      "cp.async.ca.shared.global [%0], [%1], {size}, p; cp.async.wait_all; }}"
      :: "r"(unsigned(__cvta_generic_to_shared(s + 4 * t))), "l"(t % 3 ? in + 4 * t : nullptr) : "memory");
    out[t] = s[4 * t + t % 4];"""
    copied = np.where(T % 3, 4 * T + T % 4, 0)
    np.testing.assert_array_equal(run(body, shared=1024), np.where(size // 4 > T % 4, copied, -1))


@pytest.mark.parametrize(("shape", "arch"), [("m16n8k8", "sm_75"), ("m16n8k16", "sm_89")])
def test_mma_follows_the_manuals_fragment_formulas(shape, arch):
    depth, rng = int(shape[6:]), np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (16, depth)), rng.integers(-9, 9, (depth, 8))
    group, pair, i = LANE[:32, None] // 4, LANE[:32, None] % 4 * 2, np.arange(8)
    a_parts = np.resize(a, (16, depth))[group + i // 2 % 2 * 8, (pair + i % 2 + i // 4 * 8) % depth]
    b_parts = b[(pair + i % 2 + i // 2 * 8) % depth, group]
    operands = "{%4, %5, %6, %7}, {%8, %9}" if depth == 16 else "{%4, %5}, {%8}"
    source = f"""extern "C" __global__ void kernel(float4* out, int4* as, int4* bs) {{
      float4 d = {{1, 1, 1, 1}}; const int4 a = as[threadIdx.x], b = bs[threadIdx.x];
      asm("mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32 {{%0, %1, %2, %3}}, {operands}, {{%0, %1, %2, %3}};"
        : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
      out[threadIdx.x] = d; }}"""
    out, device = zeros((32, 4), np.float32), gpu(arch)
    device.launch(device.compile(source), out, aligned(a_parts.astype(np.float16)), aligned(b_parts.astype(np.float16)))
    np.testing.assert_array_equal(out, (a @ b + 1)[group + i[:4] // 2 * 8, pair + i[:4] % 2])


def test_movmatrix_transposes():
    body = 'asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out[t]) : "r"(t % 32 * 0x20002 + 0x10000));'
    np.testing.assert_array_equal(run(body)[:32].view(np.int16).reshape(8, 8), T.reshape(8, 8).T)


@pytest.mark.parametrize("fill_with_nan", [False, True])
def test_five_dimensional_tensor_copy(fill_with_nan):
    source = """struct alignas(64) Map { char bytes[128]; };
    extern "C" __global__ void kernel(float* out, const __grid_constant__ Map map) {
      __shared__ __align__(128) float s[384]; __shared__ long long bar;
      asm volatile("{ .reg .pred p; .reg .b64 policy; prefetch.tensormap [%2]; mbarrier.init.shared.b64 [%1], 1;"
        "fence.mbarrier_init.release.cluster; createpolicy.fractional.L2::evict_first.b64 policy;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 1536;"
        "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%2, {-4, 1, 2, -1, 0}], [%1], policy;"
        "again: mbarrier.test_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }"
        :: "l"(__cvta_generic_to_shared(s)), "l"(__cvta_generic_to_shared(&bar)), "l"(&map) : "memory");
      for (int i = 0; i < 384; ++i) out[i] = s[i]; }"""
    tensor = aligned(np.arange(2 * 3 * 4 * 6 * 8, dtype=np.float32).reshape(2, 3, 4, 6, 8))
    out, device = zeros((2, 2, 3, 2, 16), np.float32), gpu("sm_90")
    box = TensorMap(device, tensor, [2, 2, 3, 4, 16], steps=[1, 1, 1, 2, 1], fill_with_nan=fill_with_nan)
    device.launch(device.compile(source), out, box, block=1)
    padded = np.pad(tensor, 4, constant_values=np.nan if fill_with_nan else 0)
    np.testing.assert_array_equal(out, padded[4:6, 3:5, 6:9, 5:9:2, :16])


@pytest.mark.parametrize(("wanted", "passes"), [(232, True), (240, False)])
def test_setmaxnreg_draws_only_on_what_was_given_back(wanted, passes):
    source = f"""extern "C" __global__ void __launch_bounds__(384, 1) kernel() {{
      if (threadIdx.x < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      else asm volatile("setmaxnreg.inc.sync.aligned.u32 {wanted};");
      __syncthreads(); }}"""
    device = gpu("sm_90")
    if passes:
        device.launch(device.compile(source), block=384)
    else:
        with pytest.raises(DriverError, match="deadlock"):
            device.launch(device.compile(source), block=384)


@pytest.fixture
def report(tmp_path):
    """Runs a body, and returns its line of the report."""
    path, library = tmp_path / "report.jsonl", gpu("sm_90").library
    library.ptxsimSetReport(bytes(path))
    yield lambda *arguments, **shape: (run(*arguments, **shape), json.loads(path.read_text().splitlines()[-1]))[1]
    library.ptxsimSetReport(ctypes.c_char_p())


def test_report_counts_sectors(report):
    body = "const int value = in[t * (blockIdx.x ? 16 : 1)]; if (t == 0 || value < 0) out[blockIdx.x] = value;"
    line = report(body, grid=2, shared=48)
    expected = {
        "kernel": "kernel",
        "grid": [2, 1, 1],
        "block": [64, 1, 1],
        "shared_bytes": 48,
        "global_read_bytes": 256 + 2048,
        "global_write_bytes": 64,
        "shared_bank_conflicts": 0,
        "block_read_bytes": [256, 2048],
    }
    assert {field: line[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("kind", "index", "conflicts"),
    [
        ("int", "t", 0),
        ("int", "t / 4", 0),
        ("int", "t * 2", 1),
        ("int", "t * 32", 31),
        ("int4", "t", 0),
        ("int4", "t * 2", 4),
    ],
)
def test_report_counts_bank_conflicts(report, kind, index, conflicts):
    line = report(f"if (t < 16 || in[1]) (({kind}*)out)[0] = (({kind}*)s)[{index}];", block=32, shared=4096)
    assert line["shared_bank_conflicts"] == conflicts


def test_report_counts_each_instruction_and_wait_once(report):
    body = """const unsigned bar = __cvta_generic_to_shared(s);
    if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(bar)); __syncthreads();
    if (t == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(bar));
    __syncwarp();
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], PARITY; @!p bra again; }"
      :: "r"(bar));"""

    def count(parity, extra="", seed=0):
        return report(body.replace("PARITY", parity) + extra, block=128, shared=8, seed=seed)["warp_instructions"]

    counts = {count("0", seed=seed) for seed in range(8)}
    assert len(counts) == 1
    assert count("0", 'asm volatile("bar.sync 0; membar.cta;");') == counts.pop() + 2 * 4
