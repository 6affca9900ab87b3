"""Calls on tensors as the ops of `_fusing.logits`, and the fused loss that they come to."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from warpnorm._fusing.fusion import Derived
from warpnorm._fusing.logits import HEADS, RECASTS, STEPS, Logits, Loss
from warpnorm._fusing.spellings import Op

_SPELLINGS = {
    "cast": ("to", "float", "type_as"),
    "mul": ("mul", "__mul__", "__rmul__"),
    "div": ("div", "__truediv__"),
    "add": ("add", "__add__"),
    "matmul": ("matmul", "__matmul__"),
    "getitem": ("__getitem__",),
}
_NAMES = {
    getattr(space, spelling): name
    for name in (*STEPS, *HEADS, "dropout", "cross_entropy")
    for spelling in _SPELLINGS.get(name, [name])
    for space in (torch, Tensor, F)
    if callable(getattr(space, spelling, None))
}


def op_for(function: Any, args: Any, kwargs: dict[str, Any]) -> Op:
    """It has no name unless it is a head, a step, a dropout or the loss."""
    return Op(_NAMES.get(function, "") if args else "", tuple(args), kwargs, in_place=False)


# A token for a tensor, and one for each that it has come through since the head.
Lineage = tuple[object, ...]


def lineage_after(op: Op, lineage: Lineage) -> Lineage:
    """That of the op's result, from its first operand's. A cast or a reshape keeps the token."""
    return lineage if op.name in RECASTS else (object(), *lineage)


def evaluate(argument: Any) -> Any:
    if not isinstance(argument, Derived):
        return argument
    return argument.function(*map_aggregate(argument.args, evaluate))


def result_type(input: Tensor, under_autocast: torch.dtype) -> torch.dtype:
    """That of an op which autocast runs in that type."""
    is_cast = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
    return under_autocast if is_cast else input.dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = tensor.device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def fused_loss(
    logits: Logits, loss: Loss, on_rows: Callable[[Tensor], Tensor] = lambda rows: rows
) -> Tensor | None:
    """In the type and shape of torch's. `on_rows` is applied to the op's input."""
    if (call := logits.call(loss)) is None:
        return None
    function, arguments = call[0], {key: evaluate(value) for key, value in call[1].items()}
    arguments["input"] = on_rows(arguments["input"])
    with nullcontext() if logits.weight is None else without_autocast(loss.input):
        result = function(**arguments)
    result = result.to(result_type(loss.input, torch.float32))
    return result.view(loss.target.shape) if result.ndim and loss.target.ndim > 1 else result
