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
COMPOSITES += [
    ("add_layer_norm", ["p = m.weight * x", "x = other + p", f"y = {NORMED}"]),
    ("add_layer_norm", ["x = torch.addcmul(other, x, m.bias)", f"y = {NORMED}"]),
    ("add_rms_norm", ["p = x * m.bias", "q = p / 0.8", "x = q + other", f"y = {RMS('x')}"]),
    ("add_rms_norm", ["p = x * 0.25", "p += other", f"y = {RMS('p')} * m.weight"]),
    ("add_layer_norm", ["x = torch.add(other, x, alpha=3)", f"y = {NORMED}"]),
    (
        "add_layer_norm",
        ["k = other[:, :1, :1, :1].sign()", "p = x.div(0.8) * k", "x = p + other", f"y = {NORMED}"],
    ),
    (
        "add_modulated_layer_norm",
        [*SCALES, "x = other + x * other[:, 2:3]", f"h = {NORMED}", "y = h * (1 + a) + b"],
    ),
    ("add_modulated_rms_norm", [*SCALES, "x = x + other", f"h = {RMS('x')}", "y = h * (1 + a)"]),
    ("channels_first_rms_norm", ["y = F.normalize(x, dim=-1)"]),
    (
        "channels_first_rms_norm",
        ["n = F.normalize(x, 2, 3, 4.5)", "h = n * 2.5", "y = h * m.weight"],
    ),
    (
        "channels_first_rms_norm",
        ["n = x.norm(dim=-1, keepdim=True)", "d = n.clamp(min=4.5)", "y = x / d"],
    ),
]

# Rotary embeddings, which only the backend looks for. They turn `x` by the tables `c` and `s`.
TABLES = ["other[:1, :1].{0}()", "other[0, 0].detach().{0}()", "other[:, {1}:{1} + 1]"]
HALVES = ["a, b = x.chunk(2, -1)", "a, b = x[..., :3], x[..., 3:]", "a, b = x.split(3, 3)"]
HALVES += ["a, b = x.unflatten(-1, (2, -1)).unbind(-2)"]
NEIGHBOURS = ["a, b = x[..., ::2], x[..., 1::2]", "a, b = x.reshape(-1, 6, 6, 3, 2).unbind(-1)"]
JOINS = ["torch.cat(({0}, {1}), -1)".format, "torch.stack([{0}, {1}], -1).flatten(-2)".format]
TURNS = [["y = x * c + t * s"], ["h = s * t", "h += c * x", "y = h"]]
TURNS += [["h = x * c", "y = torch.addcmul(h, t, s)"]]
FIXED_TABLES = ["c = other[0, :1].detach().cos()", "s = other[0, :1].detach().sin()"]
BEFORE_ROTARY = [
    [f"x = {RMS('x')} * m.weight"],
    ["n = F.rms_norm(x, [6], m.weight, 0.01)", "x = n.transpose(1, 2)"],
    [f"n = {RMS('x')}", "w = n * other[0, 0]", "x = w.permute(0, 2, 1, 3)"],
    ["p = x.flatten(1, 2)", f"n = (1 + m.weight) * ({RMS('p')})", "x = n.view(-1, 6, 6, 6)"],
]


def rotary(choose, form=None):
    table, interleaved = choose(TABLES).format, choose([False, True])
    tables = [f"c = {table('cos', 0)}", f"s = {table('sin', 1)}"]
    cut, join = choose([HALVES, NEIGHBOURS][interleaved]), JOINS[interleaved]
    forms = {
        "whole": [*tables, cut, f"t = {join('-b', 'a')}", *choose(TURNS)],
        "part": [
            *(f"{line}[..., :4]" for line in tables),
            "r, p = x[..., :4], x[..., 4:]",
            "a, b = r[..., ::2], r[..., 1::2]" if interleaved else "a, b = r.chunk(2, -1)",
            f"h = r * c + {join('-b', 'a')} * s",
            "y = torch.cat((h, p), -1)",
        ],
        "one angle for a pair": [
            *(f"{line}[..., :3]" for line in FIXED_TABLES),
            cut,
            "e = a * c - b * s",
            "o = a * s + b * c",
            f"y = {JOINS[interleaved and choose([0, 1])]('e', 'o')}",
        ],
        "assigned": [
            *(f"{line}[..., :3]" for line in FIXED_TABLES),
            "a, b = x[..., ::2], x[..., 1::2]",
            "h = torch.zeros_like(x)",
            "h[..., ::2] = a * c - b * s",
            "h[..., 1::2] = a * s + b * c",
            "y = h.type_as(x)",
        ],
        "other signs": [
            *FIXED_TABLES,
            "t = x.unflatten(3, (3, 2)).flip(-1).flatten(3)"
            if interleaved
            else "t = x.roll(3, -1)",
            *choose(TURNS),
        ],
    }
    return forms[form or choose(list(forms))]


def norm_then_rotary(choose):
    return [*choose(BEFORE_ROTARY), *rotary(choose, choose(["whole", "part"]))]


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
    *[
        ("-b, a", "b, a"),
        ("-b, a", "b, -a"),
        ("-b, a", "-a, b"),
        ("-b, a", "-b, b"),
        ("t * s", "t * c"),
    ],
    *[("x * c", "x"), ("x * c", "other * c"), ("x * c +", "x * c -"), ("b * s", "a * s")],
    *[
        ("(h, p)", "(p, h)"),
        ("(h, p)", "(h, -p)"),
        ("[..., 4:]", "[..., :2]"),
        ("roll(3", "roll(2"),
    ],
    *[
        ("x.chunk", "x.mT.chunk"),
        ("x.chunk", "x.flip(1).chunk"),
        ("x.chunk", "x.transpose(1, 2).chunk"),
    ],
    *[
        ("x[..., 3:]", "x[:1, ..., 3:].expand_as(x[..., 3:])"),
        ("(2, -1)).unbind(-2", "(-1, 2)).unbind(-1"),
    ],
    *[
        ("e, o", "o, e"),
        ("h[..., ::2]", "h[0, ..., ::2]"),
        ("] = a", "] += a"),
        (".cos()", ".cos()[..., :1]"),
        ("transpose(1, 2)", "transpose(2, 3)"),
    ],
    *[
        ("other + p", "other - p"),
        ("other + p", "p + p"),
        ("other + p", "x + p"),
        ("p / 0.8", "0.8 / p"),
    ],
    *[("x, m.bias)", "x, m.bias, value=2)"), ("div(0.8)", "div(0.8, rounding_mode='floor')")],
    *[
        ("x, 2, 3", "x, 1, 3"),
        ("x, 2, 3", "x, 2, 2"),
        ("min=4.5", "max=4.5"),
        ("x / d", "other / d"),
    ],
]
