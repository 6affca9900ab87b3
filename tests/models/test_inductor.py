"""The backend with Inductor after it. Most tests stop at the graph that Inductor would get."""

import copy

import pytest
import torch
from model_support import assert_all_near, assert_near, memory_of, randomised
from torch import fx, nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import warpnorm
from op_table import FULL_SIZE, OPS, RUNNING, channels_last
from warpnorm._fusing.inductor import hand_over
from warpnorm._fusing.notes import Notes

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("fresh_compiler"),
]

LARGE, SMALL = (4, 16, 32, 32), (2, 16, 4, 4)
WITH_INDUCTOR = {"backend": "warpnorm", "options": {"inductor": True}}


@pytest.fixture
def handed(monkeypatch):
    """The graphs that reach Inductor, with its settings. They run as they are."""
    calls = []

    def compile_fx(module, inputs, config_patches, **rest):
        calls.append((module, config_patches))
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return calls


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        ({"mode": "max-autotune-no-cudagraphs"}, {"max_autotune": True}),
        ({"options": {"epilogue-fusion": False, "recompute": True}}, {"epilogue_fusion": False}),
        ({"options": {"inductor": True}}, {}),
    ],
)
def test_a_mode_or_an_option_of_inductor_s_reaches_it(handed, asked, expected):
    torch.compile(nn.LayerNorm(8), backend="warpnorm", **asked)(torch.randn(2, 8))
    ((_, settings),) = handed
    assert settings.items() >= expected.items()
    assert "recompute" not in settings


@pytest.mark.parametrize("asked", [{}, {"mode": "default"}, {"options": {"recompute": True}}])
def test_inductor_is_not_used_unasked(handed, asked):
    torch.compile(nn.LayerNorm(8), backend="warpnorm", **asked)(torch.randn(2, 8))
    assert not handed


# ---- Who computes what ----


def after_conv(*layers):
    model = randomised(nn.Sequential(nn.Conv2d(16, 16, 1), *layers))
    model(torch.randn(LARGE))  # It moves the running statistics.
    return model.eval()


@pytest.fixture(params=["backend", "patch, then the backend", "patch, then Inductor itself"])
def count_ours(request, handed):
    """How many of our kernels a compiled call runs, once its result is seen to be stock's."""

    def count(model, shape, **options):
        x, twin = torch.randn(shape), copy.deepcopy(model)
        if "patch" in request.param:
            warpnorm.patch(twin, recompute=True)
        if "backend" in request.param:
            twin = torch.compile(twin, backend="warpnorm", options=options | {"inductor": True})
        else:
            twin = torch.compile(twin, options=options)
        with torch.no_grad():
            got, expected = twin(x), model(x)
        assert_near(got, expected)
        assert got.stride() == expected.stride()
        ((graph, _),) = handed
        return sum(str(node.target).startswith("warpnorm.") for node in graph.graph.nodes)

    return count


@pytest.mark.parametrize(
    ("layers", "shape", "is_ours"),
    [
        ([nn.GroupNorm(4, 16)], LARGE, True),
        ([nn.GroupNorm(4, 16)], SMALL, False),
        ([nn.LayerNorm(32)], LARGE, True),
        ([nn.GELU()], LARGE, True),
        ([nn.Hardswish()], LARGE, False),
        ([nn.BatchNorm2d(16), nn.ReLU()], LARGE, False),
        ([nn.BatchNorm2d(16), nn.SiLU()], LARGE, True),
    ],
    ids=str,
)
def test_an_op_is_ours_only_where_its_kernel_pays(count_ours, layers, shape, is_ours):
    assert count_ours(after_conv(*layers), shape) == is_ours


@pytest.mark.parametrize("layers", [[nn.BatchNorm2d(16), nn.SiLU()], [nn.GELU()]], ids=str)
@pytest.mark.parametrize("by_option", [False, True])
def test_freezing_gets_what_it_can_put_into_a_convolution(count_ours, layers, by_option):
    with config.patch(freezing=not by_option):
        assert (
            count_ours(after_conv(*layers), LARGE, **{"freezing": True} if by_option else {}) == 0
        )


def test_an_op_that_the_user_calls_by_name_keeps_its_kernel(count_ours):
    assert count_ours(after_conv(warpnorm.nn.GroupNorm(4, 16), nn.ReLU()), SMALL) == 1


def test_the_log_says_what_went_to_inductor_and_why(handed, log):
    torch.compile(nn.LayerNorm(8), **WITH_INDUCTOR)(torch.randn(2, 8))
    assert "handed 1 x (layer_norm) to Inductor: it is too small to pay for a call" in log()


def test_the_choice_adds_no_guard_on_a_size(handed):
    compiled = torch.compile(nn.LayerNorm(256), **WITH_INDUCTOR, dynamic=True)
    for rows in (2, 4096):
        compiled(torch.randn(rows, 256))
    assert len(handed) == 1


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_is_handed_over_computes_the_same(op):
    """With its types, strides, gradients and running statistics. Each is small enough to go."""

    def outcome(function):
        own = call.map(torch.clone).with_leaves()
        results = function(**own.tensors)
        results = results if isinstance(results, tuple) else (results,)
        total = sum((x * x.detach().cos()).sum() for x in results)
        grads = torch.autograd.grad(total, list(own.differentiable.values()))
        return results, [*grads, *(own[name] for name in RUNNING if name in own.tensors)]

    call, graph = op.call().map(channels_last, FULL_SIZE), fx.Graph()
    operands = {name: graph.placeholder(name) for name in call.tensors}
    node = graph.call_function(getattr(warpnorm, call.function), (), call.arguments | operands)
    graph.output(node)
    expected = outcome(fx.GraphModule({}, graph))
    for name, operand in operands.items():
        operand.meta["example_value"] = call[name]
    node.meta.update(example_value=expected[0], warpnorm=Notes(is_fused=True, is_from_pattern=True))
    hand_over(node, {})
    got = outcome(fx.GraphModule({}, graph))
    assert [x.stride() for x in got[0]] == [x.stride() for x in expected[0]]
    assert_all_near(got[0], expected[0], 1e-4)
    assert_all_near(got[1], expected[1], 1e-4)


def test_recompute_repeats_no_loss_and_no_sum(handed):
    def function(x, weight, target):
        normed, summed = warpnorm.add_rms_norm(x, x.sin(), [8])
        return warpnorm.linear_cross_entropy(warpnorm.gelu(normed) + summed, weight, target)

    compiled = torch.compile(
        function, backend="warpnorm", options={"inductor": True, "recompute": True}
    )
    compiled(torch.randn(4, 8, requires_grad=True), torch.randn(5, 8), torch.arange(4))
    ((graph, _),) = handed
    assert [str(x.target) for x in graph.graph.nodes if "recompute" in x.meta] == [
        "warpnorm.activation"
    ]


# ---- Through Inductor itself ----


def test_no_copy_surrounds_an_op_whose_layout_inductor_changes():
    """It runs the convolutions channels-last, so only the two ends of the graph need a kernel."""
    blocks = [each for _ in range(3) for each in (nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 1))]
    model, x = after_conv(*blocks), torch.randn(LARGE)
    with torch.no_grad():
        got, (code,) = run_and_get_code(torch.compile(model, **WITH_INDUCTOR), x)
        assert_near(got, model(x))
    call = code[code.index("def call(") :]
    first, last = (find("= torch.ops.warpnorm._fused") for find in (call.index, call.rindex))
    assert first < last
    assert "cpp_fused" not in call[first:last]


def test_with_recompute_the_peak_is_below_inductor_s():
    blocks = [(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(3)]
    model, x = nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(1024, 64)
    warpnorm.patch(twin := copy.deepcopy(model), recompute=True)
    twin, model = torch.compile(twin, **WITH_INDUCTOR), torch.compile(model)

    def peak(each):
        each(x).sum().backward()
        return memory_of(lambda: each(x).sum().backward())[1]

    assert peak(twin) < 0.85 * peak(model)
    assert_all_near(*([x.grad for x in each.parameters()] for each in (twin, model)), 1e-4)
