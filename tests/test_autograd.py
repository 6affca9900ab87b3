"""Derivatives of any order, in reverse and forward mode, and under torch.func."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parity
import plain
import probes
from op_table import ANGLES, DROPPING, FULL_SIZE, KINDS, OP, OPS, RUNNING, family, rows

VARIANTS = [
    *OPS,
    *[OP["activation"].using(kind=kind) for kind in KINDS],
    *[OP[name].using("input bias") for name in ("layer_norm", "group_norm")],
    *[OP[name].using("input") for name in ("layer_norm", "rms_norm", "instance_norm")],
    *[OP[name].using(weight_offset=1.0, eps=0.3) for name in ("add_layer_norm", "rms_norm")],
    OP["layer_norm"].using(normalized_shape=(4, 3)),
    OP["batch_norm_eval"].using(activation="relu"),
    OP["batch_norm_residual"].using(activation="relu"),
    OP["weight_norm"].using(dim=None),
    OP["add_layer_norm"].using("input weight"),
    OP["gated_rms_norm"].using("input gate", kind="sigmoid", groups=3, eps=0.3),
    OP["modulated_rms_norm"].using("input scale"),
    OP["channels_first_rms_norm_floor"],
    OP["gated_activation"].using(kind="sigmoid", limit=1.0),
]


def small(op, device="cpu", **options):
    return op.call((2, 4, 3), torch.float64, device, **options)


def untracked(op, device="cpu", **options):
    """torch.func forbids a side effect on tensors from outside, as it does for torch's norms."""
    call = small(op, device, **options)
    updates = "running" in op.tensors and not op.name.endswith("_eval")
    return call.replace(**dict.fromkeys(RUNNING)) if updates else call


def scalar(function):
    return lambda *tensors: sum(output.sin().sum() for output in function(*tensors))


def random_like(tensors):
    return tuple(torch.randn_like(x) for x in tensors)


@pytest.mark.parametrize("op", VARIANTS)
def test_gradcheck(device, op):
    ours, _, tensors = plain.as_functions(small(op, device).with_leaves())
    assert gradcheck(ours, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("op", VARIANTS)
def test_gradgradcheck(device, op):
    ours, _, tensors = plain.as_functions(small(op, device).with_leaves())
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("op", VARIANTS)
def test_derivatives_to_the_third_order(device, op):
    def derivatives(function):
        value = scalar(function)(*tensors)
        for _ in range(3):
            grads = torch.autograd.grad(value, tensors, create_graph=True)
            value = sum(x.sin().sum() for x in grads)
            yield grads

    ours, theirs, tensors = plain.as_functions(small(op, device).with_leaves())
    assert_close(list(derivatives(ours)), list(derivatives(theirs)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("op", OPS)
def test_a_second_derivative_when_one_tensor_is_made_from_another(op):
    def second(function):
        first = tensors[0]
        derived = [x * first.mean() if x.shape != first.shape else first for x in tensors]
        (slope,) = torch.autograd.grad(scalar(function)(*derived), first, create_graph=True)
        return slope, torch.autograd.grad(slope.sin().sum(), first)

    ours, theirs, tensors = plain.as_functions(small(op).with_leaves())
    assert_close(second(ours), second(theirs))


@pytest.mark.parametrize("mean", [0.0, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", OPS)
def test_gradients_keep_their_accuracy_with_create_graph(device, op, dtype, mean):
    call = op.call(None, dtype, device)
    if dtype == torch.float32:
        call = call.map(lambda x: x + mean, ["input", "running_mean"])
    grads = parity.random_grads(call)
    want = parity.expect(call)[1](*map(parity.to_numpy, grads))
    call = call.with_leaves()
    leaves = call.differentiable
    found = torch.autograd.grad(call(), [*leaves.values()], grads, create_graph=True)
    for name, got in zip(leaves, found, strict=True):
        error = parity.result_error(call, f"grad_{name}", parity.to_numpy(got), want[name])
        assert error <= parity.TOLERANCE[dtype], name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", [*OPS, OP["rms_norm"].using(out_dtype=torch.float32)])
def test_values_keep_their_type_and_accuracy_under_a_transform(device, op, dtype):
    call = untracked(op, device).map(lambda x: x.to(dtype))
    ours, _, tensors = plain.as_functions(call)
    outputs, tangents = jvp(ours, tensors, random_like(tensors))
    assert [x.dtype for x in outputs + tangents] == [*parity.output_dtypes(call)] * 2
    want = parity.expect(call)[0]["output"]
    assert parity.error(parity.to_numpy(outputs[0]), want) <= parity.TOLERANCE[outputs[0].dtype]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "relu2"])
def test_activations_keep_their_limits_under_a_transform(kind):
    x = torch.tensor([-torch.inf, -1e20, -6.0, 0.0, 1e20, torch.inf])
    call = OP["activation"].using("input", kind=kind).call().replace(input=x)
    want = parity.run(call, [torch.ones(6)])
    (value,), (slope,) = jvp(plain.as_functions(call)[0], (x,), (torch.ones(6),))
    assert_close(value, want["output"], rtol=4e-5, atol=0)
    assert_close(slope, want["grad_input"])
    assert_close(grad(lambda x: call.replace(input=x)()[0].sum())(x), want["grad_input"])


@pytest.mark.parametrize("op", VARIANTS)
def test_func_grad(device, op):
    ours, theirs, tensors = plain.as_functions(untracked(op, device))
    every = tuple(range(len(tensors)))
    assert_close(grad(scalar(ours), every)(*tensors), grad(scalar(theirs), every)(*tensors))


@pytest.mark.parametrize("op", OPS)
def test_vmap_over_any_one_argument_or_all(device, op):
    ours, theirs, tensors = plain.as_functions(untracked(op, device))
    for mapped in [*([i] for i in range(len(tensors))), range(len(tensors))]:
        dims = tuple(-1 if i in mapped else None for i in range(len(tensors)))
        batch = [
            x if dim is None else torch.stack([x, torch.randn_like(x)], dim)
            for x, dim in zip(tensors, dims, strict=True)
        ]
        assert_close(vmap(ours, dims)(*batch), vmap(theirs, dims)(*batch))
        assert_close(
            vmap(grad(scalar(ours)), dims)(*batch), vmap(grad(scalar(theirs)), dims)(*batch)
        )


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_an_ensemble_under_vmap_updates_each_member_s_statistics(op):
    members = [small(op, seed=seed) for seed in range(3)]
    stacked = {name: torch.stack([m[name] for m in members]) for name in members[0].tensors}
    (output,) = vmap(lambda tensors: members[0].replace(**tensors)())(stacked)
    assert_close(output, torch.stack([member()[0] for member in members]))
    for name in RUNNING:
        assert_close(stacked[name], torch.stack([member[name] for member in members]))


@pytest.mark.parametrize("op", OPS)
def test_nested_jvp(device, op):
    def second(function):
        return jvp(lambda *xs: jvp(function, xs, inner)[1], tensors, outer)

    ours, theirs, tensors = plain.as_functions(untracked(op, device))
    inner, outer = random_like(tensors), random_like(tensors)
    assert_close(second(ours), second(theirs))


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
@pytest.mark.parametrize("op", rows("add_layer_norm", "group_norm_silu", "swiglu_packed"))
def test_jacobians_and_hessians(op, transform):
    ours, theirs, tensors = plain.as_functions(small(op))
    assert_close(transform(ours)(*tensors), transform(theirs)(*tensors))


@pytest.mark.parametrize("op", OPS)
def test_forward_mode_with_a_tangent_on_any_one_argument(device, op):
    ours, theirs, tensors = plain.as_functions(small(op, device))
    for i, x in enumerate(tensors):
        with forward_ad.dual_level():
            duals = [*tensors[:i], forward_ad.make_dual(x, torch.randn_like(x)), *tensors[i + 1 :]]
            got, want = (forward_ad.unpack_dual(f(*duals)[0]) for f in (ours, theirs))
            assert_close(got, want)


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_running_statistics_are_updated_once_however_derivatives_are_taken(op):
    want = parity.run(small(op))
    backward, forward = small(op).with_leaves(), small(op)
    torch.autograd.grad(backward()[0].sum(), backward.input, create_graph=True)
    with forward_ad.dual_level():
        forward.map(lambda x: forward_ad.make_dual(x, torch.ones_like(x)), ["input"])()
        assert forward_ad.unpack_dual(forward["running_mean"]).tangent is None
    for name in RUNNING:
        assert_close([backward[name], forward[name]], [want[name]] * 2)
        assert not backward[name].requires_grad


@pytest.mark.parametrize("op", OPS + DROPPING)
def test_ordinary_training_runs_only_the_fused_kernels(device, op):
    call = op.call(device=device)
    grads = parity.random_grads(call)
    wrt = [name for name in call.differentiable if name not in ANGLES]
    names = probes.ops_run(lambda: parity.run(call, grads, wrt))
    assert "warpnorm::_fused" in names
    assert "warpnorm::_fused_gradients" in names or op.name == "rotary"  # It runs its transpose.
    arithmetic = ("add", "mul", "div", "sum", "mean", "norm", "sqrt", "lu", "sigmoid", "erf")
    assert not [n for n in names if n.startswith("aten::") and any(a in n for a in arithmetic)]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("op", OPS + DROPPING)
def test_activation_checkpointing(device, op, reentrant):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call, grads)
    ours, _, tensors = plain.as_functions(call)
    torch.autograd.backward(checkpoint(ours, *tensors, use_reentrant=reentrant), grads)
    for name, leaf in call.differentiable.items():
        assert torch.equal(leaf.grad, want[f"grad_{name}"]), name


@pytest.mark.parametrize("op", family("row", "channel", "pointwise") + DROPPING)
def test_saved_tensors_may_come_back_in_another_layout(device, op):
    def relaid(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    call = op.call(device=device).map(relaid, FULL_SIZE)
    for pack in (relaid, torch.Tensor.contiguous):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            parity.check(call)
