"""Rotary embeddings, and an RMSNorm before one. For each pair of columns `a` and `b`:

    first  = a * cos_a - b * sin_a
    second = b * cos_b + a * sin_b

The op has the four factors in two tables, each as wide as the columns that turn. Other code keeps
them elsewhere: in one table for both of a pair, with other signs, or in complex numbers.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.columns import Mixture, Row, Table, Term
from warpnorm._fusing.fusion import Declined, Derived, Fusion, nodes_in
from warpnorm._fusing.operands import is_cast, normalized_dims, only_reader, permutation, scaling
from warpnorm._fusing.spellings import PERMUTES, RESHAPES, op_of
from warpnorm._fusing.values import (
    HALVES,
    broadcasts_by_row,
    example,
    hint,
    same_sizes,
)
from warpnorm._torch_internals.tracing import compiling_here

_OPS_SIGNS = [1, 1, -1, 1]  # Of cos_a, cos_b, sin_a and sin_b.


class _Factor(NamedTuple):
    table: Table
    places: range
    sign: int


def rotation(mixture: Mixture) -> Fusion | None:
    """`x * cos + turn(x) * sin` over the first columns"""
    row, input = mixture.row, mixture.input
    width = next((index for index, terms in enumerate(row) if terms == (Term(index),)), len(row))
    if any(row[index] != (Term(index),) for index in range(width, len(row))):
        return None
    if not width or width % 2 or _sizes(mixture.root) != _sizes(input):
        return None
    halves = range(width // 2), range(width // 2, width)
    neighbours = range(0, width, 2), range(1, width, 2)
    layouts = [(halves, halves), (neighbours, neighbours)]
    if width == len(row):
        layouts.append((neighbours, halves))
    for (a, b), (first, second) in layouts:
        found = (_factor(row, *each) for each in ((first, a), (second, b), (first, b), (second, a)))
        if len(factors := list(filter(None, found))) == 4:
            function, arguments = _call(mixture, factors, (first, second))
            arguments["input"] = input if a == first else _as_halves(input, width)
            arguments["interleaved"] = first != halves[0]
            arguments["out_dtype"] = example(mixture.root).dtype
            return Fusion(function, arguments, [mixture.root], mixture.steps, [], mixture.numbers)
    return None


def _sizes(node: Node) -> tuple[int, int]:
    """Its rank and width. A mixture has its input's rows, and assumes the widths."""
    return example(node).ndim, hint(example(node).size(-1))


def _factor(row: Row, results: range, columns: range) -> _Factor | None:
    """What multiplies these columns in these results, if that is a slice of one table."""
    terms = [
        term
        for result, column in zip(results, columns, strict=True)
        for term in row[result]
        if term.column == column
    ]
    if len(terms) != len(results) or len({(term.table, term.sign) for term in terms}) > 1:
        return None
    _, sign, table, start = terms[0]
    step = terms[1].place - start if len(terms) > 1 else 1
    if table is None or step < 1:
        return None
    places = range(start, start + step * len(terms), step)
    return _Factor(table, places, sign) if [term.place for term in terms] == [*places] else None


def _call(
    mixture: Mixture, factors: list[_Factor], pair: tuple[range, range]
) -> tuple[Any, dict[str, Any]]:
    """The function, and its tables."""
    tables, places, signs = map(list, zip(*factors, strict=True))
    cos, sin = tables[0], tables[2]
    width = 2 * len(pair[0])
    is_as_the_ops = (tables, places, signs) == ([cos, cos, sin, sin], [*pair, *pair], _OPS_SIGNS)
    if is_as_the_ops and all(_width_of(table) == width for table in (cos, sin)):
        return functional.rotary, {"cos": _flat(cos), "sin": _flat(sin)}
    if example(mixture.root).requires_grad and any(example(x.node).requires_grad for x in tables):
        raise Declined("has tables that need a gradient, and would be kept in a second layout")
    # Only its casts can pay for the tables, and not for one token or one head.
    casts = any(example(node).dtype in HALVES for node in (mixture.input, mixture.root))
    is_thin = 1 in map(hint, example(mixture.input).shape[1:])
    if example(cos.node).is_complex() and (is_thin or not casts):
        raise Declined("is one complex product already")
    flat = {table: _flat(table) for table in tables}
    pieces = {
        (table, own): flat[table]
        if len(own) == _width_of(table)
        else Derived(operator.getitem, (flat[table], (..., slice(own.start, own.stop, own.step))))
        for table, own, _ in factors
    }
    given = [pieces[table, own] for table, own, _ in factors]
    return rotary_by_factors, {"factors": given, "signs": signs}


def _width_of(table: Table) -> int:
    value = example(table.node)
    return math.prod(map(hint, value.shape[-table.dims :])) * (1 + value.is_complex())


def _flat(table: Table) -> Node | Derived:
    node, dims = table.node, min(table.dims, example(table.node).ndim)
    if example(node).is_complex():
        parts = Derived(torch.view_as_real, (Derived(Tensor.resolve_conj, (node,)),))
        return Derived(Tensor.flatten, (parts, -dims - 1))
    return node if dims == 1 else Derived(Tensor.flatten, (node, -dims))


def _as_halves(input: Node, width: int) -> Derived:
    pairs = Derived(Tensor.unflatten, (input, -1, (width // 2, 2)))
    return Derived(Tensor.flatten, (Derived(Tensor.transpose, (pairs, -1, -2)), -2))


def rotary_by_factors(
    input: Tensor,
    factors: Sequence[Tensor],
    signs: Sequence[int],
    interleaved: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """`rotary`, from the four factors. Backward keeps those, and not the tables made of them."""
    saves = torch.is_grad_enabled() and input.requires_grad and not compiling_here()
    if saves and all(unpack_dual(each, level=0).tangent is None for each in (input, *factors)):
        return _ByFactors.apply(input, (signs, interleaved, out_dtype), *factors)
    pairs = zip(factors, signs, _OPS_SIGNS, strict=True)
    signed = [factor if sign == wanted else -factor for factor, sign, wanted in pairs]
    cos, sin = (
        torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
        for pair in (signed[:2], signed[2:])
    )
    return functional.rotary(input, cos, sin, interleaved=interleaved, out_dtype=out_dtype)


class _ByFactors(torch.autograd.Function):
    """The gradient is the same map, with the factors that cross over swapped."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, settings: Any, *factors: Tensor) -> Tensor:
        return rotary_by_factors(input, factors, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        input, (ctx.signs, ctx.interleaved, _), *factors = inputs
        ctx.dtype = input.dtype
        ctx.save_for_backward(*factors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        factors, signs = ([*each[:2], each[3], each[2]] for each in (ctx.saved_tensors, ctx.signs))
        return rotary_by_factors(grad, factors, signs, ctx.interleaved, ctx.dtype), *[None] * 5


def norm_then_rotary(node: Node) -> Fusion | None:
    """`rotary(rms_norm(input))`. The views between the two are taken of the input instead."""
    if node.target is not functional.rotary:
        return None
    norm: Any = node.kwargs["input"]
    between: list[Node] = []
    while norm.target is not functional.rms_norm:
        between.insert(0, norm)
        if (norm := _same_rows_before(norm)) is None:
            return None
    if len(normalized_dims(norm)) > 1 or not only_reader(norm):
        return None
    kept = ("input", "weight", "eps", "weight_offset", "round_before_scale")
    arguments: dict[str, Any] = node.kwargs | {k: norm.kwargs[k] for k in kept if k in norm.kwargs}
    heads: Any = None  # A weight for each head, which has to follow the views too.
    for step in between:
        op: Any = op_of(step)
        if product := scaling(step, []):
            if heads is not None or arguments.get("weight") is not None:
                return None
            missing = example(step).ndim - example(product.factor).ndim
            heads = Derived(operator.getitem, (product.factor, (None,) * missing))
            arguments["round_before_scale"] = example(product.input).dtype in HALVES
            arguments["weight_offset"] = 0.0
        elif order := permutation(step):
            arguments["input"] = Derived(Tensor.permute, (arguments["input"], order))
            heads = heads and Derived(Tensor.permute, (heads, order))
        elif op.name in RESHAPES:
            if heads is not None:
                return None
            reshape = getattr(Tensor, op.name.replace("view", "reshape"))
            arguments["input"] = Derived(reshape, (arguments["input"], *op.args[1:]), op.kwargs)
    arguments |= {"out_dtype": example(node).dtype} | ({"weight": heads} if heads else {})
    return Fusion(functional.rotary_rms_norm, arguments, [node], [norm, *between])


def _same_rows_before(node: Node) -> Node | None:
    """The tensor of which the node is a cast, a view with the same rows, or a weighting by head."""
    if (op := op_of(node)) is None or op.in_place:
        return None
    if product := scaling(node, []):
        is_weight = isinstance(product.factor, Node) and broadcasts_by_row(product.factor, node)
        sizes = example(product.factor).shape if is_weight else ()
        return product.input if 0 < sum(hint(size) != 1 for size in sizes) <= 2 else None
    if op.name in PERMUTES:
        order = permutation(node)
        return op.input if order and order[-1] == len(order) - 1 else None
    if op.name in RESHAPES and op.args and not any(nodes_in(op.kwargs)):
        before, after = example(op.input), example(node)
        is_same = before.dtype == after.dtype and same_sizes(before.shape[-1:], after.shape[-1:])
        return op.input if is_same else None
    return op.input if op.name in ("contiguous", "alias") or is_cast(node, op.input) else None
