"""The private ops, which compiled graphs call directly, check their own arguments."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import parity
from op_table import OP, channels_last, rows

SAMPLES = [
    *rows("rotary", "rotary_rms_norm_heads"),
    *rows("rms_norm", "add_layer_norm", "group_norm_silu", "batch_norm", "batch_norm_eval"),
    *rows("weight_norm_dim1", "activation", "swiglu", "swiglu_packed"),
    *rows("gated_rms_norm", "modulated_layer_norm", "channels_first_layer_norm"),
    *rows("add_layer_norm_dropout_scaled", "add_modulated_layer_norm"),
    *rows("add_layer_norm_dropout", "batch_norm_residual", "gated_activation_clamped"),
]


def private_calls(op, device="cpu"):
    """The private ops, with their arguments, that a forward and backward pass goes through."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "warpnorm":
                calls.append((func, [x.detach() if torch.is_tensor(x) else x for x in args]))
            return func(*args, **(kwargs or {}))

    call = op.call(device=device)
    with Recorder():
        parity.run(call)
    assert len(calls) >= 2
    return calls


def with_one_replaced(args, kind, replacements):
    for i, arg in enumerate(args):
        if type(arg) is kind:
            yield from ([*args[:i], other, *args[i + 1 :]] for other in replacements(arg))


@pytest.mark.parametrize("op", SAMPLES)
def test_a_tensor_that_does_not_fit_the_others_is_refused(device, op):
    def misfits(x):
        shorter = [x.narrow(dim, 0, x.shape[dim] - 1) for dim in (-1, 1 % x.dim())]
        return [*shorter, x.new_empty(0), x.new_ones(()), x.double(), x.byte(), x.to("meta"), None]

    for func, args in private_calls(op, device):
        names = [argument.name for argument in func._schema.arguments]
        if sum(map(torch.is_tensor, args)) == 1:
            continue
        for spoiled in with_one_replaced(args, torch.Tensor, misfits):
            (i,) = (i for i, (a, b) in enumerate(zip(args, spoiled, strict=True)) if a is not b)
            if spoiled[i] is None and "Optional" in str(func._schema.arguments[i].type):
                continue
            if names[i] == "input" and is_another_batch(args[i], spoiled[i], func):
                continue
            if args[i].dtype == torch.int64 and spoiled[i].shape == ():  # Still one key.
                continue
            with pytest.raises((RuntimeError, IndexError)):
                func(*spoiled)


def is_another_batch(input, other, func):
    """In forward, the input's other sizes may be tied to nothing else."""
    same_kind = other is not None and (other.dtype, other.device) == (input.dtype, input.device)
    return same_kind and other.dim() == input.dim() and "gradients" not in func.name()


@pytest.mark.parametrize("op", SAMPLES)
def test_a_size_or_name_out_of_range_is_refused(device, op):
    for func, args in private_calls(op, device):
        for spoiled in (
            *with_one_replaced(args, int, lambda _: [-1, 0]),
            *with_one_replaced(args, str, lambda _: ["", "unknown"]),
        ):
            with pytest.raises(RuntimeError):
                func(*spoiled)


@pytest.mark.parametrize("op", SAMPLES)
def test_opcheck(device, op):
    for func, args in private_calls(op, device):
        torch.library.opcheck(func, tuple(args), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("op", SAMPLES)
def test_any_strides_give_the_same_values_in_the_layout_that_meta_reports(device, op):
    """Inductor counts on this of an op that is tagged `flexible_layout`."""

    def reversed_dims(x):
        order = list(range(x.dim()))[::-1]
        return x.permute(order).contiguous().permute(order)

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def spread(x):
        return torch.stack([x, x], -1)[..., 0]

    for func, args in private_calls(op, device):
        assert (torch.Tag.flexible_layout in func.tags) != func._schema.is_mutable
        if func._schema.is_mutable:
            continue
        for layout in (reversed_dims, spread, lambda x: channels_last(x) if x.dim() > 1 else x):
            for relaid in with_one_replaced(args, torch.Tensor, lambda x, f=layout: [f(x)]):
                got = func(*relaid)
                assert_close(got, func(*args))
                metas = func(*(on_meta(x) if torch.is_tensor(x) else x for x in relaid))
                for real, meta in zip(got, metas, strict=True):
                    assert real is meta is None or real.stride() == meta.stride()


def test_a_raw_batch_norm_with_an_empty_running_var_is_refused():
    arguments = OP["batch_norm"].call().replace(running_var=torch.ones(0)).arguments
    with pytest.raises(RuntimeError, match="running_var"):
        torch.ops.warpnorm.batch_norm(**arguments)
