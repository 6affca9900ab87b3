"""Writes the files in tests/data that stand for what users of a release have stored.

    python tests/released.py format3  # once for each release, with that release installed

Format 1 is commit a0d7db2, whose files end in 0.1.0. Format 2 is commit e9da912.
Add files, and never rewrite one. The pickles name the classes here, so those stay as they are.
"""

import copy
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.utils._pytree import tree_leaves

import shipping
import warpnorm
from op_table import DROPPING, OP, QUANTIZED

DATA = Path(__file__).parent / "data"


class HandWrittenRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class HandWrittenGatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.activation = nn.SiLU()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class HandWrittenChannelsFirstNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        centered = x - x.mean(1, keepdim=True)
        return self.weight * centered / torch.sqrt(centered.pow(2).mean(1, keepdim=True) + 1e-6)


class HandWrittenModulatedNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, 2 * width)

    def forward(self, x):
        scale, shift = self.linear(x).chunk(2, -1)
        return self.norm(x) * (1 + scale) + shift


class OwnTrain(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


class Gated(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = warpnorm.nn.GatedRMSNorm(4, **options)

    def forward(self, x):
        return self.norm(x, x.flip(-1))


class EveryStep(nn.Module):
    """Calls each function in each form, on its inputs alone."""

    OPS = (
        *shipping.VARIANTS,
        *DROPPING,
        QUANTIZED,
        OP["rms_norm"].using(round_before_scale=True, out_dtype=torch.bfloat16),
    )

    def __init__(self):
        super().__init__()
        shapes = {"row": (2, 3, 5), "channel": (2, 6, 2, 3), "weight": (3, 2), "pointwise": (2, 5)}
        self.calls = [
            op.call(None if "normalized_shape" in op.options else shapes[op.family])
            for op in self.OPS
        ]
        self.inputs = [x for call in self.calls for x in call.tensors.values()]

    def forward(self, inputs):
        given = (inputs[index] for index in range(len(self.inputs)))
        calls = [
            call.replace(**{name: next(given) for name in call.tensors}) for call in self.calls
        ]
        return [call() for call in calls]


def seeded(function, *inputs):
    """The results, and the inputs as the call leaves them. It works on copies of these."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(0)
    with torch.no_grad():
        return [x.float() for x in tree_leaves((function(*inputs), inputs))]


def interface():
    """Each public callable's parameters, and each op's schema."""

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found
        ]

    functions = {}
    for module in (warpnorm, warpnorm.functional, warpnorm.nn):
        for name in module.__all__:
            member = getattr(module, name)
            if callable(member):
                functions[f"{module.__name__}.{name}"] = parameters(member)
            if inspect.isclass(member):
                functions[f"{module.__name__}.{name}.forward"] = parameters(member.forward)
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("warpnorm::")]
    return {"functions": functions, "schemas": sorted(schemas)}


def trained(model, x):
    """In evaluation mode, with parameters and statistics that are not the initial ones."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        model.train()(x)
    return model.eval()


def own_modules():
    ours = warpnorm.nn
    model = nn.Sequential(
        ours.BatchNorm2d(4, activation="silu"),
        ours.InstanceNorm2d(4, affine=True, track_running_stats=True, activation="gelu"),
        ours.GroupNorm(2, 4, activation="relu"),
        ours.LayerNorm(4, weight_offset=1.0),
        ours.GELU("tanh"),
        ours.RMSNorm(4, round_before_scale=True),
        ours.SiLU(),
        ours.ResidualStack([ours.FeedForward(4, 3), ours.SwiGLU(4, 3)], 4, norm="rms"),
    )
    x = torch.randn(2, 4, 3, 4)
    return trained(model, x), x


def every_module():
    """Each public module and an input for it, with parameters that are not the initial ones."""
    found = [shipping.module_and_input(name) for name in shipping.MODULES if name != "GatedRMSNorm"]
    x = torch.randn(3, 4)
    found.append((trained(Gated(gate_first=True, groups=2), x), x))
    return [(module.eval(), x) for module, x in found]


def variants():
    modules = (
        warpnorm.nn.ResidualStack([nn.Linear(4, 4)], 4, dropout=0.5),
        warpnorm.nn.ChannelsFirstRMSNorm(4, elementwise_affine=False),
        Gated(kind="sigmoid"),
    )
    x = torch.randn(3, 4)
    return [(trained(module, x), x) for module in modules]


def patched_modules(**options):
    model = OwnTrain(
        nn.BatchNorm2d(4),
        nn.SiLU(),
        nn.InstanceNorm2d(4, affine=True),
        nn.GELU(),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(8),
        nn.RMSNorm(8),
        HandWrittenRMSNorm(8),
        HandWrittenGatedMLP(8),
        HandWrittenChannelsFirstNorm(4),
        HandWrittenModulatedNorm(8),
    )
    x = torch.randn(2, 4, 3, 8)
    warpnorm.patch(trained(model, x), **options)
    return model, x


def save_program(program, path):
    for node in program.graph.nodes:  # These name the files of the machine that exported it.
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, path)


@torch.no_grad()
def write(version):
    torch.manual_seed(0)
    text = json.dumps(interface(), indent=1)
    one_line_each = re.sub(r"\[\s+(\S+),\s+(\S+),\s+(.+)\s+\]", r"[\1, \2, \3]", text)
    (DATA / f"interface-{version}.json").write_text(one_line_each + "\n")

    patched = [patched_modules(), patched_modules(recompute=True)]
    torch.save([(model, x, model(x)) for model, x in patched], DATA / f"patched-{version}.pt")
    model, x = own_modules()
    torch.save((model.state_dict(), x, model(x)), DATA / f"state-{version}.pt")
    program = torch.export.export(model, (x,))
    save_program(program, DATA / f"program-{version}.pt2")
    save_program(program.run_decompositions(), DATA / f"decomposed-{version}.pt2")

    modules = every_module()
    # torch cannot pickle a parametrised module.
    whole = [(m, x) for m, x in modules if not hasattr(m, "parametrizations")]
    whole += [(model, x), *variants()]
    torch.save([(m, x, m(x.clone())) for m, x in whole], DATA / f"modules-{version}.pt")
    states = {type(m).__name__: (m.state_dict(), x, m(x.clone())) for m, x in modules}
    torch.save(states, DATA / f"states-{version}.pt")

    steps = EveryStep()
    graphs = [(symbolic_trace(m), x) for m, x in whole]
    graphs += [(symbolic_trace(copy.deepcopy(m).train()), x) for m, x in whole]
    graphs.append((symbolic_trace(steps), steps.inputs))
    records = [(copy.deepcopy(graph), x, seeded(graph, x)) for graph, x in graphs]
    torch.save(records, DATA / f"graphs-{version}.pt")

    program = torch.export.export(steps, (copy.deepcopy(steps.inputs),))
    save_program(program, DATA / f"steps-program-{version}.pt2")
    save_program(program.run_decompositions(), DATA / f"steps-decomposed-{version}.pt2")
    torch.save((steps.inputs, seeded(steps, steps.inputs)), DATA / f"steps-{version}.pt")

    options = "--op rms_norm swiglu --shape 8x64 --dtype fp32 --peers eager --seconds 0 --json"
    script = Path(__file__).resolve().parents[1] / "benchmarks/run.py"
    command = [sys.executable, script, *options.split(), f"benchmark-{version}.json"]
    subprocess.run(command, check=True, cwd=DATA)
    shutil.copy(script.with_name("results") / "training.json", DATA / f"models-{version}.json")


if __name__ == "__main__":
    import released  # Pickles must not name __main__.

    released.write(sys.argv[1])
