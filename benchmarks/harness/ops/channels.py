"""Group, Instance, Batch and Weight norm."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import warpnorm

from ..cases import LAYOUTS, Case, Function, Grid, Op, Operand
from .operands import inputs, parameters

GROUPS = 32  # as in diffusion U-Nets

U_NET = Grid(
    ((2, 320, 64, 64),),
    ((1, 128, 256, 256), (32, 256, 14, 14)),
    ((16, 320, 128, 128), (4, 128, 512, 512), (256, 256, 56, 56)),
    layouts=LAYOUTS,
    ranks=(3, 4, 5),
)
RESNET = replace(
    U_NET, shapes=((32, 256, 14, 14),), more_shapes=((2, 320, 64, 64), (1, 128, 256, 256))
)
WEIGHTS = Grid(((512, 512, 7),), ((4096, 4096),), ranks=(2, 3, 4, 5))


def group_operands(case: Case) -> list[Operand]:
    groups = Operand(math.gcd(GROUPS, case.shape[1]), axis=0)
    return [*inputs(case, axis=1), groups, *parameters(case, 2, axis=0)]


def instance_operands(case: Case) -> list[Operand]:
    return [*inputs(case, axis=1), Operand(None), Operand(None), *parameters(case, 2, axis=0)]


def batch_operands(case: Case, training: bool = True) -> list[Operand]:
    running = [Operand(case.random(case.shape[1]).abs(), axis=0) for _ in ("mean", "var")]
    return [*inputs(case, axis=1), *running, *parameters(case, 2, axis=0), Operand(training)]


def weight_operands(case: Case) -> list[Operand]:
    rows, *rest = case.shape
    # Results of order 1, so that a kernel that returned zeros could not pass the check.
    gain = case.random(rows, *(1 for _ in rest)) * math.sqrt(math.prod(rest))
    return [*inputs(case), Operand(gain, axis=0, learned=True), Operand(0)]


def then_silu(norm: Function) -> Function:
    return lambda *arguments: F.silu(norm(*arguments))


def channel_norms(name: str, grid: Grid, operands: Callable[[Case], list[Operand]]) -> list[Op]:
    ours, stock = getattr(warpnorm, name), getattr(F, name)
    fused = partial(ours, activation="silu")
    return [
        Op(name, "channel norms", grid, operands, ours, stock),
        Op(f"{name}_silu", "channel norms + SiLU", grid, operands, fused, then_silu(stock)),
    ]


OPS = [
    *channel_norms("group_norm", U_NET, group_operands),
    *channel_norms("instance_norm", U_NET, instance_operands),
    *channel_norms("batch_norm", RESNET, batch_operands),
    Op(
        "batch_norm_eval",
        "channel norms",
        RESNET,
        partial(batch_operands, training=False),
        warpnorm.batch_norm,
        F.batch_norm,
        (2, 0),
    ),
    Op(
        "weight_norm",
        "weight norm",
        WEIGHTS,
        weight_operands,
        warpnorm.weight_norm,
        torch._weight_norm,  # what torch.nn.utils.parametrizations.weight_norm calls
    ),
]
