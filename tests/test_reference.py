"""The tests' own tools are right: the reference agrees with torch, and the checks can fail."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import parity
import plain
import reference
import warpnorm
from op_table import DROPPING, FLOORED, HALF_DTYPES, KINDS, OP, OPS, family


def test_the_table_has_a_row_for_every_op():
    public = {name for name in warpnorm.__all__ if hasattr(torch.ops.warpnorm, name)}
    assert {op.function for op in OP.values()} == public


@pytest.mark.parametrize(
    "op",
    [
        *OPS,
        *DROPPING,
        FLOORED,
        *[OP["activation"].using(kind=kind) for kind in KINDS],
        *[OP["gated_rms_norm"].using(groups=4, gate_first=first) for first in (False, True)],
        OP["gated_activation"].using(limit=1.0, up_offset=-2.0),
    ],
)
def test_the_analytic_backward_agrees_with_autograd(op):
    call = op.call((3, 6, 20), torch.float64).with_leaves()
    grads = parity.random_grads(call)
    outputs, backward = parity.expect(call)
    want = backward(*map(parity.to_numpy, grads))

    got = plain.run(call)
    torch.autograd.backward(got, grads)
    assert parity.error(parity.to_numpy(got[0]), outputs["output"]) < 1e-13
    for name, leaf in call.differentiable.items():
        assert parity.error(parity.to_numpy(leaf.grad), want[name]) < 1e-13, name


@pytest.mark.parametrize("op", [op for op in OPS if hasattr(F, op.function)])
def test_the_reference_agrees_with_torch_on_tame_input(op):
    call = op.call(dtype=torch.float64)
    call.arguments.pop("activation", None)
    call.arguments.pop("residual", None)
    want, _ = parity.expect(call)
    got = {"output": getattr(F, call.function)(**call.arguments)} | call.tensors
    for name in want:
        assert parity.error(parity.to_numpy(got[name]), want[name]) < 1e-13, name


@pytest.mark.parametrize("op", family("weight"))
def test_the_weight_norm_reference_agrees_with_torch(op):
    call = op.call(dtype=torch.float64)
    got = torch._weight_norm(**call.arguments)
    assert parity.error(got.numpy(), parity.expect(call)[0]["output"]) < 1e-13


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float8_e4m3fn])
def test_the_reference_rounds_as_torch_does(dtype):
    x = torch.cat([torch.randn(1000), torch.arange(256, 4200), torch.arange(-99, 99) / 2**12])
    x = x.clamp(max=torch.finfo(dtype).max)
    got = reference.round_to(x.double().numpy(), str(dtype).removeprefix("torch."))
    assert np.array_equal(got, parity.to_numpy(x.to(dtype)))


@pytest.mark.parametrize("fault", [1 + 3e-5, float("nan")])
@pytest.mark.parametrize("result", ["output", "grad_input", "grad_weight", "running_var"])
def test_a_small_fault_in_any_result_fails_the_check(monkeypatch, result, fault):
    run = parity.run

    def faulty(*args):
        results = run(*args)
        return results | {result: results[result] * fault}

    monkeypatch.setattr(parity, "run", faulty)
    with pytest.raises(AssertionError, match=f"{result} is off by"):
        parity.check(OP["batch_norm"].call())
