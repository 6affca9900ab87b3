"""Norms of a sum whose branch is scaled: LayerScale, and the gate of a DiT block."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import EPS, Case, Grid, Op, Operand
from .fusions import DIT, modulated_operands
from .operands import inputs, parameters, two_gradients
from .rows import row_operands

# DINOv2's base and large models, on 8 images.
VIT = Grid(((2056, 768),), ((2056, 1024),), ((32896, 1536),))
PASSES = (4, 6)


def layer_scale(name: str, affine: int) -> Op:
    def operands(case: Case) -> list[Operand]:
        return [*row_operands(case, addends=2, affine=affine), *parameters(case, 1, axis=None)]

    def ours(*values: Any) -> Any:
        return getattr(warpnorm, f"add_{name}")(*values[:-1], branch_scale=values[-1])

    def stock(input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        summed = input * rest[-1] + residual
        return getattr(F, name)(summed, *rest[:-1]), summed

    family = "scaled residuals"
    return Op(f"add_{name}_scaled", family, VIT, operands, ours, stock, PASSES, two_gradients)


def gated(name: str) -> Op:
    def operands(case: Case) -> list[Operand]:
        residual, scale, shift = modulated_operands(case)
        gate = Operand(case.random(*scale.value.shape), 0, learned=True)
        return [*inputs(case), residual, gate, scale, shift]

    def ours(input: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
        norm = getattr(warpnorm, f"add_modulated_{name}")
        return norm(input, residual, scale, shift, eps=EPS, branch_scale=gate)

    def stock(input: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
        summed = input * gate + residual
        return getattr(F, name)(summed, input.shape[-1:], eps=EPS) * (1 + scale) + shift, summed

    family = "scaled residuals"
    return Op(f"add_modulated_{name}", family, DIT, operands, ours, stock, PASSES, two_gradients)


OPS = [
    layer_scale("layer_norm", affine=2),
    layer_scale("rms_norm", affine=1),
    gated("layer_norm"),
    gated("rms_norm"),
]
