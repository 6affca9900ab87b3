"""What `linear_cross_entropy` adds to `cross_entropy`: slices, and gradients made in forward."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parity
import probes
import warpnorm
from op_table import OP

HEAD, CAPPED = OP["linear_cross_entropy"], OP["linear_cross_entropy_capped"]


def gradients(loss, call, **options):
    return torch.autograd.grad(loss, [*call.differentiable.values()], **options)


def unfused(call):
    logits = F.linear(call["input"], call["weight"], call.tensors.get("bias"))
    return F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), call["target"]
    )


def relative(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def products(function):
    return sum(
        name in ("aten::mm", "aten::addmm", "aten::addmm_") for name in probes.ops_called(function)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", [HEAD, CAPPED, CAPPED.using(reduction="sum")])
def test_any_number_of_rows_matches_numpy(backend, op, dtype):
    for rows in (1, 7, 50):
        parity.check(op.call((rows, 301), dtype, backend.device))


@pytest.mark.parametrize("op", [HEAD, HEAD.using(reduction="none")])
@pytest.mark.parametrize("wrt", [["input"], ["weight"], ["bias"], ["input", "bias"], []], ids=str)
def test_any_operand_may_be_frozen(device, op, wrt):
    parity.check(op.call((50, 37), device=device), wrt=wrt)


def test_operands_may_be_views_and_no_row_ignored(device):
    call = HEAD.call((50, 37), device=device).map(torch.Tensor.abs, ["target"])
    call = call.map(lambda x: x % 37, ["target"])
    parity.check(call.map(lambda x: x.t().contiguous().t(), ["input", "weight"]))


def test_a_step_has_the_matrix_products_of_an_unfused_one():
    call = HEAD.call((60, 37))
    counts = [products(lambda w=w: parity.run(call, wrt=w)) for w in ([], ["input"], None)]
    assert counts == [4, 8, 12]  # In four slices.
    with torch.no_grad():
        assert products(call.with_leaves()) == 4


@pytest.mark.parametrize("op", [HEAD, CAPPED])
def test_a_step_allocates_a_fraction_of_the_logits(device, op):
    call = op.call((512, 2000), device=device, features=4)
    grads, logits = parity.random_grads(call), 512 * 2000 * 4
    slices = 1 if op is HEAD else 2  # The other makes its logits twice.
    assert probes.bytes_allocated(lambda: parity.run(call, grads)) < slices * 0.3 * logits


def test_a_retained_graph_gives_the_same_gradients_again(device):
    call = HEAD.call(device=device).with_leaves()
    loss, want = call()[0] * 3, gradients(unfused(call) * 3, call)
    found = [gradients(loss, call, retain_graph=keep) for keep in (True, True, False)]
    assert_close(found, [want] * 3)


def test_gradients_accumulate_over_checkpointed_batches_with_tied_weights(device):
    call = HEAD.using("input weight").call(device=device).with_leaves()
    weight, found = call["weight"], []
    for loss_of in (lambda call: call()[0], unfused):
        for batch in torch.arange(14, device=device).view(2, 7):
            whole = lambda x, f=loss_of: f(call.replace(input=x))  # noqa: E731
            (checkpoint(whole, weight[batch], use_reentrant=False) / 2).backward()
        found.append(weight.grad)
        weight.grad = None
    assert_close(*found)


@pytest.mark.parametrize("shape", [(64, 100), (2400, 8)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_gradients_are_about_as_accurate_as_unfused_ones(device, shape, autocast):
    call = HEAD.call(shape, torch.bfloat16, device, features=8)
    exact = call.map(torch.Tensor.double, call.differentiable).with_leaves()
    call = call.map(torch.Tensor.float, ["weight", "bias"] * autocast).with_leaves()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        (loss,), stock = call(), unfused(call)
    assert_close(loss, stock, rtol=1e-3, atol=0)
    found = (
        gradients(each * 0.3, on)
        for each, on in ((loss, call), (stock, call), (unfused(exact), exact))
    )
    for got, theirs, want in zip(*found, strict=True):
        assert got.dtype == theirs.dtype
        assert relative(got, want) < relative(theirs, want) + 2**-8


def test_a_half_weight_s_gradient_is_summed_in_fp32_over_many_slices(device):
    """Summed in bf16, the first slice's 1 would swallow the 1 / 512 of each later one."""
    rows, classes = 64, 4096
    input = torch.zeros(rows, 1, dtype=torch.bfloat16, device=device)
    input[::16], input[0] = 2**-9, 1
    weight = input.new_zeros(classes, 1).requires_grad_()
    target = torch.zeros(rows, dtype=torch.long, device=device)
    warpnorm.linear_cross_entropy(input, weight, target, reduction="sum").backward()
    assert weight.grad[0].item() == -(1 + 1 / 128)  # The nearest to 1 + 3 / 512.


def test_a_loss_scale_keeps_fp16_gradients_from_underflowing(device):
    call = HEAD.call((8, 500), device=device, features=8).with_leaves()
    call["bias"].detach()[250:] -= 24
    call["target"].clamp_(max=249)
    with torch.autocast(device, torch.float16):
        (loss,) = call()
    got, want = (gradients(each * 2**17, call)[1][250:] for each in (loss, unfused(call)))
    assert 0 < want.abs().max() / 2**17 < 2**-25  # Which fp16 would round to zero.
    assert relative(got, want) < 0.05


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight", torch.Tensor.t, r"expected weight of shape \[classes, 24\]"),
        ("weight", torch.Tensor.bfloat16, "weight is BFloat16, but input is Float"),
        ("weight", lambda x: x.to("meta"), "weight is on meta"),
        ("bias", lambda x: x[1:], r"expected bias of shape \[37\]"),
        ("bias", torch.Tensor.double, "bias is Double, but input is Float"),
    ],
)
def test_a_bad_head_is_named(name, change, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        HEAD.call().map(change, [name])()
