"""Looks behind an operand, at the small steps that a fused op can take over.

Each function appends the nodes that it looks through to `passed`.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.fusion import Derived
from warpnorm._fusing.spellings import PERMUTES, bind, op_of, works_in_place
from warpnorm._fusing.values import example, hint, is_constant, is_float_tensor, same_shape, widens

_LEAST_FACTOR = 1e-9  # A product of a few such numbers, or of their inverses, is still a float32.


def number(value: Any, assumed: list[Any]) -> float:
    """A constant, or the present value of a symbolic number, which is then `assumed`."""
    # A node with a plain number is `patch`'s, which computed it from made-up sizes.
    kinds = (torch.SymInt, torch.SymFloat) if isinstance(value, Node) else (int, float)
    value = example(value) if isinstance(value, Node) else value
    if not isinstance(value, kinds) or not is_constant(value):
        raise Unsupported
    assumed.append(value)
    return hint(value)


def is_cast(node: Any, source: Any) -> bool:
    """Whether the node is the source in a float type, on the same device."""
    op = op_of(node)
    if not (op and op.name == "cast" and op.input is source and is_float_tensor(node)):
        return False
    return is_float_tensor(source) and example(node).device == example(source).device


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


class Scaling(NamedTuple):
    """`input * factor`, where the factor broadcasts to the input."""

    input: Node
    factor: Node | float

    @classmethod
    def of(cls, product: Node, left: Any, right: Any, assumed: list[Any]) -> "Scaling | None":
        """Of two tensors of one shape, the input is the one that needs a gradient."""
        pairs = [(left, right), (right, left)]
        pairs = [
            pair for pair in pairs if is_float_tensor(pair[0]) and same_shape(pair[0], product)
        ]
        if not pairs or left is right:
            return None
        input, factor = max(pairs, key=lambda pair: example(pair[0]).requires_grad)
        if is_float_tensor(factor):
            return cls(input, factor)
        with suppress(Unsupported):
            if _LEAST_FACTOR < abs(factor := number(factor, assumed)) < 1 / _LEAST_FACTOR:
                return cls(input, float(factor))
        return None


def scaling(node: Any, assumed: list[Any]) -> Scaling | None:
    """The node as a product, if it is one, or a division by a number."""
    if not is_float_tensor(node):
        return None
    if mul := bind(node, "mul", "input other"):
        return Scaling.of(node, mul.input, mul.other, assumed)
    if (div := bind(node, "div", "input other")) and is_float_tensor(div.input):
        product = Scaling.of(node, div.input, div.other, assumed)
        if product and not isinstance(product.factor, Node):
            return Scaling(div.input, 1 / product.factor)
    return None


def permutation(node: Node | None) -> list[int] | None:
    """The order in which the node has its input's dimensions, if it does no more than that."""
    if node is None or not ((op := op_of(node)) and op.args and op.name in PERMUTES):
        return None
    if op.in_place or len(node.all_input_nodes) > 1 or not is_float_tensor(op.input):
        return None
    numbered = example(node).new_empty([*range(example(node).ndim)])  # Each size is its index.
    return list(getattr(numbered, op.name)(*op.args[1:], **op.kwargs).shape)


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
