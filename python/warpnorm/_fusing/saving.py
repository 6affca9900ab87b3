"""Keeps a fused op from saving for backward a tensor that the code it replaces did not save.

    wide = x.float()                                   saves the copy, so `x` is free to change
    y = wide * wide.square().mean(-1, True).rsqrt()    `rms_norm(x)` would save `x` itself
    x += y                                             and autograd would then refuse backward

An inference tensor cannot be saved at all. Where either can happen, the op is given a copy. That
takes no more memory than the original did.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.effects import STATISTICS
from warpnorm._fusing.fusion import nodes_in
from warpnorm._fusing.notes import Saved, notes
from warpnorm._fusing.patterns.residuals import AFTER_ADD
from warpnorm._fusing.patterns.rotary import rotary_by_factors
from warpnorm._fusing.spellings import bind, is_fused, op_of, works_in_place
from warpnorm._fusing.values import HALVES, example, lies_in_order, storages_of, tensors_of
from warpnorm._ops.kinds import KINDS, TORCH_KINDS
from warpnorm._ops.record import OPS
from warpnorm._torch_internals.tensors import copy_on_write
from warpnorm._torch_internals.tracing import compiling_here

_FACTORS = ("branch_scale", "cos", "sin")  # They multiply the input, and may need no gradient.
# The operands that change from call to call. An optimiser's step is refused by every other layer.
_ACTIVATIONS = {key for op in OPS.values() for key in (*op.full_size, *op.broadcast)}
_ACTIVATIONS -= {*_FACTORS, *OPS["weight_norm"].full_size}
# These save no residual, and their input only for the gradient of a factor.
_LINEAR = (*AFTER_ADD.values(), functional.rotary, rotary_by_factors)
_CURVED = {"pow", "square", "erf", "glu", "clamp", "clamp_min", "clamp_max"}
_CURVED |= {"var", "std", "var_mean", "norm", "vector_norm", "normalize", "hardswish", "relu6"}
_CURVED |= {kind for kind in TORCH_KINDS if KINDS[kind].gains_alone}


def saved_by(merged: Iterable[Node], arguments: Mapping[str, Any]) -> dict[int | None, Saved]:
    """When these nodes save each storage that they read. An op with `arguments` replaces them."""
    merged, trained = set(merged), _trained_factors(arguments)
    found: dict[int | None, Saved] = {}
    for node in merged:
        own = {s: _when(node, x, merged) for x in node.all_input_nodes for s in storages_of(x)}
        if trained and trained < (factors := _factors_of(node)):  # It saves whenever the op does.
            own |= {s: Saved.ALWAYS for x in factors - trained for s in storages_of(x)}
        for storage, when in (notes(node).saved or own).items():
            found[storage] = max(when, found.get(storage, Saved.NEVER))
    return found


def _trained_factors(arguments: Mapping[str, Any]) -> set[Node]:
    factors = nodes_in([arguments.get(key) for key in _FACTORS])
    return {factor for factor in factors if example(factor).requires_grad}


def _factors_of(node: Node) -> set[Node]:
    if given := bind(node, "addcmul", "input tensor1 tensor2"):
        return set(nodes_in([given.tensor1, given.tensor2]))
    is_product = bind(node, "mul", "input other") and not works_in_place(node)
    return set(node.all_input_nodes) if is_product else set()


def _when(node: Node, operand: Node, merged: set[Node]) -> Saved:
    if is_fused(node):  # Marked, it is a patched module's, and stands for code that is not here.
        return Saved.NEVER if "recompute" in node.meta else Saved.WITH_GRADIENTS
    op = op_of(node)
    if op is None or op.in_place or notes(node).reads_as:
        return Saved.NEVER
    if op.name in ("layer_norm", "batch_norm"):
        return Saved.ALWAYS
    if op.name in ("group_norm", "instance_norm"):  # They copy what is not in a format of theirs.
        formats = op.name == "group_norm" and example(operand).is_cpu
        return (
            Saved.ALWAYS
            if lies_in_order(example(operand), or_channels_last=formats)
            else Saved.NEVER
        )
    if op.name == "rms_norm":  # It may widen first.
        saves = example(operand).dtype not in HALVES
    else:  # A product saves one factor for the gradient of the other.
        others = [x for x in op.args if x is not operand] or [node]
        saves = op.name in _CURVED or (op.name in ("mul", "div") and others[0] in merged)
    return Saved.WITH_GRADIENTS if saves else Saved.NEVER


def plan_copies(node: Node, flow: Dataflow) -> None:
    """Notes which operands `runnable` has to copy, and when the original saved them."""
    if not any(result.requires_grad for result in tensors_of(node)):
        return
    saved = notes(node).saved or saved_by([node], {})
    operands = {key: x for key, x in node.kwargs.items() if isinstance(x, Node) and tensors_of(x)}
    # With one operand, the op saves nothing unless that one needs a gradient.
    enough = Saved.ALWAYS if len(operands) > 1 else Saved.WITH_GRADIENTS
    # A norm that needs no gradient saves nothing, though a scale or a shortcut after it needs one.
    most = Saved.WITH_GRADIENTS if len(operands.keys() & _ACTIVATIONS) > 1 else Saved.ALWAYS
    for key, operand in operands.items():
        is_term = node.target in _LINEAR and key in ("input", "residual")
        if key in STATISTICS or (is_term and (key != "input" or not _trained_factors(node.kwargs))):
            continue
        if flow.is_written_after(operand, node):
            notes(node).copies[key] = Saved.NEVER
        elif key in _FACTORS and flow.is_exposed(operand):
            notes(node).copies[key] = Saved.WITH_GRADIENTS
        elif key in _ACTIVATIONS and flow.is_exposed(operand) and not _a_layer_saves(operand):
            when = min(saved.get(each, Saved.NEVER) for each in storages_of(operand))
            if (when := when if is_term else min(when, most)) < enough:
                notes(node).copies[key] = when


def _a_layer_saves(value: Node) -> bool:
    """A convolution saves its input whatever needs a gradient, unless autocast made a copy."""
    return any(
        (op := op_of(user))
        and op.name in ("conv1d", "conv2d", "conv3d")
        and op.input is value
        and example(user).requires_grad
        and example(user).dtype == example(value).dtype
        for user in value.users
    )


def runnable(node: Node) -> Callable[..., Any]:
    """What to call for a fused node, where no compiler decides what is saved."""
    function: Any = node.target
    if not (copies := notes(node).copies):
        return function
    always = [key for key, when in copies.items() if when is Saved.NEVER]
    activations = [key for key in _ACTIVATIONS if tensors_of(node.kwargs.get(key))]

    copy = copy_on_write if function is functional.cross_entropy else Tensor.clone

    @wraps(function)
    def on_copies(**arguments: Any) -> Any:
        if torch.is_grad_enabled() and not compiling_here():
            if all(arguments[key].requires_grad for key in activations):
                arguments |= {key: copy(arguments[key]) for key in always}
            elif any(isinstance(x, Tensor) and x.requires_grad for x in arguments.values()):
                arguments |= {key: copy(arguments[key]) for key in copies}
        return function(**arguments)

    return on_copies
