"""`cross_entropy` on every backend, and what it shares with `linear_cross_entropy`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import parity
import probes
import warpnorm
from op_table import DTYPES, LOSSES, OP
from warpnorm._ops.record import stock

INF, NAN = math.inf, math.nan
ROWS = OP["cross_entropy"].using(reduction="none")
CAPPED = OP["cross_entropy_capped"]


def in_torch(input, target, weight=None, bias=None, scale=1.0, softcap=None, **options):
    z = scale * (input if weight is None else F.linear(input, weight, bias))
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return F.cross_entropy(z, target, **options)


def run_stock(call, function=in_torch):
    call = call.with_leaves()
    output = function(**call.arguments)
    grads = torch.autograd.grad(output, [*call.differentiable.values()], parity.random_grads(call))
    names = (f"grad_{name}" for name in call.differentiable)
    return {"output": output.detach()} | dict(zip(names, grads, strict=True))


@pytest.mark.parametrize(
    "op", [*LOSSES, CAPPED.using(reduction="mean"), CAPPED.using(reduction="sum", ignore_index=3)]
)
def test_the_reference_agrees_with_torch_and_the_stock_definition(op):
    call = op.call(None, torch.float64)
    want, backward = parity.expect(call)
    grads = backward(*map(parity.to_numpy, parity.random_grads(call)))
    want |= {f"grad_{name}": grad for name, grad in grads.items()}
    for function in (in_torch, stock(getattr(warpnorm, op.function))):
        for name, got in run_stock(call, function).items():
            assert parity.error(parity.to_numpy(got), want[name]) < 1e-13, name


# ---- Values ----


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [ROWS, CAPPED])
def test_every_width_matches_numpy(backend, op, dtype):
    for classes in (1, 2, 7, 8, 9, 33, 64, 257, 1024, 2049, 4133):
        parity.check(op.call((9, classes), dtype, backend.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_real_vocabulary_matches_numpy_without_a_floor(backend, dtype):
    parity.check(OP["cross_entropy"].call((3, 50257), dtype, backend.device), floor=0)


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum"},
        {"reduction": "mean", "ignore_index": 0},
        {"label_smoothing": 1.0},
        {"label_smoothing": 0.2, "scale": -1.5},
        {"scale": 0.0},
        {"softcap": 30.0, "scale": 8.0},
        {"softcap": 1e6},
        {"softcap": 0.5, "scale": -1.0},
    ],
    ids=str,
)
def test_each_option_matches_numpy(backend, options):
    parity.check(ROWS.using(**options).call((7, 301), device=backend.device))


def test_the_target_may_be_any_class_at_any_alignment(backend):
    call = CAPPED.call((43, 43), torch.bfloat16, backend.device)
    parity.check(call.replace(target=torch.arange(43, device=backend.device)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_confident_row_keeps_the_digits_of_its_tiny_loss_and_gradient(backend, dtype):
    call = ROWS.call((4, 1500), dtype, backend.device)
    target = call["target"].clamp(min=0)
    logits = call.input.scatter(1, target[:, None], 40.0)
    results = parity.check(call.replace(input=logits, target=target), floor=0)
    assert 0 < results["output"].max() < 1e-10


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_large_logits_lose_nothing(backend, smoothing):
    call = ROWS.using(scale=0.3, label_smoothing=smoothing).call((6, 3000), device=backend.device)
    offsets = torch.tensor([1e6, 0, -1e6, 1e4, 0, 1e30], device=backend.device)
    parity.check(call.replace(input=call.input + offsets[:, None]))
    parity.check(call.replace(input=call.input.sort().values * 100))


@pytest.mark.parametrize("mask", [-INF, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_masked_classes_have_no_gradient(backend, softcap, mask):
    call = ROWS.using(softcap=softcap).call((4, 5000), device=backend.device)
    call.input[:, :4500] = call.input[:, 4990:] = mask
    results = parity.check(call.replace(target=call["target"] % 400 + 4500))
    assert not results["grad_input"][:, :4500].any()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_values_that_are_not_finite_give_what_torch_gives(backend, value, options):
    call = ROWS.using(**options).call((6, 2100), device=backend.device)
    call = call.replace(target=torch.full_like(call["target"], 1000))
    for row, columns in enumerate((0, 1000, 1500, 2099, slice(None))):
        call.input[row, columns] = value
    assert_close(parity.run(call), run_stock(call), equal_nan=True)


@pytest.mark.parametrize("op", LOSSES)
def test_an_ignored_row_has_a_gradient_of_zero_whatever_it_holds(backend, op):
    call = op.call(device=backend.device)
    if "weight" not in call.tensors:
        call.input[1] = NAN
    assert not parity.check(call)["grad_input"][1::3].any()


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("op", LOSSES[::2])
def test_a_batch_with_no_row_that_counts_is_as_in_torch(device, op, reduction, rows):
    call = op.using(reduction=reduction).call((rows, 9), device=device)
    call["target"].fill_(-100)
    assert_close(parity.run(call), run_stock(call), equal_nan=True, rtol=0, atol=0)


LAYOUTS = {
    "a sliced vocabulary": lambda x: F.pad(x, (0, 5))[:, :-5],
    "an offset": lambda x: F.pad(x, (3, 0))[:, 3:],
    "every other row": lambda x: x.repeat_interleave(2, 0)[::2],
    "transposed": lambda x: x.t().contiguous().t(),
    "one row repeated": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_matches_numpy(backend, layout, dtype):
    call = ROWS.call((9, 203), dtype, backend.device).map(LAYOUTS[layout], ["input"])
    parity.check(call.map(LAYOUTS["every other row"], ["target"]))


def test_rows_may_lie_more_than_2_to_the_31_elements_apart(backend):
    call = ROWS.call((3, 203), torch.bfloat16, backend.device)
    shape = 3, 2**30 + 1
    if call.input.is_cpu:
        far = probes.untouched_zeros(shape, torch.bfloat16, small_pages=True)
    else:
        far = call.input.new_empty(shape)
    parity.check(call.replace(input=far[:, :203].copy_(call.input)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_a_target_may_have_any_integer_type(device, dtype):
    call = OP["cross_entropy"].call((7, 200), device=device)
    call["target"][1::3] = 156  # As a byte, this is -100.
    parity.assert_same_bits(
        parity.run(call.map(lambda x: x.to(dtype), ["target"])), parity.run(call)
    )


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 20001), torch.float32), ((70000, 3), torch.float64)]
)
def test_the_number_of_threads_changes_no_bit(cpu_backend, set_threads, shape, dtype):
    call, results = OP["cross_entropy"].call(shape, dtype), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(parity.run(call))
    parity.assert_same_bits(*results)


def test_the_gradient_is_the_only_full_size_tensor(device):
    call = CAPPED.call((16, 4000), torch.bfloat16, device).map(LAYOUTS["an offset"], ["input"])
    grads, before = parity.random_grads(call), call.input.clone()
    assert probes.bytes_allocated(lambda: parity.run(call, grads)) < 1.1 * before.nbytes
    saved = probes.tensors_saved(call.with_leaves())
    assert (
        probes.storage_bytes([*saved, call.input]) <= probes.storage_bytes([call.input]) + 16 * 20
    )
    assert torch.equal(call.input, before)


# ---- Errors ----


@pytest.mark.parametrize("bad", [37, -1, 2**40, -(2**63)])
@pytest.mark.parametrize("op", LOSSES[::2])
def test_a_target_out_of_range_is_named_and_never_followed(backend, op, bad):
    """`cross_entropy` runs its kernel first, where the host runner would catch a stray read."""
    if backend.device == "cuda":
        pytest.skip("test_gpu.py tries this in a process of its own")
    call = op.call()
    call["target"][5] = bad
    with pytest.raises(IndexError, match=f"target {bad} of row 5 is out of range for 37 classes"):
        call()


def changed(name, change):
    return lambda call: call.map(change, [name])


REFUSALS = {
    r"input must have shape \[rows, ": changed("input", lambda x: x[None]),
    "input must be Float, BFloat16, Half or Double": lambda call: call.map(torch.Tensor.long),
    "input must be a dense tensor": changed("input", torch.Tensor.to_sparse),
    r"expected target of shape \[7\]": changed("target", lambda x: x[1:]),
    r"but got \[7, 1\]": changed("target", lambda x: x[:, None]),
    "target must hold class indices.*Float": changed("target", torch.Tensor.float),
    "target must hold class indices.*Bool": changed("target", torch.Tensor.bool),
    "target is on meta": changed("target", lambda x: x.to("meta")),
    "reduction must be": lambda call: call.replace(reduction="max"),
    "label_smoothing must be": lambda call: call.replace(label_smoothing=1.5),
    "scale must be finite": lambda call: call.replace(scale=NAN),
    "softcap must be positive": lambda call: call.replace(softcap=0.0),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize("op", LOSSES[::2])
def test_a_bad_argument_is_named(op, message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        REFUSALS[message](op.call())()


# ---- Derivatives ----


def of_floats(call):
    names = list(call.differentiable)
    return lambda *floats: call.replace(**dict(zip(names, floats, strict=True)))()[0]


@pytest.mark.parametrize("op", LOSSES)
def test_higher_forward_and_batched_derivatives(device, op):
    call = op.call((5, 6), torch.float64, device, features=3).with_leaves()
    function, leaves = of_floats(call), [*call.differentiable.values()]
    assert torch.autograd.gradcheck(
        function, leaves, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True)


@pytest.mark.parametrize("op", LOSSES)
def test_torch_func_gives_the_gradient_of_each_batch(device, op):
    calls = [op.call(device=device, seed=seed) for seed in (0, 1)]

    def loss(input, target):
        return calls[0].replace(input=input, target=target)()[0].sum()

    inputs, targets = (torch.stack([call[name] for call in calls]) for name in ("input", "target"))
    found = torch.func.vmap(torch.func.grad(loss))(inputs, targets)
    for got, input, target in zip(found, inputs, targets, strict=True):
        leaf = input.clone().requires_grad_()
        assert_close(got, *torch.autograd.grad(loss(leaf, target), leaf))


def test_a_class_at_minus_infinity_spoils_no_other_derivative(device):
    call = OP["cross_entropy"].call(device=device)
    call.input[:, 0], target = -INF, call["target"].clamp(min=1)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(call.input, torch.randn_like(call.input))
        assert forward_ad.unpack_dual(warpnorm.cross_entropy(dual, target)).tangent.isfinite()
    hessian = torch.autograd.functional.hessian(
        lambda x: warpnorm.cross_entropy(x, target[:1]), call.input[:1]
    )
    assert hessian.isfinite().all() and hessian.any()


@pytest.mark.parametrize("op", LOSSES)
def test_a_decomposed_program_still_trains(device, op):
    call = op.call(device=device)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return call.replace(**tensors)()[0]

    module = torch.export.export(Model(), (call.tensors,)).run_decompositions().module()
    call = call.with_leaves()
    got, want = (
        torch.autograd.grad(loss.sum(), [*call.differentiable.values()])
        for loss in (module(call.tensors), *call())
    )
    assert_close(got, want, rtol=0, atol=0)
