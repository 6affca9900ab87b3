"""A formula that is nearly a known one is either left alone or computed rightly."""

import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from spellings import ACTIVATIONS, COMPOSITES, REPLACEMENTS, WIDTH, norm, norm_then_rotary, rotary
from torch import nn
from torch.nn import functional as F

import warpnorm
from probes import ops_run

SHAPE = (WIDTH, WIDTH, WIDTH, WIDTH)  # So that any axis broadcasts against any other.


@st.composite
def spelt(draw, write):
    return write(lambda options: draw(st.sampled_from(options)))


FORMULAS = st.one_of(
    spelt(norm),
    spelt(norm).map(lambda lines: ["x = x + other", *lines]),
    st.sampled_from(ACTIVATIONS).map(lambda lines: [*lines, "y = h * other"]),
    st.just(["a, b = x.chunk(2, -1)", "h = F.silu(a)", "y = h * b"]),
    st.just(["h = F.group_norm(x, 2, m.weight, m.bias)", "y = F.relu(h)"]),
)
# Inserted after the line that makes `{0}`.
INSERTIONS = [
    "{0} = {0} + 1e-7",
    "{0} = {0} * 1.000001",
    "{0} = {0}.detach()",
    "{0} = {0}.half().double()",
    "{0} = {0}.transpose(0, 1)",
    "seen = {0} + 0",
    "seen = {0}[0]",
    "{0} = {0} + 0; {0} *= 2",
    "{0} = {0} + 0; seen = {0}[0]; {0}.add_(1)",
    "x[0] = 1",
    "other.mul_(2)",
    "seen = x; x = x.add_(other)",
    "seen = {0}; {0} = F.relu({0}, True) + 0",
]


@st.composite
def mutants(draw, formulas):
    lines = list(draw(formulas))
    index = draw(st.integers(0, len(lines) - 1))
    fitting = [pair for pair in REPLACEMENTS if pair[0] in lines[index]]
    if fitting and draw(st.booleans()):
        lines[index] = lines[index].replace(*draw(st.sampled_from(fitting)), 1)
    else:
        made = lines[index].split()[0].rstrip(",").partition("[")[0]
        lines.insert(index + 1, draw(st.sampled_from(INSERTIONS)).format(made))
    return lines


def build(lines):
    body = ["x, other = x * 2, other * 2", "seen = other", *lines, "return y, seen"]
    names = {"torch": torch, "F": F}
    exec("def forward(m, x, other):\n    " + "\n    ".join(body), names)
    module = type("Formula", (nn.Module,), {"forward": names["forward"]})()
    module.weight, module.bias = (nn.Parameter(torch.randn(WIDTH).double()) for _ in range(2))
    module.width = WIDTH
    return module


def fused(module, how):
    twin = copy.deepcopy(module)
    if how == "patch":
        warpnorm.patch(twin)
        return twin
    torch.compiler.reset()
    return torch.compile(twin, backend="warpnorm", fullgraph=True)


def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, *SHAPE, dtype=torch.float64, generator=generator).requires_grad_()


def assert_same(module, twin):
    both = inputs()
    expected, got = (each(*both) for each in (module, twin))
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)
    assert got[0].stride() == expected[0].stride()

    def gradients(outputs, each):
        loss = both.sum() + sum(output.sin().sum() for output in outputs)
        return torch.autograd.grad(loss, [both, *each.parameters()], materialize_grads=True)

    try:
        want = gradients(expected, module)
    except RuntimeError as error:
        # The mutant itself has no gradient. torch's BatchNorm takes a 2-D weight in forward only.
        assert re.search("inplace operation|expected 1 dims", str(error))
        return
    torch.testing.assert_close(gradients(got, twin), want, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("how", ["patch", "backend"])
@settings(max_examples=25)
@given(lines=FORMULAS)
def test_every_spelling_is_fused(how, lines):
    twin = fused(module := build(lines), how)
    assert_same(module, twin)
    ops = ops_run(lambda: twin(*inputs()))
    assert any(name.startswith("warpnorm::") for name in ops)
    assert not ops & {"aten::mean", "aten::sum", "aten::sigmoid", "aten::tanh", "aten::div"}


@pytest.mark.parametrize("how", ["patch", "backend"])
@pytest.mark.parametrize(("op", "lines"), COMPOSITES)
def test_every_composite_is_one_op(how, op, lines):
    twin = fused(module := build(lines), how)
    assert_same(module, twin)
    ops = ops_run(lambda: twin(*inputs()))
    assert {name for name in ops if re.match("warpnorm::[a-z]", name)} == {f"warpnorm::{op}"}
    assert not ops & {"aten::mean", "aten::sigmoid", "aten::clamp", "aten::relu_", "aten::add_"}


@pytest.mark.parametrize(
    ("op", "write"), [("rotary", rotary), ("rotary_rms_norm", norm_then_rotary)]
)
@settings(max_examples=20)
@given(data=st.data())
def test_every_rotary_embedding_is_one_op(op, write, data):
    twin = fused(module := build(data.draw(spelt(write))), "backend")
    assert_same(module, twin)
    ops = ops_run(lambda: twin(*inputs()))
    assert {name for name in ops if re.match("warpnorm::[a-z]", name)} == {f"warpnorm::{op}"}
    assert not ops & {"aten::sub", "aten::addcmul", "aten::add_", "aten::roll", "aten::flip"}


@settings(max_examples=60)
@given(lines=mutants(spelt(rotary) | spelt(norm_then_rotary)))
def test_a_mutant_of_a_rotary_embedding_is_left_alone_or_computed_rightly(lines):
    assert_same_if_it_runs(lines, "backend")


@pytest.mark.parametrize("how", ["patch", "backend"])
@settings(max_examples=140)
@given(lines=mutants(FORMULAS) | mutants(st.sampled_from([lines for _, lines in COMPOSITES])))
def test_a_mutant_is_left_alone_or_computed_rightly(how, lines):
    assert_same_if_it_runs(lines, how)


def assert_same_if_it_runs(lines, how):
    module = build(lines)
    try:
        outputs = module(*inputs())
    except (RuntimeError, TypeError):  # Such as a write to one of chunk's views.
        return
    if outputs[0].isfinite().all():
        assert_same(module, fused(module, how))
