"""A formula that is nearly a known one is either left alone or computed rightly."""

import copy
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import warpnorm
from probes import ops_run

WIDTH = 6
SHAPE = (WIDTH, WIDTH, WIDTH, WIDTH)  # So that any axis broadcasts against any other.

# Each is lines of code, whose last gives `y`.
SQUARES = ["{0}.pow(2)", "{0}.square()", "({0} * {0})", "({0} ** 2)"]
MEANS = ["{0}.mean(-1, keepdim=True)", "torch.mean({0}, 3, True)", "({0}.sum(-1, True) / m.width)"]
SCALINGS = [
    "{0} * torch.rsqrt({1})",
    "{0} / {1}.sqrt()",
    "{1} ** -0.5 * {0}",
    "{0} * (1 / {1} ** 0.5)",
]
ACTIVATIONS = [
    ["s = torch.sigmoid(x)", "h = x * s"],
    ["s = 1 + torch.exp(-x)", "h = x / s"],
    ["s = torch.sigmoid(1.702 * x)", "h = s * x"],
    ["s = torch.erf(x * 0.7071067811865476)", "h = 0.5 * x * (1 + s)"],
    [
        "s = x * (1 + 0.044715 * x * x)",
        "t = torch.tanh(0.7978845608028654 * s)",
        "h = x * (t + 1) / 2",
    ],
    ["s = F.relu(x)", "h = s * s"],
    ["h = F.gelu(x, approximate='tanh')"],
]


@st.composite
def norms(draw):
    square, mean, scale = (
        draw(st.sampled_from(each)).format for each in (SQUARES, MEANS, SCALINGS)
    )
    centered = draw(st.booleans())
    lines = [f"mu = {mean('x')}", "d = x - mu"] if centered else []
    d = "d" if centered else "x"
    variances = [mean(square(d))]
    if centered:
        variances += ["x.var(-1, False, True)", f"{mean(square('x'))} - {square('mu')}"]
    else:
        variances += ["x.norm(dim=-1, keepdim=True) ** 2 / m.width"]
    lines += [f"v = {draw(st.sampled_from(variances))}", "r = v + 0.01", f"h = {scale(d, 'r')}"]
    affines = ["h * m.weight", "(1 + m.weight) * h", "h * m.weight + m.bias"]
    return [*lines, f"y = {draw(st.sampled_from(affines[: 2 + centered]))}"]


NORMED = "F.layer_norm(x, [6], m.weight, m.bias)"
RMS = "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + 0.01)".format
GROUPS = ["p = x.unflatten(3, (3, 2))", f"n = {RMS('p')}", "h = n.flatten(-2)"]
SCALES = ["a = other[:, :1]", "b = other[:, 1:2]"]
CLAMPS = ["g = a.clamp(max=2.5)", "u = b.clamp(-2.5, 2.5)", "o = u + 1", "y = F.silu(g) * o"]
BATCH_NORM = "F.batch_norm(x, None, None, m.weight, m.bias, training=True)"
# What each is fused into, and the lines.
COMPOSITES = [
    ("gated_rms_norm", ["x = x * F.silu(other)", f"h = {RMS('x')}", "y = h * m.weight"]),
    ("gated_rms_norm", [f"h = {RMS('x')} * (1 + m.weight)", "s = other.sigmoid()", "y = s * h"]),
    ("gated_rms_norm", ["x = F.silu(other) * x", *GROUPS, "y = m.weight * h"]),
    (
        "gated_rms_norm",
        [
            *GROUPS[:2],
            "w = n * m.weight.view(3, 2)",
            "h = w.reshape(x.shape)",
            "y = h * F.silu(other)",
        ],
    ),
    ("modulated_layer_norm", [*SCALES, f"h = {NORMED}", "f = 1 + a", "y = h * f + b"]),
    ("modulated_layer_norm", [f"h = {NORMED}", "f = 1 + other[:, 0]", "y = f[:, None] * h"]),
    ("modulated_rms_norm", [*SCALES, f"h = {RMS('x')}", "y = torch.addcmul(h + b, h, a)"]),
    (
        "channels_first_rms_norm",
        [
            "v = x.square().mean(1, keepdim=True)",
            "h = x / (v + 0.01).sqrt()",
            "y = h * m.weight.view(6, 1, 1)",
        ],
    ),
    (
        "channels_first_layer_norm",
        ["x = x.permute(0, 2, 3, 1)", f"h = {NORMED}", "y = h.permute(0, 3, 1, 2)"],
    ),
    ("gated_activation", ["a, b = x[..., ::2], x[..., 1::2]", *CLAMPS]),
    ("gated_activation", ["a, b = x.chunk(2, -1)", *CLAMPS]),
    ("batch_norm", [f"h = {BATCH_NORM}", "h += other", "y = F.relu(h, True)"]),
]
FORMULAS = st.one_of(
    norms(),
    norms().map(lambda lines: ["x = x + other", *lines]),
    st.sampled_from(ACTIVATIONS).map(lambda lines: [*lines, "y = h * other"]),
    st.just(["a, b = x.chunk(2, -1)", "h = F.silu(a)", "y = h * b"]),
    st.just(["h = F.group_norm(x, 2, m.weight, m.bias)", "y = F.relu(h)"]),
)
REPLACEMENTS = [
    *[("-1", "-2"), ("-1", "1"), ("-1", "(0, -1)"), ("keepdim=True", "keepdim=False")],
    *[("v + 0.01", "(v.sqrt() + 0.01) ** 2"), ("v + 0.01", "v.clamp(min=1)"), ("False", "True")],
    *[
        ("m.weight", "m.weight[:, None]"),
        ("m.bias", "other"),
        ("m.width", "5"),
        ("other", "other[0]"),
    ],
    *[
        ("x - mu", "x + mu"),
        ("1.702", "1.7"),
        ("0.044715", "0.0447"),
        ("a, b", "b, a"),
        (" * ", " / "),
    ],
    *[("x + other", "torch.add(x, other, alpha=2)"), ("h * b", "h * a"), ("1 + ", "2 + ")],
    *[("max=2.5", "max=2"), ("max=2.5", "min=2.5"), ("-2.5", "0"), ("u + 1", "1 - u")],
    *[("x[..., ::2], x[..., 1::2]", "x[..., 1::2], x[..., ::2]"), ("1::2", "3:"), ("1::2", "::2")],
    *[("3, 2)", "2, 3)"), ("n.flatten", "n.mT.flatten"), ("unflatten(3", "unflatten(2")],
    *[("m.weight.view(3, 2)", "m.weight[:2]"), ("m.weight.view(3, 2)", "m.weight[:3, None]")],
    *[("1 + a", "a"), ("1 + a", "1 - a"), ("[:, :1]", "[..., :1]"), ("f[:, None]", "f[..., :1]")],
    *[("0, 3, 1, 2", "0, 3, 2, 1"), ("0, 2, 3, 1", "0, 3, 2, 1"), ("6, 1, 1", "6, 1")],
    *[("F.silu(other)", "F.gelu(other)"), ("h += other", "h -= other"), ("h += other", "h += h")],
]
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
        made = lines[index].split()[0].rstrip(",")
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
        assert "inplace operation" in str(error)  # The mutant itself has no gradient.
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


@pytest.mark.parametrize("how", ["patch", "backend"])
@settings(max_examples=140)
@given(lines=mutants(FORMULAS) | mutants(st.sampled_from([lines for _, lines in COMPOSITES])))
def test_a_mutant_is_left_alone_or_computed_rightly(how, lines):
    module = build(lines)
    try:
        outputs = module(*inputs())
    except (RuntimeError, TypeError):  # Such as a write to one of chunk's views.
        return
    if outputs[0].isfinite().all():
        assert_same(module, fused(module, how))
