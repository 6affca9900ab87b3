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

    @property
    def values(self) -> list[Any]:
        return [operand.value for operand in self.operands]

    def with_backward(self, case: Case) -> "Workload":
        """Unchanged for an op that has no backward."""
        return replace(self, grad_outputs=case.op.grad_outputs(case) if case.op.passes[1] else [])

    def with_values(self, values: list[Any]) -> "Workload":
        pairs = zip(self.operands, values, strict=True)
        return replace(self, operands=[replace(operand, value=value) for operand, value in pairs])

    def clone(self) -> "Workload":
        values = [x.clone() if isinstance(x, Tensor) else x for x in self.values]
        return replace(
            self.with_values(values), grad_outputs=[*map(torch.clone, self.grad_outputs)]
        )

    def bind(self, function: Function) -> Callable[[], Any]:
        """A call that returns the outputs, then any gradients of the learned operands."""
        if not self.grad_outputs:
            return partial(function, *self.values)
        arguments = [
            operand.value.detach().requires_grad_() if operand.learned else operand.value
            for operand in self.operands
        ]
        leaves = [x for x, operand in zip(arguments, self.operands, strict=True) if operand.learned]

        def step() -> tuple[Tensor, ...]:
            outputs = as_tuple(function(*arguments))
            return outputs + torch.autograd.grad(outputs, leaves, self.grad_outputs)

        return step
