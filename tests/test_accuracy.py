"""The norms keep their accuracy on data that defeats plain fp32 arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import parity
import reference
from op_table import DTYPES, FULL_SIZE, OP, RUNNING, channels_last, family, rows

SHAPES = {"row": (5, 300), "channel": (2, 6, 9, 11), "weight": (6, 5, 7)}


def in_both_formats(ops):
    cases = [pytest.param(op, torch.Tensor.contiguous, id=op.name) for op in ops]
    last = [op for op in ops if op.family == "channel"]
    cases += [pytest.param(op, channels_last, id=f"{op.name}-channels_last") for op in last]
    return pytest.mark.parametrize(("op", "arrange"), cases)


MEASURING = [op for op in family("row", "channel", "weight") if not op.name.endswith("_eval")]
ACTIVATING = rows("group_norm", "instance_norm", "batch_norm")
CENTERING = rows("layer_norm", "add_layer_norm", "channels_first_layer_norm") + ACTIVATING


def make(op, arrange, backend, dtype=torch.float32, shape=None):
    return op.call(shape or SHAPES[op.family], dtype, backend.device).map(arrange, FULL_SIZE)


@pytest.mark.parametrize("mean", [3.0, 30.0, 1e3, -1e6])
@in_both_formats(family("row", "channel"))
def test_a_large_mean_with_a_small_deviation(backend, op, arrange, mean):
    parity.check(make(op, arrange, backend).map(lambda x: x + mean, ["input", "running_mean"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@in_both_formats(CENTERING)
def test_a_large_mean_in_half_types(backend, op, arrange, dtype):
    parity.check(make(op, arrange, backend, dtype).map(lambda x: x + 200, ["input"]))


@in_both_formats([*CENTERING, OP["modulated_layer_norm"]])
def test_means_that_differ_between_samples_and_channels(backend, op, arrange):
    call = make(op, arrange, backend)
    x = call["input"]
    x[0] += 1e6
    x[-1, 1] -= 1e5
    parity.check(call)


@pytest.mark.parametrize("size", [1e4, 1e9])
@pytest.mark.parametrize("position", [0, -1])
@in_both_formats(MEASURING)
def test_one_huge_outlier(backend, op, arrange, position, size):
    call = make(op, arrange, backend)
    call.input[(slice(None), *[position] * (call.input.dim() - 1))] = size
    # A factor of the outlier gets a gradient whose terms cancel. The next two tests have those.
    factor = "gate" if call.arguments.get("gate_first") else "branch_scale"
    parity.check(call, through_the_norm(call), [x for x in call.differentiable if x != factor])


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("size", [1e4, 1e9])
@pytest.mark.parametrize("op", rows("add_rms_norm_scaled", "add_modulated_layer_norm"))
def test_the_scale_of_an_outlier_keeps_only_the_rounding_of_terms_that_cancel(
    backend, op, size, position
):
    call = op.call(SHAPES["row"], device=backend.device)
    call.input[:, position] = size
    grads, scale = through_the_norm(call), call["branch_scale"]
    got = parity.to_numpy(parity.run(call, grads)["grad_branch_scale"])
    want = parity.expect(call)[1](*map(parity.to_numpy, grads))["branch_scale"]
    others = (np.delete(x, position, -1) for x in (got, want))
    assert parity.error(*others) <= parity.TOLERANCE[torch.float32]
    at_norm = (grads[0] * call["weight"] * (1 + call.tensors.get("scale", 0))).abs()
    at_norm += at_norm.mean(-1, keepdim=True)  # A centred norm's terms have the row's mean too.
    terms = np.sqrt(scale.size(-1)) * parity.to_numpy(
        (at_norm / scale).abs().sum_to_size(scale.shape)
    )
    assert (np.abs(got - want) <= 1e-6 * terms)[..., position].all()


@pytest.mark.parametrize("width", [300, 4096])
@pytest.mark.parametrize("size", [1e4, 1e9])
def test_the_gate_of_an_outlier_keeps_only_the_rounding_of_terms_that_cancel(backend, size, width):
    call = OP["gated_rms_norm_first"].call((5, width), device=backend.device)
    call.input[:, -1] = size
    (grad,) = parity.random_grads(call)
    got = parity.to_numpy(parity.run(call, [grad])["grad_gate"])
    want = parity.expect(call)[1](parity.to_numpy(grad))["gate"]
    assert parity.error(got[:, :-1], want[:, :-1]) <= parity.TOLERANCE[torch.float32]
    gate, scaled = (parity.to_numpy(x[:, -1]) for x in (call["gate"], call["weight"] * grad))
    opening, slope = reference.ACTIVATIONS["silu"](gate)
    terms = np.sqrt(width) * np.abs(scaled * slope / opening)
    assert (np.abs(got - want)[:, -1] <= 1e-6 * terms).all()


def through_the_norm(call):
    """Incoming gradients with none for `summed`, which would swamp a small one of the norm's."""
    grads = parity.random_grads(call)
    return [grads[0], *map(torch.zeros_like, grads[1:])]


@pytest.mark.parametrize("op", MEASURING)
def test_the_measure_of_error_notices_one_group_without_a_gradient(op):
    call = op.call(SHAPES[op.family])
    call.input[(0,) * call.input.dim()] = 1e9
    name = "v" if op.family == "weight" else "input"
    want = parity.expect(call)[1](*map(parity.to_numpy, through_the_norm(call)))[name]
    lost = np.where(np.abs(want) < 1e-6, 0, want)
    assert (
        parity.result_error(call, f"grad_{name}", lost, want)
        > 100 * parity.TOLERANCE[torch.float32]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("magnitude", [1e-18, 1e-12, 1e8, 1e15])
@in_both_formats(MEASURING)
def test_extreme_magnitudes(backend, op, arrange, magnitude, dtype):
    call = at_magnitude(make(op, arrange, backend, dtype), magnitude)
    grads = parity.random_grads(call)
    for grad_summed in grads[1:]:
        grad_summed /= magnitude  # Or it would swamp the norm's own gradient.
    parity.check(call, grads, floor=0)


@pytest.mark.parametrize(("magnitude", "incoming"), [(1e-18, 1e10), (1e15, 1e-15)])
@in_both_formats([*ACTIVATING, *family("weight")])
def test_a_gradient_keeps_its_digits_where_rstd_squared_would_not(
    backend, op, arrange, magnitude, incoming
):
    call = at_magnitude(make(op, arrange, backend), magnitude)
    parity.check(call, [grad * incoming for grad in parity.random_grads(call)], floor=0)


def test_hard_inputs_in_a_batch_of_small_maps(backend):
    """CUDA flattens these. Packs then hold two channels, and neither may affect the other."""
    call = OP["batch_norm"].call((16, 8, 7, 7), device=backend.device)
    call.input[:, 0] += 1e6
    call.input[0, 2, 0, 0] = call.input[-1, 3, -1, -1] = 1e9
    call.input[:, 5] = -1234.567
    call.input[:, 6] += torch.arange(7, device=backend.device) * 1e3
    clean = parity.check(call)["output"]
    assert (clean[:, 5] == call["bias"][5]).all()
    call.input[3, 1, -1, -1] = torch.nan
    (output,) = call()
    assert output[:, 1].isnan().all()
    assert torch.equal(output[:, ::2], clean[:, ::2])


def assert_right_or_not_finite(call, create_graph=False):
    grads = through_the_norm(call)
    want, backward = parity.expect(call)
    want |= {f"grad_{name}": x for name, x in backward(*map(parity.to_numpy, grads)).items()}
    leaves = call.with_leaves()
    outputs = leaves()
    wrt = leaves.differentiable
    found = torch.autograd.grad(outputs, [*wrt.values()], grads, create_graph=create_graph)
    results = {"output": outputs[0]} | {f"grad_{n}": x for n, x in zip(wrt, found, strict=True)}
    results |= {name: leaves[name] for name in RUNNING if name in leaves.tensors}
    for name, tensor in results.items():
        got = parity.to_numpy(tensor)
        finite = np.where(np.isfinite(got), got, want[name])
        assert parity.result_error(call, name, finite, want[name], floor=0) <= 1e-5, name


def at_magnitude(call, magnitude):
    """With the least eps that the op allows."""
    call = call.map(lambda x: x * magnitude, call.normalised)
    return call if "v" in call.tensors else call.replace(eps=1e-99 * ("batch" in call.function))


OUT_OF_RANGE = [
    1e-42,
    1e-30,
    1e-25,
    1e-23,
    1e-22,
    1e-21,
    1e-20,
    1e-19,
    1e18,
    1e19,
    1e25,
    1e30,
    1e37,
]
WITH_RELU = [replace(op.using(activation="relu"), name=f"{op.name}_relu") for op in ACTIVATING]


@in_both_formats(MEASURING + WITH_RELU)
def test_out_of_range_a_result_is_right_or_not_finite(backend, op, arrange):
    for magnitude in OUT_OF_RANGE:
        assert_right_or_not_finite(at_magnitude(make(op, arrange, backend), magnitude))


def test_a_subnormal_eps_does_not_hide_squares_that_underflowed_to_zero(backend):
    call = OP["rms_norm"].call((1, 8), device=backend.device).replace(eps=1e-44)
    call.input.fill_(1e-23)
    assert_right_or_not_finite(call)


@pytest.mark.parametrize("op", MEASURING + WITH_RELU)
def test_out_of_range_the_plain_definition_is_right_or_not_finite(op):
    for magnitude in OUT_OF_RANGE:
        assert_right_or_not_finite(at_magnitude(op.call(), magnitude), create_graph=True)


@in_both_formats(family("row", "channel"))
def test_eps_protects_a_norm_at_any_small_magnitude(backend, op, arrange):
    for magnitude in (0, 1e-42, 1e-25, 1e-20):
        parity.check(make(op, arrange, backend).map(lambda x, m=magnitude: x * m, FULL_SIZE))


@pytest.mark.parametrize("dtype", DTYPES)
@in_both_formats([op for op in CENTERING if "residual" not in op.tensors])
def test_constant_input_gives_exactly_the_bias(backend, op, arrange, dtype):
    for value in [0.0, 1e-3, 0.1, -1234.567, 60000.0] + [1.1e15] * (dtype != torch.float16):
        call = make(op, arrange, backend, dtype)
        call["input"].fill_(value)
        (output,) = call()
        bias = call["bias"] if op.family == "row" else call["bias"][:, None, None]
        assert torch.equal(output, bias.expand_as(output)), value


@in_both_formats(ACTIVATING)
def test_a_large_constant_image_gives_exactly_the_bias(native_backend, op, arrange):
    call = make(op, arrange, native_backend, shape=(2, 6, 211, 199))
    call["input"].fill_(1234.567)
    (output,) = call()
    assert torch.equal(output, call["bias"][:, None, None].expand_as(output))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@in_both_formats(MEASURING)
def test_a_nan_stays_in_its_own_row_or_group(backend, op, arrange, poison):
    call = make(op, arrange, backend)
    clean = parity.run(call)
    call.input[(1,) * call.input.dim()] = poison
    with np.errstate(all="ignore"):
        tainted = np.isnan(parity.expect(call.map(lambda x: x + 0 * x))[0]["output"])
    tainted = torch.from_numpy(tainted).to(backend.device)
    assert tainted.any() and not tainted.all()

    results = parity.run(call)
    for name in ("output", "grad_v" if op.family == "weight" else "grad_input"):
        assert results[name][tainted].isnan().all(), name
        torch.testing.assert_close(results[name][~tainted], clean[name][~tainted])


LONG_SUMS = [
    ("layer_norm", (2**19 + 3, 3)),
    ("layer_norm", (1, 2**21 + 3)),
    ("rms_norm", (1, 2**21 + 3)),
    ("activation", (2**19 + 3, 3)),
    ("weight_norm", (1, 2**21 + 3)),
    ("weight_norm_dim1", (2**19 + 3, 3)),
    ("batch_norm", (2**19 + 3, 3)),
    ("batch_norm", (2**17 + 3, 2, 3)),
    ("batch_norm", (1, 2, 2**20 + 3)),
    ("group_norm", (2**16 + 3, 4, 3)),
]


@pytest.mark.parametrize(("name", "shape"), LONG_SUMS)
def test_long_sums_do_not_drift(native_backend, name, shape):
    # Terms of few values make every rounding error lean the same way. The gradient follows the
    # input, so that the sums grow with their length and do not cancel.
    call = OP[name].call(shape, device=native_backend.device)
    call = call.map(lambda x: (x > 0) * 1.3 + 0.1, FULL_SIZE)
    call.input[..., 0] += 0.7
    parity.check(call, [(parity.random_grads(call)[0] > 1) * 0.7 + call.input / 3])


@in_both_formats(rows("group_norm", "batch_norm"))
def test_a_large_mean_in_an_image_that_is_split_between_workers(native_backend, op, arrange):
    call = make(op, arrange, native_backend, shape=(1, 4, 301, 303))
    parity.check(call.map(lambda x: x + 1e6, ["input"]))
