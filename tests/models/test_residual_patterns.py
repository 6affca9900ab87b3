"""Scaled residuals before a norm, and `F.normalize`: in mixed types, and what they keep."""

import pytest
import torch
from model_support import assert_near, bytes_kept
from test_backend import compiled
from test_patch_recognition import leaf
from torch.nn import functional as F

import warpnorm

pytestmark = pytest.mark.usefixtures("fresh_compiler")

F32, BF16 = torch.float32, torch.bfloat16
SHAPE = (4, 16, 64)
STATISTICS = 2048  # Bytes, for a few numbers a row and a scale a sample. An input has 8,192.


def normed(summed):
    return F.layer_norm(summed, summed.shape[-1:])


def with_stochastic_depth(branch):
    return branch * branch.new_empty(branch.size(0), 1, 1).bernoulli_(0.75).div_(0.75)


BLOCKS = {
    "LayerScale": lambda x, h, scale: normed(h + scale * x),
    "frozen LayerScale": lambda x, h, scale: normed(h + scale.detach() * x),
    "a number": lambda x, h, scale: normed(h + x * 0.22),
    "both scales": lambda x, h, scale: normed(h + with_stochastic_depth(x * scale)),
    "a sum in float32": lambda x, h, scale: normed((h.float() + x * scale.float()).type_as(h)),
    "a gate": lambda x, h, scale: normed(h + h[:, :1] * x) * (1 + x[:, :1]) + x[:, 1:2],
}


def run(function, *inputs):
    torch.manual_seed(0)
    result = function(*inputs)
    cotangent = torch.randn(result.shape).to(result)
    return result, *torch.autograd.grad(result, inputs, cotangent, materialize_grads=True)


def assert_same_and_no_larger(function, *inputs, **settings):
    fused = compiled(function, fullgraph=True, **settings)
    for got, expected in zip(run(fused, *inputs), run(function, *inputs), strict=True):
        assert_near(got, expected, 1e-5 if inputs[0].dtype == F32 else 2**-5)
    kept = [
        bytes_kept(lambda each=each: each(*(x * 1 for x in inputs))) for each in (fused, function)
    ]
    assert kept[0] <= kept[1] + STATISTICS
    assert bytes_kept(lambda: fused(*inputs)) <= bytes_kept(lambda: function(*inputs)) + STATISTICS


def leaves(dtype, *shapes):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_scaled_residual_is_one_op_that_keeps_no_more(name, dtype, log):
    inputs = leaves(dtype, SHAPE, SHAPE, SHAPE[-1:])
    assert_same_and_no_larger(BLOCKS[name], *inputs, dynamic=dtype == F32)
    assert log().startswith("fused 1 x (add_") and "scale" in log() and "left" not in log()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, h, scale: (h + scale * x).sin(), "is not followed by a fused row norm"),
        (lambda x, h, scale: normed(h + (p := scale * x)) + p.sin(), "has an intermediate value"),
        (lambda x, h, scale: normed(h + h[..., :1] * x), "has one number for each row"),
        (lambda x, h, scale: normed(h + x.detach() * h.detach()), "would keep a full-size scale"),
    ],
)
def test_a_scale_that_is_left_has_a_reason(function, reason, log):
    assert_same_and_no_larger(function, *leaves(F32, SHAPE, SHAPE, SHAPE[-1:]))
    assert f"left 1 x scaled residual: it {reason}" in log()


def test_a_scale_that_the_code_did_not_save_may_be_overwritten(log):
    x, h, gate = torch.randn(SHAPE), *leaves(F32, SHAPE), torch.randn(4, 1, 64)
    result = compiled(lambda: normed(h + gate * x))()
    expected = torch.autograd.grad(normed(h + gate * x).sin().sum(), h)
    gate.zero_()
    torch.testing.assert_close(torch.autograd.grad(result.sin().sum(), h), expected)
    assert "fused 1 x (add_layer_norm" in log()


def test_a_quantised_norm_keeps_the_scale_of_its_branch(log):
    def function(x, h, scale):
        y = F.rms_norm(h + x * scale, [64])
        step = y.abs().amax(-1, keepdim=True) / 127
        return (y / step).round().to(torch.int8) * step

    inputs = torch.randn(SHAPE), torch.randn(SHAPE), torch.randn(64)
    assert_near(compiled(function)(*inputs), function(*inputs), 0.01)
    assert "quantized_rms_norm" in log()


# ---- F.normalize ----


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_normalize_reads_a_part_of_a_projection_in_place(dtype, log):
    def function(qkv):
        return F.normalize(qkv[:, :, 0].transpose(1, 2), dim=-1)

    assert_same_and_no_larger(function, *leaves(dtype, (2, 32, 3, 4, 16)))
    assert log() == "fused 1 x (normalize)"


def test_patch_fuses_normalize_at_every_width_and_keeps_its_floor():
    module = leaf(lambda m, x: F.normalize(x, dim=-1))
    assert warpnorm.patch(module).fused == {"": "normalize"}
    for width in (1, 5, 64):
        x = (torch.randn(2, 3, width) * torch.tensor([[0], [1e-14], [1]])).requires_grad_()
        for got, expected in zip(
            run(module, x), run(lambda x: F.normalize(x, dim=-1), x), strict=True
        ):
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_a_patched_normalize_returns_no_view_under_the_backend():
    warpnorm.patch(module := leaf(lambda m, x: F.normalize(x, dim=-1)))
    assert compiled(module)(torch.randn(2, 3, 4, 5).transpose(1, 2))._base is None


def test_normalize_stays_where_torch_rounds_its_eps_to_zero(log):
    assert compiled(lambda x: F.normalize(x, dim=-1))(torch.zeros(2, 4).half()).isnan().all()
    assert "normalize: it has an eps that is too small for torch.float16" in log()


def test_patch_takes_no_made_up_size_for_a_number():
    module = leaf(lambda m, x: F.normalize(x, dim=-1) * x.size(1) ** 0.5)
    assert warpnorm.patch(module).fused
    x = torch.randn(2, 9, 4)
    assert_near(module(x), F.normalize(x, dim=-1) * 3)
