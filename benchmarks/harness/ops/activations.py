"""Activations, plain and gated."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import Function, Grid, Op
from .operands import inputs

GPU_SHAPES = ((16384, 14336),)
PLAIN = Grid(((512, 3072),), ((1, 11008), (2048, 11008)), GPU_SHAPES)  # BERT's
GATED = Grid(((1, 11008), (256, 11008)), ((512, 3072), (2048, 11008)), GPU_SHAPES)  # Llama's


def plain(name: str, family: str, ours: Function, stock: Function) -> Op:
    return Op(name, family, PLAIN, inputs, ours, stock)


def gated(name: str, ours: Function, activation: Function) -> Op:
    def stock(gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate) * up

    return Op(name, "gated activations", GATED, partial(inputs, count=2), ours, stock, (3, 5))


OPS = [
    plain("relu", "ReLU", warpnorm.relu, F.relu),
    plain("gelu", "GELU and SiLU", warpnorm.gelu, F.gelu),
    plain(
        "gelu_tanh",
        "GELU and SiLU",
        partial(warpnorm.gelu, approximate="tanh"),
        partial(F.gelu, approximate="tanh"),
    ),
    plain("silu", "GELU and SiLU", warpnorm.silu, F.silu),
    gated("swiglu", warpnorm.swiglu, F.silu),
    gated("geglu", warpnorm.geglu, F.gelu),
]
