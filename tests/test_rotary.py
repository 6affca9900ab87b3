"""What rotary embedding adds to the contract that op_table.py holds it to.

The table's rows give cos and sin a gradient. Most models do not, and take another path in backward.
"""

from itertools import cycle, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import host_runner
import parity
import plain
import probes
import warpnorm
from op_table import ANGLES, DTYPES, OP, Call
from test_layouts import heads_of_qkv, random_layout
from warpnorm._ops.record import stock

BF16, FP32 = torch.bfloat16, torch.float32
FUNCTIONS = pytest.mark.parametrize("function", ["rotary", "rotary_rms_norm"])
PAIRINGS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def make(function, shape, angles, dtype=FP32, device="cpu", weight=None, **options):
    """`angles` is the shape of cos and sin."""
    shapes = {"input": shape, "cos": angles, "sin": angles}
    if function == "rotary_rms_norm":
        shapes["weight"] = weight or shape[-1:]
    tensors = {name: torch.randn(each).to(device, dtype) for name, each in shapes.items()}
    return Call(function, tensors | options)


def fixed(call):
    """The names of the tensors that have a gradient when the angles are not learned."""
    return [name for name in call.tensors if name not in ANGLES]


def transposed(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


# Widths, and how many columns turn: real heads, and either side of a vector, a pack and a tile.
HEADS = [(64, 64), (72, 72), (80, 20), (64, 16), (96, 24), (80, 32), (128, 128), (256, 256)]
HEADS += [(1, 0), (2, 2), (7, 6), (9, 0), (24, 16), (34, 34), (35, 18), (1030, 1026), (8216, 8208)]


@PAIRINGS
@FUNCTIONS
def test_any_part_of_any_head(backend, function, interleaved):
    for (width, angles), dtype in zip(HEADS * 2, cycle([*DTYPES, BF16]), strict=False):
        shape = (2, 3, 2, width)
        call = make(function, shape, (2, angles), dtype, backend.device, interleaved=interleaved)
        if width <= 2:  # Or the norm's gradient is all cancellation.
            call = call.map(lambda x: x.abs() + 1, ["input"])
        parity.check(call.map(transposed, ["input"]), wrt=fixed(call))


@FUNCTIONS
@given(data=st.data())
def test_operands_that_broadcast_in_any_way_and_lie_in_any_layout(backend, function, data):
    draw = data.draw
    rows, width = draw(st.lists(st.integers(1, 3), max_size=5)), draw(st.integers(8, 40))

    def broadcasting(last):
        shape = [draw(st.sampled_from([size, 1])) for size in rows]
        return (*shape[draw(st.integers(0, len(rows))) :], last)

    angles, dtype = 2 * draw(st.integers(1, width // 2)), draw(st.sampled_from(DTYPES))
    shapes = (*rows, width), broadcasting(angles)
    call = make(function, *shapes, dtype, backend.device, broadcasting(width))
    call = call.replace(
        sin=torch.randn(broadcasting(angles)).to(call.input), interleaved=draw(st.booleans())
    )
    grads = [random_layout(draw, grad) for grad in parity.random_grads(call)]
    wrt = draw(st.sampled_from([None, fixed(call)]))
    parity.check(call.map(lambda x: random_layout(draw, x)), grads, wrt)


@FUNCTIONS
def test_rows_that_span_more_strided_dimensions_than_the_kernels_take(backend, function):
    call = make(function, (2, 3, 2, 3, 2, 8), (2, 1, 2, 1, 2, 8), device=backend.device)
    parity.check(call.map(transposed, ["input"]))


def test_many_rows_for_each_head_of_the_weight(native_backend):
    shape, device = (2, 3, 700, 64), native_backend.device
    call = make("rotary_rms_norm", shape, (2, 1, 700, 64), FP32, device, weight=(3, 1, 64))
    parity.check(call.map(transposed, ["input"]))


@PAIRINGS
@FUNCTIONS
def test_an_output_too_large_for_the_cache_has_the_bits_of_its_parts(
    cpu_backend, set_threads, function, interleaved
):
    set_threads(1)
    call = make(function, (2, 8192, 128), (8192, 64), interleaved=interleaved)
    parts = [call.replace(input=part)()[0] for part in call.input]
    assert torch.equal(call()[0], torch.stack(parts))


@pytest.mark.host_runner
def test_cuda_refuses_a_head_too_wide_for_its_indices():
    if not host_runner.available():
        pytest.skip("the host runner needs g++ and nvcc")
    x = probes.untouched_zeros((2**30 + 8,), BF16)
    with host_runner.load().serving(sample=True), pytest.raises(RuntimeError, match=r"2\^30"):
        warpnorm.rotary(x, x[:8], x[:8])


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("angles", [16, 8])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, transposed, heads_of_qkv])
def test_the_result_is_laid_out_as_torch_would(device, arrange, angles, tokens):
    call = make("rotary", (2, 3, tokens, 16), (tokens, angles), device=device)
    call = call.map(arrange, ["input"])
    want = stock(warpnorm.rotary)(**call.arguments)
    for function in (warpnorm.rotary, warpnorm.rotary_rms_norm):
        got = function(**call.arguments)
        assert got.squeeze().stride() == want.squeeze().stride()


@pytest.mark.parametrize("angles", [64, 16])
@pytest.mark.parametrize("arrange", [transposed, heads_of_qkv])
@FUNCTIONS
def test_heads_are_read_in_place_and_their_gradient_suits_the_projection(
    device, function, arrange, angles
):
    call = make(function, (2, 16, 96, 64), (2, 1, 96, angles), BF16, device, weight=(16, 1, 64))
    call = call.map(arrange, ["input"]).map(torch.Tensor.float, ANGLES)
    grads, results = [transposed(*parity.random_grads(call))], {}
    allocated = probes.bytes_allocated(lambda: results.update(parity.run(call, grads, fixed(call))))
    assert allocated < 2.5 * results["output"].nbytes
    assert results["grad_input"].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("learned", [[], ["cos"], ["sin"]], ids=str)
def test_the_input_is_saved_only_for_the_gradient_of_an_angle(device, learned):
    call = OP["rotary"].call(device=device).map(torch.Tensor.requires_grad_, ["input", *learned])
    kept = [call[name] for name in [*ANGLES, *["input"] * len(learned)]]
    assert probes.storage_bytes(probes.tensors_saved(call)) == probes.storage_bytes(kept)


def test_recompute_keeps_no_input_that_the_op_did_not():
    call = OP["rotary"].call().map(torch.Tensor.requires_grad_, ["input"])
    saved = probes.tensors_saved(warpnorm.recompute()(call))
    assert probes.storage_bytes(saved) == probes.storage_bytes(call[name] for name in ANGLES)


@PAIRINGS
@pytest.mark.parametrize("angles", [6, 4])
def test_derivatives_of_any_kind_without_the_input(device, angles, interleaved):
    call = make("rotary", (2, 3, 6), (3, angles), torch.float64, device, interleaved=interleaved)

    def function(x):
        return call.replace(input=x)()[0].sin()

    x = call.input.requires_grad_()
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, check_batched_grad=True)


def test_the_transpose_has_its_own_gradients():
    call = OP["rotary"].call((2, 3, 6), torch.float64).with_leaves()

    def transpose(x, cos, sin):
        settings = "halves", 1, "identity", 0.0, [0.0, 0.0, 1.0, 0.0], x.dtype, False
        return torch.ops.warpnorm._fused("rotary", x, None, cos, sin, None, None, *settings)[0]

    assert gradcheck(transpose, tuple(call.tensors.values()))


@pytest.mark.parametrize("angles", [16, 8])
@FUNCTIONS
def test_one_graph_serves_any_number_of_tokens(device, function, angles):
    def step(run, call):
        call = call.map(lambda x: x.detach().requires_grad_(), fixed(call))
        output = run(*call.tensors.values())
        leaves = [call[name] for name in fixed(call)]
        return output, output.stride(), torch.autograd.grad(output, leaves, output.detach())

    torch.compiler.reset()
    eager = getattr(warpnorm, function)
    compiled = torch.compile(
        lambda *xs: eager(*xs), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for tokens in (5, 9):
        call = make(function, (2, 3, tokens, 16), (2, 1, tokens, angles), device=device)
        call = call.map(transposed, ["input"])
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_close(step(compiled, call), step(eager, call), rtol=0, atol=0)


@FUNCTIONS
def test_the_result_has_the_type_of_the_input_unless_told(backend, function):
    for out_dtype, interleaved in product([None, FP32], [False, True]):
        options = {"out_dtype": out_dtype, "interleaved": interleaved}
        call = make(function, (3, 5, 64), (5, 64), BF16, backend.device, **options)
        results = parity.check(call.map(torch.Tensor.float, ANGLES), wrt=fixed(call))
        assert results["output"].dtype == (out_dtype or BF16)


@pytest.mark.parametrize("narrow", [["input", "weight"], ["weight"], ANGLES], ids=str)
def test_round_before_scale_rounds_as_rms_norm_does(backend, narrow):
    call = make("rotary_rms_norm", (8, 64), (64,), device=backend.device, out_dtype=FP32)
    call = call.map(torch.Tensor.bfloat16, narrow)
    normed = warpnorm.rms_norm(
        call.input, [64], call["weight"], round_before_scale=True, out_dtype=FP32
    )
    want = warpnorm.rotary(normed, call["cos"], call["sin"])
    assert_close(call.replace(round_before_scale=True)()[0], want)


def test_columns_that_pass_through_keep_their_bits_and_spread_no_nan(backend):
    call = make("rotary", (3, 24), (8,), device=backend.device)
    call.input[:, 8:12] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-42])
    (output,) = call()
    parity.assert_same_bits({"rest": output[:, 8:]}, {"rest": call.input[:, 8:]})
    assert_close(output[:, :8], plain.run(call)[0][:, :8])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("input", (), "input must have at least one dimension"),
        ("input", (2, 3, 5, 6), r"at most the input's.*\[5, 8\].*\[2, 3, 5, 6\]"),
        ("cos", (), "cos must have at least one dimension"),
        ("sin", (5, 4), r"same last dimension.*\[5, 8\] and \[5, 4\]"),
        ("cos sin", (5, 3), r"must be even.*\[5, 3\]"),
        ("cos sin", (5, 1), r"must be even.*\[5, 1\]"),
        ("cos", (5, 1, 8), r"cos to broadcast to input of shape \[2, 3, 5, 8\].*\[5, 1, 8\]"),
        ("sin", (1, 2, 3, 5, 8), "sin to broadcast"),
        ("weight", (3, 8), r"weight to end in \[8\] and broadcast.*\[3, 8\]"),
        ("weight", (4,), r"weight to end in \[8\]"),
    ],
)
def test_a_shape_that_does_not_fit_is_named(name, shape, message):
    call = make("rotary_rms_norm", (2, 3, 5, 8), (5, 8))
    with pytest.raises(RuntimeError, match=message):
        call.map(lambda _: torch.ones(shape), name.split())()
