"""Inputs on which other implementations have failed, each with its right value.

Those that stand for a whole class are tested more widely in the file for that class.
"""

import pytest
import torch
from torch.testing import assert_close

import parity
import warpnorm
from op_table import OP, channels_last, rows


def test_the_worked_example(backend):
    x = torch.tensor([2.0, 4.0, 4.0, 10.0], device=backend.device)
    assert warpnorm.layer_norm(x, (4,), eps=0).tolist() == pytest.approx(
        [-1, -1 / 3, -1 / 3, 5 / 3]
    )
    rms = warpnorm.rms_norm(x, (4,), eps=0)
    assert rms.tolist() == pytest.approx([0.343, 0.686, 0.686, 1.715], abs=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bf16_bias_gradient_counts_to_1000(backend, set_threads, threads):
    set_threads(threads)
    call = OP["layer_norm"].call((1000, 24), torch.bfloat16, backend.device)
    assert (parity.run(call, [torch.ones_like(call.input)])["grad_bias"] == 1000).all()


def test_a_bf16_weight_gradient_over_4096_rows(backend):
    parity.check(OP["layer_norm"].call((4096, 24), torch.bfloat16, backend.device))


def test_consecutive_integers_at_40000(backend):
    output = warpnorm.layer_norm(torch.arange(40000.0, 40004.0, device=backend.device), (4,))
    assert output.tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)


def test_channels_last_group_norm_at_mean_1000(backend):
    call = OP["group_norm"].using(num_groups=4).call((4, 16, 32, 32), device=backend.device)
    parity.check(call.map(lambda x: channels_last(x + 1e3), ["input"]))


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
def test_batch_norm_of_a_constant_is_zero(backend, arrange):
    x = arrange(torch.full((4, 16, 9, 9), 1234.567, device=backend.device))
    assert not warpnorm.batch_norm(x, None, None, training=True).any()


def test_fp16_squares_are_not_summed_in_fp16(backend):
    call = OP["add_rms_norm"].call((4, 512), torch.float16, backend.device)
    call = call.replace(input=(torch.randn(4, 512) * 1e4).to(call.input))
    parity.check(call)


def test_gelu_in_its_tail(backend):
    output = warpnorm.gelu(torch.tensor([-5.0, -6.0], device=backend.device))
    assert output.tolist() == pytest.approx([-1.4333e-6, -5.9195e-9], rel=5e-5, abs=0)


def test_the_gradient_of_tanh_gelu_at_1e20(backend):
    x = torch.tensor([1e20], device=backend.device, requires_grad=True)
    warpnorm.gelu(x, "tanh").backward()
    assert x.grad.item() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_packed_half_that_starts_between_vectors(backend, dtype):
    parity.check(OP["swiglu_packed"].call((3, 3420), dtype, backend.device))


def test_an_odd_width_at_storage_offset_1(backend):
    call = OP["rms_norm"].call((7, 769), torch.float16, backend.device)
    storage = torch.cat([call.input.new_zeros(1), call.input.flatten()])
    parity.check(call.replace(input=storage[1:].view(7, 769)))


@pytest.mark.parametrize("op", rows("layer_norm", "rms_norm", "group_norm", "batch_norm", "silu"))
def test_a_gradient_shared_with_a_skip_connection_is_left_alone(backend, op):
    call = op.call(device=backend.device).with_leaves()
    (grad,) = parity.random_grads(call)
    before = grad.clone()
    want = before + parity.check(call, [before])["grad_input"]
    (call.input + call()[0]).backward(grad)
    assert torch.equal(grad, before)
    assert_close(call.input.grad, want)


@pytest.mark.parametrize("op", rows("add_layer_norm", "add_rms_norm"))
def test_the_gradient_of_the_sum_bypasses_the_norm(backend, op):
    call = op.call(device=backend.device)
    grad_normed, grad_summed = parity.random_grads(call)
    results = parity.run(call, [torch.zeros_like(grad_normed), grad_summed])
    assert torch.equal(results["grad_input"], grad_summed)
    assert torch.equal(results["grad_residual"], grad_summed)
