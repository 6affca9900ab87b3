"""An RMSNorm whose rows are quantised, each by its largest magnitude."""

import math
import operator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.fusion import Declined, Derived, Fusion
from warpnorm._fusing.operands import normalized_dims, number, uncast, unclamp
from warpnorm._fusing.spellings import bind, op_of
from warpnorm._fusing.values import example, is_float_tensor
from warpnorm._tensors import is_in_memory
from warpnorm._torch_internals.tracing import compiling_here

_LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127}
_OWN_FLOOR = torch.finfo(torch.float32).tiny  # Of the op's scale.
_RARE_PEAK = 0.01  # A row's peak is 1 or more times its weights, so few rows fall below this.


def norm_then_quantize(node: Node) -> Fusion | None:
    """`(y / scale).to(dtype)`, for `y = rms_norm(x)` and `scale = y.abs().amax(-1) / largest`"""
    cast = op_of(node)
    if not cast or cast.name != "cast" or not is_float_tensor(cast.input):
        return None
    if (largest := _LARGEST.get(dtype := example(node).dtype)) is None:
        return None
    fusion = Fusion(functional.quantized_rms_norm, {}, [node])
    quotient = _before_rounding(cast.input, largest, dtype, fusion)
    divide = bind(quotient, "div", "input other")
    if not (divide and is_float_tensor(divide.input) and is_float_tensor(divide.other)):
        return None
    normed, scale = uncast(divide.input, fusion.steps), divide.other
    scaled, floor = _scaled_from(scale, largest, fusion) or (None, 0.0)
    if example(scale).dtype != torch.float32 or scaled is not normed:
        return None
    fusion.results.append(scale)
    fusion.steps += [quotient, normed]

    norm: Any = normed
    if normed.target is operator.getitem and normed.args[1] == 0:
        norm = normed.args[0]
        if norm.target is not functional.add_rms_norm or norm.kwargs.get("dropout"):
            return None
        sums = [user for user in norm.users if user.args[1:] == (1,)]
        if norm.kwargs["residual"] is None or len(sums) > 1:
            return None
        fusion.results += sums
        fusion.steps.append(norm)
    elif norm.target is not functional.rms_norm:
        return None
    if len(normalized_dims(norm)) > 1:
        return None
    if example(normed).requires_grad:
        raise Declined("quantises a value that requires a gradient")
    kept = ("input", "normalized_shape", "weight", "eps", "residual", "weight_offset")
    fusion.arguments = {key: norm.kwargs[key] for key in kept if key in norm.kwargs}
    if (factor := norm.kwargs.get("branch_scale")) is not None:  # Which this op does not take.
        fusion.arguments["input"] = Derived(operator.mul, (norm.kwargs["input"], factor))
    fusion.arguments["dtype"] = dtype
    if floor > _OWN_FLOOR:
        if not example(normed).is_cpu or floor * largest > _RARE_PEAK:
            raise Declined("is quantised with a floor of its own under the scale")
        fusion.function, fusion.arguments["floor"] = quantized_above_floor, floor
    return fusion


def quantized_above_floor(
    input: Tensor, floor: float, dtype: torch.dtype, residual: Tensor | None = None, **norm: Any
) -> tuple[Tensor, ...]:
    """The op, unless a row's scale is under `floor`. On a GPU that check would wait for it."""
    if not compiling_here() and is_in_memory(input):
        results = functional.quantized_rms_norm(input, residual=residual, dtype=dtype, **norm)
        with suppress(RuntimeError):  # Within vmap, no value can be read.
            if not (results[1] < floor).any():
                return results
    summed = input if residual is None else input + residual
    normed = functional.rms_norm(summed, out_dtype=torch.float32, **norm)
    scale = (normed.abs().amax(-1, keepdim=True) / _LARGEST[dtype]).clamp(min=floor)
    codes = normed / scale if dtype.is_floating_point else (normed / scale).round()
    return (codes.to(dtype), scale) if residual is None else (codes.to(dtype), scale, summed)


QUANTIZERS = (functional.quantized_rms_norm, quantized_above_floor)


def _before_rounding(node: Node, largest: int, dtype: torch.dtype, fusion: Fusion) -> Any:
    """A cast to an integer truncates, so that needs `round`. A clamp to the range is idle."""
    rounds = False
    while True:
        node, low, high = unclamp(node, fusion.steps, fusion.numbers)
        if (low is not None and low > -largest) or (high is not None and high < largest):
            return None
        if not (op := bind(node, "round", "input")):
            return node if rounds != dtype.is_floating_point else None
        fusion.steps.append(node)
        node, rounds = op.input, True


def _scaled_from(scale: Node, largest: int, fusion: Fusion) -> tuple[Node, float] | None:
    """The `y` of `y.abs().amax(-1, True) / largest`, and the least that clamps let that be."""
    passed: list[Node] = []
    node, floor, ceiling = unclamp(scale, passed, fusion.numbers)
    divide = bind(node, "div", "input other")
    if ceiling is not None or not (op := divide or bind(node, "mul", "input other")):
        return None
    factor = number(op.other, fusion.numbers)
    if not math.isclose(factor, largest if divide else 1 / largest, rel_tol=1e-7):
        return None
    passed.append(node)
    peak, peak_floor, ceiling = unclamp(op.input, passed, fusion.numbers)
    magnitudes = _row_maximum_of(uncast(peak, passed), passed)
    op = bind(magnitudes := magnitudes and uncast(magnitudes, passed), "abs", "input")
    if ceiling is not None or not op:
        return None
    fusion.steps += [*passed, magnitudes]  # type: ignore[list-item]
    return uncast(op.input, fusion.steps), max(floor or 0.0, (peak_floor or 0.0) / largest)


def _row_maximum_of(node: Node, passed: list[Node]) -> Node | None:
    op, name = op_of(node), "amax"
    if op and (op.name, *op.args[1:]) in (("getitem", 0), ("getattr", "values")):
        passed.append(node)
        node, name = op.input, "max"
        passed += (user for user in node.users if not user.users)  # The indices.
    given = bind(node, name, "input dim", keepdim=False)
    if not (given and given.keepdim and is_float_tensor(given.input)):
        return None
    dims = list(given.dim) if isinstance(given.dim, (list, tuple)) else [given.dim]
    passed.append(node)
    return given.input if dims in ([-1], [example(given.input).ndim - 1]) else None
