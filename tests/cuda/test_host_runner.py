"""The host runner catches the mistakes that it is there to catch; the public header is right."""

import ctypes
import functools
from pathlib import Path

import pytest
import torch

import host_runner
import parity
from host_runner import build
from op_table import OP

pytestmark = [
    pytest.mark.host_runner,
    pytest.mark.skipif(not host_runner.available(), reason="needs g++ and the CUDA headers"),
]


# ---- Mistakes planted in the real kernels ----


def mutant(name, header, right, wrong):
    """A runner whose row forward kernels are compiled with one change to a header."""
    host_runner.load()  # First, so that its name is not taken by the mutant's library.
    original = next(path / header for path in build.INCLUDE[1:] if (path / header).exists())
    text = original.read_text()
    assert text.count(right) == 1
    shadow = build.BUILD / name
    (shadow / header).parent.mkdir(parents=True, exist_ok=True)
    (shadow / header).write_text(text.replace(right, wrong))

    changed = build.CSRC / "cuda/row_forward.cu"
    others = [source for source in build.KERNELS + build.EMULATOR if source != changed]
    objects = build.compile_all([changed], shadow=shadow, flags=["-O0"]) + build.compile_all(others)
    alias = f"-Wl,--defsym=warpnorm_kernels_{name}=warpnorm_kernels_host_runner"
    return host_runner.Runner(build.link(objects, alias), name)


def test_a_removed_barrier_is_caught_in_every_order():
    barrier = "__syncthreads();  // Every warp's total is in."
    runner = mutant("no_barrier", "warpnorm/reduce.cuh", barrier, "")
    call = OP["layer_norm"].call((3, 2048))
    for order in host_runner.ORDERS:
        with host_runner.load().serving(order=order):
            parity.check(call)
        with runner.serving(order=order), pytest.raises(AssertionError, match="output is off"):
            parity.check(call)


def test_an_off_by_one_bound_is_caught():
    runner = mutant("off_by_one", "cuda/tile.cuh", "step() < extent_", "step() <= extent_")
    with runner.serving(), pytest.raises(RuntimeError, match="read outside the operands"):
        OP["layer_norm"].call((1, 72))()


# ---- Small kernels: see probes.cu ----


@functools.cache
def probes():
    sources = [Path(__file__).with_name("probes.cu"), build.CSRC / "cuda/tuning.cpp"]
    sources += [source for source in build.EMULATOR if source.name != "backend.cpp"]
    library = host_runner.Runner(build.link(build.compile_all(sources)), "probes").library
    library.run_probe.restype = ctypes.c_char_p
    return library


def probe(name, rows, team, shared_bytes=256):
    teams, width = rows.shape
    results = torch.zeros(teams, team, 4)
    source, target = (ctypes.c_void_p(x.data_ptr()) for x in (rows, results))
    error = probes().run_probe(name.encode(), team, teams, shared_bytes, source, width, target)
    if error:
        raise RuntimeError(error.decode())
    return results


@pytest.mark.parametrize(
    ("name", "team", "shared_bytes", "message"),
    [
        ("divergent_barrier", 64, 0, "divergent barrier"),
        ("two_barriers", 64, 0, "divergent barrier"),
        ("divergent_shuffle", 32, 0, r"divergent shuffle, in thread \(5, 0\)"),
        ("warp", 16, 0, "partial warp"),
        ("misaligned_load", 32, 0, "misaligned access"),
        ("write_to_input", 32, 0, "write outside the outputs"),
        ("shared_overrun", 32, 256, "past the end of shared memory"),
        ("block", 1056, 256, "could not launch"),
        ("block", 32, 228 * 1024, "could not launch"),
    ],
)
def test_a_mistake_is_reported_and_the_runner_recovers(name, team, shared_bytes, message):
    rows = torch.ones(1, 64)
    with pytest.raises(RuntimeError, match=message):
        probe(name, rows, team, shared_bytes)
    assert probe("block", rows, 64)[0, 0, 0] == 64


def test_shared_memory_starts_poisoned():
    probe("block", torch.ones(1, 64), 64)
    assert probe("unwritten_shared", torch.ones(1, 1), 1)[0, 0, 0].isnan()


TEAMS = [("warp", 1, 32), ("warp", 8, 12), ("warp", 32, 2)]
TEAMS += [("block", 4, 16), ("block", 32, 1), ("block", 96, 3), ("block", 1024, 1)]


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize(("name", "team", "teams"), TEAMS)
def test_public_reductions_give_every_thread_the_right_result(name, team, teams, mean):
    rows = torch.randn(teams, 301)
    rows[::2] += mean
    results = probe(name, rows, team)
    assert torch.equal(results, results[:, :1].expand_as(results))
    x = rows.double()
    want = [x.sum(1), x.mean(1), x.var(1, correction=0), (x.square().mean(1) + 0.5).rsqrt()]
    torch.testing.assert_close(results[:, 0].double(), torch.stack(want, 1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "team", "teams"), TEAMS)
def test_public_reductions_are_exact_on_constants_and_nan_on_overflow(name, team, teams):
    constant = torch.full((teams, 301), 1234.567)
    _, mean, variance, _ = probe(name, constant, team)[0, 0]
    assert (mean, variance) == (constant[0, 0], 0)
    assert probe(name, torch.randn(teams, 301) * 1e20, team)[..., 2:].isnan().all()
