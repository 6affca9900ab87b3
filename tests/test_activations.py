"""Activations are right in their tails, at infinity and at NaN."""

import numpy as np
import pytest
import torch

import parity
import reference
import warpnorm
from op_table import DTYPES, FUSED_KINDS, HALF_DTYPES, KINDS


def plain(x, kind):
    return warpnorm.activation(x, kind)


def biased(x, kind):
    return warpnorm.activation(x, kind, torch.zeros_like(x))


def gated(x, kind):
    return warpnorm.gated_activation(x, torch.ones_like(x), kind=kind)


def fused(x, kind):
    mean, variance = x.new_zeros(1), x.new_ones(1)
    return warpnorm.batch_norm(x.view(1, 1, -1), mean, variance, eps=0, activation=kind).view(-1)


CEILINGS = {"sigmoid": 1, "relu6": 6}
FORMS = [(form, kind) for form in (plain, biased, gated) for kind in KINDS]
EVERY_FORM = pytest.mark.parametrize(("form", "kind"), FORMS + [(fused, k) for k in FUSED_KINDS])


def value_and_slope(form, kind, x):
    x = x.detach().requires_grad_()
    y = form(x, kind)
    return parity.to_numpy(y), parity.to_numpy(*torch.autograd.grad(y, x, torch.ones_like(y)))


@EVERY_FORM
def test_fp32_values_keep_their_relative_accuracy_in_the_tails(backend, form, kind):
    near_zero = torch.logspace(-30, 0, 200)
    x = torch.cat([torch.linspace(-8, 8, 4001), near_zero, -near_zero]).to(backend.device)
    value, slope = value_and_slope(form, kind, x)
    want_value, want_slope = reference.ACTIVATIONS[kind](parity.to_numpy(x))
    np.testing.assert_allclose(value, want_value, rtol=2e-5, atol=1e-38)
    np.testing.assert_allclose(slope, want_slope, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_finite_half_value(native_backend, kind, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = x[x.isfinite()].to(native_backend.device)
    wanted = reference.ACTIVATIONS[kind](parity.to_numpy(x))
    for got, want in zip(value_and_slope(plain, kind, x), wanted, strict=True):
        rounded = parity.to_numpy(torch.from_numpy(want).to(dtype))
        np.testing.assert_allclose(got, rounded, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@EVERY_FORM
def test_limits_at_infinity_and_nan(backend, form, kind, dtype):
    x = torch.tensor([-torch.inf, torch.inf, torch.nan, 0.0], dtype=dtype, device=backend.device)
    value, slope = value_and_slope(form, kind, x)
    at_ends = [0, CEILINGS.get(kind, np.inf), np.nan, 0.5 if kind == "sigmoid" else 0]
    np.testing.assert_allclose(value, at_ends, rtol=1e-6)
    at_infinity = {"relu2": np.inf}.get(kind, kind not in CEILINGS)
    at_nan = 1 if kind in ("relu", "relu6") else np.nan  # They pass it on, as torch's ReLU does.
    np.testing.assert_array_equal(slope[:3], [0, at_infinity, at_nan])
    at_zero = {"relu": 0, "relu2": 0, "relu6": 0, "sigmoid": 0.25}.get(kind, 0.5)
    assert slope[3] == pytest.approx(at_zero, abs=1e-6)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "relu2"])
def test_large_finite_values_saturate(backend, kind):
    large = torch.logspace(2, 38, 73, device=backend.device)
    value, slope = value_and_slope(plain, kind, torch.cat([large, -large]))
    ramp = parity.to_numpy(torch.cat([large, 0 * large]))
    want_value, want_slope = (
        np.minimum(ramp, CEILINGS.get(kind, np.inf)),
        np.sign(ramp) * (kind not in CEILINGS),
    )
    np.testing.assert_allclose(value, want_value, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(slope, want_slope, rtol=1e-6, atol=1e-30)


def slopes_by_kernel_and_by_plain_definition(function, x):
    x = x.detach().requires_grad_()
    return [
        torch.autograd.grad(function(x).sum(), x, create_graph=plain)[0] for plain in (False, True)
    ]


def and_neighbours(points, dtype, device):
    x = torch.tensor(points, dtype=dtype, device=device)
    return torch.cat([x, x.nextafter(x - 1), x.nextafter(x + 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", [plain, gated, fused])
@pytest.mark.parametrize("kind", ["relu6", "hardswish"])
def test_the_slope_at_a_kink_is_torch_s(backend, kind, form, dtype):
    x = and_neighbours([-3, 3, 6], dtype, backend.device)
    x = torch.cat([x, x.new_zeros(1)])
    want, _ = slopes_by_kernel_and_by_plain_definition(getattr(torch.nn.functional, kind), x)
    for got in slopes_by_kernel_and_by_plain_definition(lambda x: form(x, kind), x):
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("limit", [7.0, 0.1])
def test_the_slope_at_a_limit_is_that_of_torch_s_clamp(backend, limit, dtype):
    def stock(x):
        return x.clamp(max=limit).relu() * (x.clamp(-limit, limit) + 1)

    def ours(x):
        return warpnorm.gated_activation(x, x, kind="relu", limit=limit, up_offset=1)

    x = and_neighbours([limit], dtype, backend.device)
    want, _ = slopes_by_kernel_and_by_plain_definition(stock, x)
    for got in slopes_by_kernel_and_by_plain_definition(ours, x):
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_limit_at_equality_infinity_and_nan(backend, interleaved, dtype):
    values = torch.tensor([-torch.inf, -3, -2, -1, 1, 2, 3, torch.inf, torch.nan], dtype=dtype)
    pairs = torch.cartesian_prod(values[1:], values).to(backend.device).requires_grad_()
    gate, up = pairs.unbind(1)
    got = warpnorm.gated_activation(
        pairs, kind="relu", limit=2, up_offset=0.5, interleaved=interleaved
    )[:, 0]
    want = gate.clamp(max=2).relu() * (up.clamp(-2, 2) + 0.5)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    slopes = [torch.autograd.grad(y.sum(), pairs)[0][~want.isnan()] for y in (got, want)]
    assert torch.equal(*slopes)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_nan_with_any_payload_survives_rounding_to_a_half_type(backend, dtype):
    payloads = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    x = torch.zeros(3, dtype=dtype, device=backend.device)
    assert warpnorm.activation(x, "relu", payloads.to(backend.device)).isnan().all()


def test_a_signalling_nan_that_is_only_passed_on_stays_nan(cpu_backend):
    residual = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    y = warpnorm.batch_norm(torch.ones(2, 1), torch.zeros(1), torch.ones(1), residual=residual)
    y.backward(torch.full((2, 1), 0x7F800001, dtype=torch.int32).view(torch.float32))
    assert residual.grad.isnan().all()


def test_bfloat16_results_are_rounded_to_nearest_even(cpu_backend):
    high = torch.arange(0x0080, 0x7F80, dtype=torch.int32) << 16  # Every normal number.
    low = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    positive = (high[:, None] | low).flatten().view(torch.float32)
    bias = torch.cat([positive, -positive])
    x = torch.zeros(1, len(bias), dtype=torch.bfloat16)
    assert torch.equal(warpnorm.layer_norm(x, bias.shape, bias=bias)[0], bias.bfloat16())


def test_a_gate_and_its_product_are_not_rounded_apart(backend):
    # relu2(300) overflows float16, and the product does not.
    gate, up = torch.tensor([[300.0], [2.0**-10]], dtype=torch.float16, device=backend.device)
    assert warpnorm.gated_activation(gate, up, kind="relu2").item() == pytest.approx(87.89, 1e-3)
