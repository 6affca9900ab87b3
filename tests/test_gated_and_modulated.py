"""What the table cannot say of the gated and the modulated norms: groups and broadcasts."""

from itertools import cycle, product

import pytest
import torch
from torch.testing import assert_close

import parity
import probes
import warpnorm
from op_table import DTYPES, HALF_DTYPES, MODULATION, OP, rows
from test_layouts import padded, slice_of_qkv

GATED = pytest.mark.parametrize("op", rows("gated_rms_norm", "gated_rms_norm_first"))
MODULATED = pytest.mark.parametrize("op", rows("modulated_layer_norm", "modulated_rms_norm"))

# ---- Gates ----


@GATED
@pytest.mark.parametrize("kind", ["silu", "sigmoid"])
def test_any_number_of_groups_of_any_width(backend, op, kind):
    groupings = [(1, 40), (2, 9), (8, 16), (3, 37), (24, 5), (4, 128), (5, 200), (2, 2056)]
    for (groups, width), dtype in zip(groupings, cycle(DTYPES), strict=False):
        call = op.using(kind=kind, groups=groups).call(
            (2, 3, groups * width), dtype, backend.device
        )
        parity.check(call)


@GATED
def test_groups_of_many_rows_have_the_same_bits_at_any_thread_count(cpu_backend, set_threads, op):
    call = op.using(groups=3).call((1031, 264))
    want = parity.check(call)
    for threads in (1, 2, 5):
        set_threads(threads)
        parity.assert_same_bits(parity.run(call), want)


@GATED
def test_a_group_is_untouched_by_the_others(backend, op):
    call = op.using(groups=3).call((4, 3 * 37), device=backend.device)
    clean = parity.run(call)
    call.input[:, 0], call.input[:, -1] = torch.nan, 1e9
    results = parity.run(call)
    assert results["output"][:, :37].isnan().all()
    parity.assert_same_bits(*({n: x[..., 37:74] for n, x in r.items()} for r in (results, clean)))


@GATED
def test_groups_within_a_projection_are_read_in_place(device, op):
    call = op.using(groups=4).call((4, 64, 256), device=device)
    for layout in (padded, slice_of_qkv):
        assert_no_temporary(call.map(layout, ["input", "gate"]))


def assert_no_temporary(call):
    grads, results = parity.random_grads(call), {}
    parity.check(call, grads)
    allocated = probes.bytes_allocated(lambda: results.update(parity.run(call, grads)))
    assert allocated < probes.storage_bytes(results.values()) + results["output"].nbytes / 2


@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize("gate_first", [False, True])
def test_round_before_scale_rounds_the_norm_before_the_weight(backend, gate_first, half):
    options = {"kind": "sigmoid", "gate_first": gate_first, "out_dtype": torch.float32}
    call = OP["gated_rms_norm"].using(**options).call((8, 75), half, backend.device)
    call["gate"].fill_(100)  # A factor of one.
    (xhat,) = call.replace(weight=None)()
    want = xhat.to(half).float() * call["weight"].float()
    assert_close(call.replace(round_before_scale=True)()[0], want, rtol=1e-6, atol=0)
    assert not torch.allclose(call()[0], want, rtol=1e-4, atol=0)


def test_a_product_that_comes_first_is_not_rounded(backend):
    # It overflows float16, and its norm does not.
    call = OP["gated_rms_norm_first"].call(None, torch.float16, backend.device)
    parity.check(call.map(lambda x: 1000 * x, ["input", "gate"]))


@pytest.mark.parametrize("kind", ["silu", "sigmoid"])
def test_a_gate_far_below_zero_shuts_its_element_and_a_nan_gate_spoils_no_other(backend, kind):
    call = OP["gated_rms_norm"].using(kind=kind).call((3, 37), device=backend.device)
    call["gate"][0, :3] = torch.tensor([-torch.inf, -1e30, -200])
    results = parity.run(call)
    assert not results["output"][0, :3].any()
    assert all(x.isfinite().all() for x in results.values())
    call["gate"][1, 5] = torch.nan
    assert torch.equal(call()[0].isnan(), call["gate"].isnan())


# ---- Modulation ----

SHAPE = (2, 3, 4, 24)
# Each way to broadcast to SHAPE, with and without the leading ones.
EXTENTS = [(*sizes, 24) for sizes in product((1, 2), (1, 3), (1, 4))] + [(24,), (4, 24), (3, 1, 24)]


def modulated(op, scale, shift, dtype=torch.float32, device="cpu", shape=SHAPE):
    tensors = (
        None if size is None else torch.randn(size).to(device, dtype) for size in (scale, shift)
    )
    return op.call(shape, dtype, device).replace(
        **dict(zip(("scale", "shift"), tensors, strict=True))
    )


@MODULATED
def test_a_scale_and_a_shift_broadcast_in_any_way(backend, op):
    for extent, dtype in zip(EXTENTS, cycle(DTYPES), strict=False):
        parity.check(modulated(op, extent, extent, dtype, backend.device))


@MODULATED
def test_a_scale_and_a_shift_need_not_broadcast_alike(backend, op):
    for scale, shift in [
        *zip(EXTENTS, reversed(EXTENTS), strict=True),
        (SHAPE, None),
        ((24,), None),
    ]:
        parity.check(modulated(op, scale, shift, device=backend.device))


@MODULATED
def test_an_expanded_scale_gets_a_gradient_for_each_token(device, op):
    call = modulated(op, (2, 1, 1, 24), (2, 1, 1, 24), device=device)
    parity.check(call.map(lambda x: x.expand(SHAPE), MODULATION))


@MODULATED
def test_one_is_added_to_the_scale_in_fp32(backend, op):
    call = op.using(out_dtype=torch.float32).call(None, torch.bfloat16, backend.device)
    parity.check(call.replace(scale=call["scale"] / 1024))  # 1 + scale is 1 in bfloat16.


@MODULATED
def test_a_sum_over_many_tokens_does_not_drift(native_backend, op):
    extent, device = (2, 1, 8), native_backend.device
    call = modulated(op, extent, extent, device=device, shape=(2, 2**17 + 3, 8))
    parity.check(call, [(call.input > 1) * 0.7 + 0.1])


@MODULATED
@pytest.mark.parametrize("tokens", [1, 64], ids=["per_sample", "per_token"])
def test_slices_of_one_projection_are_read_in_place(device, op, tokens):
    call = op.call((4, 64, 256), device=device)
    shift, scale, *_ = torch.randn(4, tokens, 6 * 256, device=device).chunk(6, -1)
    call = call.replace(scale=scale, shift=shift)
    assert_no_temporary(call)
    assert not {"aten::copy_", "aten::clone"} & probes.ops_run(call)


def test_a_dit_block_trains_as_in_plain_torch(device):
    def block(norm):
        shift, scale = projection(condition)[:, None].chunk(2, -1)
        return torch.autograd.grad(norm(scale, shift).sin().sum(), [x, *projection.parameters()])

    projection = torch.nn.Linear(8, 32, device=device)
    condition, x = torch.randn(3, 8, device=device), torch.randn(3, 5, 16, device=device)
    x.requires_grad_()
    got = block(lambda scale, shift: warpnorm.modulated_layer_norm(x, scale, shift))
    assert_close(got, block(lambda scale, shift: torch.layer_norm(x, (16,)) * (1 + scale) + shift))
