"""What tools read from a schema is true, and the schemas of stored programs still compute."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.constant_folding import constant_fold
from torch.testing import assert_close

import warpnorm
from op_table import DROPPING, OP

ops = torch.ops.warpnorm


@pytest.mark.parametrize("name", warpnorm.functional.__all__)
def test_a_function_and_its_schema_have_the_same_parameters(name):
    def in_schema(default):
        return 24 if default is torch.float8_e4m3fn else default

    parameters = inspect.signature(getattr(warpnorm, name)).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY, in_schema(p.default)) for p in parameters] == [
        (
            a.name,
            a.kwarg_only,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
        )
        for a in getattr(ops, name).default._schema.arguments
    ]


@pytest.mark.parametrize("op", DROPPING)
def test_constant_folding_leaves_dropout_to_draw_at_each_call(op):
    call = op.call()

    class OnConstants(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name, tensor in call.tensors.items():
                self.register_buffer(name, tensor)

        def forward(self, x):
            return x + call.replace(**dict(self.named_buffers()))()[1]

    x = torch.zeros(())
    module = torch.export.export(OnConstants(), (x,)).module()
    constant_fold(module)
    assert not torch.equal(module(x), module(x))


@pytest.mark.parametrize("statistic", ["running_mean", "running_var"])
def test_autograd_hears_that_instance_norm_wrote_to_a_saved_statistic(device, statistic):
    call = OP["instance_norm"].call(device=device)
    loss = (call["weight"].requires_grad_() * call[statistic]).sum()
    call()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_s_batch_norm_survives_ours_on_the_same_statistics(device):
    call = OP["batch_norm"].call(device=device).with_leaves()
    (F.batch_norm(**call.arguments) * call()[0]).sum().backward()
    assert call.input.grad.isfinite().all()


def gradients(output, grad, *leaves):
    return torch.autograd.grad(output, leaves, grad)


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32])
def test_the_stored_row_norm_gives_today_s_bits(stream):
    call = OP["add_layer_norm"].call(None, torch.bfloat16, residual=stream).with_leaves()
    x, residual, weight, bias = call.tensors.values()
    normed, summed, stats = ops._row_norm(
        x, residual, weight, bias, 1, True, 1e-5, 0, False, x.dtype, True
    )
    assert_close((normed, summed), call(), rtol=0, atol=0)
    grad, cast = torch.randn_like(x), None if stream == x.dtype else x.dtype
    want = gradients(call()[0], grad, residual, x, weight, bias)
    got = ops._row_norm_backward(
        grad, None, summed, stats, weight, bias, 1, True, 0, cast, [True] * 3
    )
    assert_close(got, (want[0], cast and want[1], *want[2:]), rtol=0, atol=0)
    assert_close(gradients(normed, grad, residual, x, weight, bias), want, rtol=0, atol=0)


def test_the_stored_channel_norm_gives_today_s_bits():
    call = OP["group_norm_silu"].call().with_leaves()
    x, weight, bias = call.tensors.values()
    output, stats = ops._channel_norm(
        x, weight, bias, None, None, "group", 2, 1e-5, "silu", x.dtype
    )
    assert torch.equal(output, *call())
    grad = torch.randn_like(x)
    got = ops._channel_norm_backward(grad, x, stats, weight, bias, "group", 2, "silu", [True] * 3)
    assert_close(got, gradients(*call(), grad, x, weight, bias), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["activation", "swiglu", "swiglu_packed"])
def test_the_stored_activation_gives_today_s_bits(name):
    call = OP[name].call().with_leaves()
    operands = call.input, call.tensors.get("up"), call.tensors.get("bias")
    arguments = *operands, call.arguments.get("kind", "silu"), call.packed
    (want,) = call()
    assert torch.equal(ops._activation(*arguments), want)
    grad = torch.randn_like(want)
    got = [x for x in ops._activation_backward(grad, *arguments, True) if x is not None]
    assert_close(got, gradients(want, grad, *call.tensors.values()), rtol=0, atol=0)
