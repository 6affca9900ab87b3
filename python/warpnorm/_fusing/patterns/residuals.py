"""The residual add before a row norm, and the scale or the dropout on its branch."""

import math
import operator
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.fusion import Declined, Derived, Fusion
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import (
    Scaling,
    addends,
    is_cast,
    normalized_dims,
    normalized_shape,
    number,
    only_reader,
    permutation,
    scaling,
    uncast,
)
from warpnorm._fusing.spellings import bind, is_fused, op_of
from warpnorm._fusing.values import example, is_float_tensor, is_guess, same_shape, same_sizes

SCALED_RESIDUAL = "scaled residual"
AFTER_ADD: dict[Any, Any] = {
    functional.layer_norm: functional.add_layer_norm,
    functional.rms_norm: functional.add_rms_norm,
    functional.modulated_layer_norm: functional.add_modulated_layer_norm,
    functional.modulated_rms_norm: functional.add_modulated_rms_norm,
}


def add_then_norm(node: Node) -> Fusion | None:
    """`norm(input + residual)`"""
    terms = sorted(addends(_sum_before(node)) or (), key=lambda term: example(term).itemsize)
    return next(filter(None, (_after_add(node, *pair) for pair in permutations(terms, 2))), None)


def dropout_add_then_norm(node: Node) -> Fusion | None:
    """`norm(dropout(input) + residual)`. The op drops other elements than torch would."""
    if node.target not in (functional.layer_norm, functional.rms_norm):
        return None
    for dropped, residual in permutations(addends(_sum_before(node)) or (), 2):
        # The residual may come from a dropout too, as the embeddings do.
        dropout = bind(dropped, "dropout", "input", p=0.5, training=True)
        if not dropout or dropout.training is not True or not only_reader(dropped):
            continue
        assumed: list[Any] = []
        rate = number(dropout.p, assumed)
        if 0 < rate < 1 and (fusion := _after_add(node, dropout.input, residual)):
            fusion.arguments["dropout"] = rate
            fusion.steps, fusion.numbers = [*fusion.steps, dropped], assumed
            return fusion
    return None


def _sum_before(norm: Node) -> Any:
    """What a fused row norm reads, before any cast."""
    if not is_fused(norm) or norm.target not in AFTER_ADD:
        return None
    op = op_of(summed := norm.kwargs["input"])
    return op.input if op and is_cast(summed, op.input) else summed


def _after_add(norm: Node, input: Node, residual: Node) -> Fusion | None:
    summed: Any = norm.kwargs["input"]
    fusion = Fusion(AFTER_ADD[norm.target], {}, [norm, summed])
    if (add := _sum_before(norm)) is not summed:  # As in `(h.float() + branch).type_as(h)`.
        fusion.steps.append(add)
        if example(add).dtype != example(summed).dtype:
            residual = uncast(residual, fusion.bypassed)
    in_play: list[torch.dtype] = [
        example(each).dtype for each in (norm, *norm.all_input_nodes) if is_float_tensor(each)
    ]
    if example(residual).dtype != example(summed).dtype or (
        norm.kwargs.get("round_before_scale") and example(input).dtype not in in_play
    ):
        return None
    fusion.arguments = norm.kwargs | {"input": input, "residual": residual}
    fusion.arguments["out_dtype"] = example(norm).dtype
    if "normalized_shape" in norm.kwargs:
        shape = normalized_shape(input, norm.kwargs.get("weight"), normalized_dims(norm))
        fusion.arguments["normalized_shape"] = shape
    return fusion


def scaled_add_then_norm(node: Node) -> Fusion | None:
    """`norm(input * scale + residual)`, from the last product. Several make one scale."""
    assumed: list[Any] = []
    if (found := _scaled_sum(node, assumed)) is None:
        return None
    products, residual, (*steps, add) = found
    readers = [*add.users, *(x for cast in add.users if is_cast(cast, add) for x in cast.users)]
    norm = next((reader for reader in sorted(readers) if _sum_before(reader) is add), None)
    has_tensor = any(isinstance(each.factor, Node) for each in products)
    # A sum of two products is no residual, and `patch` cannot see what follows a child's result.
    if norm or (has_tensor and not scaling(residual, []) and not is_guess(add)):
        notes(node).stands_for = SCALED_RESIDUAL
    if norm is None:
        return None
    if any(map(permutation, steps)):
        raise Declined("is permuted between its scale and its sum")
    while only_reader(input := products[-1].input) and (inner := scaling(input, assumed)):
        if _covers_rows([each.factor for each in (*products, inner)], input):
            break
        products.append(inner)
        steps.append(input)
    factors = [each.factor for each in products]
    _check_factors(factors, input, norm)
    if (fusion := _after_add(norm, input, residual)) is None:
        raise Declined("has a sum of another type than its residual")
    fusion.arguments["branch_scale"] = _product(factors, input)
    fusion.steps += steps
    fusion.numbers += assumed
    return fusion


def _scaled_sum(node: Node, assumed: list[Any]) -> tuple[list[Scaling], Node, list[Node]] | None:
    """The products that the node takes, the residual, and the way from the node to their sum."""
    if not is_float_tensor(node):
        return None
    if product := scaling(node, assumed):
        path = [node]
        while (reader := only_reader(path[-1])) and (
            is_cast(reader, path[-1]) or permutation(reader)
        ):
            path.append(reader)
        for add in path[-1].users:
            if (terms := addends(add)) and terms[0] is not terms[1]:
                other = terms[terms[0] is path[-1]]
                # If it is read before the other exists, it is the stream, as scaled embeddings are.
                return None if min(path[-1].users) < other else ([product], other, [*path, add])
        return None
    if given := bind(node, "addcmul", "input tensor1 tensor2"):
        product = Scaling.of(node, given.tensor1, given.tensor2, assumed)
    elif (given := bind(node, "add", "input other", alpha=1)) and given.alpha != 1:
        product = Scaling.of(node, given.other, given.alpha, assumed)
    if product and is_float_tensor(given.input) and same_shape(given.input, node):
        return [product], given.input, [node]
    return None


def _covers_rows(factors: list[Node | float], input: Node) -> bool:
    """Whether their product has values of its own for each row of the input."""
    shapes = [example(factor).shape for factor in factors if isinstance(factor, Node)]
    sizes = example(input).shape
    dims = [dim for dim in range(-len(sizes), -1) if not same_sizes([sizes[dim]], [1])]
    return bool(dims) and all(
        any(len(shape) >= -dim and not same_sizes([shape[dim]], [1]) for shape in shapes)
        for dim in dims
    )


def _check_factors(factors: list[Node | float], input: Node, norm: Node) -> None:
    """A scale for each row costs the op as much as the input does."""
    if not _covers_rows(factors, input):
        return
    if not same_sizes(example(factors[0]).shape[-1:], example(input).shape[-1:]):
        raise Declined("has one number for each row, which the op would spread over the row")
    if example(norm).requires_grad and not example(input).requires_grad:
        raise Declined("would keep a full-size scale that no gradient needs")


def _product(factors: list[Node | float], input: Node) -> Node | Derived:
    """In the type that the kernels compute in."""
    tensors = [factor for factor in factors if isinstance(factor, Node)]
    constant = math.prod(factor for factor in factors if not isinstance(factor, Node))
    wide = torch.promote_types(example(input).dtype, torch.float32)
    if not tensors:
        return Derived(Tensor.new_full, (input, (), constant), {"dtype": wide})
    if not (rest := tensors[1:] + [constant] * (constant != 1)):
        return tensors[0]
    product = Derived(Tensor.to, (tensors[0], wide))
    for factor in rest:
        product = Derived(operator.mul, (product, factor))
    return product
