"""`patch`, the backend and `recompute` change nothing but rounding, whatever the program.

python tests/models/test_random_programs.py 0 20000   # a longer run, over these seeds
"""

import gc
import logging
import re
import sys
from collections import Counter
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field
from itertools import combinations
from logging.handlers import BufferingHandler

import pytest
import random_programs
import torch
from model_support import fused_calls
from torch.utils._pytree import tree_leaves, tree_map_only

import warpnorm


@dataclass
class Observed:
    """All that the caller of a module can see."""

    exact: dict = field(default_factory=dict)
    views: set = field(default_factory=set)
    values: dict = field(default_factory=dict)
    gradients: dict | None = None  # None if backward raises.
    error: Exception | None = None


def observe(program, prepare=lambda module: module, within=nullcontext, dtype=None):
    module, leaves, seen = program.module(dtype), [], Observed()
    inputs = program.inputs(dtype, leaves)
    run = prepare(module)
    torch.manual_seed(0)
    try:
        with program.context(), within():
            returned = run(*inputs)
    except Exception as error:
        return Observed(error=error)

    groups = {"result": returned, "input": inputs, "leaf": leaves, "seen by a hook": module.seen}
    tensors = {
        f"{group} {index}": x
        for group, members in groups.items()
        for index, x in enumerate(filter(torch.is_tensor, tree_leaves(members)))
    }
    seen.exact["structure"] = repr(tree_map_only(torch.Tensor, lambda x: "tensor", returned))
    seen.exact["generator"] = torch.get_rng_state().numpy().tobytes()
    seen.exact["aliases"] = [
        (a, b, x is y)
        for (a, x), (b, y) in combinations(tensors.items(), 2)
        if x.untyped_storage() is y.untyped_storage()
    ]
    state = dict((*module.named_parameters(), *module.named_buffers()))
    for name, x in (tensors | state).items():
        strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        seen.exact[name] = (x.dtype, x.shape, strides, x.requires_grad)
        seen.views |= {name} if x._base is not None else set()
        seen.values[name] = x.detach().double().clone()

    reached = {name: x for name, x in (tensors | state).items() if x.requires_grad}
    try:
        generator = torch.Generator().manual_seed(1)
        results = [x for name, x in reached.items() if name.startswith("result")]
        loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results)
        if program.overwrites_input and not inputs[0].is_inference():
            with torch.no_grad():
                inputs[0].add_(1)
        found = torch.autograd.grad(loss, [*reached.values()], allow_unused=True) if results else []
        seen.gradients = dict(zip(reached, found, strict=False))
    except RuntimeError as error:
        seen.error = error
    return seen


def difference(program, got, expected):
    """The first thing that tells the two runs apart, if any does."""
    if not got.exact:
        return f"forward raises {got.error!r}"
    for name, value in expected.exact.items():
        if got.exact.get(name) != value:
            return f"{name}: {got.exact.get(name)!s:.200} for {value!s:.200}"
    if odd := got.views - expected.views:
        return f"{sorted(odd)} are views"
    if program.dtype == torch.float64:
        far = _far(got.values, expected.values)
    else:  # Where rounding counts, the result is to be about as near the truth as eager's is.
        truth = observe(program, dtype=torch.float64).values
        far = [
            name
            for name, x in truth.items()
            if (got.values[name] - x).norm()
            > 4 * (expected.values[name] - x).norm() + x.norm() / 32
        ]
    if far:
        return f"the values of {far}"
    if expected.gradients is None:
        return None
    if got.gradients is None:
        return f"backward raises {got.error!r}"
    wanted = {name: x for name, x in expected.gradients.items() if x is not None}
    if odd := wanted.keys() ^ {name for name, x in got.gradients.items() if x is not None}:
        return f"whether there is a gradient at {sorted(odd)}"
    # In a half type, rounding moves values across a kink.
    far = _far(got.gradients, wanted) if program.dtype == torch.float64 else []
    return f"the gradients at {far}" if far else None


def _far(got, expected):
    scale = max([1, *(x.abs().nan_to_num(0, 0).max().item() for x in expected.values())])
    close = {"rtol": 0, "atol": 1e-9 * scale, "equal_nan": True}
    return [name for name, x in expected.items() if not torch.allclose(got[name], x, **close)]


def patched(module):
    warpnorm.patch(module)
    return module


def compiled(program, backend):
    """Seeds take turns at the backend's settings, since compiling is what takes the time."""
    options = {"recompute": True} if backend == "warpnorm" and program.seed % 2 else None
    dynamic = program.seed % 11 == 0

    def prepare(module):
        module = patched(module) if program.seed % 7 == 0 and backend == "warpnorm" else module
        return torch.compile(module, backend=backend, options=options, dynamic=dynamic)

    return prepare


def is_fused_by_patch(program):
    with program.context():
        stock, ours = (fused_calls(f(program.module()), *program.inputs()) for f in (copy, patched))
    return ours > stock


def compare(seeds, report):
    """Counts the programs that eager runs, and those that each route fuses or changes."""
    counts = Counter()
    logging.getLogger("warpnorm").addHandler(logged := BufferingHandler(1000))
    for seed in seeds:
        if seed % 50 == 0:
            torch.compiler.reset()
        program = random_programs.write(seed)
        if not (eager := observe(program)).exact:
            continue
        counts["programs"] += 1
        counts["patch fused"] += is_fused_by_patch(program)
        logged.buffer.clear()
        routes = {
            "patch": observe(program, patched),
            "recompute": observe(program, patched, warpnorm.recompute),
            "backend": observe(program, compiled(program, "warpnorm")),
        }
        counts["backend fused"] += any(re.match(r"fused \d", x.getMessage()) for x in logged.buffer)
        for route, got in routes.items():
            found = difference(program, got, eager)
            if found and route == "backend":  # What Dynamo changes by itself is not the backend's.
                alone = observe(program, compiled(program, "eager"))
                if difference(program, alone, eager):
                    counts["changed by Dynamo alone"] += 1
                    found = alone.exact and difference(program, got, alone)
            if found:
                counts["differences"] += 1
                report(f"{route}: {found}\n{program}")
    return counts


@pytest.mark.usefixtures("log")
@pytest.mark.parametrize("first", [0, 100])
def test_no_route_changes_a_random_program_and_each_fuses_many(first):
    counts = compare(range(first, first + 100), pytest.fail)
    assert counts["programs"] >= 95
    assert counts["backend fused"] >= 50 and counts["patch fused"] >= 40, counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # Collecting often is slow among torch's many objects.
    logging.getLogger("warpnorm").setLevel(logging.INFO)
    totals = compare(range(*map(int, sys.argv[1:])), lambda text: print(text, flush=True))
    print(dict(totals))
    sys.exit(totals["differences"] > 0)
