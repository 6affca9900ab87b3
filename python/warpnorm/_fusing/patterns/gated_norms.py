"""An RMSNorm with a gate before or after it. Both are fused by now, and this joins them.

To normalise groups apart, code reshapes before the norm and back after it, and applies the weight
in either shape. A reshape keeps the order of the elements, so only the sizes at both ends count.
"""

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.fusion import Derived, Fusion
from warpnorm._fusing.operands import (
    is_cast,
    normalized_dims,
    normalized_shape,
    only_reader,
    uncast,
    whole_weight,
)
from warpnorm._fusing.patterns.gates import is_bare_gate
from warpnorm._fusing.spellings import RESHAPES, bind, op_of
from warpnorm._fusing.values import HALVES, example, hint, is_float_tensor, same_shape, same_sizes


def gated_norm(norm: Node) -> Fusion | None:
    """`rms_norm(input * kind(gate))`, or `rms_norm(input) * kind(gate)`"""
    if norm.target is not functional.rms_norm:
        return None
    before, after = _before(norm), _after(norm)
    bypassed: list[Node] = []
    product: Any
    reader: Any
    if _is_gate(product := before[-1]):
        while after and not same_shape(after[-1], product):
            after.pop()
        operand, result, steps = product.kwargs["up"], after[-1:], [*before, *after]
    elif _is_gate(product := only_reader(after[-1])) and product.kwargs["up"] is after[-1]:
        while before and not same_shape(before[-1], product):
            before.pop()
        if not before:
            return None
        result = [product]
        while is_cast(reader := only_reader(result[-1]), result[-1]):
            result.append(reader)
        operand, steps, bypassed = before[-1], [*after, *result], before[:-1]
    else:
        return None
    if not result:
        return None

    fusion = Fusion(functional.gated_rms_norm, {}, result[-1:], steps, bypassed)
    input = uncast(operand, fusion.bypassed)
    if (scaling := _scaling(norm, after, input, fusion)) is None:
        return None
    fusion.arguments = scaling | {
        "input": input,
        "gate": uncast(product.kwargs["gate"], fusion.bypassed),
        "eps": norm.kwargs.get("eps"),
        "kind": product.kwargs.get("kind", "silu"),
        "gate_first": product in before,
        "out_dtype": example(result[-1]).dtype,
    }
    return fusion


def _scaling(norm: Node, after: list[Node], input: Node, fusion: Fusion) -> dict[str, Any] | None:
    """The arguments that say what is normalised together, and how it is weighted."""
    dims, groups = normalized_dims(norm), 1
    weight, rounds = whole_weight(norm), bool(norm.kwargs.get("round_before_scale"))
    width, group = example(input).size(-1), example(norm).size(-1)
    if not same_shape(norm, input):
        whole, part = hint(width), hint(group)
        fusion.numbers += [width, group]
        if whole is None or part is None or not 0 < part <= whole or whole % part or len(dims) > 1:
            return None
        groups = whole // part
        if weight is not None and groups > 1:  # All the groups share it.
            weight = Derived(Tensor.repeat, (weight, groups))
    for index, step in enumerate(after[1:]):
        if (factor := _weight_of(step, after[index])) is not None:
            if len(dims) > 1 or not same_sizes([example(factor).numel()], [width]):
                return None
            weight = uncast(factor, fusion.bypassed)
            weight = weight if example(weight).ndim == 1 else Derived(Tensor.flatten, (weight,))
            rounds = any(example(node).dtype in HALVES for node in after[: index + 1])
    return {
        "normalized_shape": normalized_shape(input, weight, dims),
        "weight": weight,
        "groups": groups,
        "round_before_scale": rounds,
    }


def _before(norm: Node) -> list[Any]:
    """The norm's input, and what that was before each reshape or widening cast."""
    chain: list[Any] = [norm.kwargs["input"]]
    while (op := op_of(node := chain[-1])) and (
        _is_reshape(node, op.input) or uncast(node, []) is not node
    ):
        chain.append(op.input)
    return chain


def _after(norm: Node) -> list[Node]:
    """The norm, and the reshapes, the casts and the one weight that follow it."""
    chain, has_weight = [norm], norm.kwargs.get("weight") is not None
    while reader := only_reader(last := chain[-1]):
        if not has_weight and _weight_of(reader, last) is not None:
            has_weight = True
        elif not (_is_reshape(reader, last) or is_cast(reader, last)):
            break
        chain.append(reader)
    return chain


def _is_gate(node: Any) -> bool:
    return is_bare_gate(node) and node.kwargs.get("kind", "silu") in ("silu", "sigmoid")


def _is_reshape(node: Node, source: Any) -> bool:
    op = op_of(node)
    if not (op and op.name in RESHAPES and op.input is source and not op.in_place):
        return False
    return is_float_tensor(source) and example(node).dtype == example(source).dtype


def _weight_of(node: Node, source: Node) -> Node | None:
    """The other factor, if the node multiplies by one that spans whole dimensions at the end."""
    if not ((product := bind(node, "mul", "input other")) and same_shape(node, source)):
        return None
    weight = product.other if product.input is source else product.input
    if weight is source or not is_float_tensor(weight):
        return None
    shape = example(source).shape
    tails = (shape[start:] for start in range(len(shape)))
    for tail in (
        tail for tail in tails if same_sizes([math.prod(tail)], [example(weight).numel()])
    ):
        if same_sizes(example(weight).shape[-len(tail) :], tail):
            return weight
    return None
