"""LayerNorm and RMSNorm, as torch has them and as models call them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import EPS, Case, Function, Grid, Op, Operand, Shape
from .operands import HALVES, inputs, parameters, two_gradients, wide

# One token of a large model, a batch of BERT's, and a prompt.
ROWS = Grid(
    ((1, 4096), (512, 768), (1024, 4096)),
    ((32, 4096), (16384, 128), (8192, 4096), (64, 65536)),
    (*((32768, width) for width in (256, 1024, 4096, 8192, 16384)), (524288, 128), (4096, 65536)),
)
PROMPT = Grid(((1024, 2304),), ((1, 2304), (8192, 4096)), ((32768, 4096),))


def row_operands(case: Case, *, addends: int, affine: int) -> list[Operand]:
    width = Operand(case.shape[1:])
    return [*inputs(case, addends), width, *parameters(case, affine, axis=None), Operand(EPS)]


def after_add(norm: Function) -> Function:
    def add_norm(input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        summed = input + residual
        return norm(summed, *rest), summed

    return add_norm


def row_norms(name: str, affine: int) -> list[Op]:
    ours, fused, stock = getattr(warpnorm, name), getattr(warpnorm, f"add_{name}"), getattr(F, name)
    one, two = (partial(row_operands, addends=addends, affine=affine) for addends in (1, 2))
    return [
        Op(name, "row norms", ROWS, one, ours, stock),
        Op(f"add_{name}", "row norms", ROWS, two, fused, after_add(stock), (4, 4), two_gradients),
    ]


def in_fp32(operands: list[Operand], *positions: int) -> list[Operand]:
    return [
        replace(operand, value=operand.value.float()) if position in positions else operand
        for position, operand in enumerate(operands)
    ]


def gemma_rms_norm(input: Tensor, shape: Shape, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(wide(input), shape, 1 + wide(weight), eps).to(input.dtype)


def mixed_layer_norm(input: Tensor, *rest: Any) -> Tensor:
    """Only on a CPU does torch take fp32 parameters with a half input."""
    return F.layer_norm(wide(input) if input.is_cuda else input, *rest).to(input.dtype)


def mixed_rms_norm(input: Tensor, *rest: Any) -> Tensor:
    return F.rms_norm(wide(input), *rest).to(input.dtype)


def add_rms_norm_to_wide_stream(
    input: Tensor, residual: Tensor, shape: Shape, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return F.rms_norm(summed, shape, wide(weight), eps).to(input.dtype), summed


def mixed(name: str, operands: Function, ours: Function, stock: Function, **fields: Any) -> Op:
    grid = replace(PROMPT, dtypes=HALVES)
    return Op(name, "row norms, mixed types", grid, operands, ours, stock, **fields)


OPS = [
    *row_norms("layer_norm", affine=2),
    *row_norms("rms_norm", affine=1),
    Op(
        "rms_norm_offset",
        "row norms",
        PROMPT,
        partial(row_operands, addends=1, affine=1),
        partial(warpnorm.rms_norm, weight_offset=1.0),
        gemma_rms_norm,
    ),
    mixed(
        "layer_norm_fp32_weight",
        lambda case: in_fp32(row_operands(case, addends=1, affine=2), 2, 3),
        warpnorm.layer_norm,
        mixed_layer_norm,
    ),
    mixed(
        "rms_norm_fp32_weight",
        lambda case: in_fp32(row_operands(case, addends=1, affine=1), 2),
        warpnorm.rms_norm,
        mixed_rms_norm,
    ),
    mixed(
        "add_rms_norm_fp32_stream",
        lambda case: in_fp32(row_operands(case, addends=2, affine=1), 1),
        warpnorm.add_rms_norm,
        add_rms_norm_to_wide_stream,
        passes=(6, 8),
        grad_outputs=lambda case: [case.activations(), case.activations().float()],
    ),
]
