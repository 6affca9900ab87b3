"""Puts back the parameters that a run changes, without holding a copy of the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from warpnorm._tensors import memory_of, written_by
from warpnorm._torch_internals.ops import HigherOrderOperator, TorchDispatchMode


@contextmanager
def parameters_kept(model: nn.Module) -> Iterator[None]:
    """After the block, each has the memory, the values and the gradient that it had before."""
    before = [(each, each.data, each.grad) for each in model.parameters()]
    writes = _Writes({memory_of(data) for _, data, _ in before} - {None})
    try:
        for parameter, _, _ in before:
            parameter.grad = None
        with writes:
            yield
    finally:
        with torch.inference_mode():  # In which a parameter that was made in it can be written too.
            for target, values in reversed(writes.overwritten):
                target.copy_(values)
        for parameter, data, grad in before:
            if memory_of(parameter) != memory_of(data):
                parameter.data = data
            parameter.grad = grad


class _Writes(TorchDispatchMode):
    """Copies what an op is about to overwrite in the given memories."""

    supports_higher_order_operators = True

    def __init__(self, memories: set[Any]) -> None:
        super().__init__()
        self.memories = memories
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, Dynamo would compile nothing."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in () if isinstance(op, HigherOrderOperator) else written_by(op, args, kwargs):
            if memory_of(target) in self.memories:
                self.overwritten.append((target.detach(), target.detach().clone()))
        return op(*args, **kwargs)
