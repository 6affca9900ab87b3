"""Follows a tensor through the arithmetic that reads it, and gives each step its form.

v = x.pow(2).mean(-1, keepdim=True)    mean(x²)
r = torch.rsqrt(v + 1e-6)              (mean(x²) + 1e-6)^-0.5
h = x * r                              x (mean(x²) + 1e-6)^-0.5      a site
y = weight * h                         x w (mean(x²) + 1e-6)^-0.5    a longer site, tried first
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from warpnorm import functional
from warpnorm._fusing.algebra import Algebra, Polynomial, Unsupported
from warpnorm._fusing.formulas import ELEMENTWISE, REDUCTIONS, Dims, Reductions, affine
from warpnorm._fusing.fusion import Fusion
from warpnorm._fusing.notes import notes
from warpnorm._fusing.spellings import Op, is_fused, op_of
from warpnorm._fusing.values import (
    example,
    hint,
    is_constant,
    is_float_tensor,
    same_shape,
    same_sizes,
)

_MAX_STEPS = 32
_MAX_TENSORS = 5  # The input, a weight, a bias, a scale and a shift.
# Constants may differ by less than the rounding of the type that they are applied in.
_TOLERANCE = {torch.float64: 1e-15}


@dataclass
class Site:
    """The nodes that compute `root` from `input`, as `form` from `x`."""

    input: Node
    root: Node
    x: Polynomial
    form: Polynomial
    steps: dict[Node, Polynomial]  # All of them, but for the input.
    numbers: list[Any]  # Sizes and symbolic numbers, whose present values the forms assume.
    bypassed: list[Node] = field(default_factory=list)  # Casts and offsets of other operands.

    @property
    def others(self) -> list[Node]:
        """The other tensors that the form reads."""
        return [a.detail for a in self.form.atoms("tensor") if a.detail is not self.input]

    def tensor(self, node: Node | None) -> Any:
        return None if node is None else self.x.algebra.tensor(node)

    def lies_along(self, node: Node, dims: Dims) -> bool:
        """Whether the tensor has the input's sizes in `dims`, and broadcasts along the rest."""
        shape = [size if dim in dims else 1 for dim, size in enumerate(example(self.input).shape)]
        return same_sizes([1] * (len(shape) - example(node).ndim) + [*example(node).shape], shape)

    def weights_and_biases(self, xhat: Polynomial, dims: Dims) -> Iterator[tuple[Any, Any]]:
        """Those along `dims`, or None, for which the form is `xhat * weight + bias`."""
        if len(others := self.others) <= 2 and all(self.lies_along(node, dims) for node in others):
            for weight, bias in permutations([*others, None, None][:2]):
                if self.form == affine(xhat, self.tensor(weight), self.tensor(bias)):
                    yield weight, bias

    def replaced_by(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Fusion:
        steps = list(self.steps)
        return Fusion(function, arguments, [self.root], steps, self.bypassed, self.numbers)


def sites(input: Node) -> list[Site]:
    """The computations that start from `input` and end in its shape, longest first."""
    walk = _Walk(input)
    follow_readers(input, walk.step, lambda: len(walk.forms) < _MAX_STEPS)
    roots = [node for node in reversed(walk.forms) if node is not input and is_float_tensor(node)]
    return [walk.site(root) for root in roots if same_shape(root, input)]


def follow_readers(input: Node, step: Callable[[Node], bool], has_room: Callable[[], bool]) -> None:
    """Offers `step` the readers of the input and of each node that it takes, in order and once."""
    waiting = sorted(input.users)  # A heap, by place in the graph.
    offered = set()
    while waiting and has_room():
        if (node := heapq.heappop(waiting)) not in offered and step(node):
            for user in node.users:
                heapq.heappush(waiting, user)
        offered.add(node)


def _as_torchs_norm(node: Node) -> Op | None:
    """A row norm that came fused, as from `patch`, which a modulation may yet take in."""
    if node.target not in (functional.layer_norm, functional.rms_norm) or not is_fused(node):
        return None
    given = node.kwargs
    if notes(node).is_from_pattern or given.get("weight_offset"):
        return None
    options = {key: value for key, value in given.items() if key in ("weight", "bias", "eps")}
    name = "layer_norm" if node.target is functional.layer_norm else "rms_norm"
    return Op(name, (given["input"], given["normalized_shape"]), options, False)


class _Walk:
    def __init__(self, input: Node) -> None:
        self.input = input
        self.algebra = Algebra(_TOLERANCE.get(example(input).dtype, 1e-7))
        self.forms: dict[Node, Any] = {input: self.algebra.tensor(input)}
        self.numbers: dict[Node, list[Any]] = {}

    def step(self, node: Node) -> bool:
        """Gives the node its form, if it has one."""
        if (op := op_of(node) or _as_torchs_norm(node)) is None:
            return False
        self.numbers[node] = []
        try:
            form = self._evaluate(node, op)
        except (Unsupported, TypeError, ArithmeticError):  # TypeError: an unknown parameter.
            return False
        if isinstance(form, Polynomial) and len(form.atoms("tensor")) > _MAX_TENSORS:
            return False
        self.forms[node] = form
        return True

    def _evaluate(self, node: Node, op: Op) -> Any:
        input = example(self.input)

        def number(value: Any) -> Any:
            if is_constant(value):
                self.numbers[node].append(value)
                return hint(value)
            if isinstance(value, torch.SymFloat):
                raise Unsupported
            return self.algebra.atom("size", None, value.node.expr)  # It has to cancel.

        def operand(source: Node) -> Any:
            value = example(source)
            if source in self.forms:
                return self.forms[source]
            if isinstance(value, (torch.SymInt, torch.SymFloat)):
                return number(value)
            if not is_float_tensor(source) or value.device != input.device:
                raise Unsupported
            return self.algebra.tensor(source)

        def count(dims: Dims) -> Any:
            return math.prod(number(input.size(dim)) for dim in dims)

        if op.name == "cast" and op.input in self.forms:
            if not is_float_tensor(node) or example(node).device != input.device:
                raise Unsupported
            return self.forms[op.input]
        if op.name in REDUCTIONS and op.input in self.forms and same_shape(op.input, self.input):
            formula = getattr(Reductions(input.ndim, example(op.input).dtype, count), op.name)
        elif op.name in ELEMENTWISE:
            formula = ELEMENTWISE[op.name]
        else:
            raise Unsupported
        args: Any = list(op.args)
        if op.name in ("layer_norm", "rms_norm") and len(args) > 1:
            args[1] = [0] * len(example(args[1]) or args[1])  # Only the shape's length counts.
        return formula(*map_arg(args, operand), **map_arg(op.kwargs, operand))

    def site(self, root: Node) -> Site:
        steps, waiting = {}, [root]
        while waiting:
            node = waiting.pop()
            if node is not self.input and node in self.forms and node not in steps:
                steps[node] = self.forms[node]
                waiting += node.all_input_nodes
        numbers = [number for node in steps for number in self.numbers[node]]
        return Site(self.input, root, self.forms[self.input], steps[root], steps, numbers)
