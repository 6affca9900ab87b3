"""What lies between a model's head and its cross-entropy, as arguments of the fused losses.

    logits = F.linear(hidden, weight)                  Logits(hidden, weight)
    logits = 30 * torch.tanh(logits / 30)              Logits(hidden, weight, scale=30, inner=1/30)
    logits = logits[:, :-1].float().view(-1, classes)  Logits(hidden[:, :-1], weight, ...)

A step that moves rows is done to the head's input instead. The operands are a graph's nodes for the
backend, and tensors for `patch`.
"""

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from warpnorm import functional
from warpnorm._fusing.fusion import Derived, nodes_in
from warpnorm._fusing.spellings import Op
from warpnorm._fusing.values import HALVES, example, same_sizes

HEADS = ("linear", "matmul")
_RESHAPES = ("view", "reshape", "flatten")
_TRANSPOSES = ("transpose", "permute", "movedim")
MOVES = ("getitem", "contiguous", *_RESHAPES, *_TRANSPOSES)
ARITHMETIC = ("mul", "div", "tanh", "add")
# Their result is still the same logits: all of them, with their values.
RECASTS = ("cast", "contiguous", *_RESHAPES, *_TRANSPOSES)
STEPS = ("cast", *MOVES, *ARITHMETIC)

_SIGNATURE = inspect.signature(F.cross_entropy)


def value_of(operand: Any) -> Any:
    return example(operand) if isinstance(operand, Node) else operand


class Loss(NamedTuple):
    """A call of `F.cross_entropy` that the fused ops can take."""

    input: Any
    target: Any
    options: dict[str, Any]


def loss_of(op: Op) -> Loss | None:
    """None also for a call that torch refuses, which then gets torch's own error."""
    if op.name != "cross_entropy":
        return None
    call = _SIGNATURE.bind(*op.args, **op.kwargs)
    call.apply_defaults()
    given = call.arguments
    options = {key: given.pop(key) for key in ("ignore_index", "reduction", "label_smoothing")}
    loss = Loss(given.pop("input"), given.pop("target"), options)
    input, target = value_of(loss.input), value_of(loss.target)
    is_taken = (
        all(rest is None for rest in given.values())  # Class weights, and the legacy reductions.
        and type(options["ignore_index"]) is int
        and options["reduction"] in ("mean", "sum", "none")
        and type(options["label_smoothing"]) in (int, float)
        and 0 <= options["label_smoothing"] <= 1
        and isinstance(target, Tensor)
        and (target.dtype, target.device) == (torch.int64, input.device)
        and input.ndim > 1
        and same_sizes(target.shape, [input.size(0), *input.shape[2:]])
        and not any(same_sizes([size], [0]) for size in input.shape)
    )
    return loss if is_taken else None


@dataclass(frozen=True)
class Logits:
    """`scale * z`, or `scale * tanh(inner * z)`, where `z` is `source` or a linear map of it."""

    source: Any
    weight: Any = None
    bias: Any = None
    dtype: torch.dtype | None = None  # The head's.
    axis: int = -1  # That of the classes.
    is_reshaped: bool = False  # The rows are then `source`'s in order, but not in its shape.
    scale: float = 1.0
    inner: float | None = None

    @staticmethod
    def of_head(op: Op, dtype: torch.dtype) -> "Logits | None":
        """`dtype` is that of the result, to which autocast may have brought the operands."""
        names = {"linear": ("input", "weight", "bias"), "matmul": ("input", "other")}.get(op.name)
        given = dict(zip(names or (), op.args, strict=False)) | op.kwargs
        if not names or op.in_place or given.keys() - {*names}:
            return None
        input, weight, bias = given["input"], given[names[1]], given.get("bias")
        if value_of(input).ndim < 2 or value_of(weight).ndim != 2:
            return None
        if bias is not None and not same_sizes(value_of(bias).shape, value_of(weight).shape[:1]):
            return None
        input, weight, bias = (_in_type(x, dtype) for x in (input, weight, bias))
        weight = weight if op.name == "linear" else Derived(Tensor.t, (weight,))
        return Logits(input, weight, bias, dtype)

    def after(self, op: Op, before: Tensor, result: Tensor) -> "Logits | None":
        """These logits once they are the op's first operand, if the fused losses can follow."""
        if op.in_place or result.ndim < 2 or (op.kwargs and op.name not in ("cast", *_RESHAPES)):
            return None
        rest = op.args[1:]
        if op.name == "cast":
            widens = before.dtype in HALVES and result.dtype == torch.float32
            is_exact = widens or result.dtype == before.dtype
            return self if is_exact and result.device == before.device else None
        if op.name == "contiguous":
            return self
        if op.name in _RESHAPES:
            keeps_rows = self.axis == -1 and same_sizes(before.shape[-1:], result.shape[-1:])
            is_exact = result.dtype == before.dtype
            return replace(self, is_reshaped=True) if keeps_rows and is_exact else None
        if op.name in MOVES and (self.is_reshaped or any(nodes_in(rest))):
            return None
        if op.name in _TRANSPOSES:
            return self._transposed(getattr(Tensor, op.name), rest, before.ndim)
        if op.name == "getitem":
            return self._sliced(rest[0], before.ndim)
        if op.name == "tanh":
            return replace(self, scale=1.0, inner=self.scale) if self.inner is None else None
        if op.name in ("mul", "div") and type(rest[0]) in (int, float) and 0 < rest[0] < math.inf:
            factor = rest[0] if op.name == "mul" else 1 / rest[0]
            return replace(self, scale=self.scale * factor)
        return self._with_bias(rest[0], before, result) if op.name == "add" else None

    def _transposed(self, function: Callable[..., Tensor], dims: Any, rank: int) -> "Logits":
        sizes = [1] * rank
        sizes[self.axis] = 2
        axis = function(torch.empty(sizes, device="meta"), *dims).shape.index(2) - rank
        return replace(self, source=Derived(function, (self.source, *dims)), axis=axis)

    def _sliced(self, index: Any, rank: int) -> "Logits | None":
        index = list(index) if type(index) is tuple else [index]
        if self.axis != -1 or not all(map(_is_plain_index, index)) or index.count(...) > 1:
            return None
        gap = index.index(...) if ... in index else len(index)
        before, after = index[:gap], index[gap + 1 :]
        *rows, classes = before + [slice(None)] * (rank - len(before) - len(after)) + after
        if type(classes) is not slice:
            return None
        if self.weight is None:
            return replace(self, source=Derived(operator.getitem, (self.source, (*rows, classes))))
        weight, bias = (
            x if x is None or classes == slice(None) else Derived(operator.getitem, (x, classes))
            for x in (self.weight, self.bias)
        )
        source = Derived(operator.getitem, (self.source, tuple(rows)))
        return replace(self, source=source, weight=weight, bias=bias)

    def _with_bias(self, addend: Any, before: Tensor, result: Tensor) -> "Logits | None":
        bias = value_of(addend)
        is_head = self.weight is not None and self.bias is None
        if not is_head or (self.axis, self.scale, self.inner) != (-1, 1, None):
            return None
        if not isinstance(bias, Tensor) or not 0 < bias.ndim <= before.ndim:
            return None
        if not same_sizes(bias.shape, [*[1] * (bias.ndim - 1), before.size(-1)]):
            return None
        if not bias.is_floating_point() or result.dtype not in (before.dtype, torch.float32):
            return None
        return replace(self, bias=Derived(Tensor.flatten, (_in_type(addend, self.dtype),)))

    def call(self, loss: Loss) -> tuple[Callable[..., Tensor], dict[str, Any]] | None:
        """The fused op and its arguments, unless the loss has its classes elsewhere."""
        rank = value_of(loss.input).ndim
        if self.axis % rank != 1:
            return None
        rows = self.source
        if self.axis != -1:
            rows = Derived(Tensor.movedim, (rows, self.axis, -1))
        target = loss.target if rank == 2 else Derived(Tensor.flatten, (loss.target,))
        arguments = {"input": Derived(Tensor.flatten, (rows, 0, -2)), "target": target}
        arguments |= loss.options | {"scale": self.scale}
        if self.inner is not None:
            arguments |= {"scale": self.scale * self.inner, "softcap": self.scale}
        if self.weight is None:
            return functional.cross_entropy, arguments
        head = {"weight": self.weight, "bias": self.bias}
        return functional.linear_cross_entropy, arguments | head


def _in_type(operand: Any, dtype: torch.dtype | None) -> Any:
    is_ready = operand is None or value_of(operand).dtype == dtype
    return operand if is_ready else Derived(Tensor.to, (operand, dtype))


def _is_plain_index(item: Any) -> bool:
    if type(item) is slice:
        return all(x is None or type(x) is int for x in (item.start, item.stop, item.step))
    return item is ... or type(item) is int
