"""Measures how many of a library's RMSNorm and LayerNorm classes `warpnorm.patch` fuses.

Each fused class is then compared with its unpatched self, through the public API alone, on
random inputs and weights. Exits with 1 on a wrong match, or if transformers is under 97%.
"""

import argparse
import copy
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import warpnorm

SOURCES = {
    "transformers": ["models/*/modeling_*.py"],
    "timm": ["layers/*.py", "models/*.py"],
    "diffusers": ["models/**/*.py"],
}
TARGETS = {"transformers": 0.97}
WIDTH = 96
NEVER_RAN = "could not be checked: the original takes none of the inputs"

# Gated, adaptive and grouped forms count too. Whole layers that merely contain a norm do not.
NORM_CLASS = re.compile(
    r"^class (\w*(?:RMS_?[Nn]orm|RmsNorm|LayerNorm|L2Norm)"
    r"(?:Gated|Zero\w*|Continuous|1P|Exp|Act|2d|Fp32|NoBias)*)\(",
    re.MULTILINE,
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


def norm_classes(library: str) -> Iterator[tuple[str, str]]:
    root = Path(str(importlib.import_module(library).__file__)).parent
    for path in sorted(path for pattern in SOURCES[library] for path in root.glob(pattern)):
        for name in NORM_CLASS.findall(path.read_text(encoding="utf-8")):
            if not WHOLE_LAYER.search(name) and not name.startswith("Flax"):
                yield ".".join(path.relative_to(root.parent).with_suffix("").parts), name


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
        nn.init.normal_(tensor, std=tensor.size(-1) ** -0.5 if tensor.ndim == 2 else 1)
    return module


class Call(NamedTuple):
    input: Tensor
    others: dict[str, Tensor]  # Such as a gate, or what an adaptive norm is conditioned on.

    def to(self, dtype: torch.dtype) -> "Call":
        others = {k: v.to(dtype) if v.is_floating_point() else v for k, v in self.others.items()}
        return Call(self.input.to(dtype), others)


def inputs() -> Iterator[Tensor]:
    rows = torch.randn(4, 7, WIDTH) * torch.logspace(-3, 2, 7)[:, None]
    rows[0] += rows[0].std(-1, keepdim=True)
    rows[1, :, 5] *= 30
    yield rows
    yield rows.transpose(0, 1)
    yield torch.randn(5, WIDTH)
    yield torch.randn(2, WIDTH, 11)  # These three serve channels-first classes.
    yield torch.randn(2, WIDTH, 2, 11)
    yield torch.randn(2, WIDTH, 2, 11).contiguous(memory_format=torch.channels_last)
    yield torch.randn(2, 3, 2, WIDTH)


def calls(module: nn.Module) -> Iterator[Call]:
    """Those that the module takes: its required arguments, and each optional one in turn."""
    parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    required = [p.name for p in named if p.default is p.empty]
    choices = [required, *([*required, p.name] for p in named if p.default is None)]
    for input in inputs():
        like, batch = torch.randn_like(input), len(input)
        shapes = [(WIDTH,), (batch, WIDTH), *((batch, parts, WIDTH) for parts in (1, 3, 6))]
        kinds = [like, *map(torch.randn, shapes), torch.zeros(batch, 1, dtype=torch.long)]
        for names in choices:
            for last in kinds if names else [like]:
                call = Call(input, dict.fromkeys(names, like) | dict.fromkeys(names[-1:], last))
                with suppress(Exception):
                    module(call.input.clone(), **call.others)
                    yield call


def outcome(module: nn.Module, call: Call, autocast: bool) -> tuple[Any, Any] | None:
    """The outputs and every gradient, or None if the module refuses the call."""
    input, *others = (
        each.detach().requires_grad_(each.is_floating_point())
        for each in (call.input, *call.others.values())
    )
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            result = module(input, **dict(zip(call.others, others, strict=True)))
    except (RuntimeError, AssertionError, ValueError):
        return None
    outputs = result if isinstance(result, tuple) else [result]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    arguments = [each for each in (input, *others) if each.requires_grad]
    wrt = [*arguments, *(each for each in module.parameters() if each.requires_grad)]
    grads = torch.autograd.grad(outputs, wrt, cotangents, allow_unused=True)
    # A parameter's gradient is a sum that may cancel, so it is judged as one vector.
    of_parameters = (grad if grad is None else grad.flatten() for grad in grads[len(arguments) :])
    return outputs, [*grads[: len(arguments)], *of_parameters]


class NeverNarrowing(TorchFunctionMode):
    """Most norms cast to float32 themselves, which would keep a float64 judge from being one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cast = func in (Tensor.to, Tensor.float) and result.dtype == torch.float32
        return args[0].double() if is_cast else result


def distance(got: Tensor, expected: Tensor) -> Tensor:
    """Relative to the largest value among the features, be they last or in dimension 1."""
    dim = 1 if expected.shape[1:2] == (WIDTH,) != expected.shape[-1:] else -1
    scale = expected.double().abs().amax(dim, keepdim=True).clamp(min=1e-3)
    return ((got.double() - expected.double()).abs() / scale).max()


def disagreement(original: nn.Module, patched: nn.Module) -> str | None:
    """How the two differ, if they do."""
    taken = list(calls(original))
    for input_dtype, parameter_dtype, autocast in PRECISIONS:
        pair = [copy.deepcopy(module).to(parameter_dtype) for module in (original, patched)]
        exact = input_dtype == parameter_dtype == torch.float32
        for call in (each.to(input_dtype) for each in taken):
            if fault := disagreement_on(call, pair[0], pair[1], autocast, exact):
                shapes = [tuple(each.shape) for each in (call.input, *call.others.values())]
                return f"{fault} on {input_dtype} {shapes}, {parameter_dtype} parameters"
    return None if taken else NEVER_RAN


def disagreement_on(call: Call, original: Any, patched: Any, autocast: bool, exact: bool) -> Any:
    expected, got = (outcome(module, call, autocast) for module in (original, patched))
    if expected is None or got is None:
        return expected and "raises"
    outputs, tolerance = len(expected[0]), 1e-5 if exact else 2**-6
    results = zip([*expected[0], *expected[1]], [*got[0], *got[1]], strict=True)
    for index, (want, have) in enumerate(results):
        if want is None or have is None:
            if want is not have:
                return f"result {index} is missing"
            continue
        if (want.dtype, want.shape) != (have.dtype, have.shape):
            return "dtype or shape differs"
        if index < outputs and want.stride() != have.stride():
            return "strides differ"
        # Half-precision gradients of the originals are too noisy to compare values.
        if (index < outputs or exact) and not (error := distance(have, want)) <= tolerance:
            # Some originals overflow or round badly. Float64 decides.
            judge = copy.deepcopy(original).double()
            with NeverNarrowing():
                judged = outcome(judge, call.to(torch.float64), False)
            if not judged or not distance(have, [*judged[0], *judged[1]][index]) <= tolerance:
                return f"result {index} is off by {error:.1e}"
    return None


def runs_own_fused_norm(module: nn.Module) -> bool:
    """Its children are unpatched first, so that theirs cannot pass for it."""
    for child in module.children():
        warpnorm.unpatch(child)
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        list(calls(module))
    return any(re.match("warpnorm::.*norm", event.name) for event in profile.function_events)


def examine(module_name: str, class_name: str) -> tuple[str, str]:
    """("fused" | "skipped" | "wrong", details)"""
    try:
        original = construct(getattr(importlib.import_module(module_name), class_name))
    except Exception as error:
        return "skipped", f"could not be constructed here ({type(error).__name__})"
    patched = copy.deepcopy(original)
    report = warpnorm.patch(patched)
    if "_norm" not in report.fused.get("", "").replace("frozen batch_norm", ""):
        in_child = any("_norm" in formula for formula in report.fused.values())
        usual = "has only its child's norm fused" if in_child else "is not a norm itself"
        return "skipped", report.skipped.get("", usual)
    if fault := disagreement(original, patched):
        return "skipped" if fault == NEVER_RAN else "wrong", fault
    if not runs_own_fused_norm(patched):
        return "wrong", "is reported as fused, but runs no fused norm"
    return "fused", report.fused[""]


def meets_target(library: str) -> bool:
    groups = defaultdict(list)
    for module_name, class_name in norm_classes(library):
        groups[examine(module_name, class_name)].append(class_name)

    totals = dict.fromkeys(("fused", "skipped", "wrong"), 0)
    for (status, details), names in sorted(groups.items()):
        totals[status] += len(names)
        shown = names[:3] if status == "fused" else names
        print(f"{status:8}{len(names):4}  {details}: {', '.join(shown)}")
    share = totals["fused"] / sum(totals.values())
    print(
        f"{library} {sys.modules[library].__version__}: {totals['fused']} of "
        f"{sum(totals.values())} classes fused ({share:.1%}), {totals['wrong']} wrongly"
    )
    return totals["wrong"] == 0 and share >= TARGETS.get(library, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", choices=SOURCES, default="transformers")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The tensors are tiny.
    return int(not meets_target(parser.parse_args().library))


if __name__ == "__main__":
    sys.exit(main())
