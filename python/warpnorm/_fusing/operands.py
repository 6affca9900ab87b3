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
from warpnorm._fusing.spellings import bind, op_of, works_in_place
from warpnorm._fusing.values import example, hint, is_constant, is_float_tensor, same_shape, widens


def number(value: Any, assumed: list[Any]) -> float:
    """A constant, or the present value of a symbolic number, which is then `assumed`."""
    value = example(value) if isinstance(value, Node) else value
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) or not is_constant(value):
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
    if (add := bind(node, "add", "input other")) and not works_in_place(node):
        for tensor, offset in permutations((add.input, add.other)):
            if is_float_tensor(tensor) and isinstance(offset, (int, float)):
                passed.append(node)
                return uncast(tensor, passed), float(offset)
    return node, 0.0


def unclamp(node: Node, passed: list[Node], assumed: list[Any]) -> tuple[Node, Any, Any]:
    """The tensor before it was clamped to numbers, and the lower and upper one, or None."""
    bounds: dict[str, float] = {}
    while clamp := (
        bind(node, "clamp", "input", min=None, max=None)
        or bind(node, "clamp_min", "input min")
        or bind(node, "clamp_max", "input max")
    ):
        given = {key: x for key, x in vars(clamp).items() if key != "input" and x is not None}
        if given.keys() & bounds.keys() or not is_float_tensor(clamp.input):
            raise Unsupported
        bounds |= {name: number(value, assumed) for name, value in given.items()}
        passed.append(node)
        node = clamp.input
    return node, bounds.get("min"), bounds.get("max")


def addends(node: Any) -> tuple[Any, ...] | None:
    """The operands of a plain sum of two tensors of one shape."""
    terms = (add.input, add.other) if (add := bind(node, "add", "input other")) else ()
    return (
        terms if terms and all(is_float_tensor(x) and same_shape(x, node) for x in terms) else None
    )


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
