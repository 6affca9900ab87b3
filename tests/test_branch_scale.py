"""What the table cannot say of a branch scale: its shapes, and what backward keeps for it."""

from itertools import cycle

import pytest
import torch
from torch.testing import assert_close

import parity
import plain
import probes
import warpnorm
from op_table import DTYPES, FULL_SIZE, HALF_DTYPES, OP, channels_last, rows
from test_gated_and_modulated import EXTENTS, SHAPE, assert_no_temporary

SCALED = pytest.mark.parametrize(
    "op", rows("add_rms_norm_scaled", "add_layer_norm_dropout_scaled", "add_modulated_layer_norm")
)
WITHIN_A_ROW = [(), (1,), (2, 1, 1, 1), (3, 1, 1), (2, 1, 4, 1), (2, 3, 4, 1)]


def scaled(op, extent, dtype=torch.float32, device="cpu", shape=SHAPE):
    branch_scale = torch.randn(extent).to(device, dtype)
    return op.call(shape, dtype, device).replace(branch_scale=branch_scale)


@SCALED
def test_it_broadcasts_over_rows_in_any_way(backend, op):
    for extent, dtype in zip(EXTENTS, cycle(DTYPES), strict=False):
        parity.check(scaled(op, extent, dtype, backend.device))


@SCALED
def test_it_broadcasts_within_a_row(backend, op):
    for extent in WITHIN_A_ROW:
        parity.check(scaled(op, extent, torch.float64, backend.device))
        parity.check(scaled(op, extent, torch.bfloat16, backend.device))


def test_the_columns_shares_of_one_gradient_may_cancel(backend):
    call = scaled(OP["add_rms_norm_scaled"], (), torch.bfloat16, backend.device, shape=(2, 2))
    call.input.copy_(torch.tensor([[1024, -1024], [1, 0]]))
    grads = [torch.zeros_like(call.input), torch.ones_like(call.input)]
    assert parity.run(call, grads)["grad_branch_scale"] == 1


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_it_broadcasts_within_a_row_of_several_dimensions(device, arrange):
    op = OP["add_rms_norm_scaled"].using(normalized_shape=SHAPE[1:])
    for extent in [(24,), (3, 1, 1), (2, 1, 4, 1), SHAPE]:
        parity.check(scaled(op, extent, device=device).map(arrange, FULL_SIZE))


@SCALED
@pytest.mark.parametrize("half", HALF_DTYPES)
@pytest.mark.parametrize("wide", ["residual", "branch_scale", "residual branch_scale"])
def test_the_stream_and_the_scale_may_be_fp32_under_a_half_type(backend, op, half, wide):
    dtypes = dict.fromkeys(wide.split(), torch.float32)
    parity.check(op.call(SHAPE, half, backend.device, **dtypes))


@SCALED
def test_without_a_residual_the_sum_is_the_product(backend, op):
    parity.check(op.call(SHAPE, torch.bfloat16, backend.device).replace(residual=None))


@SCALED
def test_its_gradient_alone_is_right_for_rows_of_several_tiles(backend, op):
    parity.check(
        scaled(op, (17000,), shape=(1, 2, 17000), device=backend.device), wrt=["branch_scale"]
    )


@SCALED
def test_it_has_a_gradient_where_only_the_sum_is_used(op):
    call = scaled(op, (2, 1, 1, 24), torch.float64).with_leaves()
    wrt = [call[name] for name in ("input", "residual", "branch_scale")]
    (_, want), (_, got) = plain.run(call), call()
    assert_close(*(torch.autograd.grad(x.sin().sum(), wrt) for x in (got, want)))


def test_the_product_is_not_rounded_before_it_is_added(backend):
    call = OP["add_rms_norm_scaled"].call(None, torch.float16, backend.device)
    call.input.fill_(300)
    call["branch_scale"].fill_(300)  # The product overflows float16.
    call["residual"].fill_(-60000)
    assert (call()[1] == 30000).all()


def test_a_dropped_sample_passes_its_residual_on_and_no_gradient_to_its_branch(backend):
    mask = torch.tensor([0, 1.25], device=backend.device).view(2, 1, 1, 1)
    call = OP["add_layer_norm"].call(SHAPE, device=backend.device).replace(branch_scale=mask)
    results = parity.check(call, wrt=["input", "residual"])
    assert torch.equal(results["summed"][0], call["residual"][0])
    assert not results["grad_input"][0].any()


@SCALED
@pytest.mark.parametrize("learned", [False, True])
def test_the_input_is_saved_only_for_the_gradient_of_the_scale(device, op, learned):
    call = op.call(device=device).with_leaves()
    call["branch_scale"].requires_grad_(learned)
    saved = {x.data_ptr() for x in probes.tensors_saved(call)}
    assert (call.input.data_ptr() in saved) == learned
    assert call["residual"].data_ptr() not in saved


@SCALED
def test_changing_the_saved_input_is_caught(op):
    call = op.call().with_leaves()
    normed, _ = call()
    call.input.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        normed.sum().backward()


@pytest.mark.parametrize("tokens", [1, 64], ids=["per_sample", "per_token"])
def test_slices_of_one_projection_are_read_in_place(device, tokens):
    call = OP["add_modulated_layer_norm"].call((4, 64, 256), device=device)
    *_, gate, shift, scale, _ = torch.randn(4, tokens, 6 * 256, device=device).chunk(6, -1)
    call = call.replace(branch_scale=gate, scale=scale, shift=shift)
    assert_no_temporary(call)
    assert not {"aten::copy_", "aten::clone"} & probes.ops_run(call)


def test_a_nested_input_takes_only_a_scale_that_its_rows_share():
    x = torch.nested.nested_tensor_from_jagged(torch.randn(7, 6), torch.tensor([0, 2, 7]))
    gamma = torch.randn(6)
    _, summed = warpnorm.add_rms_norm(x, x, [6], branch_scale=gamma)
    assert_close(summed.values(), x.values() * (gamma + 1))
    with pytest.raises(RuntimeError, match="nested input, branch_scale"):
        warpnorm.add_rms_norm(x, x, [6], branch_scale=torch.ones(7, 6))


@pytest.mark.parametrize("module", [warpnorm.nn.LayerNorm, warpnorm.nn.RMSNorm])
def test_a_module_refuses_a_scale_without_a_residual(module):
    with pytest.raises(ValueError, match="branch_scale needs a residual"):
        module(4)(torch.ones(4), branch_scale=torch.ones(4))


def test_a_raw_backward_refuses_the_gradient_of_the_scale_without_the_branch():
    x, scale = torch.ones(2, 4), torch.ones(4)
    operands, settings = [x, *[None] * 5, scale], ["uncentered", 1, "identity", 0, [0] * 4, x.dtype]
    with pytest.raises(RuntimeError, match="needs the branch"):
        torch.ops.warpnorm._fused_gradients(
            "scaled_sum", *operands, None, x, None, x[:, :1], *settings, [True] * 7
        )
