"""Measures how many of transformers' RMSNorm and LayerNorm classes `warpnorm.patch` fuses.

Each fused class is then compared with its unpatched self, through the public API alone, on
random inputs and weights. Exits with 1 on a wrong match or under 80%.
"""

import argparse
import copy
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import warpnorm

TARGET = 0.8
WIDTH = 96
NEVER_RAN = "could not be checked: the original takes none of the inputs"

# Gated, adaptive and grouped forms count too. Whole layers that merely contain a norm do not.
NORM_CLASS = re.compile(
    r"^class (\w*(?:RMSNorm|RmsNorm|LayerNorm|L2Norm)(?:Gated|Zero\w*|1P|2d)?)\(", re.MULTILINE
)
WHOLE_LAYER = re.compile("StableLayerNorm|ConvDropout")

# (input, parameters, autocast)
PRECISIONS = [
    (torch.float32, torch.float32, False),
    (torch.bfloat16, torch.bfloat16, False),
    (torch.float16, torch.float16, False),
    (torch.bfloat16, torch.float32, False),
    (torch.float32, torch.bfloat16, False),
    (torch.bfloat16, torch.float32, True),
]


class AnyConfig(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return 3e-5 if "eps" in name else "silu" if "act" in name else WIDTH


def norm_classes() -> Iterator[tuple[str, str]]:
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        for name in NORM_CLASS.findall(path.read_text(encoding="utf-8")):
            if not WHOLE_LAYER.search(name):
                yield f"transformers.models.{path.parent.name}.{path.stem}", name


def construct(cls: type[nn.Module]) -> nn.Module:
    """An instance of width WIDTH, with default options and random parameters."""
    parameters = inspect.signature(cls).parameters
    arguments = {
        name: AnyConfig() if name == "config" else getattr(AnyConfig(), name)
        for name, parameter in parameters.items()
        if name in ("dim", "hidden_size")
        or (parameter.default is parameter.empty and name not in ("args", "kwargs"))
    }
    try:
        module = cls(**arguments)
    except TypeError:  # It passes its arguments on to torch's LayerNorm, or wants a shape.
        module = cls((WIDTH,))
    for tensor in module.parameters():
        nn.init.normal_(tensor)
    return module


def inputs() -> Iterator[Tensor]:
    rows = torch.randn(4, 7, WIDTH) * torch.logspace(-3, 2, 7)[:, None]
    rows[0] += rows[0].std(-1, keepdim=True)
    rows[1, :, 5] *= 30
    yield rows
    yield rows.transpose(0, 1)
    yield torch.randn(5, WIDTH)
    yield torch.randn(2, WIDTH, 11)  # These two serve channels-first classes.
    yield torch.randn(2, WIDTH, 2, 11)
    yield torch.randn(2, 3, 2, WIDTH)


def outcome(module: nn.Module, input: Tensor, autocast: bool) -> list[Tensor | None] | None:
    """The output and every gradient, or None if the module refuses the input."""
    input = input.detach().requires_grad_()
    parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    further = [input.detach().flip(-1)] * len(required)  # Such as a gate.
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = module(input, *further)
    except (RuntimeError, AssertionError, ValueError):
        return None
    cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    wrt = [input, *(each for each in module.parameters() if each.requires_grad)]
    return [output, *torch.autograd.grad(output, wrt, cotangent.to(output), allow_unused=True)]


def distance(got: Tensor, expected: Any) -> Tensor:
    scale = expected.double().abs().amax(-1, keepdim=True).clamp(min=1e-3)
    return ((got.double() - expected.double()).abs() / scale).max()


def disagreement(original: nn.Module, patched: nn.Module) -> str | None:
    """How the two differ, if they do."""
    compared = 0
    for input_dtype, parameter_dtype, autocast in PRECISIONS:
        pair = [copy.deepcopy(module).to(parameter_dtype) for module in (original, patched)]
        exact = input_dtype == parameter_dtype == torch.float32
        for input in inputs():
            case = f"{input_dtype} {tuple(input.shape)}, {parameter_dtype} parameters"
            expected, got = (outcome(module, input.to(input_dtype), autocast) for module in pair)
            if expected is None:
                continue
            if got is None:
                return f"raises on {case}"
            compared += 1
            for index, (want, have) in enumerate(zip(expected, got, strict=True)):
                if want is None or have is None:
                    if want is not have:
                        return f"gradient {index} is missing on {case}"
                    continue
                if (want.dtype, want.shape) != (have.dtype, have.shape):
                    return f"dtype or shape differs on {case}"
                if index == 0 and want.stride() != have.stride():
                    return f"strides differ on {case}"
                # Half-precision gradients of the originals are too noisy to compare values.
                if index == 0 or exact:
                    error = distance(have, want)
                    if not exact and not error <= 2**-6:
                        # Some originals overflow or round badly in a half type. Float64 decides.
                        judged = outcome(pair[0].double(), input.to(input_dtype).double(), False)
                        pair[0].to(parameter_dtype)
                        error = distance(have, judged[0]) if judged else error
                    if not error <= (1e-5 if exact else 2**-6):
                        return f"result {index} is off by {error:.1e} on {case}"
    return None if compared else NEVER_RAN


class OpNamespaces(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(func.namespace)
        return func(*args, **(kwargs or {}))


def runs_fused_op(module: nn.Module) -> bool:
    with OpNamespaces() as namespaces:
        for input in inputs():
            outcome(module, input, autocast=False)
    return "warpnorm" in namespaces.seen


def examine(module_name: str, class_name: str) -> tuple[str, str]:
    """("fused" | "skipped" | "wrong", details)"""
    try:
        original = construct(getattr(importlib.import_module(module_name), class_name))
    except Exception as error:
        return "skipped", f"could not be constructed here ({type(error).__name__})"
    patched = copy.deepcopy(original)
    report = warpnorm.patch(patched)
    if "_norm" not in report.fused.get("", "").replace("frozen batch_norm", ""):
        return "skipped", report.skipped.get("", "is not a norm itself")
    if fault := disagreement(original, patched):
        return "skipped" if fault == NEVER_RAN else "wrong", fault
    if not runs_fused_op(patched):
        return "wrong", "is reported as fused, but runs no fused op"
    return "fused", report.fused[""]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The tensors are tiny.
    groups = defaultdict(list)
    for module_name, class_name in norm_classes():
        groups[examine(module_name, class_name)].append(class_name)

    totals = dict.fromkeys(("fused", "skipped", "wrong"), 0)
    for (status, details), names in sorted(groups.items()):
        totals[status] += len(names)
        shown = names[:3] if status == "fused" else names
        print(f"{status:8}{len(names):4}  {details}: {', '.join(shown)}")
    share = totals["fused"] / sum(totals.values())
    print(
        f"transformers {transformers.__version__}: {totals['fused']} of {sum(totals.values())} "
        f"classes fused ({share:.1%}), {totals['wrong']} wrongly"
    )
    return int(totals["wrong"] > 0 or share < TARGET)


if __name__ == "__main__":
    sys.exit(main())
