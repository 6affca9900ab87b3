"""Whatever torch's function takes, ours takes, and no input ends the process."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import parity
import warpnorm
from op_table import FULL_SIZE, OP, OPS, RUNNING, family, rows, taking

# ---- Storage ----


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("op", OP.values())
def test_freed_or_shrunk_storage_is_refused(device, op, kept):
    for name in op.tensors.split():
        call = op.call(device=device)
        call[name].untyped_storage().resize_(int(kept * call[name].nbytes))
        others = {key: call[key].clone() for key in RUNNING if key in call.tensors and key != name}
        with pytest.raises(RuntimeError, match=f"storage of {name} has been freed"):
            call()
        parity.assert_same_bits({key: call[key] for key in others}, others)


@pytest.mark.parametrize("op", rows("layer_norm", "group_norm", "weight_norm", "activation"))
def test_freed_storage_is_refused_behind_a_negation_or_a_transform(op):
    for name in op.tensors.split():
        call = op.call()
        freed = call[name][None]
        negated = call.map(torch._neg_view, [name])
        freed.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage"):
            negated()
        with pytest.raises(RuntimeError, match="storage"):
            torch.vmap(lambda x, call=call, name=name: call.replace(**{name: x})())(freed)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("op", rows("layer_norm", "group_norm", "activation", "swiglu"))
def test_storage_freed_before_backward_is_refused(device, op, create_graph):
    for name in op.tensors.split():
        call = op.call(device=device).with_leaves()
        (output,) = call()
        call[name].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage"):
            torch.autograd.grad(output.sum(), call.input, create_graph=create_graph)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("names", [RUNNING[:1], RUNNING[1:], RUNNING], ids="+".join)
@pytest.mark.parametrize("op", rows("batch_norm", "instance_norm", "batch_norm_eval"))
def test_running_statistics_may_be_negated_views(device, op, names, mode):
    want = parity.run(op.call(device=device), wrt=[])
    with mode():
        call = op.call(device=device).map(lambda x: torch._neg_view(-x), names)
        assert_close(parity.run(call, wrt=[]), want)


@pytest.mark.parametrize("op", OPS)
def test_a_tensor_of_zeros_without_storage(op):
    for name in op.call().differentiable:
        if name != "v":
            (got,) = op.call().map(lambda x: torch._efficientzerotensor(x.shape), [name])()[:1]
            assert_close(got, op.call().map(torch.zeros_like, [name])()[0])


# ---- Nested and sparse tensors ----

LAYOUTS = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta state|deprecated)")


@LAYOUTS
@pytest.mark.parametrize(
    "op", [op for op in taking("normalized_shape") + family("pointwise") if not op.takes("cos")]
)
def test_a_nested_tensor_gives_what_its_components_do(device, op, layout):
    def nested(x):
        if layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(x, offsets)
        return torch.nested.as_nested_tensor(list(x.split([2, 5])))

    offsets = torch.tensor([0, 2, 7], device=device)
    call = op.call((7, 3, 6), device=device)
    call = call.map(lambda scale: scale[0, 0], ["branch_scale"]).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call, grads)
    results = call.map(nested, FULL_SIZE)()
    assert all(x.is_nested and x.layout == layout for x in results)
    outputs = [torch.cat(x.unbind()) for x in results]
    assert_close(outputs[0], want["output"])
    torch.autograd.backward(outputs, grads)
    for name, leaf in call.differentiable.items():
        assert_close(leaf.grad, want[f"grad_{name}"])


@LAYOUTS
def test_relu_of_nested_integers(layout):
    x = torch.nested.nested_tensor([torch.tensor([-1, 2]), torch.tensor([3])], layout=layout)
    assert [part.tolist() for part in warpnorm.relu(x).unbind()] == [[0, 2], [3]]


def jagged(*shapes):
    return torch.nested.nested_tensor([torch.randn(s) for s in shapes], layout=torch.jagged)


def test_a_jagged_result_has_its_input_s_ragged_dimension():
    x = jagged((2, 3, 4), (5, 3, 4))
    for each in (x, x.transpose(1, 2)):
        got, want = each + warpnorm.rms_norm(each, (4,)), each + F.rms_norm(each, (4,))
        assert_close(got.values(), want.values())


def test_a_norm_may_span_the_ragged_dimension():
    x = jagged((2, 4), (5, 4))
    got, want = (f(x, x.shape[1:]) for f in (warpnorm.layer_norm, F.layer_norm))
    assert_close(got.values(), want.values())


def test_a_jagged_tensor_compiles():
    def block(x):
        return warpnorm.gelu(warpnorm.layer_norm(x, (4,)))

    x = jagged((2, 4), (5, 4))
    got = torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    assert_close(got.values(), block(x.values()))


@LAYOUTS
def test_a_nested_tensor_where_it_has_no_meaning_is_named(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)
    other = torch.nested.nested_tensor([torch.ones(3, 4), torch.ones(2, 4)], layout=layout)
    for name, call in [
        ("input", lambda: warpnorm.group_norm(x, 1)),
        ("input", lambda: warpnorm.instance_norm(x)),
        ("input", lambda: warpnorm.channels_first_layer_norm(x)),
        ("scale", lambda: warpnorm.modulated_rms_norm(torch.ones(2, 3, 4), x)),
        ("gate", lambda: warpnorm.gated_rms_norm(x, other, (4,))),
        ("weight", lambda: warpnorm.layer_norm(torch.ones(2, 4), (4,), x)),
        ("normalized_shape", lambda: warpnorm.layer_norm(x, (5,))),
        ("residual", lambda: warpnorm.add_rms_norm(x, other, (4,))),
        ("up", lambda: warpnorm.swiglu(x, torch.ones(2, 3, 4))),
    ]:
        with pytest.raises(RuntimeError, match=f"warpnorm: .*{name}"):
            call()


def test_a_transformer_encoder_that_nests_its_padded_input():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    theirs = torch.nn.TransformerEncoder(layer, 1).eval()
    ours, seen = copy.deepcopy(theirs), []
    ours.layers[0].norm1, ours.layers[0].activation = warpnorm.nn.LayerNorm(8), warpnorm.nn.GELU()
    # A hook keeps the layer from its own fast path, which would not call the modules.
    ours.layers[0].norm1.register_forward_pre_hook(lambda _, args: seen.append(args[0].is_nested))
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        assert_close(*(model(x, src_key_padding_mask=padding) for model in (ours, theirs)))
    assert seen == [True]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("op", family("row", "channel", "pointwise"))
def test_a_sparse_incoming_gradient(device, op, create_graph):
    call = op.call(device=device).with_leaves()
    grads = parity.random_grads(call)
    want = parity.run(call, grads)
    leaves, sparse = call.differentiable, [grad.to_sparse() for grad in grads]
    found = torch.autograd.grad(call(), [*leaves.values()], sparse, create_graph=create_graph)
    assert_close(list(found), [want[f"grad_{name}"] for name in leaves])


# ---- Types, layouts and devices without a kernel ----

UNREADABLE = {
    "int64": lambda x: (3 * x).long(),
    "uint8": lambda x: (3 * x).abs().byte(),
    "complex": lambda x: torch.complex(x, x.flip(0)),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "quantised": lambda x: torch.quantize_per_tensor(x, 0.05, 128, torch.quint8),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *[("relu", kind) for kind in UNREADABLE if kind != "complex"],
        *[("relu6", kind) for kind in ("int64", "uint8", "quantised")],
        *[("gelu", "mkldnn"), ("gelu", "quantised"), ("silu", "complex")],
        *[("rms_norm", "complex"), ("batch_norm_eval", "mkldnn")],
    ],
)
def test_a_type_or_layout_that_only_some_of_torch_s_functions_take(name, kind):
    if kind == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs a torch with oneDNN")
    call = OP[name].call((2, 4, 3, 5)).map(UNREADABLE[kind], ["input"])
    (got,), want = call(), getattr(F, call.function)(**call.arguments)
    assert (got.dtype, got.layout) == (want.dtype, want.layout)
    assert_close(*(x.dequantize() if x.is_quantized else x.to_dense() for x in (got, want)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(
    ("dtype", "weight"),
    [
        (torch.float32, torch.float64),
        (torch.float64, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.int64),
    ],
)
def test_rms_norm_takes_a_weight_of_any_type(device, dtype, weight):
    call = OP["rms_norm"].call(None, dtype, device, weight=weight)
    assert_close(call()[0], F.rms_norm(**call.arguments))


@pytest.fixture(scope="module")
def foreign_device():
    """A device that, like MPS, has torch's elementary ops and none of our kernels."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@pytest.mark.parametrize(
    "op",
    rows(
        "add_layer_norm",
        "gated_rms_norm",
        "modulated_layer_norm",
        "channels_first_rms_norm",
        "batch_norm_gelu",
        "batch_norm_residual",
        "weight_norm",
        "swiglu",
    ),
)
def test_a_device_without_kernels_gets_the_plain_definition(foreign_device, op):
    got = parity.run(op.call(device=foreign_device))
    assert got["output"].device.type == foreign_device
    want = parity.run(op.call())
    assert_close({name: x.cpu() for name, x in got.items()}, want, rtol=1e-5, atol=1e-5)


# ---- Shapes and numbers ----


@pytest.mark.parametrize("op", rows("batch_norm", "batch_norm_eval"))
def test_batch_norm_of_an_empty_vector(device, op):
    call = op.call(device=device).replace(input=torch.empty(0, device=device))
    statistics = {name: call[name].clone() for name in RUNNING}
    results = parity.run(call)
    assert results["output"].shape == results["grad_input"].shape == (0,)
    assert not results["grad_weight"].any()
    parity.assert_same_bits({name: call[name] for name in RUNNING}, statistics)
    assert warpnorm.batch_norm(call.input, None, None, training=True).shape == (0,)


@pytest.mark.parametrize("number", [np.int64, np.uint8, torch.tensor], ids=lambda f: f.__name__)
def test_an_integer_need_not_be_an_int(number):
    x = torch.randn(2, 8, 8)
    for function in (
        lambda n: warpnorm.layer_norm(x, (n(8),), eps=n(1)),
        lambda n: warpnorm.add_rms_norm(x, x, [n(8), n(8)], weight_offset=n(1)),
        lambda n: warpnorm.gated_rms_norm(x, x, [n(8)], groups=n(2)),
        lambda n: warpnorm.gated_activation(x, kind="silu", limit=n(1), up_offset=n(1)),
        lambda n: warpnorm.group_norm(x, n(2)),
        lambda n: warpnorm.weight_norm(x, x[0, 0], n(1)),
        lambda n: warpnorm.nn.LayerNorm(n(8))(x),
        lambda n: warpnorm.nn.RMSNorm([n(8), n(8)])(x),
        lambda n: warpnorm.nn.GroupNorm(n(2), n(8))(x),
        lambda n: warpnorm.nn.GatedRMSNorm(n(8), groups=n(2))(x, x),
        lambda n: warpnorm.nn.ChannelsFirstLayerNorm(n(8))(x),
        lambda n: warpnorm.nn.BatchNorm1d(n(8))(x),
        lambda n: warpnorm.nn.ResidualStack([], n(8))(x),
    ):
        assert_close(function(number), function(int), rtol=0, atol=0)


def test_a_module_built_from_numpy_s_integers_compiles():
    norm, x = warpnorm.nn.LayerNorm(np.int64(8)), torch.randn(2, 8)
    assert torch.equal(torch.compile(norm, backend="eager", fullgraph=True)(x), norm(x))
