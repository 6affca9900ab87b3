"""Looks behind an operand, at the small steps that a fused op can take over.

Each function appends the nodes that it looks through to `passed`.
"""

import operator
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.fusion import Derived
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, hint, is_float_tensor, same_shape, widens

_BOUNDS = {"clamp": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}


def number(value: Any, assumed: list[Any]) -> float:
    """A constant, or the present value of a symbolic number, which is then `assumed`."""
    value = example(value) if isinstance(value, Node) else value
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) or hint(value) is None:
        raise Unsupported
    assumed.append(value)
    return hint(value)


def uncast(node: Node, passed: list[Node]) -> Node:
    """The tensor before any cast that only widened it. The kernels do that on the fly."""
    while (op := op_of(node)) and op.name == "cast" and is_float_tensor(op.input):
        before, after = example(op.input), example(node)
        if before.device != after.device or not widens(before.dtype, after.dtype):
            break
        if after.dtype == torch.float64 != before.dtype:
            break
        passed.append(node)
        node = op.input
    return node


def without_offset(node: Node, passed: list[Node]) -> tuple[Node, float]:
    """`tensor + constant`, as the two."""
    node = uncast(node, passed)
    op = op_of(node)
    if op and op.name == "add" and not op.kwargs and not op.in_place:
        for tensor, offset in permutations(op.args[:2]):
            if is_float_tensor(tensor) and isinstance(offset, (int, float)):
                passed.append(node)
                return uncast(tensor, passed), float(offset)
    return node, 0.0


def unclamp(node: Node, passed: list[Node], assumed: list[Any]) -> tuple[Node, Any, Any]:
    """The tensor before it was clamped to numbers, and the lower and upper one, or None."""
    bounds: dict[str, float] = {}
    while (op := op_of(node)) and op.name in _BOUNDS and op.args:
        given = dict(zip(_BOUNDS[op.name], op.args[1:], strict=False)) | op.kwargs
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() & bounds.keys() or not is_float_tensor(op.input):
            raise Unsupported
        bounds |= {name: number(value, assumed) for name, value in given.items()}
        passed.append(node)
        node = op.input
    return node, bounds.get("min"), bounds.get("max")


def addends(node: Any) -> tuple[Any, ...] | None:
    """The operands of a plain sum of two tensors of one shape."""
    op = op_of(node)
    if op and op.name == "add" and not op.kwargs and len(op.args) == 2:
        return op.args if all(is_float_tensor(a) and same_shape(a, node) for a in op.args) else None
    return None


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


# ---- The arguments of a row norm ----


def normalized_shape(input: Node, weight: Any, dims: Sequence[int]) -> Any:
    """Read when the graph runs."""
    if isinstance(weight, Node) and example(weight).ndim == len(dims):
        return Derived(getattr, (weight, "shape"))
    return [Derived(Tensor.size, (input, dim)) for dim in dims]


def normalized_dims(norm: Node) -> range:
    """Those of a fused row norm, counted from the end."""
    shape: Any = norm.kwargs["normalized_shape"]
    return range(-len(example(shape) or shape), 0)


def whole_weight(norm: Node) -> Any:
    """A fused row norm's weight with its offset added, for an op that takes no offset."""
    weight, offset = norm.kwargs.get("weight"), norm.kwargs.get("weight_offset")
    if weight is None or not offset:
        return weight
    wide = torch.promote_types(example(weight).dtype, torch.float32)
    return Derived(operator.add, (Derived(Tensor.to, (weight, wide)), offset))
