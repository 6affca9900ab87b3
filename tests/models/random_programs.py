"""Writes random modules: formulas and near misses, amid whatever could make fusing them wrong.

Each line is tried as it is written, and kept only if eager PyTorch runs it.
"""

import random
import re
from dataclasses import dataclass, field
from functools import partial

import spellings
import torch
from spellings import RMS, WIDTH
from torch import nn
from torch.nn import functional as F

import warpnorm


class HandWrittenRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        h = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 0.01)).to(x.dtype)


class HandWrittenLayerNorm(HandWrittenRMSNorm):
    def forward(self, x):
        d = x - x.mean(-1, keepdim=True)
        return d / torch.sqrt(d.pow(2).mean(-1, keepdim=True) + 0.01) * (1 + self.weight)


class Doubler(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Collector(nn.Module):
    def forward(self, x, items):
        items.append(x)
        return x.cos()


class Absent(nn.Module):
    def forward(self, x):
        return None


CHILDREN = {
    "linear": partial(nn.Linear, WIDTH, WIDTH),
    "tied": partial(nn.Linear, WIDTH, WIDTH),
    "both": partial(nn.Linear, WIDTH, 2 * WIDTH),
    "conv": partial(nn.Conv2d, WIDTH, WIDTH, 1),
    "identity": nn.Identity,
    "doubler": Doubler,
    "collector": Collector,
    "absent": Absent,
    "drop": partial(nn.Dropout, 0.25),
    "ln": partial(nn.LayerNorm, WIDTH, 0.01),
    "rms": partial(nn.RMSNorm, WIDTH, 0.01),
    "hand_rms": HandWrittenRMSNorm,
    "hand_ln": HandWrittenLayerNorm,
    "own_ln": partial(warpnorm.nn.LayerNorm, WIDTH, 0.01),
    "bn": partial(nn.BatchNorm2d, WIDTH, 0.01),
    "twin_bn": partial(nn.BatchNorm2d, WIDTH, 0.01, momentum=0.3),
    "gn": partial(nn.GroupNorm, 2, WIDTH, 0.01),
    "instance": partial(nn.InstanceNorm2d, WIDTH, 0.01, affine=True, track_running_stats=True),
    "silu": nn.SiLU,
    "silu_": partial(nn.SiLU, inplace=True),
    "gelu": nn.GELU,
    "relu_": partial(nn.ReLU, inplace=True),
}
ROW_NORMS = ["m.ln", "m.rms", "m.hand_rms", "m.hand_ln", "m.own_ln"]
CHANNEL_NORMS = [
    *(f"m.{name}(x)" for name in ("bn", "twin_bn", "gn", "instance")),
    "F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, m.training)",
    "F.batch_norm(x, m.running_mean, m.running_var, None, m.bias, True, 0.3)",
    "F.instance_norm(x, m.running_mean, m.running_var, m.weight, m.bias)",
    "torch.group_norm(x, 3, m.weight, m.bias, 0.01)",
    "x * m.weight.view(6, 1, 1) + m.bias.view(6, 1, 1)",
]
ACTIVATIONS = ["m.silu({})", "m.silu_({})", "m.gelu({})", "m.relu_({})", "F.silu({})", "{}.relu()"]
ACTIVATIONS += ["F.hardswish({})", "F.relu6({}, True)"]
PROJECTIONS = ["m.linear", "m.tied", "m.conv", "m.identity", "m.doubler", "m.drop"]
SUMS = ["h = {0} + other", "h = other + {0}", "h = {0} * 1\nh += other", "h = {0}.add(2, other)"]
BRANCHES = [["p = x * m.weight"], ["a = m.linear(x)", "p = other[:, :1] * a"], ["p = other * x"]]
BRANCHES += [["a = m.bias * x", "k = a.new_empty(a.size(0), 1, 1, 1).bernoulli_()", "p = a * k"]]

# `{a}` and `{b}` are tensors that exist, mostly recent ones, and `{new}` is a fresh name.
ALIASES = [
    *("{new} = {a}.contiguous()", "{new} = {a}.to(m.wide)", "{new} = {a}.view_as({a})"),
    *("{new} = {a}.transpose(1, 2)", "{new} = {a}.mT", "{new} = {a}.permute(0, 3, 1, 2)"),
    *("{new} = {a}[:]", "{new} = {a}[:1].expand_as({a})", "{new} = {a}.detach()", "{new} = {a}"),
    "{new} = {a}.contiguous(memory_format=torch.channels_last)",
    "{new} = {a}.view(-1).view({a}.shape)",
    "{new} = m.identity({a})",
]
WRITES = [
    *("{a}.mul_(1.5)", "{a} += {b}", "{a}[0] = 0.5", "{a}[..., :2].add_(1)", "{a}.relu_()"),
    *("{a}.copy_({b})", "torch._foreach_add_([{a}], 1)", "m.doubler({a})", "F.silu({a}, True)"),
    *("torch.add({b}.detach(), 1, out={a})", "{a}.squeeze_(0)", "{a}.transpose_(1, 3)"),
    *("m.running_mean.add_(0.5)", "m.running_var.mul_(2)", "{a}.unsqueeze_(0)"),
    "with torch.no_grad():\n    {a}.mul_(1.5)",
    "with torch.no_grad():\n    m.bias.add_(0.5)",
]
READS = [
    *("{new} = {a}.sin()", "{new} = {a} + {b}", "{new} = m.linear({a})", "{new} = m.conv({a})"),
    *("{new} = {a} - m.running_mean[:, None, None]", "{new} = {a} * m.bn.running_var"),
    *("{new} = F.dropout({a}, 0.25)", "{new} = {a} + torch.rand_like({a})", "{new} = m.bn({a})"),
    "with torch.no_grad():\n    {new} = {a} * 2",
]
PYTHON = [
    *("items.append({a})", "{new} = m.collector({a}, items)", "table['last'] = {a}"),
    *("{new} = sum(items, {a})", "{new} = table.get('last', {a}) + 1", "m.seen.append({a})"),
    "{new} = {a}.flip(1) if {a}.size(1) in {{1, 6}} else {a}",
    "{new} = {a}.clone() if {a} is {b} else {a}",
    "{new} = {a} if m.absent({a}) is None else -{a}",
    "{new} = {a} * 2 if {a}.sum() > -1e9 else {a}",
    "{new} = {a} * 2 if {a}.is_contiguous() else {a} * 3",
    "if m.training:\n    {a} = {a} + 1",
    "for _ in range(2):\n    {a} = {a}.cos()",
]
HOOKS = {
    "keep": lambda seen, module, args, output: seen.append(output),
    "replace": lambda seen, module, args, output: None if output is None else output.sin(),
    "write": lambda seen, module, args, output: (args[0].mul_(0.5), None)[1],
}


def formula(choose):
    """Lines that compute `y` from `x` and `other`."""
    row, channel, activation = choose(ROW_NORMS), choose(CHANNEL_NORMS), choose(ACTIVATIONS).format
    first, second = choose(PROJECTIONS), choose(PROJECTIONS)
    add = choose(SUMS).format
    options = [
        spellings.norm(choose),
        [*add("x").splitlines(), "x = h", *spellings.norm(choose)],
        [*choose(spellings.ACTIVATIONS), choose(["y = h * other", "y = other * h", "y = h"])],
        *(choose(spellings.COMPOSITES)[1] for _ in range(4)),
        spellings.rotary(choose),
        spellings.norm_then_rotary(choose),
        [f"x = {row}(x)", *spellings.rotary(choose)],
        [*spellings.SCALES, "x = x + other", f"h = {row}(x)", "y = h * (1 + a) + b"],
        [*choose(BRANCHES), *add("p").splitlines(), f"y = {row}(h)"],
        ["w = x.to(m.wide)", f"h = {RMS('w')}", "n = h.to(x.dtype)", "y = m.weight * n"],
        [*add("x").splitlines(), f"y = {row}(h)"],
        [f"h = {channel}", f"y = {activation('h')}"],
        [f"n = {channel}", *add("n").splitlines(), f"y = {activation('h')}"],
        [f"a = {first}(x)", f"h = {activation('a')}", f"b = {second}(x)", "y = h * b"],
        ["a, b = m.both(x).chunk(2, -1)", f"h = {activation('a')}", "y = h * b"],
        ["a = m.linear(other)", "f = 1 + a", f"h = {row}(x)", "y = h * f + other"],
    ]
    return list(choose(options))


@dataclass
class Program:
    seed: int
    dtype: torch.dtype
    batch: int
    layouts: list  # Of each input.
    needs_gradient: list  # Of each input, and then of the parameters.
    context: type  # The gradient mode of the call.
    training: bool
    is_inference_input: bool
    overwrites_input: bool  # The caller does, before backward.
    hooks: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    _classes: dict = field(default_factory=dict, repr=False)

    @property
    def source(self):
        body = "\n".join(self.lines).replace("\n", "\n    ")
        return f"def forward(m, x0, x1):\n    {body}\n"

    def __str__(self):
        settings = {k: v for k, v in vars(self).items() if k not in ("lines", "_classes")}
        return f"{settings}\n{self.source}"

    def inputs(self, dtype=None, leaves=None):
        generator = torch.Generator().manual_seed(self.seed)
        made = []
        for order, needs_gradient in zip(self.layouts, self.needs_gradient, strict=False):
            x = torch.randn(self.batch, WIDTH, WIDTH, WIDTH, generator=generator).to(self.dtype)
            with torch.inference_mode(self.is_inference_input and not needs_gradient):
                x = (
                    x.to(dtype or self.dtype)
                    .permute(order)
                    .clone(memory_format=torch.contiguous_format)
                )
                x = x.permute([order.index(dim) for dim in range(4)])
            if needs_gradient and leaves is not None:
                leaves.append(x)
            made.append(x.requires_grad_().clone() if needs_gradient else x)
        return made

    def module(self, dtype=None):
        """A new instance. Only the children that the source names are made."""
        if (source := self.source) not in self._classes:
            names = {"torch": torch, "F": F, "__name__": __name__}
            exec(source, names)
            self._classes[source] = type("Random", (nn.Module,), {"forward": names["forward"]})
        return self.equip(self._classes[source](), set(re.findall(r"m\.(\w+)", source)), dtype)

    def equip(self, module, names, dtype=None):
        generator = torch.Generator().manual_seed(self.seed)
        for name in ("weight", "bias"):
            module.register_parameter(name, nn.Parameter(torch.empty(WIDTH)))
        module.register_buffer("running_mean", torch.zeros(WIDTH))
        module.register_buffer("running_var", torch.ones(WIDTH))
        for name in sorted(names & CHILDREN.keys()):
            module.add_module(name, CHILDREN[name]())
        for parameter in module.parameters():
            parameter.data = 0.5 * torch.randn(parameter.shape, generator=generator)
        module.to(self.dtype).to(dtype or self.dtype).train(self.training)
        module.requires_grad_(self.needs_gradient[-1])
        if {"linear", "tied"} <= names:
            module.tied.weight = module.linear.weight
        if {"bn", "twin_bn"} <= names:
            module.twin_bn.running_mean = module.bn.running_mean
        module.width, module.seen = WIDTH, []
        module.wide = torch.promote_types(dtype or self.dtype, torch.float32)
        for name in names & self.hooks.keys():
            hook = partial(HOOKS[self.hooks[name]], module.seen)
            module.get_submodule(name).register_forward_hook(hook)
        return module


def write(seed):
    rng = random.Random(seed)
    layouts = [[0, 1, 2, 3]] * 6 + [[0, 2, 3, 1]] * 2 + [[0, 2, 1, 3], [0, 1, 3, 2]]
    layout = rng.choice(layouts)
    program = Program(
        seed,
        dtype=rng.choice([torch.float64] * 5 + [torch.bfloat16]),
        batch=rng.choice([WIDTH, WIDTH, 2, 1]),
        layouts=[layout, rng.choice([layout, layout, rng.choice(layouts)])],
        needs_gradient=[rng.random() < 0.8 for _ in range(3)],
        context=rng.choice([torch.enable_grad] * 5 + [torch.no_grad]),
        training=rng.random() < 0.75,
        is_inference_input=rng.random() < 0.3,
        overwrites_input=rng.random() < 0.15,
        hooks={name: rng.choice(list(HOOKS)) for name in CHILDREN if rng.random() < 0.08},
    )
    writer = _Writer(program, rng)
    for index in range(rng.choice([1, 1, 2])):
        writer.add_formula(index)
    writer.finish()
    return program


class _Writer:
    def __init__(self, program, rng):
        self.program, self.rng = program, rng
        self.kinds = rng.choice([[ALIASES, WRITES, READS], [ALIASES, WRITES, READS, PYTHON]])
        self.rate = rng.choice([0.1, 0.25, 0.4])
        self.tensors = ["x0", "x1"]
        self.names = {
            "torch": torch,
            "F": F,
            **dict(zip(self.tensors, program.inputs(), strict=True)),
        }
        self.names["m"] = program.equip(nn.Module(), CHILDREN.keys())
        if PYTHON in self.kinds:
            self.add("items, table = [], {}")

    def add(self, line):
        """Whether the line runs, and gives values of a size that can be compared."""
        before = dict(self.names)
        # Stock GroupNorm's backward crashes the process on channels-last input with no gradient.
        x = (call := re.search(r"(?:group_norm|m\.gn)\((\w+)", line)) and before.get(call[1])
        if torch.is_tensor(x) and not x.requires_grad and not x.is_contiguous():
            return False
        try:
            with self.program.context():
                exec(line, self.names)
            made = [
                k for k, v in self.names.items() if torch.is_tensor(v) and v is not before.get(k)
            ]
            if not all(self.names[name].abs().max() < 1e3 for name in made):
                raise ArithmeticError
        except Exception:
            self.names = before
            return False
        self.program.lines.append(line)
        self.tensors += (name for name in made if name not in self.tensors)
        return True

    def tensor(self, recent=3):
        return self.rng.choice(self.tensors[-recent:] if self.rng.random() < 0.7 else self.tensors)

    def disturb(self):
        while self.rng.random() < self.rate:
            line = self.rng.choice(self.rng.choice(self.kinds))
            self.add(line.format(a=self.tensor(), b=self.tensor(), new=f"t{len(self.tensors)}"))

    def add_formula(self, index):
        lines = formula(self.rng.choice)
        fitting = [(i, p) for i, x in enumerate(lines) for p in spellings.REPLACEMENTS if p[0] in x]
        if fitting and self.rng.random() < 0.2:
            place, pair = self.rng.choice(fitting)
            lines[place] = lines[place].replace(*pair, 1)
        self.disturb()
        whole = [name for name in self.tensors if self.names[name].shape == self.names["x1"].shape]
        x, other = self.rng.choice(whole[-2:]), self.rng.choice(whole)
        self.add(f"x_{index}, other_{index} = {x}, {other}")
        for line in lines:
            renamed = re.sub(r"(?<![\w.'])([a-ln-z]|mu|other)\b(?![.]\d|')", rf"\1_{index}", line)
            if not self.add(renamed):
                return
            self.disturb()

    def finish(self):
        results = [name for name in self.tensors if name.startswith("y_")][-1:] or self.tensors[-1:]
        results += (name for name in self.tensors[-2:] if name.startswith("t"))
        results += (self.tensor(8) for _ in range(self.rng.choice([0, 0, 0, 1, 2])))
        if PYTHON in self.kinds:
            results += self.rng.sample(["items", "table", f"{results[0]}.shape"], 2)
        self.program.lines.append(f"return {', '.join(results)},")
