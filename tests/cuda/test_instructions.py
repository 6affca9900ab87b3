"""The host runner gives each PTX instruction the meaning that the ISA does."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import host_runner

pytestmark = [
    pytest.mark.host_runner,
    pytest.mark.skipif(not host_runner.available(), reason="needs g++ and nvcc"),
]

# A thread finds its operands in a, b and c, and their address in `from`. Its d is kept.
KERNEL = """
.entry snippet(.param .u64 operands, .param .u64 results) {
  .reg .b16 h<3>; .reg .b32 a, b, c, d, i, t; .reg .b64 from, to, w; .reg .pred p;
  .shared .align 16 .b8 buffer[512];
  mov.u32 i, %ctaid.x;
  mov.u32 t, %tid.x;
  mad.lo.u32 i, i, 32, t;
  ld.param.u64 from, [operands];
  ld.param.u64 to, [results];
  mad.wide.u32 from, i, 16, from;
  mad.wide.u32 to, i, 4, to;
  ld.global.v4.b32 {a, b, c, _}, [from];
  BODY;
  st.global.b32 [to], d;
}
"""
LANES = np.arange(32)
TINY = 2.0**-126  # The least normal float.


def words(values):
    """Floats as their bits, and integers as they are."""
    values = np.asarray(values)
    return values.astype("f4").view("u4") if values.dtype.kind == "f" else values.astype("u4")


def run(body, *operands, error="none"):
    """The words that `body` leaves in d, with a thread for each element of the operands."""
    count = np.broadcast(*operands).size
    table = np.zeros((math.ceil(count / 32) * 32, 4), "u4")
    for column, values in enumerate(operands):
        table[:count, column] = words(values)
    emulator = host_runner.bare_emulator()
    emulator.define(KERNEL.replace("BODY", body))
    results = torch.zeros(len(table), dtype=torch.int32)
    inputs = [torch.tensor(table.view("i4"))]
    with emulator.emulating(error=error):
        emulator.launch("snippet", inputs, results, block=(32,), grid=(len(table) // 32,))
    return results.numpy().view("u4")[:count]


def random_words(count):
    return np.random.default_rng(0).integers(2**32, size=count, dtype="u4")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("sin.approx.f32 d, a", "sin.approx.f32"),
        ("add.rp.f32 d, a, b", "add.rp.f32"),
        ("ld.volatile.global.b32 d, [from]", "ld.volatile.global.b32"),
        ("max.f32 d, a, b, c", "max.f32 with 4 operands"),
        ("bar.sync 1, 64", "bar.sync with 2 operands"),
        ("mov.u32 d, %clock", "%clock"),
        ("mov.u64 w, table", "the operand table"),
        (".reg .b128 q", ".reg .b128"),
    ],
)
def test_what_is_unknown_is_named(body, named):
    with pytest.raises(host_runner.Unsupported, match=f"cannot execute {named}, in snippet"):
        run(body, 0)


@pytest.mark.parametrize(
    ("body", "operands", "want"),
    [
        # Subnormal operands and results are kept, and with .ftz become zeros of their sign.
        ("mul.rn.f32 d, a, b", (-TINY, 0.5), -TINY / 2),
        ("mul.rn.ftz.f32 d, a, b", (-TINY, 0.5), -0.0),
        ("mul.ftz.rn.f32 d, a, b", (TINY / 2, 4.0), 0.0),
        ("ex2.approx.f32 d, a", (-127.0,), TINY / 2),
        ("ex2.approx.ftz.f32 d, a", (-127.0,), 0.0),
        ("ex2.approx.ftz.f32 d, a", (-126.0,), TINY),
        ("rcp.approx.f32 d, a", (-TINY / 2,), -(2.0**127)),
        ("rcp.approx.ftz.f32 d, a", (-TINY / 2,), -math.inf),
        ("rcp.approx.ftz.f32 d, a", (-(2.0**127),), -0.0),
        ("rsqrt.approx.f32 d, a", (TINY / 4,), 2.0**64),
        ("rsqrt.approx.ftz.f32 d, a", (TINY / 4,), math.inf),
        ("setp.gt.ftz.f32 p, a, b; selp.u32 d, 1, 0, p", (TINY / 2, 0.0), 0),
        ("div.approx.f32 d, a, b", (2.0**127, 2.0**127), 0.0),
        # NaN and signed zero.
        ("max.f32 d, a, b", (math.nan, -1.0), -1.0),
        ("min.f32 d, a, b", (1.0, math.nan), 1.0),
        ("max.NaN.f32 d, a, b", (-1.0, math.nan), 0x7FFFFFFF),
        ("min.NaN.f32 d, a, b", (math.nan, 1.0), 0x7FFFFFFF),
        ("max.NaN.f32 d, a, b", (-0.0, 0.0), 0.0),
        ("min.f32 d, a, b", (0.0, -0.0), -0.0),
        ("max.NaN.bf16x2 d, a, b", (0x7FC0_3F80, 0x3F80_4000), 0x7FFF_4000),
        ("min.f16x2 d, a, b", (0x7E00_3C00, 0x3C00_C000), 0x3C00_C000),
        ("setp.ne.f32 p, a, b; selp.u32 d, 1, 0, p", (math.nan, 0.0), 0),
        ("setp.ltu.f32 p, a, b; selp.u32 d, 1, 0, p", (math.nan, 0.0), 1),
        ("testp.finite.f32 p, a; selp.u32 d, 1, 0, p", (math.inf,), 0),
        # Rounding. The first product lies halfway between two halves, and the addend decides.
        ("fma.rn.bf16x2 d, a, b, c", (0x3F88_3F88, 0x3F88_3F88, 0x0001_8001), 0x3F91_3F90),
        ("fma.rm.f32 d, a, b, c", (1.0, 1.0, -1e-30), 0x3F7FFFFF),
        ("add.rz.f32 d, a, b", (-1.0, 1e-30), 0xBF7FFFFF),
        ("add.rz.f32 d, a, b", (1.0, 1e-7), 0x3F800000),
        ("cvt.rzi.s32.f32 d, a", (-1e20,), 0x80000000),
        ("cvt.rni.s32.f32 d, a", (2.5,), 2),
        # Bits.
        ("prmt.b32 d, a, b, c", (0x33221180, 0x77665544, 0x8713), 0xFF771133),
        ("lop3.b32 d, a, b, c, 0x6A", (0xF0, 0xCC, 0xAA), 0xF0 & 0xCC ^ 0xAA),
        ("bfe.s32 d, a, 4, 8", (0x00000F80,), 0xFFFFFFF8),
        ("bfi.b32 d, a, b, 8, 4", (0xAB, 0xFFFF), 0xFBFF),
        ("shf.l.wrap.b32 d, a, b, 36", (0x90000000, 0x1), 0x19),
        ("shl.b32 d, a, 32", (1,), 0),
        ("shr.s32 d, a, 40", (0x80000000,), 0xFFFFFFFF),
        ("mul.hi.s32 d, a, b", (0xFFFFFFFF, 2), 0xFFFFFFFF),
        ("rem.s32 d, a, -1", (0x80000000,), 0),
        ("mov.b32 {h0, h1}, a; mov.b32 d, {h1, h0}", (0x12345678,), 0x56781234),
        ("{ .reg .b32 a; mov.b32 a, 7; } mov.b32 d, a", (3,), 3),
        # Hints change nothing.
        ("ld.global.nc.L1::no_allocate.L2::128B.b32 d, [from+4]", (1, 2), 2),
        ("prefetch.global.L2 [from+4096]; ld.global.cs.s8 d, [from]", (0x80,), 0xFFFFFF80),
        (
            "createpolicy.fractional.L2::evict_first.b64 w, 0f3F800000;"
            "ld.global.L2::cache_hint.b32 d, [from], w",
            (5,),
            5,
        ),
    ],
)
def test_an_instruction_gives_the_documented_bits(body, operands, want):
    assert hex(run(body, *operands)[0]) == hex(words(want))


@pytest.mark.parametrize(("read", "want"), [("", LANES + 100), (", 4", 0 * LANES)])
def test_a_copy_fills_with_zeros_what_it_does_not_read(read, want):
    body = f"""mad.lo.u32 t, t, 16, buffer; cp.async.cg.shared.global [t], [from], 16{read};
        cp.async.wait_all; ld.shared.b32 d, [t+4]"""
    np.testing.assert_array_equal(run(body, LANES, LANES + 100), want)


def test_threads_know_their_place_in_a_grid_of_three_dimensions():
    names = [f"%{name}.{axis}" for name in ("nctaid", "ctaid", "ntid", "tid") for axis in "xyz"]
    stores = "".join(f"st.global.u32 [to+{4 * i}], {name};" for i, name in enumerate(names))
    emulator, results = host_runner.bare_emulator(), torch.zeros(12, dtype=torch.int32)
    emulator.define(
        f".entry place(.param .u64 r) {{ .reg .b64 to; ld.param.u64 to, [r]; {stores} }}"
    )
    with emulator.emulating(order="forward"):  # The last thread's values stay.
        emulator.launch("place", [], results, grid=(2, 3, 4), block=(5, 6, 7))
    assert results.tolist() == [2, 3, 4, 1, 2, 3, 5, 6, 7, 4, 5, 6]


def test_bytes_are_in_flight_from_a_load_to_its_first_use():
    loads = "ld.global.b32 b, [from+4]; ld.global.b32 c, [from+8]"
    emulator, operands = host_runner.bare_emulator(), [torch.zeros(1, 4, dtype=torch.int32)]
    for between, want in (("mov.b32 d, a", 16 + 8), ("mov.b32 d, a; not.b32 d, d", 16)):
        emulator.define(KERNEL.replace("BODY", f"{between}; {loads}"))
        with emulator.emulating() as launches:
            emulator.launch("snippet", operands, torch.zeros(1), block=(1,))
        assert (launches[0].data_bytes, launches[0].bytes_in_flight) == (24, want)


# ---- Lanes together ----


@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize(
    ("mode", "source"),
    [
        ("up", lambda lane, width: lane - 3 if lane % width >= 3 else None),
        ("down", lambda lane, width: lane + 3 if lane % width + 3 < width else None),
        ("bfly", lambda lane, width: lane ^ 3),
        ("idx", lambda lane, width: lane - lane % width + 3),
    ],
)
def test_a_shuffle_reads_the_lane_that_its_mode_names(mode, source, width):
    bounds = (32 - width) << 8 | (0 if mode == "up" else 31)
    got = run(f"shfl.sync.{mode}.b32 d|p, a, 3, {bounds}, -1; @!p add.u32 d, d, 100", LANES)
    sources = [source(lane, width) for lane in LANES]
    assert got.tolist() == [lane + 100 if s is None else s for lane, s in enumerate(sources)]


def test_half_warps_meet_apart_and_see_nothing_of_each_other():
    masks = np.where(LANES < 16, 0xFFFF, 0xFFFF0000)
    np.testing.assert_array_equal(run("shfl.sync.bfly.b32 d, a, 1, 31, b", LANES, masks), LANES ^ 1)
    assert np.isnan(run("shfl.sync.bfly.b32 d, a, 16, 31, b", LANES, masks).view("f4")).all()
    ballot = run("setp.ne.u32 p, a, 0; vote.sync.ballot.b32 d, !p, b", LANES % 2, masks)
    np.testing.assert_array_equal(ballot, masks & 0x55555555)


# ---- Half types ----

HALVES = pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)], ids=["bf16", "f16"]
)


def as_halves(bits, dtype):
    return torch.tensor(np.ascontiguousarray(bits).view("i2")).view(dtype)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@HALVES
def test_conversions_agree_with_torch_on_every_half_and_every_tie(name, dtype):
    every = np.arange(2**16, dtype="u2")
    want = as_halves(every, dtype).float()
    got = run(f"cvt.u16.u32 h0, a; cvt.f32.{name} d, h0", every)
    assert_same(torch.tensor(got.view("f4")), want)

    ties = words((want[:-1] / 2 + want[1:] / 2).numpy())
    floats = np.concatenate([ties - 1, ties, ties + 1, random_words(9999), words([65520.0])])
    got = run(f"cvt.rn.{name}x2.f32 d, a, b", floats, floats[::-1])
    want = torch.tensor(floats.view("f4")).to(dtype)
    assert_same(as_halves(got, dtype), torch.stack([want.flip(0), want], 1).flatten())


def test_fp8_agrees_with_torch_on_every_tie_and_saturates():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = words((every[:-1] / 2 + every[1:] / 2).numpy())
    floats = [ties - 1, ties, ties + 1, random_words(9999), words([*every, math.inf, -465.0])]
    floats = np.concatenate(floats)
    got = run("cvt.rn.satfinite.e4m3x2.f32 h0, a, b; cvt.u32.u16 d, h0", floats, floats[::-1])
    got = torch.tensor(got.astype("u2").view("u1")).view(torch.float8_e4m3fn).float()
    want = torch.tensor(floats.view("f4")).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert_same(got, torch.stack([want.flip(0), want], 1).flatten())


def nearest(exact, dtype):
    """A fraction rounded once, to even."""
    info = torch.finfo(dtype)
    step = Fraction(info.eps) * Fraction(2) ** (math.frexp(max(abs(exact), info.tiny))[1] - 1)
    return float(round(exact / step) * step)


@HALVES
@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("add.rn.{}x2 d, a, b", lambda a, b, c: a + b),
        ("sub.{}x2 d, a, b", lambda a, b, c: a - b),
        ("mul.rn.{}x2 d, a, b", lambda a, b, c: a * b),
        ("fma.rn.{}x2 d, a, b, c", lambda a, b, c: a * b + c),
    ],
    ids=["add", "sub", "mul", "fma"],
)
def test_packed_arithmetic_rounds_each_half_once(body, exact, name, dtype):
    operands = (torch.randn(3, 1024) * 2.0 ** torch.randint(-12, 5, (3, 1024))).to(dtype)
    got = as_halves(run(body.format(name), *operands.view(torch.int32).numpy()), dtype)
    want = [nearest(exact(*map(Fraction, each)), dtype) for each in operands.T.tolist()]
    assert got.tolist() == want


# ---- Approximations ----

# The ISA promises no more at 1, or at another power of two, than anywhere else.
POSITIVE = np.float32([1, 2, 4, *np.random.default_rng(0).uniform(1, 100, 999)])


@pytest.mark.parametrize(("error", "sign"), host_runner.ERRORS.items())
@pytest.mark.parametrize(
    ("body", "exact", "ulps"),
    [
        ("ex2.approx.ftz.f32 d, a", np.exp2, 2),
        ("rcp.approx.ftz.f32 d, a", np.reciprocal, 1),
        ("div.approx.f32 d, 0fC0400000, a", lambda a: -3 / a, 2),
        ("div.full.f32 d, 0fC0400000, a", lambda a: -3 / a, 2),
    ],
)
def test_an_approximation_is_off_by_its_whole_bound_in_ulps(body, exact, ulps, error, sign):
    off = run(body, POSITIVE, error=error).astype(int) - words(exact(POSITIVE.astype("f8")))
    assert set(off) == {sign * ulps}


@pytest.mark.parametrize("error", ["low", "high"])
@pytest.mark.parametrize(
    ("body", "exact", "bound"),
    [
        ("rsqrt.approx.ftz.f32 d, a", lambda a: a**-0.5, 2**-22.9),
        ("tanh.approx.f32 d, a", np.tanh, 2**-11),
    ],
)
def test_an_approximation_is_the_last_float_within_its_relative_bound(body, exact, bound, error):
    sign, got = host_runner.ERRORS[error], run(body, POSITIVE, error=error)
    further = (got.astype(int) + sign).astype("u4")
    inside, outside = (
        sign * (x.view("f4") / exact(POSITIVE.astype("f8")) - 1) for x in (got, further)
    )
    assert inside.max() <= bound < outside.min()


@pytest.mark.parametrize("error", host_runner.ERRORS)
def test_special_cases_stay_exact_at_either_end(error):
    for opcode, operands, want in (
        ("ex2", [-math.inf, -0.0, math.inf], [0.0, 1, math.inf]),
        ("rcp", [-math.inf, -0.0], [-0.0, -math.inf]),
        ("rsqrt", [math.inf, 0], [0.0, math.inf]),
    ):
        got = run(f"{opcode}.approx.ftz.f32 d, a", operands, error=error)
        np.testing.assert_array_equal(got, words(want))
