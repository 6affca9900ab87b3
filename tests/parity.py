"""Runs a call forward and backward, and holds the results to the contract's accuracy."""

import contextlib
import math

import numpy as np
import torch

import reference
import warpnorm
from op_table import FULL_SIZE, HALF_DTYPES, MODULATION, RUNNING

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12} | {
    dtype: torch.finfo(dtype).eps for dtype in HALF_DTYPES
}


def to_numpy(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).contiguous().numpy()


def error(got, want, floor=1.0):
    """The worst row's max|got - want| / max(floor, max|want|). NaN if either holds a NaN.

    Rows lie along the last axis, and `floor` may have a value for each.
    """
    wrong, size = (np.abs(np.atleast_1d(x)).max(-1, initial=0) for x in (got - want, want))
    return (wrong / np.maximum(np.maximum(floor, size), np.finfo(float).tiny)).max(initial=0)


def as_groups(call, x):
    """A full-size array with one row for each set of values that the op treats together."""
    if "normalized_shape" in call.arguments:
        return x.reshape(-1, math.prod(call["normalized_shape"]) // call.arguments.get("groups", 1))
    if call.function.startswith("channels_first"):
        return np.moveaxis(x, 1, -1)
    if call.function == "group_norm":
        return x.reshape(len(x) * call["num_groups"], -1)
    if call.function == "instance_norm":
        return x.reshape(math.prod(x.shape[:2]), -1)
    if call.function == "batch_norm":
        return np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)
    if call.function == "weight_norm":
        dim = call.arguments.get("dim", 0)
        return (
            x.reshape(1, -1)
            if dim in (None, -1)
            else np.moveaxis(x, dim, 0).reshape(x.shape[dim], -1)
        )
    return x


def _without_drawing(call):
    """Rewinds the generator after a call with dropout, so that the next one has the same mask."""
    if not call.arguments.get("dropout"):
        return contextlib.nullcontext()
    return torch.random.fork_rng([call.input.device] if call.input.is_cuda else [])


def dropout_factors(call):
    """What dropout will multiply the input by, if the call is the next to draw random numbers.

    The mask is read from the op itself, on an input of ones. test_dropout.py checks that mask.
    """
    if not (p := call.arguments.get("dropout")):
        return 1
    ones = torch.ones(call.input.shape, device=call.input.device)
    with _without_drawing(call):
        _, summed = warpnorm.add_rms_norm(ones, None, ones.shape[-1:], dropout=p)
    return (summed != 0).double() / (1 - p)


def _spread(call):
    """What each group of a norm is divided by, and so its input gradient too. Otherwise 1."""
    get = call.arguments.get
    own_statistics = get("training", call.function != "batch_norm") and get("use_input_stats", True)
    if not (call.function.endswith("_norm") and own_statistics):
        return 1
    x = to_numpy(call.input * dropout_factors(call) * call.tensors.get("branch_scale", 1))
    if call.adds and "residual" in call.tensors:
        x += to_numpy(call["residual"])
    if get("gate_first"):
        x *= reference.ACTIVATIONS[get("kind", "silu")](to_numpy(call["gate"]))[0]
    x = as_groups(call, x)
    uncentered = call.function.endswith(("rms_norm", "weight_norm"))
    return np.sqrt((x * x).mean(-1)) if uncentered else x.std(-1)


def result_error(call, name, got, want, floor=1.0):
    """The contract's error for one of the results that `run` names.

    A full-size result is measured per row or group, so that a large neighbour hides nothing. The
    floor of an input gradient shrinks as its group's spread grows, as the gradient itself does.
    """
    if not want.size:
        return 0.0
    if name == "output" and call.is_loss:
        return error(got.reshape(-1, 1), want.reshape(-1, 1), floor)
    if name in RUNNING and floor:  # Each channel is a group.
        return error(got[:, None], want[:, None], floor)
    if name.removeprefix("grad_") in MODULATION:
        return error(got, want, floor)
    if name.removeprefix("grad_") not in ("output", "summed", *FULL_SIZE):
        return error(got.ravel(), want.ravel(), floor)
    if name.removeprefix("grad_") in call.normalised:
        floor = floor / np.maximum(1, _spread(call))
    return error(as_groups(call, got), as_groups(call, want), floor)


def assert_same_bits(got, want):
    """For two dicts of tensors, as `run` returns."""
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        raw = [x.detach().contiguous().flatten().view(torch.uint8) for x in (got[name], want[name])]
        assert torch.equal(*raw), f"{name} differs"


def _name_of(dtype):
    return str(dtype).removeprefix("torch.")


def expect(call):
    """The reference's `(outputs, backward)` on the call's own rounded values."""
    arguments = call.map(to_numpy).arguments
    # The reference never rounds its results: the tolerance allows for these two.
    arguments.pop("out_dtype", None)
    arguments.pop("round_before_scale", None)
    if call.adds or (call.function == "quantized_rms_norm" and "residual" in call.tensors):
        arguments["summed_dtype"] = _name_of(call.tensors.get("residual", call.input).dtype)
    if call.function == "quantized_rms_norm":
        arguments["dtype"] = _name_of(arguments.get("dtype", torch.float8_e4m3fn))
    if arguments.pop("dropout", 0):
        arguments["factors"] = to_numpy(dropout_factors(call))
    if call.function.endswith("rms_norm") and arguments.get("eps") is None:
        arguments["eps"] = torch.finfo(torch.promote_types(call.input.dtype, torch.float32)).eps
    return getattr(reference, call.function)(**arguments)


def output_dtypes(call):
    if call.is_loss:
        return (torch.promote_types(call.input.dtype, torch.float32),)
    dtype = call.arguments.get("out_dtype") or call.input.dtype
    if "up" in call.tensors:
        dtype = torch.promote_types(dtype, call["up"].dtype)
    return (dtype, call.tensors.get("residual", call.input).dtype) if call.adds else (dtype,)


def random_grads(call):
    """A seeded incoming gradient for each output."""
    shape = list(call.input.shape)
    if call.packed:
        shape[-1] //= 2
    if call.is_loss:
        shape = shape[:1] if call.arguments.get("reduction") == "none" else []
    generator = torch.Generator().manual_seed(1234)
    grads = [torch.randn(shape, generator=generator) for _ in output_dtypes(call)]
    if call.arguments.get("activation") == "relu":
        # Within rounding of the kink either slope is right, so no gradient is sent there.
        before, _ = expect(call.replace(activation=None))
        grads[0] *= torch.from_numpy(np.abs(before["output"]) > 1e-4)
    device = call.input.device
    return [grad.to(device, dtype) for grad, dtype in zip(grads, output_dtypes(call), strict=True)]


def run(call, grads=None, wrt=None):
    """Outputs, updated running statistics, and `grad_<name>` for the names in `wrt` (or all)."""
    grads = random_grads(call) if grads is None else grads
    wrt = list(call.differentiable) if wrt is None else wrt
    call = call.map(lambda x: x.detach().requires_grad_(), wrt)
    with _without_drawing(call):
        outputs = call()
    results = dict(zip(("output", "summed"), outputs, strict=False))
    results |= {name: call[name] for name in RUNNING if name in call.tensors}
    live = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
    if wrt:
        live_outputs, live_grads = zip(*live, strict=True)
        found = torch.autograd.grad(live_outputs, [call[name] for name in wrt], live_grads)
        results |= {f"grad_{name}": grad for name, grad in zip(wrt, found, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}


def _tolerance(call, name, dtype):
    if name == "output" and call.arguments.get("round_before_scale"):
        in_play = {dtype, *(x.dtype for x in call.tensors.values())}
        return max(
            (2 * TOLERANCE[t] for t in HALF_DTYPES if t in in_play), default=TOLERANCE[dtype]
        )
    return TOLERANCE[dtype]


def check(call, grads=None, wrt=None, floor=1.0):
    """Asserts the shape, type and accuracy of all that `run` returns, and returns it.

    `floor=0` measures each result against its own size, so that zeros cannot pass for tiny values.
    """
    grads = random_grads(call) if grads is None else grads
    want, backward = expect(call)
    want |= {f"grad_{name}": grad for name, grad in backward(*map(to_numpy, grads)).items()}
    dtypes = dict(zip(("output", "summed"), output_dtypes(call), strict=False))

    results = run(call, grads, wrt)
    for name, got in results.items():
        assert got.dtype == (dtypes.get(name) or call[name.removeprefix("grad_")].dtype), name
        assert got.shape == want[name].shape, name
        found = result_error(call, name, to_numpy(got), want[name], floor)
        allowed = _tolerance(call, name, got.dtype)
        assert found <= allowed, f"{name} is off by {found:.3g}; {allowed:.3g} is allowed"
    return results
