"""Fusing changes rounding and nothing else: one case for each way in which it could."""

import copy
import sys
from itertools import count

import pytest
import torch
from model_support import assert_all_near, cuda_autocast, fused_calls, randomised
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx import symbolic_trace
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import warpnorm
from warpnorm._fusing import fuse

pytestmark = pytest.mark.usefixtures("fresh_compiler")
routes = pytest.mark.parametrize("route", ["patch", "backend"])
WIDTH = 8


def module_of(forward):
    module = type("Case", (nn.Module,), {"forward": forward})()
    module.weight, module.bias = (nn.Parameter(torch.zeros(WIDTH)) for _ in range(2))
    module.register_buffer("mean", torch.randn(WIDTH))
    module.register_buffer("var", torch.ones(WIDTH))
    return randomised(module)


def fused(module, route, **settings):
    if route != "backend":
        warpnorm.patch(module)
    if route != "patch":
        module.compile(backend="warpnorm", fullgraph=True, **settings)
    return module


def observe(run, module, inputs, afterwards):
    """Results, buffers, and the gradient at each result, input and parameter."""
    inputs = [x if x.is_inference() else x.clone().requires_grad_().clone() for x in inputs]
    torch.manual_seed(1)
    results = tree_leaves(run(*inputs))
    reached = [x for x in (*results, *inputs, *module.parameters()) if x.requires_grad]
    loss = sum((x * torch.randn(x.shape).to(x)).sum() for x in results)
    afterwards(*inputs)
    gradients = torch.autograd.grad(loss, reached, materialize_grads=True)
    return [*results, *module.buffers()], gradients


def assert_same(forward, route, *inputs, afterwards=lambda *inputs: None, **settings):
    module = module_of(forward).to(inputs[0].dtype)
    twin = copy.deepcopy(module)
    expected = observe(module, module, inputs, afterwards)
    got = observe(fused(twin, route, **settings), twin, inputs, afterwards)
    assert [x.squeeze().stride() for x in got[0]] == [x.squeeze().stride() for x in expected[0]]
    for have, want in zip(got, expected, strict=True):
        assert_all_near(have, want, 2e-5 if inputs[0].dtype == torch.float32 else 2**-5)
    return twin


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def batch_norm(m, x, momentum=0.1):
    return F.batch_norm(x, m.mean, m.var, m.weight, m.bias, True, momentum)


def reads_the_new_mean(m, x, r):
    return batch_norm(m, x) + (x - m.mean[:, None, None])


def shares_statistics(m, x, r):
    first, second = batch_norm(m, x, 0.5), batch_norm(m, 3 * r + 1, 0.25)
    return first + second.sin()


def writes_through_a_list(m, x, r):
    h = x * 2
    y = (d := h - h.mean(-1, keepdim=True)) * (d.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    torch._foreach_add_([h], 1)
    return y, h


def writes_to_the_factor(m, x, r):
    factor = 1 + r
    factor.mul_(2)
    return F.layer_norm(x, [WIDTH]) * factor + r


def writes_through_an_idle_dropout(m, x, r):
    h = x.detach() * 1
    y = F.gelu(F.dropout(h, training=False))
    return y * h.mul_(2) + r


def returns_an_alias_of_the_sum(m, x, r):
    s = x + r
    return F.layer_norm(s, [WIDTH]), s.contiguous()


def returns_the_factor(m, x, r):
    factor = 1 + r
    return F.layer_norm(x, [WIDTH]) * factor, factor


def returns_the_offset_weight(m, x, r):
    weight = 1 + m.weight
    return rms(x) * weight, weight


def squeezes_later(m, x, r):
    h = x[:1, 0] * 2
    y = h / h.norm(dim=1, keepdim=True) * WIDTH**0.5
    h.squeeze_(0)
    return y.detach(), h


def masks_a_transposed_norm(m, x, r):
    y = batch_norm(m, x[0].transpose(1, 2))
    return F.dropout(F.silu(y), 0.5), y


def normalises_an_expanded_input(m, x, r):
    return F.gelu(batch_norm(m, x.contiguous(memory_format=torch.channels_last)[:1].expand_as(x)))


def writes_through_a_view_of_the_result(m, x, r):
    y = rms(x.transpose(1, 2)) * m.weight
    return y, y[:].mul_(2)


def writes_to_a_result_made_without_gradients(m, x, r):
    with torch.no_grad():
        y = rms(x.contiguous(memory_format=torch.channels_last), 1)
    return y.add_(r)


def reads_a_result_first_without_gradients(m, x, r):
    y = rms(x.transpose(1, 2))
    with torch.no_grad():
        doubled = 2 * y
    return y, doubled


def writes_to_a_result_that_is_a_view(m, x, r):
    y = F.instance_norm(x)
    return y[:], y.mul_(2)


def writes_to_a_view_of_its_own_making(m, x, r):
    y = F.layer_norm(x, [WIDTH]).permute(1, 0, 2, 3)
    return y[:], y.mul_(2)


def has_one_sample_with_channels_last(m, x, r):
    return rms(x[:1].contiguous(memory_format=torch.channels_last).unflatten(3, (4, 2)))


def adds_by_an_old_signature(m, x, r):
    return F.silu(x) * r.add(2, x)


def meets_the_limit(m, x, r):
    gate, up = (4 * x).round() + (x - x.detach()), (4 * r).round() + (r - r.detach())
    return F.silu(gate.clamp(max=3.0)) * (up.clamp(-3.0, 3.0) + 1)


def normalises_one_value(m, x, r):
    return torch.group_norm(x[:1, :1, 0, 0], 1) + r


def broadcasts_its_halves(m, x, r):
    up, gate = x[..., :3].chunk(2, -1)
    return F.silu(gate) * up, F.silu(up) * gate


@routes
@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize(
    "forward",
    [
        reads_the_new_mean,
        shares_statistics,
        writes_through_a_list,
        writes_to_the_factor,
        writes_through_an_idle_dropout,
        returns_an_alias_of_the_sum,
        returns_the_factor,
        returns_the_offset_weight,
        squeezes_later,
        masks_a_transposed_norm,
        normalises_an_expanded_input,
        writes_through_a_view_of_the_result,
        writes_to_a_result_made_without_gradients,
        reads_a_result_first_without_gradients,
        writes_to_a_result_that_is_a_view,
        writes_to_a_view_of_its_own_making,
        has_one_sample_with_channels_last,
        adds_by_an_old_signature,
        meets_the_limit,
        normalises_one_value,
        broadcasts_its_halves,
    ],
)
def test_values_strides_statistics_and_gradients_are_eagers(forward, route):
    assert_same(forward, route, *torch.randn(2, 4, WIDTH, WIDTH, WIDTH))


def llama_norm(m, x):
    return m.weight * rms(x.float()).to(x.dtype)


@routes
def test_features_made_under_inference_mode_train_a_norm(route, log):
    with torch.inference_mode():
        features = torch.randn(64, WIDTH)
    twin = assert_same(llama_norm, route, features)
    assert "rms_norm" in log() if route == "backend" else fused_calls(twin, features) == 1


@routes
def test_features_made_under_inference_mode_train_a_modulation(route):
    with torch.inference_mode():
        features = torch.randn(64, WIDTH)
    scale = torch.randn(64, WIDTH)
    assert_same(lambda m, x, scale: F.layer_norm(x, [WIDTH]) * (1 + scale), route, features, scale)


@routes
def test_the_caller_may_overwrite_an_input_that_the_original_did_not_save(route, log):
    x = torch.randn(64, WIDTH).bfloat16()
    twin = assert_same(llama_norm, route, x, afterwards=lambda x: x.detach().add_(1))
    assert "rms_norm" in log() if route == "backend" else fused_calls(twin, x) == 1


def test_the_same_holds_for_a_patched_module_under_the_backend():
    x = torch.randn(64, WIDTH).bfloat16()
    assert_same(llama_norm, "both", x, afterwards=lambda x: x.detach().add_(1))


def test_the_copy_of_an_expanded_input_changes_no_stride():
    def forward(m, x):
        return F.silu(F.instance_norm(x[:1].expand_as(x), weight=m.weight))

    x = torch.randn(2, WIDTH, 3, 5).contiguous(memory_format=torch.channels_last)
    assert_same(forward, "backend", x)


def test_a_result_that_is_turned_back_is_still_made_again():
    norm, linear = module_of(lambda m, x: rms(x, 1) * m.weight[:, None]), nn.Linear(WIDTH, 4)
    x = torch.randn(64, WIDTH, 32, requires_grad=True).mT.contiguous().mT
    model = nn.Sequential(norm, module_of(lambda m, x: x.mT), linear)
    warpnorm.patch(model, recompute=True)
    assert fused_calls(lambda: torch.autograd.grad(model(x).sum(), linear.weight)) == 2


def test_an_own_norm_after_a_sum_is_fused_with_symbolic_options(log):
    norm = warpnorm.nn.LayerNorm(WIDTH, weight_offset=1.0)
    assert_same(lambda m, x, r: norm(x + r), "backend", *torch.randn(2, 5, WIDTH), dynamic=True)
    assert log() == "fused 1 x (add_layer_norm, 1 + weight)"


def test_a_row_count_that_depends_on_the_data_raises_no_error():
    def forward(m, x, scale):
        rows = x[:, 0] > 0
        return F.layer_norm(x[rows], [WIDTH]) * (1 + scale[rows])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(forward, "backend", *torch.randn(2, 9, WIDTH))


@pytest.mark.parametrize(
    ("count", "fusion"), [(lambda x: x.size(-1), "1 x (rms_norm)"), (lambda x: WIDTH, "nothing")]
)
def test_a_size_that_is_marked_as_dynamic_stays_so(count, fusion, log):
    def function(x):
        return x * (x.square().sum(-1, keepdim=True) / count(x) + 1e-6).rsqrt()

    run = torch.compile(function, backend="warpnorm")
    for width in (WIDTH, 11):
        torch._dynamo.mark_dynamic(x := torch.randn(3, width), 1)
        torch.testing.assert_close(run(x), function(x))
    assert [line for line in log().splitlines() if "fused" in line[:5]] == [f"fused {fusion}"]


def with_fakes(function, *inputs):
    """A graph like Dynamo's, which cannot be had for a device that is not there."""
    interpreter = torch.fx.Interpreter(symbolic_trace(function), garbage_collect_values=False)
    interpreter.run(*inputs)
    for node, value in interpreter.env.items():
        node.meta["example_value"] = value
    return interpreter.graph


def test_t5s_gate_is_fused_under_cuda_autocast():
    def gate(x, up):
        return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3)))) * up

    with FakeTensorMode(), cuda_autocast():
        x, up = (torch.empty(3, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        graph = with_fakes(gate, x, up)
    (node,) = fuse(graph, without=()).fused
    assert (node.target, node.kwargs["kind"]) == (warpnorm.gated_activation, "gelu_tanh")
    assert node.meta["example_value"].dtype == torch.float32


def python_calls(function, *args, **kwargs):
    calls = count()
    sys.setprofile(lambda frame, event, _: event == "call" and next(calls))
    try:
        return function(*args, **kwargs), next(calls)
    finally:
        sys.setprofile(None)


def test_rewriting_takes_work_in_proportion_to_the_graph():
    def work(blocks):
        def resnet(x, mean, var, steps):
            for _ in range(blocks):
                steps.add_(1)
                x = F.batch_norm(x.sin(), mean, var, training=True).add_(x).relu_()
                x = x.view(x.size())
            return x

        with FakeTensorMode():
            graph = with_fakes(resnet, torch.empty(2, 4, 3, 3), *map(torch.empty, (4, 4, 1)))
        outcome, calls = python_calls(fuse, graph, without=())
        assert [node.kwargs["activation"] for node in outcome.fused] == ["relu"] * blocks
        return calls

    work(1)  # Fills the caches.
    assert work(60) < 11 * work(6)


def test_recompute_takes_a_write_to_a_view_that_was_made_without_gradients():
    def function(x):
        return F.silu(x[0].mul_(2))

    x = torch.ones(2, 3, requires_grad=True) * 1
    with torch.no_grad():
        got = torch.compile(function, backend="warpnorm", options={"recompute": True})(x)
    torch.testing.assert_close(got, F.silu(torch.full((3,), 2.0)))


def test_a_rolled_tensor_keeps_the_format_that_its_fake_lacks():
    def turned(x):
        return x.roll(2, -1) * x[0, 0].sin() + x * x[0, 0].cos()

    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert torch.compile(turned, backend="warpnorm")(x).stride() == turned(x).stride()
