"""What the ops' definitions share."""

import torch
from torch import Tensor

from ..cases import Case, Operand

HALVES = ("bf16", "fp16")


def inputs(case: Case, count: int = 1, axis: int = 0) -> list[Operand]:
    return [Operand(case.activations(), axis, learned=True) for _ in range(count)]


def parameters(case: Case, count: int, axis: int | None) -> list[Operand]:
    return [Operand(case.random(case.shape[1]), axis, learned=True) for _ in range(count)]


def two_gradients(case: Case) -> list[Tensor]:
    return [case.activations(), case.activations()]


def wide(tensor: Tensor) -> Tensor:
    """A model's `.float()`, which leaves the reference's float64 alone."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
