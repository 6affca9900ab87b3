"""The host runner catches the mistakes that it is there to catch; the public header is right."""

import functools
import re
from pathlib import Path

import pytest
import torch

import host_runner
import parity
from host_runner import build
from op_table import OP

pytestmark = [
    pytest.mark.host_runner,
    pytest.mark.skipif(not host_runner.available(), reason="needs g++ and nvcc"),
]


# ---- Mistakes planted in the PTX of a real kernel ----

# What is replaced, by what, and the error that must follow.
MISTAKES = {
    "missing_barrier": (r"\bbar(rier)?\.sync\s+0;", "", "race on shared memory"),
    "wrong_shuffle": (r"shfl\.sync\.bfly", "shfl.sync.up", "output is off"),
    "misaligned_shared": (r"(ld\.shared\S+\s[^[]+\[[^]+]+)[^]]*", r"\1+2", "misaligned shared"),
    "read_past_the_row": (r"(ld\.global\S*\.v4[^[]+\[[^]+]+)\]", r"\1+16]", "outside the operands"),
    "missing_store": (r"st\.global\S*\.v[24][^;]+;", "", "output is off by nan"),
}


@pytest.mark.parametrize("order", host_runner.ORDERS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught_in_every_order(mistake, order):
    right, wrong, message = MISTAKES[mistake]
    runner, call = host_runner.load(), OP["layer_norm"].call((3, 2048))

    def plant(text):
        changed, count = re.subn(right, wrong, text)
        assert count
        return changed

    with runner.serving(order=order) as launches:
        parity.check(call)
        with (
            runner.mutated(launches[0].kernel, plant),
            pytest.raises((RuntimeError, AssertionError), match=message),
        ):
            parity.check(call)
        parity.check(call)


def test_the_running_update_is_held_to_the_statistics_that_it_is_given():
    runner, call = host_runner.load(), OP["batch_norm"].call()
    with runner.serving() as launches:
        call()
        # Just past the statistics of the last channel.
        overrun = functools.partial(re.sub, r"(ld\.global\S+32[^[]+\[[^]+]+)\+\d+\]", r"\1+16]")
        with (
            runner.mutated(launches[-1].kernel, overrun),
            pytest.raises(RuntimeError, match=r"read outside the operands.*running_update"),
        ):
            call()


def test_the_backend_errs_as_far_as_it_is_asked():
    call, runner = OP["rms_norm"].call((64, 8)), host_runner.load()
    sizes = []
    for error in ("low", "none", "high"):
        with runner.serving(error=error):
            sizes.append(call()[0].double().abs().sum())
    assert sizes[0] < sizes[1] < sizes[2]


# ---- Small kernels: see probes.cu ----


def probes_for(architecture):
    return build.compile_cuda(Path(__file__).with_name("probes.cu"), architecture).with_suffix(
        ".ptx"
    )


@pytest.fixture(scope="module", autouse=True)
def _probes():
    host_runner.bare_emulator().define(probes_for("sm_90"))


def probe(name, rows, team, shared_bytes=256):
    teams, width = rows.shape
    results = torch.zeros(teams, team, 4)
    host_runner.bare_emulator().launch(
        name, [rows, width], results, block=(team, teams), shared_bytes=shared_bytes
    )
    return results


@pytest.mark.parametrize("order", host_runner.ORDERS)
@pytest.mark.parametrize(
    ("name", "team", "shared_bytes", "message"),
    [
        ("divergent_barrier", 64, 0, "divergent barrier"),
        ("two_barriers", 64, 0, "divergent barrier"),
        ("divergent_shuffle", 32, 0, r"divergent shuffle, in thread \(5, 0\)"),
        ("warp", 16, 0, "partial warp"),
        ("overwrite_before_read", 64, 256, "race on shared memory"),
        ("misaligned_load", 32, 0, "misaligned access"),
        ("misaligned_shared", 32, 256, "misaligned shared access"),
        ("read_past_the_end", 32, 0, "read outside the operands"),
        ("write_to_input", 32, 0, "write outside the outputs"),
        ("shared_overrun", 1, 256, "outside shared memory"),
        ("stale_cache", 32, 0, "non-coherent read"),
        ("block", 1056, 0, "could not launch"),
        ("block", 32, 48 * 1024, "could not launch"),  # Its static array comes on top.
    ],
)
def test_a_mistake_is_reported_and_the_runner_recovers(name, team, shared_bytes, message, order):
    rows = torch.ones(1, 64)
    with host_runner.bare_emulator().emulating(order=order):
        with pytest.raises(RuntimeError, match=message):
            probe(name, rows, team, shared_bytes)
        assert probe("block", rows, 64)[0, 0, 0] == 64


def test_shared_memory_starts_poisoned():
    probe("block", torch.ones(1, 64), 64)
    assert probe("unwritten_shared", torch.ones(1, 1), 1)[0, 0, 0].isnan()


def swaps(name, width):
    return probe(name, torch.arange(float(width))[None], 32)[0, :, 0].tolist() == [
        lane ^ 1 for lane in range(32)
    ]


@pytest.mark.parametrize("order", host_runner.ORDERS)
@pytest.mark.parametrize(
    ("name", "width", "message"),
    [
        pytest.param("swap_in_shared", 65, "race on shared memory", id="no_warp_barrier"),
        pytest.param("swap_by_copy", 65, "before the wait for its cp.async", id="no_commit"),
        pytest.param("swap_by_copy", 66, "race on shared|before the wait", id="early_barrier"),
        pytest.param("swap_by_copy", 67, "before the wait for its cp.async", id="no_wait"),
    ],
)
def test_lanes_share_memory_only_through_a_wait_and_a_barrier(name, width, message, order):
    with host_runner.bare_emulator().emulating(order=order):
        assert swaps(name, 64)
        with pytest.raises(RuntimeError, match=message):
            swaps(name, width)


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_lanes_that_take_turns_show_a_race_on_global_memory(order):
    with host_runner.bare_emulator().emulating(order=order):
        assert swaps("swap_in_global", 64)
        assert not swaps("swap_in_global", 65)


def test_local_arrays_and_generic_addresses_reach_the_right_memory():
    rows = torch.randn(1, 64)
    assert torch.equal(probe("local_array", rows, 64)[..., 0], rows.flip(1))
    signs = torch.tensor([-1, 1]).repeat(32)
    assert torch.equal(probe("generic_address", rows, 64)[..., 0], rows * signs)


def test_launch_bounds_are_those_of_the_architecture():
    rows = torch.ones(1, 1)
    for architecture, bound in (("sm_100", 64), ("sm_90", 128)):
        host_runner.bare_emulator().define(probes_for(architecture))
        assert probe("bounded", rows, bound)[0, 0, 0] == bound
        with pytest.raises(RuntimeError, match="could not launch"):
            probe("bounded", rows, bound + 1)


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


@pytest.mark.parametrize(("name", "team", "teams"), TEAMS)
def test_with_no_eps_the_inverse_rms_is_infinite_at_zero_and_nan_on_underflow(name, team, teams):
    assert probe(name, torch.zeros(teams, 301), team)[..., 3].isposinf().all()
    assert probe(name, torch.full((teams, 301), 1e-21), team)[..., 3].isnan().all()
