"""Single instructions against Python's integers, exact fractions and torch's conversions."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from simulator import aligned, compile_cuda, gpu, zeros

COUNT = 1024
REGISTERS = {16: ("unsigned short", "h"), 32: ("unsigned", "r"), 64: ("unsigned long long", "l")}


def execute(instruction, out_bits, in_bits, columns):
    """Runs `instruction`, whose operands are %0 (the result) onwards, once for each row of the columns."""
    inputs = ", ".join(
        f'"{REGISTERS[bits][1]}"(({REGISTERS[bits][0]})in[{i} * n + t])' for i, bits in enumerate(in_bits)
    )
    source = f"""extern "C" __global__ void kernel(unsigned long long* out, unsigned long long* in, int n) {{
      const int t = blockIdx.x * 32 + threadIdx.x; {REGISTERS[out_bits][0]} d;
      asm("{{ .reg .pred p, q; {instruction}; }}" : "={REGISTERS[out_bits][1]}"(d) : {inputs}); out[t] = d; }}"""
    count = len(columns[0])
    out, device = zeros(count, np.uint64), gpu("sm_100")
    kernel = device.load(compile_cuda(source, "sm_100a"))
    device.launch(kernel, out, aligned(np.array(columns, np.uint64)), count, grid=count // 32)
    return out.tolist()


def plain(name, inputs):
    return name if "%" in name else f"{name} " + ", ".join(f"%{i}" for i in range(inputs + 1))


def signed(value, bits=32):
    return (value & (1 << bits) - 1) - ((value >> bits - 1 & 1) << bits)


def quotient(a, b):
    return int(Fraction(a, b))


def field(a, at, length, bits, is_signed):
    at, length = at & 255, length & 255
    sign = a >> min(at + length - 1, bits - 1) & 1 if is_signed and length else 0
    return sum((a >> at + i & 1 if i < length and at + i < bits else sign) << i for i in range(bits))


def permuted(a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((byte // 128 * 255 if spread else byte) << 8 * i for i, (byte, spread) in enumerate(picked))


def picked(table):
    """A prmt mode, from the manual's table: for each selector, the sources of bytes 3 to 0."""
    return lambda a, b, c: permuted(a, b, int(table.split()[c & 3], 16))


def nth_set(mask, base, offset):
    bits = range(base, 32) if offset > 0 else range(base, -1, -1) if offset < 0 else [base]
    found, n = [bit for bit in bits if mask >> bit & 1], max(abs(offset), 1)
    return found[n - 1] if n <= len(found) else -1


SETP = "setp.{} p, %1, %2; selp.u32 %0, 1, 0, p"

# instruction: (the bits of the result and of each input, the meaning or None where it is unspecified)
INTEGER = {
    "add.s16": ((16, 16, 16), lambda a, b: a + b),
    "sub.s64": ((64, 64, 64), lambda a, b: a - b),
    "add.sat.s32": ((32, 32, 32), lambda a, b: min(max(signed(a) + signed(b), -(2**31)), 2**31 - 1)),
    "abs.s32": ((32, 32), lambda a: abs(signed(a))),
    "mul.hi.s32": ((32, 32, 32), lambda a, b: signed(a) * signed(b) >> 32),
    "mul.hi.u64": ((64, 64, 64), lambda a, b: a * b >> 64),
    "mad.hi.u32": ((32, 32, 32, 32), lambda a, b, c: (a * b >> 32) + c),
    "mul.wide.s16": ((32, 16, 16), lambda a, b: signed(a, 16) * signed(b, 16)),
    "mad.wide.u32": ((64, 32, 32, 64), lambda a, b, c: a * b + c),
    "mad.lo.s32": ((32, 32, 32, 32), lambda a, b, c: a * b + c),
    "mul24.hi.s32": ((32, 32, 32), lambda a, b: signed(a, 24) * signed(b, 24) >> 16),
    "add.cc.u32 %0, %1, %2; addc.u32 %0, %3, 0": ((32, 32, 32, 32), lambda a, b, c: c + (a + b >> 32)),
    "sub.cc.u64 %0, %1, %2; subc.u64 %0, 7, 0": ((64, 64, 64), lambda a, b: 7 - (a < b)),
    "div.s64": ((64, 64, 64), lambda a, b: quotient(signed(a, 64), signed(b, 64)) if b else None),
    "rem.s32": ((32, 32, 32), lambda a, b: a - b * quotient(signed(a), signed(b)) if b else None),
    "rem.u64": ((64, 64, 64), lambda a, b: a % b if b else None),
    "min.s16": ((16, 16, 16), lambda a, b: min(signed(a, 16), signed(b, 16))),
    "max.u32": ((32, 32, 32), max),
    "min.relu.s32": ((32, 32, 32), lambda a, b: max(0, min(signed(a), signed(b)))),
    "dp4a.s32.u32": (
        (32, 32, 32, 32),
        lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
    ),
    "shl.b64": ((64, 64, 32), lambda a, n: a << min(n, 64)),
    "shr.s16": ((16, 16, 32), lambda a, n: signed(a, 16) >> n),
    "shr.u32": ((32, 32, 32), lambda a, n: a >> n),
    "shf.l.wrap.b32": ((32, 32, 32, 32), lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    "shf.r.clamp.b32": ((32, 32, 32, 32), lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    "lop3.b32 %0, %1, %2, %3, (0xF0 & ~0xCC | 0xAA) ^ 0xF0": ((32, 32, 32, 32), lambda a, b, c: (a & ~b | c) ^ a),
    "setp.gt.s32 q, %3, 9; lop3.or.b32 %0|p, %1, %2, %3, 0x80, q; @p not.b32 %0, %0": (
        (32, 32, 32, 32),
        lambda a, b, c: ~(a & b & c) if a & b & c or signed(c) > 9 else 0,
    ),
    "prmt.b32": ((32, 32, 32, 32), permuted),
    "prmt.b32.f4e": ((32, 32, 32, 32), lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)),
    "prmt.b32.b4e": ((32, 32, 32, 32), picked("5670 6701 7012 0123")),
    "prmt.b32.rc8": ((32, 32, 32, 32), picked("0000 1111 2222 3333")),
    "prmt.b32.ecl": ((32, 32, 32, 32), picked("3210 3211 3222 3333")),
    "prmt.b32.ecr": ((32, 32, 32, 32), picked("0000 1110 2210 3210")),
    "prmt.b32.rc16": ((32, 32, 32, 32), picked("1010 3232 1010 3232")),
    "fns.b32": ((32, 32, 32, 32), lambda mask, base, n: nth_set(mask, base, signed(n)) if base < 32 else None),
    "bfe.s32": ((32, 32, 32, 32), lambda a, at, n: field(a, at, n, 32, True)),
    "bfe.u64": ((64, 64, 32, 32), lambda a, at, n: field(a, at, n, 64, False)),
    "bfi.b32": ((32, 32, 32, 32, 32), lambda a, b, at, n: b ^ ((a ^ b >> at % 256) & (1 << n % 256) - 1) << at % 256),
    "bmsk.clamp.b32": ((32, 32, 32), lambda at, n: (1 << min(n, 32)) - 1 << min(at, 32)),
    "szext.wrap.s32": ((32, 32, 32), lambda a, n: signed(a, n % 32) if n % 32 else 0),
    "bmsk.wrap.b32": ((32, 32, 32), lambda at, n: (1 << n % 32) - 1 << at % 32),
    "szext.clamp.u32": ((32, 32, 32), lambda a, n: a % 2 ** min(n, 32)),
    "popc.b64": ((32, 64), lambda a: a.bit_count()),
    "clz.b32": ((32, 32), lambda a: 32 - a.bit_length()),
    "brev.b32": ((32, 32), lambda a: int(f"{a:032b}"[::-1], 2)),
    "bfind.s32": ((32, 32), lambda a: max(signed(a), ~signed(a)).bit_length() - 1),
    "bfind.shiftamt.u64": ((32, 64), lambda a: 64 - a.bit_length() if a else -1),
    "cvt.s64.s8": ((64, 16), lambda a: signed(a, 8)),
    "cvt.sat.s8.s32": ((32, 32), lambda a: min(max(signed(a), -128), 127)),
    "cvt.sat.u16.s64": ((16, 64), lambda a: min(max(signed(a, 64), 0), 65535)),
    "mov.b64 %0, {%1, %2, %2, %1}": ((64, 16, 16), lambda a, b: a | b << 16 | b << 32 | a << 48),
    "mov.b64 {_, %0}, %1": ((32, 64), lambda a: a >> 32),
    "set.ge.u32.s16": ((32, 16, 16), lambda a, b: -(signed(a, 16) >= signed(b, 16))),
    SETP.format("lt.s32"): ((32, 32, 32), lambda a, b: signed(a) < signed(b)),
    SETP.format("hi.u64"): ((32, 64, 64), lambda a, b: a > b),
    SETP.format("ls.u32"): ((32, 32, 32), lambda a, b: a <= b),
    "setp.ne.u32 q, %3, 0; setp.lt.xor.u32 q|p, %1, %2, !q; selp.u32 %0, 1, 0, p": (
        (32, 32, 32, 32),
        lambda a, b, c: (a >= b) != (c == 0),
    ),
}


@pytest.mark.parametrize("name", INTEGER)
def test_integer_instruction(name):
    (out_bits, *in_bits), meaning = INTEGER[name]
    rng = random.Random(0)

    def draw(bits):
        edge = rng.choice([0, 1, 2**bits - 1, 2 ** (bits - 1), 2 ** (bits - 1) - 1])
        return rng.choice([edge, rng.randrange(70), rng.getrandbits(bits)])

    columns = [[draw(bits) for _ in range(COUNT)] for bits in in_bits]
    for got, *row in zip(execute(plain(name, len(in_bits)), out_bits, in_bits, columns), *columns, strict=True):
        expected = meaning(*row)
        assert expected is None or got == expected % 2**out_bits, row


FORMATS = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
UNSIGNED = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}
WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def bits_of(kind):
    return torch.finfo(FORMATS[kind]).bits


def values_of(codes, kind):
    masked = np.array(codes, np.int64) & (1 << bits_of(kind)) - 1
    return torch.from_numpy(masked).to(UNSIGNED[bits_of(kind)]).view(FORMATS[kind]).double().tolist()


def rounded(exact, kind, mode):
    """IEEE rounding, by its definition."""
    info = torch.finfo(FORMATS[kind])
    binade = 2.0 ** (math.frexp(exact)[1] - 1)
    last_place = Fraction(max(binade if binade <= abs(exact) else binade / 2, info.tiny) * info.eps)
    value = float(WHOLE[mode](Fraction(exact) / last_place) * last_place)
    outward = mode == "rn" or mode == ("rp" if exact > 0 else "rm")
    return value if abs(value) <= info.max else math.copysign(math.inf if outward else info.max, value)


def float_codes(kind, seed, count=COUNT):
    """Any finite value, with many that are close in size or have few bits, so that sums cancel and ties occur."""
    rng, bits = random.Random(seed), bits_of(kind)
    near_one = (torch.randn(count, generator=torch.Generator().manual_seed(seed)) * 8).to(FORMATS[kind])
    codes = [rng.choice([code, rng.getrandbits(bits)]) for code in near_one.view(UNSIGNED[bits]).tolist()]
    codes = [code & -1 << rng.choice([0, rng.randrange(bits * 3 // 4)]) for code in codes]
    return [code if math.isfinite(value) else 0 for code, value in zip(codes, values_of(codes, kind), strict=True)]


EXACT = {"add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b}
EXACT |= {"fma": lambda a, b, c: a * b + c, "div": lambda a, b: a / b if b else None}


@pytest.mark.parametrize(
    ("operation", "mode", "kind"),
    [
        *itertools.product(["add", "fma", "div"], WHOLE, ["f32"]),
        *itertools.product(["add", "sub", "mul", "fma"], ["rn"], ["f16x2", "bf16x2"]),
        ("add", "rn", "bf16"),
    ],
)
def test_arithmetic_rounds_once(operation, mode, kind):
    part, meaning = kind.removesuffix("x2"), EXACT[operation]
    inputs, shifts = meaning.__code__.co_argcount, [0, 16] if kind != part else [0]
    codes = {shift: [float_codes(part, shift + i) for i in range(inputs)] for shift in shifts}
    columns = [sum(np.array(codes[shift][i]) << shift for shift in shifts) for i in range(inputs)]
    bits = bits_of(part) * len(shifts)
    results = np.array(execute(plain(f"{operation}.{mode}.{kind}", inputs), bits, [bits] * inputs, columns))
    for shift in shifts:
        operands = [values_of(column, part) for column in codes[shift]]
        for got, *row in zip(values_of(results >> shift, part), *operands, strict=True):
            exact = meaning(*map(Fraction, row))
            assert exact is None or got == rounded(exact, part, mode), row


PAIRWISE = {
    "neg.{0}": (1, lambda a: -a),
    "abs.{0}": (1, np.abs),
    "min.{0}": (2, np.fmin),
    "max.NaN.{0}": (2, np.maximum),
    "max.xorsign.abs.{0}": (2, lambda a, b: np.fmax(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b)),
    "set.ltu.{0}.{0}": (2, lambda a, b: ~(a >= b)),
    "set.ge.u32.{0}": (2, lambda a, b: np.where(a >= b, np.nan, 0)),
    "setp.gt.{0} p|q, %1, %2; selp.b32 %0, 0xFFFF, 0, p; @q or.b32 %0, %0, 0xFFFF0000": (
        2,
        lambda a, b: np.where(a > b, np.nan, 0),
    ),
}


@pytest.mark.parametrize("kind", ["f16", "bf16"])
@pytest.mark.parametrize("name", PAIRWISE)
def test_pairs_keep_subnormals_and_nans(name, kind):
    """A half that is all ones reads as NaN."""
    inputs, meaning = PAIRWISE[name]
    edges = [0, 1, 2, 0x8001, 0x7C00, 0x7F80, 0xFFFF, 0x3C00]
    halves = np.random.default_rng(0).choice(edges + float_codes(kind, 0, 8), (inputs, 2, COUNT))
    columns = halves[:, 0] | halves[:, 1] << 16
    results = np.array(execute(plain(name.format(f"{kind}x2"), inputs), 32, [32] * inputs, columns))
    for half in range(2):
        signs = np.where(halves[:, half] >> 15, -1, 1)
        operands = np.copysign([values_of(codes, kind) for codes in halves[:, half]], signs)
        np.testing.assert_array_equal(values_of(results >> 16 * half, kind), meaning(*operands))


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_narrowing_every_f16_to_eight_bits(kind):
    codes, largest = np.arange(65536), torch.finfo(FORMATS[kind]).max
    results = np.array(execute(plain(f"cvt.rn.satfinite.{kind}x2.f16x2", 1), 16, [32], [codes | codes[::-1] << 16]))
    expected = torch.tensor(values_of(codes, "f16")).clamp(-largest, largest).to(FORMATS[kind]).double()
    np.testing.assert_array_equal(values_of(results, kind), expected)
    np.testing.assert_array_equal(values_of(results >> 8, kind), expected.flip(0))


@pytest.mark.parametrize(("mode", "kind"), [*itertools.product(WHOLE, ["f16"]), ("rn", "bf16"), ("rz", "bf16")])
def test_narrowing(mode, kind):
    codes = float_codes("f32", 0)
    results = values_of(execute(plain(f"cvt.{mode}.{kind}.f32", 1), 16, [32], [codes]), kind)
    assert results == [rounded(value, kind, mode) for value in values_of(codes, "f32")]


@pytest.mark.parametrize("kind", ["f16", "bf16", "e4m3", "e5m2"])
def test_narrowing_a_pair_puts_the_first_on_top_and_saturates(kind):
    top, bottom, bits = float_codes("f32", 0), float_codes("f32", 1), bits_of(kind)
    top[:2] = 0x7F800000, 0x7FC00000
    results = np.array(execute(plain(f"cvt.rn.satfinite.{kind}x2.f32", 2), 2 * bits, [32, 32], [top, bottom]))
    largest = torch.finfo(FORMATS[kind]).max
    for codes, shift in (top, bits), (bottom, 0):
        expected = torch.tensor(values_of(codes, "f32")).clamp(-largest, largest).to(FORMATS[kind])
        np.testing.assert_array_equal(values_of(results >> shift, kind), expected.double())


@pytest.mark.parametrize(("kind", "wider"), [("f16", "f32"), ("bf16", "f32"), ("e4m3", "f16"), ("e5m2", "f16")])
def test_widening_every_value(kind, wider):
    codes, is_pair = np.arange(65536), wider == "f16"
    name = f"cvt.rn.f16x2.{kind}x2" if is_pair else f"cvt.f32.{kind}"
    results = np.array(execute(plain(name, 1), 32, [16], [codes]))
    for half in range(1 + is_pair):
        np.testing.assert_array_equal(values_of(results >> 16 * half, wider), values_of(codes >> 8 * half, kind))


def test_widening_every_pair_of_four_bit_values():
    codes, values = np.arange(256), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float16)
    third_byte = ".reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %1; cvt.rn.f16x2.e2m1x2 %0, c"
    results = np.array(execute(third_byte, 32, [32], [codes << 16 | 0xA500C35A]))
    expected = np.concatenate([values, -values]).view(np.uint16).astype(int)
    np.testing.assert_array_equal(results, expected[codes >> 4] << 16 | expected[codes & 15])


@pytest.mark.parametrize(("mode", "bits"), [*itertools.product(WHOLE, [32]), ("rn", 8), ("rz", 64)])
def test_float_to_integer_and_back(mode, bits):
    codes, width = float_codes("f32", 0), max(bits, 32)
    results = execute(plain(f"cvt.{mode}i.s{bits}.f32", 1), width, [32], [codes])
    expected = [min(max(WHOLE[mode](v), -(2 ** (bits - 1))), 2 ** (bits - 1) - 1) for v in values_of(codes, "f32")]
    assert [signed(result, width) for result in results] == expected

    # One past a tie: rounding to a double first would lose it.
    integers = [signed(code << width - 32 | 1, bits) for code in codes] + [
        2 ** (bits - 2) + 2 ** max(bits - 26, 0) + 1
    ] * 32
    results = execute(plain(f"cvt.{mode}.f32.s{bits}", 1), 32, [width], [[value % 2**width for value in integers]])
    assert values_of(results, "f32") == [rounded(value, "f32", mode) for value in integers]


NAN, INF, TINY = math.nan, math.inf, 2.0**-140


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("max.f32", [(NAN, 1, 1), (1, NAN, 1), (-0.0, 0, 0), (0, -0.0, 0), (-INF, -3, -3), (NAN, NAN, NAN)]),
        ("min.f32", [(NAN, 1, 1), (0, -0.0, -0.0), (2, -3, -3)]),
        ("max.NaN.f32", [(NAN, 1, NAN), (1, NAN, NAN), (1, 2, 2)]),
        ("max.f32 %0, %1, %2, %3", [(1, 2, 3, 3), (3, NAN, 1, 3)]),
        ("mul.ftz.f32", [(TINY, 2.0**100, 0), (-(2.0**-100), 2.0**-40, -0.0), (0, INF, NAN)]),
        ("add.sat.f32", [(NAN, 1, 0), (1, 1, 1), (-1, 0.5, 0), (0.25, 0.25, 0.5)]),
        ("add.rm.f32", [(1, -1, -0.0), (0, 0, 0), (INF, 1, INF)]),
        ("copysign.f32", [(-1, 2, -2), (0, -3, 3)]),
        ("div.approx.f32", [(3, 2, 1.5), (2.0**127, 2.0**127, 0)]),
        ("div.full.f32", [(3, 2, 1.5), (2.0**127, 2.0**127, 1), (TINY, 2, TINY / 2)]),
        ("ex2.approx.ftz.f32", [(-INF, 0), (3, 8), (-140, 0), (NAN, NAN), (200, INF)]),
        ("ex2.approx.f32", [(-140, TINY)]),
        ("lg2.approx.f32", [(0, -INF), (8, 3), (-1, NAN)]),
        ("rcp.approx.ftz.f32", [(-0.0, -INF), (4, 0.25), (TINY, INF)]),
        ("tanh.approx.f32", [(INF, 1), (-0.0, -0.0), (1, 1560 / 2048)]),
        ("cvt.rni.f32.f32", [(2.5, 2), (-0.25, -0.0), (3.5, 4)]),
        ("set.ltu.f32.f32", [(NAN, 1, 1), (1, 2, 1), (2, 2, 0)]),
        ("set.ne.f32.f32", [(NAN, 1, 0), (1, 2, 1), (0, -0.0, 0)]),
        ("testp.finite.f32 p, %1; selp.f32 %0, 1.0, -1.0, p", [(TINY, 1), (INF, -1), (NAN, -1)]),
    ],
)
def test_special_values(name, rows):
    """Each row is the inputs, then the result."""
    *columns, expected = np.resize(np.array(rows, np.float32), (32, len(rows[0]))).T.copy()
    codes = [column.view(np.uint32) for column in columns]
    results = values_of(execute(plain(name, len(codes)), 32, [32] * len(codes), codes), "f32")
    assert list(map(repr, results)) == list(map(repr, expected.tolist()))
