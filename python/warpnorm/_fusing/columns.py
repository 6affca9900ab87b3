"""Follows each column of a tensor through cuts, joins, signs and products with other tensors.

For a row `x0 x1 x2 x3`, and a `cos` and a `sin` whose columns are `c` and `s`:

    a, b = x.chunk(2, -1)          x0 x1    and    x2 x3
    t = torch.cat((-b, a), -1)     -x2 -x3 x0 x1
    x * cos + t * sin              x0c0-x2s0  x1c1-x3s1  x2c2+x0s2  x3c3+x1s3

Every step keeps the rows where they are, so one row tells all. A row that has been given several
dimensions is listed flat, and a complex number as its two parts.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import SymInt, Tensor
from torch.fx import Node

from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.sites import follow_readers
from warpnorm._fusing.spellings import PERMUTES, RESHAPES, Op, bind, op_of
from warpnorm._fusing.values import (
    example,
    hint,
    is_constant,
    is_float_tensor,
    same_sizes,
    storages_of,
    widens,
)
from warpnorm._tensors import is_ordinary

_MAX_STEPS = 48
_MAX_WIDTH = 8192  # Some models turn all their heads as one row.
_SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
_CUTS = {"getitem", "narrow", "select"}
_IN_ORDER = {*RESHAPES, "cast", "contiguous", "clone", "view_as_complex", "view_as_real"}
_MOVE_COLUMNS = {*_SPLITS, *_CUTS, "flip", "roll", "view_as_complex"}


class Table(NamedTuple):
    """A tensor that multiplies the columns. Its own are its last `dims` dimensions, listed flat."""

    node: Node
    dims: int


class Term(NamedTuple):
    """`sign * input[column] * table[place]`"""

    column: int
    sign: int = 1
    table: Table | None = None
    place: int = 0


Row = list[tuple[Term, ...]]  # The terms that add up to each of its values.


@dataclass
class Mixture:
    """The nodes that compute `root` from `input`, with sums of different columns in its `row`."""

    input: Node
    root: Node
    row: Row
    steps: list[Node]
    numbers: list[Any]  # Symbolic sizes, whose present values the row assumes.


def mixtures(input: Node) -> list[Mixture]:
    """Those that start from `input`, longest first."""
    if not (is_float_tensor(input) and example(input).ndim and _moves_columns(input)):
        return []
    width, stride = example(input).size(-1), example(input).stride(-1)
    if not (1 < (hint(width) or 0) <= _MAX_WIDTH and is_constant(stride) and hint(stride)):
        return []
    walk = _Walk(input)
    follow_readers(input, walk.step, lambda: len(walk.rows) < _MAX_STEPS)
    roots = filter(is_float_tensor, reversed(walk.rows))
    return [walk.mixture(root) for root in roots if any(map(_mixes, walk.rows[root]))]


def _moves_columns(node: Node) -> bool:
    """A quick look at its readers, which rules out most tensors."""
    return any(
        op.name in _MOVE_COLUMNS or (op.name in _IN_ORDER and _moves_columns(user))
        for user in node.users
        if (op := op_of(user)) and op.input is node
    )


def _mixes(terms: tuple[Term, ...]) -> bool:
    return len(terms) > 1 and all(term.table for term in terms)


class _Walk:
    def __init__(self, input: Node) -> None:
        self.input, self.rank = input, example(input).ndim - 1  # The dimensions that count rows.
        self.width = hint(example(input).size(-1))
        self.rows: dict[Node, Row] = {input: [(Term(column),) for column in range(self.width)]}
        self.numbers: dict[Node, list[Any]] = {}
        self._assumed: list[Any] = []  # Those of the node at hand.
        # Of each `empty_like`, which gets a row once assignments have filled it:
        self._assignments: dict[Node, list[Node]] = {}
        self._filled: dict[Node, dict[int, tuple[Term, ...]]] = {}

    def step(self, node: Node) -> bool:
        """Gives the node its row, if it has one."""
        if (op := op_of(node)) is None:
            return False
        self.numbers[node] = self._assumed = []
        try:
            if op.name in ("empty_like", "zeros_like") and is_float_tensor(node):
                self._check(node, op)
                self._assignments[node], self._filled[node] = [], {}
            elif given := bind(node, "setitem", "input index value"):
                self._assign(node, given.input, given.index, given.value)
            else:
                self.rows[node] = self._evaluate(node, op)
        except Unsupported:
            return False
        return True

    def mixture(self, root: Node) -> Mixture:
        steps = [root]
        for node in steps:
            sources = (x for x in node.all_input_nodes if x in self.rows and x is not self.input)
            steps += [x for x in (*sources, *self._assignments.get(node, ())) if x not in steps]
        numbers = [number for node in steps for number in self.numbers[node]]
        numbers.append(example(self.input).size(-1))
        return Mixture(self.input, root, self.rows[root], steps, numbers)

    def _evaluate(self, node: Node, op: Op) -> Row:
        if op.name in _SPLITS:  # Each piece is a view of the same tensor.
            return self._row(op.input)
        self._check(node, op)
        if op.name in _IN_ORDER:
            return self._row(op.input)
        if op.name in (*_CUTS, *PERMUTES):
            return self._view(node, op.input)
        if given := bind(node, "cat", "tensors", dim=0) or bind(node, "stack", "tensors", dim=0):
            return self._join(node, given.tensors, given.dim)
        if given := bind(node, "flip", "input dims") or bind(node, "roll", "input shifts dims"):
            return self._reorder(node, given)
        if given := bind(node, "neg", "input"):
            return _signed(self._row(given.input), -1)
        if given := bind(node, "mul", "input other"):
            return self._product(node, given.input, given.other)
        if given := bind(node, "add", "input other") or bind(node, "sub", "input other"):
            other = _signed(self._spread(node, given.other), 1 if op.name == "add" else -1)
            return _sum(self._spread(node, given.input), other)
        if given := bind(node, "addcmul", "input tensor1 tensor2", value=1):
            product = self._product(node, given.tensor1, given.tensor2)
            return _sum(self._spread(node, given.input), _signed(product, given.value))
        raise Unsupported

    def _assign(self, node: Node, target: Any, index: Any, value: Any) -> None:
        """`target[..., columns] = value`, into columns that are still empty."""
        if target not in self._filled or example(target).ndim != self.rank + 1:
            raise Unsupported
        *rows, cut = index if isinstance(index, tuple) and index else (index,)
        if rows not in ([...], [slice(None)] * self.rank) or not isinstance(cut, slice):
            raise Unsupported
        (width,), filled = self._shape(target), self._filled[target]
        columns = range(width)[slice(*map(self._integer, (cut.start, cut.stop, cut.step)))]
        row = self._row(value)
        if not is_float_tensor(value) or example(value).ndim != self.rank + 1:
            raise Unsupported
        if len(row) != len(columns) or filled.keys() & columns:
            raise Unsupported
        self._check_rounding(target, row)
        filled.update(zip(columns, row, strict=True))
        self._assignments[target].append(node)
        if len(filled) == width:
            self.rows[target] = [filled[column] for column in range(width)]

    def _check_rounding(self, node: Node, row: Row) -> None:
        """Code that rounds before it multiplies may be after the rounding."""
        if not (widens(example(self.input).dtype, example(node).dtype) or any(map(_mixes, row))):
            raise Unsupported

    def _check(self, node: Node, op: Op) -> None:
        """The node has the input's rows, and holds numbers that the input's can stand for."""
        value, input = example(node), example(self.input)
        if not is_ordinary(value) or value.device != input.device:
            raise Unsupported
        if not same_sizes(value.shape[: self.rank], input.shape[:-1]):
            raise Unsupported
        if not 0 < math.prod(self._shape(node)) <= self.width:
            raise Unsupported
        if value.is_complex():
            is_known = op.name in ("view_as_complex", "mul") and value.ndim == input.ndim
        elif op.name == "cast":
            self._check_rounding(node, self._row(op.input))
            is_known = is_float_tensor(node) and is_float_tensor(op.input)
        else:  # `view` can also change the type.
            is_known = op.name not in RESHAPES or value.dtype == example(op.input).dtype
        if not is_known:
            raise Unsupported

    def _row(self, node: Any) -> Row:
        if not isinstance(node, Node) or node not in self.rows:
            raise Unsupported
        return self.rows[node]

    def _known(self, numbers: Iterable[Any]) -> list[int]:
        self._assumed += (numbers := list(numbers))
        if None in (values := list(map(hint, numbers))):
            raise Unsupported
        return values

    def _integer(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if not isinstance(example(argument), SymInt):
            raise Unsupported
        return self._known([example(argument)])[0]

    def _shape(self, node: Node) -> list[int]:
        """That of one row."""
        return self._known(example(node).shape[self.rank :])

    def _dim(self, node: Node, dim: Any) -> int:
        """A dimension of the node, as one of its row's."""
        ndim = example(node).ndim
        if not (isinstance(dim, int) and ndim and dim % ndim >= self.rank):
            raise Unsupported
        return dim % ndim - self.rank

    def _view(self, node: Node, source: Any) -> Row:
        """Whatever the spelling, a view's strides say which values it holds."""
        row = self._row(source)
        if (split := op_of(source)) and split.name in _SPLITS:
            source = split.input
        part, whole = example(node), example(source)
        if not is_float_tensor(source) or storages_of(node) != storages_of(source):
            raise Unsupported
        if not same_sizes(_strides(part)[: self.rank], _strides(whole)[: self.rank]):
            raise Unsupported
        (start,) = self._known([part.storage_offset() - whole.storage_offset()])
        old, new = (
            _offsets(self._shape(each), self._known(_strides(example(each))[self.rank :]))
            for each in (source, node)
        )
        at = dict(zip(old, row, strict=True))
        if any(start + offset not in at for offset in new):
            raise Unsupported
        return [at[start + offset] for offset in new]

    def _join(self, node: Node, parts: Any, dim: Any) -> Row:
        if not isinstance(parts, (list, tuple)):
            raise Unsupported
        count = math.prod(self._shape(node)[: self._dim(node, dim)])
        pieces = zip(*(_pieces(self._row(part), count) for part in parts), strict=True)
        return [terms for group in pieces for piece in group for terms in piece]

    def _reorder(self, node: Node, given: Any) -> Row:
        """`flip` or `roll`, along one dimension."""
        shape, dim = self._shape(node), self._dim(node, _single(given.dims))
        size, result = shape[dim], []
        if hasattr(given, "shifts"):
            shift = self._integer(_single(given.shifts))
            order = [(index - shift) % size for index in range(size)]
        else:
            order = list(reversed(range(size)))
        for block in _pieces(self._row(given.input), math.prod(shape[:dim])):
            pieces = _pieces(block, size)
            result += [terms for index in order for terms in pieces[index]]
        return result

    def _product(self, node: Node, left: Any, right: Any) -> Row:
        own, factor = (left, right) if left in self.rows else (right, left)
        row = self._spread(node, own)
        if not isinstance(factor, Node):
            return _signed(row, factor)
        table = Table(factor, example(node).ndim - self.rank)
        if not table.dims or factor in self.rows or not is_ordinary(example(factor)):
            raise Unsupported
        places = self._broadcast(node, factor)
        if is_float_tensor(node) and is_float_tensor(factor):
            return [_times(terms, table, place) for terms, place in zip(row, places, strict=True)]
        if not example(factor).is_complex():
            raise Unsupported
        result = []
        for real, imaginary, place in zip(row[::2], row[1::2], places, strict=True):
            result.append(
                _times(real, table, 2 * place) + _times(imaginary, table, 2 * place + 1, -1)
            )
            result.append(_times(imaginary, table, 2 * place) + _times(real, table, 2 * place + 1))
        return result

    def _spread(self, node: Node, operand: Any) -> Row:
        """The operand's row, broadcast to the node's."""
        row, value = self._row(operand), example(operand)
        if not isinstance(value, Tensor) or value.ndim != example(node).ndim:
            raise Unsupported
        if value.is_complex() != example(node).is_complex():
            raise Unsupported
        values = _pieces(row, len(row) // 2 if value.is_complex() else len(row))
        return [terms for place in self._broadcast(node, operand) for terms in values[place]]

    def _broadcast(self, node: Node, operand: Node) -> list[int]:
        """For each value in the node's row, the operand's column that meets it."""
        shape, own = self._shape(node), example(operand).shape
        sizes = self._known([*[1] * len(shape), *own][len(own) :])
        strides = [math.prod(sizes[dim + 1 :]) * (size > 1) for dim, size in enumerate(sizes)]
        return _offsets(shape, strides)


def _strides(tensor: Tensor) -> list[Any]:
    """With 0 for the dimensions of size 1, whose strides mean nothing."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [0 if hint(size) == 1 else stride for size, stride in pairs]


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    offsets = [0]
    for size, stride in zip(shape, strides, strict=True):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return offsets


def _pieces(row: Row, count: int) -> list[Row]:
    length = len(row) // count
    return [row[start : start + length] for start in range(0, len(row), length)]


def _single(argument: Any) -> Any:
    if not isinstance(argument, (list, tuple)):
        return argument
    if len(argument) != 1:
        raise Unsupported
    return argument[0]


def _signed(row: Row, sign: Any) -> Row:
    if sign not in (1, -1):
        raise Unsupported
    return row if sign == 1 else [tuple(t._replace(sign=-t.sign) for t in terms) for terms in row]


def _times(terms: tuple[Term, ...], table: Table, place: int, sign: int = 1) -> tuple[Term, ...]:
    if any(term.table for term in terms):
        raise Unsupported
    return tuple(Term(term.column, term.sign * sign, table, place) for term in terms)


def _sum(left: Row, right: Row) -> Row:
    row = [one + other for one, other in zip(left, right, strict=True)]
    if any(len(terms) > 2 or terms[0].column == terms[1].column for terms in row):
        raise Unsupported
    return row
