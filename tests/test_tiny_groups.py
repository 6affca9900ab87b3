"""Rows and groups of one or two values, where the terms of the input gradient cancel."""

import pytest
import torch

import parity
from op_table import DTYPES, FULL_SIZE, OP, channels_last

EPS = pytest.mark.parametrize("eps", [1e-5, 1e-12])


def centering(size):
    """Each norm that subtracts a mean, with shapes that give it groups of `size` values."""
    by_channels = {"num_groups": 8}
    cases = [
        (OP["layer_norm"], (37, size)),
        (OP["add_layer_norm"], (37, size)),
        (OP["modulated_layer_norm"], (4, 9, size)),
        (OP["channels_first_layer_norm"], (4, size, 3, 3)),
        (OP["group_norm"].using(**by_channels), (4, 8 * size)),
        (OP["group_norm"].using(**by_channels), (4, 8, size, 1)),
        (OP["group_norm_silu"].using(**by_channels), (4, 8 * size, 1, 1)),
        (OP["group_norm_silu"].using(**by_channels), (4, 8, 1, size)),
    ]
    if size > 1:  # Like torch, these refuse to train on one value.
        cases += [(OP["instance_norm"], (4, 8, size, 1)), (OP["batch_norm"], (size, 8))]
        cases += [(OP["batch_norm_gelu"], (1, 8, size, 1))]
    return cases


def measuring(size):
    """Each norm that only divides by a length."""
    return [
        (OP["rms_norm"], (37, size)),
        (OP["add_rms_norm"], (37, size)),
        (OP["gated_rms_norm"].using(groups=4), (9, 4 * size)),
        (OP["channels_first_rms_norm"], (4, size, 3, 3)),
        (OP["weight_norm"], (37, size)),
        (OP["weight_norm_dim1"], (size, 40)),
    ]


def calls(op, shape, dtype, backend, eps):
    call = op.call(shape, dtype, backend.device)
    call = call if op.family == "weight" else call.replace(eps=eps)
    return [call, call.map(channels_last, FULL_SIZE)] if op.family == "channel" else [call]


@EPS
@pytest.mark.parametrize(("op", "shape"), centering(1))
def test_a_group_of_one_value_has_an_input_gradient_of_exactly_zero(backend, op, shape, eps):
    for dtype in DTYPES:
        for call in calls(op, shape, dtype, backend, eps):
            grads = parity.random_grads(call)
            for grad_summed in grads[1:]:
                grad_summed.zero_()
            assert not parity.check(call, grads)["grad_input"].any(), dtype


@pytest.mark.parametrize(
    ("op", "shape"), [case for case in measuring(1) if case[0].family == "weight"]
)
def test_a_direction_of_one_value_has_a_gradient_of_exactly_zero(backend, op, shape):
    for dtype in DTYPES:
        assert not parity.check(op.call(shape, dtype, backend.device))["grad_v"].any(), dtype


@EPS
@pytest.mark.parametrize(("op", "shape"), centering(2) + measuring(1) + measuring(2))
def test_other_tiny_groups_keep_the_usual_accuracy(backend, op, shape, eps):
    """The terms that cancel grow with rstd, and their rounding with them, so it is kept below 3."""
    for call in calls(op, shape, torch.float32, backend, eps):
        # Any two values differ by about 1 or more, and none is nearer than that to zero.
        order = torch.randperm(call.input.numel()).view(shape) - call.input.numel() // 2
        call.input.copy_(order + torch.where(order < 0, -0.3, 1.1))
        parity.check(call.map(lambda residual: residual / 100, ["residual"]))
