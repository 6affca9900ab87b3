"""Finds the norm or activation that a module without children computes."""

from collections.abc import Iterator
from itertools import cycle, permutations, product
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpnorm._patching.facts import Facts, Situation, inverse, memory_order
from warpnorm._patching.plans import Activation, Norm, run_activation, run_norm
from warpnorm._patching.stand_in import Call, Recorder, Refusal, look_up, stand_in

# None of these branches on values, depends on sizes, draws random numbers or cuts the gradient.
# So agreement at every scale carries over to other inputs, and to the gradients.
_ARITHMETIC = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "neg", "mul", "rmul", "imul"),
    *("div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv", "reciprocal"),
    *("pow", "square", "sqrt", "rsqrt"),
    *("to", "type", "type_as", "float", "double", "permute", "transpose", "movedim", "contiguous"),
    *("dtype", "device", "is_cuda", "is_cpu", "dim", "ndim"),
}
_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "layer_norm", "rms_norm"}
_CURVES = {"erf", "tanh", "sigmoid", "relu", "gelu", "silu"}
_ALLOWED = _ARITHMETIC | _REDUCTIONS | _CURVES

_KINDS = ("gelu", "gelu_tanh", "silu", "quick_gelu", "relu", "relu2")

# The first scale tells most formulas apart. The small ones show eps, and where it is added.
_SCALES = (3, 0.3, 1e-2, 1e-3, 1e-4, 30, 1e3)
_SCALES_PAST_FP16 = (1e-6, 1e-10, 1e-14, 1e6, 1e10)

# A module that fixes no width must match at each of these.
_FREE_WIDTHS = (48, 19)


class _Run(NamedTuple):
    """What the original forward did on the probe's inputs."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    tensors: dict[str, Tensor]  # The attributes that it computed with.
    calls: list[Call]
    tolerance: float


def probe_leaf(cls: type[nn.Module], facts: Facts, situation: Situation) -> Norm | Activation:
    shape = _normalized_shape(facts)
    try:
        return _probe(cls, facts, situation, shape, channels_first=False)
    except (Refusal, RuntimeError) as refusal:
        if shape is None or len(shape) > 1 or len(situation.order) < 3:
            raise
        try:
            return _probe(cls, facts, situation, shape, channels_first=True)
        except (Refusal, RuntimeError):
            raise refusal from None


def _normalized_shape(facts: Facts) -> tuple[int, ...] | None:
    match look_up(facts, "normalized_shape"):
        case ("sequence", *sizes) if all(size[0] == "constant" for size in sizes):
            return tuple(size[1] for size in sizes) or None
    match look_up(facts, "weight"):
        case ("tensor", _, (_, _, *_), _):
            raise Refusal("has a weight of more than one dimension")
    # A weight under another name becomes a fact when forward reads it, and the probe restarts.
    for _, fact in facts:
        match fact:
            case ("tensor", _, (width,), _) if width > 1:
                return (width,)
    return None


def _probe(
    cls: type[nn.Module],
    facts: Facts,
    situation: Situation,
    shape: tuple[int, ...] | None,
    channels_first: bool,
) -> Norm | Activation:
    # Half precision cannot tell similar formulas apart, so the formula is found in fp32 first.
    actual = _run(cls, facts, situation, shape, channels_first)
    precise = actual
    if actual.tolerance > _tolerance(torch.float32):
        precise = _run(cls, facts, situation, shape, channels_first, in_fp32=True)
        if precise.outputs[0].dtype != torch.float32:
            raise Refusal("rounds too coarsely to be identified")

    found = next((plan for plan in _guesses(precise, shape) if _agrees(plan, precise)), None)
    if found is None:
        raise Refusal("computes none of the fused formulas")

    plan = found._replace(out_dtype=actual.outputs[0].dtype, order=_order(actual))
    if isinstance(plan, Norm) and not plan.centered and plan.weight and actual is not precise:
        roundings = (plan, plan._replace(round_before_scale=True))
        plan = min(roundings, key=lambda option: _distance(option, actual))
    if not _agrees(plan, actual):
        raise Refusal(f"differs from the fused formula in {situation.dtype}")
    return plan


def _run(
    cls: type[nn.Module],
    facts: Facts,
    situation: Situation,
    shape: tuple[int, ...] | None,
    channels_first: bool,
    in_fp32: bool = False,
) -> _Run:
    if in_fp32:
        situation = situation._replace(dtype=torch.float32, autocast=None)
    generator = torch.Generator().manual_seed(0)
    inputs = list(_inputs(situation, shape, channels_first, generator))
    tensors = {}
    for name, fact in facts:
        match fact:
            case ("tensor", dtype, sizes, is_parameter) if sizes == shape:
                signs = _uniform(sizes, -1, 1, generator).sign()
                values = signs * _uniform(sizes, 0.5, 1.5, generator)
                values = values.to(situation.device, torch.float32 if in_fp32 else dtype)
                tensors[name] = nn.Parameter(values, False) if is_parameter else values

    def tensor(name: str) -> Tensor:
        if name not in tensors:
            raise Refusal(f"has a {name} that is not a norm's weight or bias")
        return tensors[name]

    def child(name: str) -> None:
        raise Refusal(f"calls its child {name}")

    module = stand_in(cls, facts, tensor, child)
    autocast = situation.autocast
    show_width = shape is not None and not channels_first
    with (
        torch.autocast(situation.device.type, autocast, enabled=autocast is not None),
        Recorder(_ALLOWED, inputs, tensors.values(), show_width) as recorder,
    ):
        outputs = [cls.forward(module, input) for input in inputs]
    for input, output in zip(inputs, outputs, strict=True):
        if type(output) is not Tensor or output.shape != input.shape:
            raise Refusal("does not return one tensor of its input's shape")

    used = {name: each for name, each in tensors.items() if id(each) in recorder.operands}
    dtypes = [each.dtype for each in (inputs[0], outputs[0], *used.values())]
    tolerance = max(map(_tolerance, [*dtypes, autocast or situation.dtype]))
    return _Run(inputs, outputs, used, recorder.calls, tolerance)


def _inputs(
    situation: Situation,
    shape: tuple[int, ...] | None,
    channels_first: bool,
    generator: torch.Generator,
) -> Iterator[Tensor]:
    """One for each scale, with a different mean in each row."""
    scales = _SCALES if situation.dtype == torch.float16 else _SCALES + _SCALES_PAST_FP16
    for scale, width in zip(scales, cycle(_FREE_WIDTHS)):
        sizes = _input_sizes(len(situation.order), shape or (width,), channels_first)
        means = _uniform((*sizes[:-1], 1), 0.2, 0.8, generator)
        values = (_uniform(sizes, -1.5, 1.5, generator) + means) * scale
        stored = values.permute(situation.order).contiguous()
        yield stored.to(situation.device, situation.dtype).permute(inverse(situation.order))


def _uniform(sizes: tuple[int, ...], low: float, high: float, generator: torch.Generator) -> Tensor:
    return torch.empty(sizes, dtype=torch.float32).uniform_(low, high, generator=generator)


def _input_sizes(rank: int, widths: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
    if rank < len(widths):
        raise Refusal(f"normalises more than {rank} dimensions")
    batch = tuple(2 + dim % 2 for dim in range(rank - len(widths)))
    return (*batch[:1], *widths, *batch[1:]) if channels_first else (*batch, *widths)


def _tolerance(dtype: torch.dtype) -> float:
    # A formula spelt out in a half type rounds several times.
    return max(1e-5, 4 * torch.finfo(dtype).eps)


def _order(run: _Run) -> tuple[int, ...] | None:
    return None if run.outputs[0].is_contiguous() else memory_order(run.outputs[0])


def _guesses(run: _Run, shape: tuple[int, ...] | None) -> Iterator[Norm | Activation]:
    names = {call.name for call in run.calls}
    layout = (run.outputs[0].dtype, _order(run))
    if not names & _REDUCTIONS:
        if not run.tensors:
            yield from (Activation(kind, *layout) for kind in _KINDS)
        return
    if names & _CURVES or len(run.tensors) > 2:
        return

    numbers = [arg for call in run.calls for arg in (*call.args, *call.kwargs.values())]
    seen = [number for number in numbers if isinstance(number, float) and 0 <= number <= 1]
    epsilons = dict.fromkeys([*seen, torch.finfo(run.inputs[0].dtype).eps, 0.0])
    roles = dict.fromkeys(permutations([*run.tensors, None, None][:2]))
    for centered, (weight, bias), eps, offset in product(
        (False, True), roles, epsilons, (0.0, 1.0)
    ):
        if (centered or bias is None) and (weight or not offset):
            yield Norm(centered, shape, weight, bias, float(eps), offset, False, *layout)


def _fused(plan: Norm | Activation, run: _Run, input: Tensor) -> Tensor | None:
    if isinstance(plan, Activation):
        return run_activation(plan, input)
    return run_norm(plan, SimpleNamespace(**run.tensors), input)


def _agrees(plan: Norm | Activation, run: _Run) -> bool:
    for input, expected in zip(run.inputs, run.outputs, strict=True):
        got = _fused(plan, run, input)
        if got is None or (got.dtype, got.stride()) != (expected.dtype, expected.stride()):
            return False
        if not torch.allclose(got.double(), expected.double(), run.tolerance, run.tolerance):
            return False
    return True


def _distance(plan: Norm | Activation, run: _Run) -> float:
    got = _fused(plan, run, run.inputs[0])
    return float("inf") if got is None else (got - run.outputs[0]).abs().sum().item()
