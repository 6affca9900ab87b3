"""Writes the files in tests/data that stand for what users of a release have stored.

    python tests/released.py  # once for each release, with that release installed

Add files, and never rewrite one. The pickles name the classes here, so those stay as they are.
"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import warpnorm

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


def patched_modules():
    model = nn.Sequential(
        nn.BatchNorm2d(4),
        nn.SiLU(),
        nn.InstanceNorm2d(4, affine=True),
        nn.GELU(),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(8),
        nn.RMSNorm(8),
        HandWrittenRMSNorm(8),
        HandWrittenGatedMLP(8),
    )
    x = torch.randn(2, 4, 3, 8)
    warpnorm.patch(trained(model, x))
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

    patched, x = patched_modules()
    torch.save([(patched, x, patched(x))], DATA / f"patched-{version}.pt")
    model, x = own_modules()
    cell, step = warpnorm.nn.LayerNormLSTMCell(2, 2), torch.randn(3, 2)
    torch.save([(model, x, model(x)), (cell, step, cell(step))], DATA / f"modules-{version}.pt")
    torch.save((model.state_dict(), x, model(x)), DATA / f"state-{version}.pt")

    program = torch.export.export(model, (x,))
    save_program(program, DATA / f"program-{version}.pt2")
    save_program(program.run_decompositions(), DATA / f"decomposed-{version}.pt2")

    options = "--op rms_norm swiglu --shape 8x64 --dtype fp32 --peers eager --seconds 0 --json"
    script = Path(__file__).resolve().parents[1] / "benchmarks/run.py"
    command = [sys.executable, script, *options.split(), f"benchmark-{version}.json"]
    subprocess.run(command, check=True, cwd=DATA)


if __name__ == "__main__":
    import released  # Pickles must not name __main__.

    released.write(warpnorm.__version__)
