"""A mistake raises the exception that torch's function does, and the message gives the values."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F

import parity
import warpnorm
from op_table import OP, OPS, RUNNING, rows

ones = torch.ones


def mistake(name, *mentions, **arguments):
    """A row of the table, the arguments that spoil it, and what the message must mention."""
    label = "-".join([name, *arguments])
    return pytest.param(OP[name], arguments, mentions, id=label)


def spoil(op, arguments, device):
    return op.call().replace(**arguments).map(lambda x: x.to(device))


def assert_refused(call, exception, mentions):
    before = {name: call[name].clone() for name in RUNNING if name in call.tensors}
    generator = torch.get_rng_state()
    with pytest.raises(exception) as caught:
        call()
    assert torch.equal(torch.get_rng_state(), generator)
    for mention in mentions:
        assert re.search(mention, str(caught.value), re.IGNORECASE), caught.value
    parity.assert_same_bits({name: call[name] for name in before}, before)


# Rows are [3, 5, 37], images [3, 6, 5, 7] and weights [6, 5, 7].
AS_IN_TORCH = [
    mistake("layer_norm", "36", "37", normalized_shape=(36,), weight=None, bias=None),
    mistake("layer_norm", "normalized_shape", normalized_shape=(), weight=None, bias=None),
    mistake("layer_norm", "2, 3, 5, 37", normalized_shape=(2, 3, 5, 37), weight=None, bias=None),
    mistake("layer_norm", "weight", "36", "37", weight=ones(36)),
    mistake("layer_norm", "weight", "1, 37", weight=ones(1, 37)),
    mistake("layer_norm", "bias", "38", "37", bias=ones(38)),
    mistake("layer_norm", "double|float64", weight=ones(37).double()),
    mistake("layer_norm", "long|int64", input=ones(2, 37).long(), weight=None, bias=None),
    mistake("rms_norm", "36", "37", normalized_shape=(36,), weight=None),
    mistake("rms_norm", "2, 3, 5, 37", normalized_shape=(2, 3, 5, 37), weight=None),
    mistake("rms_norm", "weight", "36", "37", weight=ones(36)),
    mistake("rms_norm", "int", input=ones(2, 37).int(), weight=None),
    mistake("group_norm", "4", "6", num_groups=4),
    mistake("group_norm", "-2", num_groups=-2),
    mistake("group_norm", "1|6", input=ones(6)),
    mistake("group_norm", "weight", "5", "6", weight=ones(5)),
    mistake("group_norm", "bias", "7", "6", bias=ones(7)),
    mistake("group_norm", "1, 6", input=ones(1, 6), num_groups=6),
    mistake("batch_norm", "1, 6, 1, 1", input=ones(1, 6, 1, 1)),
    mistake("batch_norm", "1, 6", input=ones(1, 6)),
    mistake("batch_norm", "weight", "5", "6", weight=ones(5)),
    mistake("batch_norm", "bias", "5", "6", bias=ones(5)),
    mistake("batch_norm", "running_mean", "5", "6", running_mean=ones(5)),
    mistake("batch_norm", "running_var", "0", "6", running_var=ones(0)),
    mistake("batch_norm", "running_var", running_var=None),
    mistake("batch_norm", "double|float64", running_var=ones(6).double()),
    mistake("batch_norm", "running_mean", running_mean=ones(6, requires_grad=True)),
    mistake("batch_norm", "eps", "-1", eps=-1.0),
    mistake("batch_norm_eval", "running_mean", running_mean=None, running_var=None),
    mistake("batch_norm_eval", "running_var", "0", "6", running_var=ones(0)),
    mistake("batch_norm_eval", "running_mean", running_mean=ones(6, requires_grad=True)),
    mistake("instance_norm", "3, 6, 1", input=ones(3, 6, 1)),
    mistake("instance_norm", "3, 6", input=ones(3, 6)),
    mistake("instance_norm", "weight", "5", "6", weight=ones(5)),
    mistake("instance_norm", "running_mean", "5", "6", running_mean=ones(5)),
    mistake("instance_norm_eval", "running_mean", running_mean=None, running_var=None),
    mistake("gelu", "erf", approximate="erf"),
    mistake("gelu", "long|int64", input=ones(3).long()),
    mistake("silu", "bool", input=ones(3).bool()),
    mistake("relu", "complex", input=ones(3).cfloat()),
]


@pytest.mark.parametrize(("op", "arguments", "mentions"), AS_IN_TORCH)
def test_a_mistake_that_torch_also_refuses(device, op, arguments, mentions):
    with pytest.raises(Exception) as in_torch:
        getattr(F, op.function)(**spoil(op, arguments, "cpu").map(torch.clone).arguments)
    assert_refused(spoil(op, arguments, device), in_torch.type, mentions)


OUR_OWN = [
    mistake(
        "layer_norm", "bfloat16", "half|float16", input=ones(37).half(), bias=ones(37).bfloat16()
    ),
    mistake("layer_norm", "double|float64", out_dtype=torch.float64),
    mistake("rms_norm", "int", out_dtype=torch.int32),
    mistake("rms_norm", "bfloat16", input=ones(37).half(), out_dtype=torch.bfloat16),
    mistake("add_layer_norm", "residual", "5, 37", "3, 5, 37", residual=ones(5, 37)),
    mistake("add_rms_norm", "residual", "5, 3, 37", residual=ones(5, 3, 37)),
    mistake("add_rms_norm", "double|float64", residual=ones(3, 5, 37).double()),
    mistake("add_rms_norm", "branch_scale", "3, 37", "3, 5, 37", branch_scale=ones(3, 37)),
    mistake("add_rms_norm", "branch_scale", "36", "3, 5, 37", branch_scale=ones(36)),
    mistake("add_layer_norm", "branch_scale", "1, 3, 5, 37", branch_scale=ones(1, 3, 5, 37)),
    mistake("add_layer_norm", "branch_scale", "bool", branch_scale=ones(3, 1, 1).bool()),
    mistake("add_modulated_rms_norm", "branch_scale", "3, 2, 1", branch_scale=ones(3, 2, 1)),
    mistake("add_modulated_rms_norm", "residual", "5, 37", "3, 5, 37", residual=ones(5, 37)),
    mistake("add_modulated_layer_norm", "scale", "3, 1, 1", scale=ones(3, 1, 1)),
    mistake("add_layer_norm_dropout", "weight", "36", "37", weight=ones(36)),
    mistake("gated_rms_norm", "gate", "3, 1, 37", "3, 5, 37", gate=ones(3, 1, 37)),
    mistake("gated_rms_norm", "double|float64", gate=ones(3, 5, 37).double()),
    mistake("gated_rms_norm", "weight", "36", "37", weight=ones(36)),
    mistake("gated_rms_norm", "36", "37", normalized_shape=(36,), weight=None),
    mistake("gated_rms_norm", "gelu", "silu", "sigmoid", kind="gelu"),
    mistake("gated_rms_norm", "groups", "2", "37", groups=2),
    mistake("gated_rms_norm", "groups", "0", groups=0),
    mistake("gated_rms_norm", "groups", "-1", groups=-1),
    mistake("gated_rms_norm", "groups", "5, 37", groups=37, normalized_shape=(5, 37), weight=None),
    mistake("modulated_layer_norm", "scale", "3, 37", "3, 5, 37", scale=ones(3, 37)),
    mistake("modulated_layer_norm", "scale", "3, 5, 1", scale=ones(3, 5, 1)),
    mistake("modulated_layer_norm", "scale", scale=ones(())),
    mistake("modulated_layer_norm", "shift", "1, 3, 5, 37", shift=ones(1, 3, 5, 37)),
    mistake("modulated_layer_norm", "bias", "36", "37", bias=ones(36)),
    mistake("modulated_rms_norm", "scale", "3, 5, 37", "1, 5, 37", input=ones(1, 5, 37)),
    mistake("modulated_rms_norm", "double|float64", shift=ones(37).double()),
    mistake("modulated_rms_norm", "input", input=ones(()), scale=ones(()), shift=None, weight=None),
    mistake("quantized_rms_norm", "dtype", "e5m2", dtype=torch.float8_e5m2),
    mistake("quantized_rms_norm", "dtype", "byte|uint8", dtype=torch.uint8),
    mistake("quantized_rms_norm", "double|float64", input=ones(2, 37).double(), weight=None),
    mistake("quantized_rms_norm", "residual", "5, 37", "3, 5, 37", residual=ones(5, 37)),
    mistake("quantized_rms_norm", "36", "37", normalized_shape=(36,), weight=None),
    mistake("channels_first_layer_norm", "input", "6", input=ones(6)),
    mistake("channels_first_layer_norm", "weight", "7", "6", weight=ones(7)),
    mistake("channels_first_layer_norm", "bias", "6, 1, 1", bias=ones(6, 1, 1)),
    mistake("channels_first_rms_norm", "long|int64", input=ones(2, 6, 3).long(), weight=None),
    mistake(
        "batch_norm_residual", "residual", "3, 6, 1, 1", "3, 6, 5, 7", residual=ones(3, 6, 1, 1)
    ),
    mistake("batch_norm_residual", "double|float64", residual=ones(3, 6, 5, 7).double()),
    mistake("group_norm", "num_groups", "0", num_groups=0),
    mistake("group_norm", "mish", "silu", activation="mish"),
    mistake("batch_norm", "relu2", activation="relu2"),
    mistake("instance_norm", "relu", activation=""),
    mistake("weight_norm", "5", "6", g=ones(5, 1, 1)),
    mistake("weight_norm", "6", dim=None),
    mistake("activation", "mish", "quick_gelu", kind="mish"),
    mistake("activation", "identity", kind="identity"),
    mistake("activation", "bias", "36", "37", bias=ones(36)),
    mistake("activation", "bias", "5, 37", bias=ones(5, 37)),
    mistake("activation", "bias", input=ones(()), bias=ones(2)),
    mistake("gated_activation", "swish", kind="swish"),
    mistake("gated_activation", "limit", "0", limit=0.0),
    mistake("gated_activation", "limit", "-7", limit=-7.0),
    mistake("gated_activation", "limit", "nan", limit=torch.nan),
    mistake("gated_activation", "interleaved", "up", interleaved=True),
    mistake("gated_activation_clamped", "37", gate=ones(3, 37)),
    mistake("swiglu", "3, 5, 37", "3, 5, 36", up=ones(3, 5, 36)),
    mistake("swiglu", "3, 5, 37", "1, 5, 37", up=ones(1, 5, 37)),
    mistake("swiglu", "bfloat16", gate=ones(2).half(), up=ones(2).bfloat16()),
    mistake("swiglu_packed", "37", gate=ones(3, 37)),
    mistake("swiglu_packed", "gate", gate=ones(())),
    mistake("geglu", "sigmoid", approximate="sigmoid"),
]


@pytest.mark.parametrize(("op", "arguments", "mentions"), OUR_OWN)
def test_a_mistake_in_what_torch_lacks(device, op, arguments, mentions):
    assert_refused(spoil(op, arguments, device), RuntimeError, mentions)


@pytest.mark.parametrize("p", [-0.1, 1.5, torch.nan])
@pytest.mark.parametrize("op", rows("add_layer_norm", "add_rms_norm"))
def test_a_chance_of_dropout_out_of_range(op, p):
    assert_refused(op.call().replace(dropout=p), ValueError, ["dropout", str(p)])


@pytest.mark.parametrize("dim", [3, -4])
def test_a_dimension_out_of_range(dim):
    assert_refused(OP["weight_norm"].call().replace(dim=dim), IndexError, [str(dim)])


@pytest.mark.parametrize("op", [op for op in OP.values() if " " in op.tensors])
def test_tensors_on_different_devices(device, op):
    elsewhere = "meta" if device == "cpu" else "cpu"
    for name in op.tensors.split():
        with pytest.raises(RuntimeError, match=elsewhere):
            op.call(device=device).map(lambda x: x.to(elsewhere), [name])()


@pytest.mark.parametrize("op", OP.values())
def test_an_argument_of_the_wrong_type_is_named_without_printing_any_tensor(op):
    call = op.call()
    for name in inspect.signature(getattr(warpnorm, op.function)).parameters:
        with pytest.raises(TypeError, match=f"'{name}' must be .*, not object$") as caught:
            call.replace(**{name: object()})()
        assert len(str(caught.value)) < 120


@pytest.mark.parametrize(
    ("op", "arguments", "mentions"),
    [
        mistake("rms_norm", "normalized_shape", "sequence of ints, not int", normalized_shape=37),
        mistake("layer_norm", "normalized_shape", r"\[37.0\]", normalized_shape=[37.0]),
        mistake("group_norm", "num_groups", "not float", num_groups=2.0),
        mistake("group_norm", "num_groups", "64 bits", num_groups=2**64),
        mistake("batch_norm", "momentum", "not NoneType", momentum=None),
        mistake("silu", "input", "Tensor, not NoneType", input=None),
    ],
)
def test_a_near_miss_of_a_type_is_explained(op, arguments, mentions):
    assert_refused(spoil(op, arguments, "cpu"), TypeError, mentions)


@pytest.mark.parametrize("op", [op for op in OP.values() if op.name != "relu"])  # As in torch.
def test_a_sparse_tensor_is_refused(op):
    for name in op.tensors.split():
        with pytest.raises(RuntimeError, match=f"{name} must be a dense.*Sparse"):
            op.call().map(torch.Tensor.to_sparse, [name])()


@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm"))
def test_running_statistics_whose_elements_share_memory_are_refused(op):
    call = op.call().replace(running_var=ones(1).expand(6))
    assert_refused(call, RuntimeError, ["memory"])


@pytest.mark.parametrize("function", sorted({op.function for op in OPS if hasattr(F, op.function)}))
def test_a_function_takes_the_parameters_that_torch_does(function):
    def positional(f):
        parameters = inspect.signature(f).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def gelu(input, approximate="none"): ...  # torch's is built in, and has no signature.

    theirs = positional(gelu if function == "gelu" else getattr(F, function))
    assert positional(getattr(warpnorm, function)) == [p for p in theirs if p[0] != "inplace"]
