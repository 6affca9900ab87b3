"""A case's tensors, and the call that runs a function on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .cases import Case, Function, Operand


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Workload:
    operands: list[Operand]
    grad_outputs: list[Tensor]  # none for a forward pass alone

    @staticmethod
    def forward(case: Case) -> "Workload":
        torch.manual_seed(0)
        return Workload(case.op.operands(case), [])

    def with_backward(self, case: Case) -> "Workload":
        return replace(self, grad_outputs=[case.activations() for _ in range(case.op.outputs)])

    def clone(self) -> "Workload":
        operands = [
            replace(operand, value=operand.value.clone())
            if isinstance(operand.value, Tensor)
            else operand
            for operand in self.operands
        ]
        return Workload(operands, [grad.clone() for grad in self.grad_outputs])

    def bind(self, function: Function) -> Callable[[], Any]:
        """A call that returns the outputs, then any gradients of the learned operands."""
        if not self.grad_outputs:
            return partial(function, *(operand.value for operand in self.operands))
        arguments = [
            operand.value.detach().requires_grad_() if operand.learned else operand.value
            for operand in self.operands
        ]
        leaves = [x for x, operand in zip(arguments, self.operands, strict=True) if operand.learned]

        def step() -> tuple[Tensor, ...]:
            outputs = as_tuple(function(*arguments))
            return outputs + torch.autograd.grad(outputs, leaves, self.grad_outputs)

        return step
