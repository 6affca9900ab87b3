"""Cross-entropy over a language model's vocabulary.

Each row's loss is returned, so that every result belongs to one row and can be checked on a sample.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import Case, Grid, Op, Operand
from .operands import inputs, wide

GPU_SHAPES = ((8192, 128256),)
VOCABULARIES = Grid(((1024, 50257), (512, 151936)), ((128, 32000),), GPU_SHAPES)  # GPT-2's, Qwen's
GEMMA = Grid(((256, 262144),), (), GPU_SHAPES)


def operands(case: Case) -> list[Operand]:
    rows, classes = case.shape
    return [*inputs(case), Operand(torch.randint(classes, (rows,), device=case.device), 0)]


def grad_outputs(case: Case) -> list[Tensor]:
    return [torch.randn(case.shape[0], device=case.device)]


def loss(name: str, grid: Grid, softcap: float | None = None) -> Op:
    def stock(logits: Tensor, target: Tensor) -> Tensor:
        z = wide(logits) if softcap is None else softcap * torch.tanh(wide(logits) / softcap)
        return F.cross_entropy(z, target, reduction="none")

    ours = partial(warpnorm.cross_entropy, reduction="none", softcap=softcap)
    return Op(name, "cross-entropy", grid, operands, ours, stock, (1, 2), grad_outputs)


OPS = [loss("cross_entropy", VOCABULARIES), loss("cross_entropy_softcap", GEMMA, 30.0)]
