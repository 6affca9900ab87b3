"""Without gradients, the backend lets an op write over an input that is dead, and over no other."""

import pytest
import torch
from model_support import KernelCount, assert_near, randomised
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import warpnorm
from op_table import channels_last
from probes import bytes_allocated

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ops = torch.ops.warpnorm
SHAPE = (2, 20, 27, 31)  # Large enough to be worth it, and with tails in both layouts.
MEAN, VARIANCE, SCALE = torch.linspace(-1, 1, 20), torch.linspace(1, 2, 20), torch.rand(20, 1, 1)


def compiled(function, **options):
    return torch.compile(function, backend="warpnorm", fullgraph=True, **options)


def norm(h):
    return F.batch_norm(h, MEAN, VARIANCE).relu()


# ---- The ops ----

CALLS = {
    "batch_norm": lambda x: {
        "running_mean": MEAN.to(x.dtype),
        "running_var": VARIANCE.to(x.dtype),
        "activation": "relu",
        "residual": torch.randn_like(x),
    },
    "group_norm": lambda x: {"num_groups": 4, "activation": "silu"},
    "activation": lambda x: {"kind": "gelu", "bias": torch.randn(x.size(-1), dtype=x.dtype)},
    "gated_activation": lambda x: {"up": torch.randn_like(x), "kind": "silu"},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", CALLS)
def test_an_op_gives_the_same_bits_over_its_input(cpu_backend, set_threads, name, dtype):
    set_threads(3)
    for shape in (SHAPE, (3, 20, 1, 3), (1, 20, 129, 128)):
        for arrange in (torch.Tensor.contiguous, channels_last):
            x = arrange(torch.randn(shape, dtype=dtype) + 5)
            arguments, version = CALLS[name](x), x._version
            expected = getattr(warpnorm, name)(x, **arguments)
            assert getattr(ops, f"_{name}_over")(x, **arguments)
            assert torch.equal(x, expected) and x.stride() == expected.stride()
            assert x._version > version


def refuses(gate, up):
    before = gate.detach().clone()
    return not ops._gated_activation_over(gate, up, "silu") and torch.equal(gate, before)


def test_an_op_changes_nothing_where_its_result_could_not_take_the_inputs_place():
    x, up = torch.randn(4, 6), torch.randn(4, 6)
    assert refuses(x.clone().requires_grad_(), up)
    assert refuses(x, up.clone().requires_grad_())
    assert refuses(x.bfloat16(), up)
    assert refuses(x[:1].expand(4, 6), up)
    assert refuses(torch.randn(4, 12)[:, ::2], up)
    assert refuses(torch._neg_view(x), up)
    assert refuses(x[1:], x[:-1])
    assert not ops._gated_activation_over(x.to("meta"), up.to("meta"), "silu")
    with forward_ad.dual_level():
        assert refuses(x, forward_ad.make_dual(up, up))
    with KernelCount():
        assert refuses(x, up)
    with torch.inference_mode():
        assert refuses(x, up)
        made_inside = x.clone()
    assert refuses(made_inside, up)


def test_a_lazy_clone_leaves_its_source_alone():
    source = torch.randn(4, 6)
    before = source.clone()
    assert ops._activation_over(torch._lazy_clone(source), "relu")
    assert torch.equal(source, before)


# ---- The backend ----


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(20, 20, 1), nn.GroupNorm(4, 20), nn.SiLU())
        self.second = nn.Sequential(nn.Conv2d(20, 20, 1), nn.BatchNorm2d(20))
        self.gate, self.up, self.down = (nn.Linear(31, 31) for _ in range(3))

    def forward(self, x):
        x = F.relu(self.second(self.first(x)) + x).contiguous()
        return F.gelu(self.down(F.silu(self.gate(x)) * self.up(x)))


@pytest.mark.parametrize(
    ("mode", "dynamic"), [(torch.no_grad, False), (torch.inference_mode, True)]
)
def test_norms_and_activations_allocate_no_result(monkeypatch, mode, dynamic):
    model = randomised(Block()).eval().to(memory_format=torch.channels_last)
    x, run = channels_last(torch.randn(SHAPE)), compiled(model, dynamic=dynamic)
    with mode():
        got, expected = run(x), model(x)
        assert_near(got, expected)
        assert got.stride() == expected.stride() and got._base is None
        with_overwriting = bytes_allocated(lambda: run(x))
        monkeypatch.setattr("warpnorm._fusing.overwriting.FEWEST_ELEMENTS", 2**40)
        assert bytes_allocated(lambda: run(x)) - with_overwriting == 4 * x.nbytes


def test_a_result_made_without_gradients_can_be_written_with_them():
    linear, shift = nn.Linear(31, 31), torch.ones((), requires_grad=True)
    with torch.no_grad():
        y = compiled(lambda x: F.gelu(linear(x)))(torch.randn(SHAPE))
    y.add_(shift).sum().backward()
    assert shift.grad == y.numel()


@torch.library.custom_op("overwriting_test::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x.sum()


keep.register_fake(lambda x: x.sum())
KEPT, CONSTANT = [], torch.randn(SHAPE)

ALIVE = {
    "an input": lambda x, w: [norm(x)],
    "a constant": lambda x, w: [norm(CONSTANT), CONSTANT],
    "an input by another name": lambda x, w: [norm(F.dropout(x.contiguous().float(), 0.5, False))],
    "an input written in place": lambda x, w: [norm(x.mul_(2))],
    "an input as out=": lambda x, w: [norm(torch.add(CONSTANT, 1, out=x))],
    "a result": lambda x, w: [norm(h := x * SCALE), h],
    "a later operand": lambda x, w: [norm(h := x * SCALE) * h],
    "its own residual": lambda x, w: [F.batch_norm(h := x * SCALE, MEAN, VARIANCE) + h],
    "the base of a view": lambda x, w: [(h := x * SCALE)[0], norm(h)],
    "a view": lambda x, w: [norm((h := x * SCALE).view_as(x)), h],
    "saved for another's gradient": lambda x, w: [(h := x * SCALE) * w, norm(h)],
    "kept by an unknown call": lambda x, w: [keep(h := x * SCALE), norm(h)],
    "in need of a gradient": lambda x, w: [norm(x * w)],
}


@pytest.mark.parametrize("function", ALIVE.values(), ids=ALIVE)
def test_a_tensor_that_is_alive_is_not_written(function):
    input, seen = torch.randn(SHAPE), []
    for run in (function, compiled(function)):
        x, w = input.clone(), torch.ones((), requires_grad=True)
        KEPT.clear()
        results = run(x, w)
        losses = [result.sum() for result in results if result.requires_grad]
        grads = torch.autograd.grad(losses, w) if losses else ()
        seen.append([each.clone() for each in (x, *results, *KEPT, *grads)])
    for expected, got in zip(*seen, strict=True):
        assert_near(got, expected, 1e-4)


def test_training_still_updates_its_statistics():
    x, means = torch.randn(SHAPE), torch.zeros(2, 20)

    def train(mean):
        return F.batch_norm(x + 1, mean, VARIANCE.clone(), training=True).relu()

    assert_near(compiled(train)(means[0]), train(means[1]))
    assert_near(means[0], means[1])
