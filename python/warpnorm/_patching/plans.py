"""What a probe can find a module to be, and how the fused ops then compute it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpnorm import functional
from warpnorm._patching.facts import inverse, is_plain


class Norm(NamedTuple):
    """LayerNorm or RMSNorm over the dimensions that are innermost in the output's memory."""

    centered: bool
    shape: tuple[int, ...] | None  # None: the last dimension, of any size.
    weight: str | None  # Attribute names.
    bias: str | None
    eps: float
    weight_offset: float
    round_before_scale: bool
    out_dtype: torch.dtype
    order: tuple[int, ...] | None  # The output's memory order. None: contiguous.


class Activation(NamedTuple):
    kind: str
    out_dtype: torch.dtype
    order: tuple[int, ...] | None


class Gated(NamedTuple):
    """The children in `tail`, in turn, applied to activation(gate) * up."""

    projections: tuple[str, ...]  # In call order: two, or one that packs both halves.
    gate_first: bool
    activation: str | None  # The child that activates the gate, or
    kind: str | None  # the kind of the function that does.
    tail: tuple[str, ...]


def run_norm(plan: Norm, module: Any, input: Tensor) -> Tensor | None:
    """The fused result, or None if these tensors are not what the plan is for."""
    weight = None if plan.weight is None else getattr(module, plan.weight)
    bias = None if plan.bias is None else getattr(module, plan.bias)
    rows = input if plan.order is None else input.permute(plan.order)
    shape = list(plan.shape or rows.shape[-1:])
    if list(rows.shape[-len(shape) :]) != shape:
        return None
    for each in (weight, bias):
        if each is not None and not (is_plain(each) and each.device == input.device):
            return None
    options: dict[str, Any] = {"weight_offset": plan.weight_offset, "out_dtype": plan.out_dtype}
    if plan.centered:
        output = functional.layer_norm(rows, shape, weight, bias, plan.eps, **options)
    else:
        options["round_before_scale"] = plan.round_before_scale
        output = functional.rms_norm(rows, shape, weight, plan.eps, **options)
    return _laid_out(output, plan.order)


def run_activation(plan: Activation, input: Tensor) -> Tensor:
    rows = input if plan.order is None else input.permute(plan.order)
    return _laid_out(functional.activation(rows.to(plan.out_dtype), plan.kind), plan.order)


def _laid_out(output: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """Restores the original's strides, which the caller's `view` may rely on."""
    output = output.contiguous()
    return output if order is None else output.permute(inverse(order))
