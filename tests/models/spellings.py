"""The formulas that are fused, as users write them, and the changes that make near misses."""

WIDTH = 6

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


def norm(choose):
    square, mean, scale = (choose(each).format for each in (SQUARES, MEANS, SCALINGS))
    centered = choose([False, True])
    lines = [f"mu = {mean('x')}", "d = x - mu"] if centered else []
    d = "d" if centered else "x"
    variances = [mean(square(d))]
    if centered:
        variances += ["x.var(-1, False, True)", f"{mean(square('x'))} - {square('mu')}"]
    else:
        variances += ["x.norm(dim=-1, keepdim=True) ** 2 / m.width"]
    lines += [f"v = {choose(variances)}", "r = v + 0.01", f"h = {scale(d, 'r')}"]
    affines = ["h * m.weight", "(1 + m.weight) * h", "h * m.weight + m.bias"]
    return [*lines, f"y = {choose(affines[: 2 + centered])}"]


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
