"""`quantized_rms_norm` rounds the norm to nearest, and its results feed torch's matrix products."""

from itertools import cycle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import parity
import probes
import reference
import warpnorm
from op_table import FULL_SIZE, HALF_DTYPES, QUANTIZED
from test_layouts import LAYOUTS, slice_of_qkv

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448, torch.int8: 127}
WITH_RESIDUAL = QUANTIZED.using("input weight residual")
each_type = pytest.mark.parametrize("dtype", LARGEST)


def results_of(call):
    return dict(zip(("q", "scale", "summed"), call(), strict=False))


def check(call):
    """`q` is the rounding of a value that has the contract's accuracy in fp32."""
    got, (want, _) = results_of(call), parity.expect(call)
    dtype = call.arguments.get("dtype", FP8)
    dtypes = {"q": dtype, "scale": torch.float32}
    dtypes |= {"summed": call["residual"].dtype} if "residual" in call.tensors else {}
    assert {name: x.dtype for name, x in got.items()} == dtypes
    assert all(x.shape == want[name].shape for name, x in got.items())

    np.testing.assert_allclose(parity.to_numpy(got["scale"]), want["scale"], rtol=1e-5)
    if "summed" in got:
        np.testing.assert_array_equal(parity.to_numpy(got["summed"]), want["summed"])
    name = str(dtype).removeprefix("torch.")
    bounds = [reference.round_to(want["steps"] * (1 + slack), name) for slack in (-1e-5, 1e-5)]
    q = parity.to_numpy(got["q"])
    assert ((q == bounds[0]) | (q == bounds[1])).all()
    return got


# ---- Values ----


@each_type
@pytest.mark.parametrize("input_dtype", [torch.float32, *HALF_DTYPES])
def test_every_option_agrees_with_the_reference(backend, input_dtype, dtype):
    for op, wide in [
        (QUANTIZED, {}),
        (QUANTIZED.using("input", eps=0.75), {}),
        (QUANTIZED.using(weight_offset=1.0), {"weight": torch.float32}),
        (QUANTIZED.using(normalized_shape=(5, 37)), {}),
        (WITH_RESIDUAL, {}),
        (WITH_RESIDUAL, {"residual": torch.float32}),
    ]:
        call = op.using(dtype=dtype).call(None, input_dtype, backend.device)
        check(call.replace(**{name: op.call(device=backend.device)[name] for name in wide}))


@each_type
def test_awkward_widths_and_long_rows(backend, dtype):
    widths = [1, 3, 7, 8, 9, 16, 17, 33, 64, 127, 256, 769, 1152, 4096, 8200, 16385, 40000]
    ops, dtypes = cycle([QUANTIZED, WITH_RESIDUAL]), cycle([torch.float32, *HALF_DTYPES])
    for width, op, input_dtype in zip(widths, ops, dtypes, strict=False):
        check(op.using(dtype=dtype).call((3, width), input_dtype, backend.device))
    check(QUANTIZED.using(dtype=dtype).call((19,), device=backend.device))


def test_each_tensor_in_any_layout(backend):
    for layout in LAYOUTS:
        check(WITH_RESIDUAL.call(None, torch.bfloat16, backend.device).map(layout))


@each_type
def test_every_value_and_every_tie_rounds_to_nearest_even(backend, dtype):
    """Ones have a norm of one, so the weight is what is rounded, and its largest makes scale 1."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[~values.isnan()]
    ties = (values[1:] + values[:-1]) / 2
    weight = torch.cat([values, ties, ties * (1 + 2**-12), ties * (1 - 2**-12)])
    weight = torch.cat([weight, -weight, torch.zeros(1024 - 2 * len(weight))]).to(backend.device)
    ones = torch.ones_like(weight)
    q, scale = warpnorm.quantized_rms_norm(ones, (1024,), weight, eps=0, dtype=dtype)
    assert scale.item() == 1
    assert torch.equal(q.float(), weight.round() if dtype == torch.int8 else weight.to(FP8).float())


@each_type
def test_the_largest_magnitude_of_each_row_reaches_the_end_of_the_range(native_backend, dtype):
    q = check(QUANTIZED.using(dtype=dtype).call((4099, 24), device=native_backend.device))["q"]
    assert (q.float().abs().amax(-1) == LARGEST[dtype]).all()


@each_type
def test_a_row_of_zeros_has_a_positive_scale(backend, dtype):
    call = QUANTIZED.using(dtype=dtype).call(device=backend.device)
    for name in ("input", "weight"):
        q, scale = call.map(torch.zeros_like, [name])()
        assert not q.float().any()
        assert (scale > 0).all() and scale.isfinite().all() and (1 / scale).isfinite().all()


@each_type
def test_tiny_and_huge_values_keep_their_digits(backend, dtype):
    call = QUANTIZED.using(dtype=dtype).call(device=backend.device)
    for name, magnitude in [("input", 1e-20), ("input", 1e15), ("weight", 1e-30), ("weight", 1e30)]:
        check(call.replace(**{name: call[name] * magnitude}))


@each_type
def test_a_norm_too_small_for_its_scale_comes_out_next_to_zero(backend, dtype):
    call = QUANTIZED.using(dtype=dtype).call(device=backend.device)
    q, scale = call.replace(weight=call["weight"] * 1e-39)()
    assert (scale > 0).all()
    assert ((q.double() * scale).abs() < 1e-37).all()


@each_type
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_has_a_nan_scale_and_harms_no_other(backend, poison, dtype):
    call = QUANTIZED.using(dtype=dtype).call((5, 300), device=backend.device)
    clean = results_of(call)
    call.input[1, 0] = call.input[3, -1] = poison
    got = results_of(call)
    assert got["scale"][1::2].isnan().all()
    parity.assert_same_bits(*({name: x[::2] for name, x in r.items()} for r in (got, clean)))
    call["weight"][77] = poison
    assert call()[1].isnan().all()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (3, 0)])
def test_an_empty_input(device, shape):
    q, scale, summed = WITH_RESIDUAL.call(shape, device=device)()
    assert (q.shape, scale.shape, summed.shape) == (shape, (*shape[:-1], 1), shape)
    assert (scale > 0).all()


def test_the_same_bits_at_any_thread_count_and_in_any_batch(cpu_backend, set_threads):
    for shape in [(1031, 257), (3, 70001)]:
        call = WITH_RESIDUAL.call(shape)
        want = results_of(call)
        for threads in (1, 2, 5):
            set_threads(threads)
            parity.assert_same_bits(results_of(call), want)
        alone = results_of(call.map(lambda x: x[1:2], FULL_SIZE))
        parity.assert_same_bits(alone, {name: x[1:2] for name, x in want.items()})


def test_inputs_are_read_in_place_and_never_written(device):
    call = WITH_RESIDUAL.call((64, 1024), torch.bfloat16, device).map(slice_of_qkv, FULL_SIZE)
    before, results = call.map(torch.clone).tensors, []
    allocated = probes.bytes_allocated(lambda: results.extend(call()))
    returned = probes.storage_bytes(results)
    assert returned <= allocated < returned + results[0].nbytes / 2
    parity.assert_same_bits(call.tensors, before)


# ---- Consumers ----


def assert_near_the_unquantised_product(got, call, matrix, tolerance):
    want = warpnorm.rms_norm(call.input, call["normalized_shape"], call["weight"]) @ matrix.float()
    assert (got - want).norm() < tolerance * want.norm()


def test_fp8_feeds_scaled_mm(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8 product")
    call = QUANTIZED.call((32, 64), device=device)
    q, scale = call()
    matrix, ones = torch.randn(48, 64, device=device).to(FP8).T, torch.ones(1, 48, device=device)
    got = torch._scaled_mm(q, matrix, scale, ones, out_dtype=torch.bfloat16)
    assert_near_the_unquantised_product(got, call, matrix, 0.04)


def test_int8_feeds_int_mm(device):
    call = QUANTIZED.using(dtype=torch.int8).call((32, 64), device=device)
    q, scale = call()
    matrix = torch.randint(-64, 64, (48, 64), dtype=torch.int8, device=device).T
    assert_near_the_unquantised_product(torch._int_mm(q, matrix) * scale, call, matrix, 0.02)


# ---- Autograd, modes and compilers ----


@each_type
@pytest.mark.parametrize("name", WITH_RESIDUAL.tensors.split())
def test_asking_for_a_gradient_is_an_error(device, name, dtype):
    call = WITH_RESIDUAL.using(dtype=dtype).call(device=device)
    with pytest.raises(RuntimeError, match="quantized_rms_norm"):
        call.map(lambda x: x.detach().requires_grad_(), [name])()
    with pytest.raises(RuntimeError, match="quantized_rms_norm"), forward_ad.dual_level():
        call.map(lambda x: forward_ad.make_dual(x, torch.ones_like(x)), [name])()
    with pytest.raises(RuntimeError, match="quantized_rms_norm"):
        torch.func.grad(lambda x: call.replace(**{name: x})()[1].sum())(call[name])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_trainable_weight_serves_for_inference(device, mode):
    call = WITH_RESIDUAL.call(device=device)
    want, trainable = results_of(call), call.with_leaves()
    with mode(), torch.autocast(device, torch.bfloat16):
        parity.assert_same_bits(results_of(trainable), want)


@each_type
def test_vmap_gives_each_member_s_results(dtype):
    call = QUANTIZED.using(dtype=dtype).call()
    (q, scale), want = torch.vmap(lambda x: call.replace(input=x)())(call.input), call()
    assert q.dtype == dtype
    assert (q.float() != want[0].float()).float().mean() < 0.01
    assert_close(scale, want[1])


def test_the_meta_device_predicts_shapes_types_and_strides():
    def described(device):
        call = WITH_RESIDUAL.call((2, 6, 4, 4), torch.bfloat16, device)
        return [
            (x.shape, x.dtype, x.stride()) for x in call.map(torch.Tensor.mT.__get__, FULL_SIZE)()
        ]

    assert described("meta") == described("cpu")


def test_opcheck(device):
    call = WITH_RESIDUAL.using(dtype=torch.int8).call(device=device)
    torch.library.opcheck(torch.ops.warpnorm.quantized_rms_norm.default, (), call.arguments)


@pytest.mark.parametrize("op", [QUANTIZED, WITH_RESIDUAL], ids=["alone", "with_residual"])
def test_compile_once_for_any_number_of_rows(device, op):
    def quantise(input, weight, residual=None):
        return warpnorm.quantized_rms_norm(input, (37,), weight, residual=residual)

    torch.compiler.reset()
    compiled = torch.compile(quantise, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 9):
        call = op.call((rows, 37), torch.bfloat16, device)
        with torch.compiler.set_stance("fail_on_recompile" if rows > 3 else "default"):
            got = dict(zip(("q", "scale", "summed"), compiled(**call.tensors), strict=False))
        parity.assert_same_bits(got, results_of(call))
