"""torch.library.opcheck, torch.compile, torch.export and the older tracers."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import parity
import plain
import warpnorm
from op_table import FULL_SIZE, LOSSES, OP, OPS, RUNNING, SHAPES, Call, channels_last, rows


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def as_function(call):
    """`call` as a function of a dict of its tensors."""
    function = getattr(warpnorm, call.function)
    options = {name: x for name, x in call.arguments.items() if name not in call.tensors}
    return lambda tensors: function(**tensors, **options)


def step(function, call):
    """The outputs, gradients and running statistics after one forward and backward."""
    call = call.map(torch.clone).with_leaves()
    outputs = function(call.tensors)
    grads = torch.autograd.grad(outputs, [*call.differentiable.values()], parity.random_grads(call))
    return outputs, grads, [call[name] for name in RUNNING if name in call.tensors]


@pytest.mark.parametrize("op", OPS + LOSSES)
def test_opcheck(device, op):
    call = op.call(device=device).with_leaves()
    torch.library.opcheck(getattr(torch.ops.warpnorm, call.function).default, (), call.arguments)


@pytest.mark.parametrize("op", OPS)
def test_compile_with_static_shapes(device, op):
    call = op.call(None, torch.bfloat16, device, weight=torch.float32).map(channels_last, FULL_SIZE)
    compiled = torch.compile(as_function(call), backend="aot_eager", fullgraph=True, dynamic=False)
    assert_close(step(compiled, call), step(as_function(call), call), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_compile_once_for_dynamic_shapes(device, op):
    eager = as_function(op.call())
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)
    for growth in (0, 6, 8):
        shape = [size + growth for size in SHAPES[op.family]]
        if op.family == "row" or op.takes("cos"):
            shape[-1] -= growth
        call = op.call(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if growth else "default"):
            assert_close(step(compiled, call), step(eager, call), rtol=0, atol=0)


@pytest.mark.parametrize("op", LOSSES)
def test_a_loss_compiles_once_for_any_number_of_rows_and_classes(device, op):
    eager = as_function(op.call())
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((7, 37), (2, 50), (700, 3)):
        call = op.call(shape, torch.bfloat16, device)
        with torch.compiler.set_stance("default" if shape == (7, 37) else "fail_on_recompile"):
            assert_close(step(compiled, call), step(eager, call), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: warpnorm.swiglu(x, x) * w,
        lambda x, w: sum(warpnorm.add_rms_norm(x, x, w.shape, w)),
        lambda x, w: sum(warpnorm.add_layer_norm(x, x, w.shape, w, w)),
        lambda x, w: warpnorm.group_norm(x, 2, w, w, activation="silu"),
        lambda x, w: warpnorm.geglu(*(x * w).chunk(2, -1)),
        lambda x, w: warpnorm.gated_rms_norm(x, x, w.shape, w, gate_first=True),
        lambda x, w: warpnorm.modulated_layer_norm(x, x, x, w, w),
        lambda x, w: warpnorm.batch_norm(x, None, None, w, w, True, residual=x),
    ],
    ids=[
        "swiglu",
        "add_rms_norm",
        "add_layer_norm",
        "group_norm",
        "halves",
        "gated_rms_norm",
        "modulated_layer_norm",
        "batch_norm",
    ],
)
def test_compile_with_one_tensor_passed_twice(device, function):
    tensors = [torch.randn(shape, device=device).double().requires_grad_() for shape in [(3, 8), 8]]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    got, want = (
        torch.autograd.grad(f(*tensors).sin().sum(), tensors) for f in (compiled, function)
    )
    assert_close(got, want)


class Network(torch.nn.Module):
    """Each family of kernels, between ops that a compiler will want to lay out its own way."""

    def __init__(self):
        super().__init__()
        nn = warpnorm.nn
        self.image = torch.nn.Sequential(
            nn.weight_norm(torch.nn.Conv2d(4, 8, 3, padding=1)),
            nn.BatchNorm2d(8, activation="gelu"),
            nn.GroupNorm(2, 8, activation="silu"),
            nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
            nn.ChannelsFirstLayerNorm(8),
        )
        self.first, self.mlp, self.last = nn.LayerNorm(8), nn.SwiGLU(8), nn.RMSNorm(8)
        self.gated = nn.GatedRMSNorm(8, groups=2)

    def forward(self, x):
        tokens = self.image(x).flatten(2).transpose(1, 2)
        normed, summed = self.last(self.mlp(self.first(tokens)), tokens)
        normed = warpnorm.modulated_layer_norm(
            self.gated(normed, tokens), *summed[:, :2].chunk(2, 1)
        )
        return warpnorm.geglu(normed) + warpnorm.gelu(summed[..., :4])


def train(model, images):
    output = model(images)
    output.sin().mean().backward()
    return output, [p.grad for p in model.parameters()], list(model.buffers())


def test_inductor_trains_a_network_as_eager_does(device):
    eager = Network().to(device).double()
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, dynamic=True)
    for batch in (2, 3):
        images = channels_last(torch.randn(batch, 4, 5, 7, device=device).double())
        assert_close(train(compiled, images), train(eager, images))


def test_inductor_updates_statistics_even_if_the_output_is_unused(device):
    call = OP["batch_norm"].call(device=device)
    want = parity.run(call.map(torch.clone), wrt=[])
    function = as_function(call)
    torch.compile(lambda tensors: (function(tensors), None)[1], fullgraph=True)(call.tensors)
    assert_close({name: call[name] for name in RUNNING}, {name: want[name] for name in RUNNING})


@pytest.mark.parametrize("op", rows("layer_norm", "group_norm_silu", "swiglu"))
def test_compile_a_func_transform(op):
    _, theirs, tensors = plain.as_functions(op.call())
    function, names = as_function(op.call()), op.tensors.split()

    def loss(*tensors):
        return function(dict(zip(names, tensors, strict=True))).sin().sum()

    got = torch.compile(torch.func.grad(loss), backend="aot_eager", fullgraph=True)(*tensors)
    assert_close(got, torch.func.grad(lambda *xs: theirs(*xs)[0].sin().sum())(*tensors))


class Wrapped(torch.nn.Module):
    def __init__(self, call: Call):
        super().__init__()
        self.function = as_function(call)

    def forward(self, tensors):
        return self.function(tensors)


def round_trip(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("op", OPS)
def test_export_round_trips(op):
    call = op.call()
    program = torch.export.export(Wrapped(call), (call.map(torch.clone).tensors,))
    assert f"warpnorm.{op.function}" in str(program.graph)
    assert_close(step(round_trip(program), call), step(as_function(call), call), rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_a_network_with_a_dynamic_batch(strict, training):
    eager = Network().train(training)
    shapes = [{0: torch.export.Dim("batch", min=2, max=999)}]
    example = (torch.randn(2, 4, 5, 7),)
    program = torch.export.export(
        copy.deepcopy(eager), example, dynamic_shapes=shapes, strict=strict
    )
    loaded = round_trip(program.run_decompositions({}))
    images = torch.randn(6, 4, 5, 7)
    assert_close(loaded(images), eager(images))
    for name in (f"image.{layer}.{statistic}" for layer in (1, 3) for statistic in RUNNING):
        assert_close(loaded.get_buffer(name), eager.get_buffer(name))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace():
    model = Network().eval()
    traced = torch.jit.trace(model, torch.randn(2, 4, 5, 7))
    images = torch.randn(3, 4, 5, 7)
    assert_close(traced(images), model(images))
    traced = torch.jit.trace(lambda x: warpnorm.layer_norm(x, x.shape[-1:]), images[0])
    assert_close(traced(images), warpnorm.layer_norm(images, (7,)))
