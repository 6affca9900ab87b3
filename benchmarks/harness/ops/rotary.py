"""Rotary embedding. Shapes are [batch, heads, tokens, width], as views of a projection's output."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import EPS, Case, Grid, Op, Operand, Shape
from .operands import wide


def grid(shape: Shape, *more_shapes: Shape) -> Grid:
    _, heads, _, width = shape
    return Grid((shape,), more_shapes, ((8, heads, 4096, width),), ranks=(3, 4))


LLAMA = grid((1, 32, 512, 128), (1, 32, 1, 128), (4, 9, 512, 64), (1, 8, 1024, 256))
PYTHIA = grid((1, 32, 512, 80), (4, 12, 512, 64), (1, 64, 512, 96))
QWEN = grid((1, 16, 1024, 128), (1, 16, 1, 128), (4, 8, 256, 128))
FLUX = grid((1, 24, 1536, 128), (2, 16, 1024, 72))


def heads(case: Case) -> Tensor:
    *batch, count, tokens, width = case.shape
    return case.random(*batch, tokens, count, width).transpose(-2, -3)


def operands(case: Case, part: int = 1) -> list[Operand]:
    """One column in `part` turns."""
    *outer, tokens, width = case.shape
    angles = [case.random(*(1 for _ in outer), tokens, width // part) for _ in range(2)]
    return [
        Operand(heads(case), len(outer), learned=True),
        *(Operand(x, len(outer)) for x in angles),
    ]


def norm_operands(case: Case) -> list[Operand]:
    return [*operands(case), Operand(case.random(case.shape[-1]), learned=True), Operand(EPS)]


def flux_operands(case: Case) -> list[Operand]:
    input, cos, sin, *rest = norm_operands(case)
    return [input, *(replace(x, value=x.value.float()) for x in (cos, sin)), *rest]


def llama(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def pythia(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    angles = cos.shape[-1]
    return torch.cat([llama(x[..., :angles], cos, sin), x[..., angles:]], -1)


def qwen(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm comes before the heads are transposed."""
    normed = F.rms_norm(x.transpose(-2, -3), weight.shape, weight, eps)
    return llama(normed.transpose(-2, -3), cos, sin)


def flux(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float) -> Tensor:
    """All of it comes before the heads are transposed."""
    x, cos, sin = (each.transpose(-2, -3) for each in (x, cos, sin))
    x = F.rms_norm(x, weight.shape, weight, eps)
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-imaginary, real], -1).flatten(-2)
    return (wide(x) * cos + wide(turned) * sin).to(x.dtype).transpose(-2, -3)


rotary = partial(Op, family="rotary embedding", grad_outputs=lambda case: [heads(case)])

OPS = [
    rotary(
        "rotary", grid=LLAMA, operands=operands, ours=warpnorm.rotary, stock=llama, passes=(2, 2)
    ),
    rotary(
        "rotary_quarter",
        grid=PYTHIA,
        operands=partial(operands, part=4),
        ours=warpnorm.rotary,
        stock=pythia,
        passes=(2, 2),
    ),
    rotary(
        "rotary_rms_norm",
        grid=QWEN,
        operands=norm_operands,
        ours=warpnorm.rotary_rms_norm,
        stock=qwen,
    ),
    rotary(
        "rotary_rms_norm_interleaved",
        grid=FLUX,
        operands=flux_operands,
        ours=partial(warpnorm.rotary_rms_norm, interleaved=True),
        stock=flux,
    ),
]
