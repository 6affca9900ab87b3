"""Gives each fused result the strides that it replaces, which a `view` or a mask may rely on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from warpnorm import functional
from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.formulas import ELEMENTWISE
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import only_reader
from warpnorm._fusing.patterns.unit_rows import normalize
from warpnorm._fusing.spellings import RESHAPES, bind, is_fused, op_of, schemas_of, spelling
from warpnorm._fusing.values import (
    example,
    hint,
    inverse,
    is_float_tensor,
    is_guess,
    lies_in_order,
    memory_order,
    same_sizes,
    storages_of,
    tensors_of,
)
from warpnorm._torch_internals.autograd import as_no_view, base_of
from warpnorm._torch_internals.tracing import compiling_here

_CONVOLUTIONS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}
_LIKE_THEIR_OPERAND = {*ELEMENTWISE, *RESHAPES, "cast", "clone", "dropout", "normalize", "rms_norm"}
_LIKE_THEIR_OPERAND |= {"empty_like", "zeros_like"}
# These choose a layout by the rule of the code that they replace. For the others, whether an input
# counts as channels-last can turn on the stride of a dimension of size 1, which no fake is true to.
_AS_TORCH_DOES = {functional.activation, functional.gated_activation}
_AS_TORCH_DOES |= {functional.batch_norm, functional.group_norm, functional.instance_norm}
_MAY_RETURN_VIEWS = {functional.channels_first_layer_norm, functional.channels_first_rms_norm}
_MAY_RETURN_VIEWS |= {functional.gated_rms_norm, functional.weight_norm, normalize}


def doubt_strides(graph: Graph) -> None:
    """Notes the values whose real strides may not be those of their fakes.

    Views and pointwise ops lay out fakes and real tensors by one rule. Other kernels have rules of
    their own, and their fakes are believed only if contiguous or channels-last: BatchNorm's kernel
    makes a transposed or expanded input contiguous, and its fake does not.
    """
    for node in graph.nodes:
        op, results = op_of(node), tensors_of(node)
        if not results or not node.op.startswith("call_") or (op and op.name == "contiguous"):
            continue
        sources = [source for source in node.all_input_nodes if tensors_of(source)]
        if _follows_its_operand(node):
            # Of operands that have the result's shape, the first decides.
            whole = (x for x in sources if same_sizes(tensors_of(x)[0].shape, results[0].shape))
            deciding = [*whole][:1] or sources
            notes(node).has_doubtful_strides = any(notes(x).has_doubtful_strides for x in deciding)
        else:
            is_expanded = any(map(_is_expanded, tensors_of(op and op.input)))
            usual = (lies_in_order(x, or_channels_last=not is_expanded) for x in results)
            # On a CPU, `roll` keeps a channels-last format, and its fake does not.
            rolled = tensors_of(op.input) if op and op.name == "roll" else []
            may_keep = any(x.ndim > 3 and memory_order(x)[-1] != x.ndim - 1 for x in rolled)
            notes(node).has_doubtful_strides = may_keep or not all(usual)


def _is_expanded(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided and not tensor.is_nested and 0 in map(hint, tensor.stride())
    )


def _follows_its_operand(node: Node) -> bool:
    if is_fused(node) or notes(node).reads_as:
        return True
    if (op := op_of(node)) is None:
        return False
    return (
        op.name in _LIKE_THEIR_OPERAND
        or any(storages_of(node) & storages_of(source) for source in node.all_input_nodes)
        or any(torch.Tag.pointwise in each.tags for each in schemas_of(spelling(node)))
    )


def restore_layout(fused: Node) -> None:
    # The copy of an expanded operand is dense, and so may have a format where that had none.
    copied = (example(fused.kwargs[key]) for key in notes(fused).copies)
    gains_format = any(map(_is_expanded, copied))
    if fused.target is functional.group_norm and example(fused).is_cpu and not gains_format:
        return  # It keeps the format as torch's kernel does, though not all of torch's fakes do.
    orders = notes(fused).own_orders
    # Several results are read through a node each.
    for node in list(fused.users) if len(orders) > 1 else [fused]:
        own = orders[0 if node is fused else node.args[1]]  # type: ignore[index]
        order, readers = memory_order(example(node)), list(node.users)
        is_sure = order == own and (order == sorted(order) or fused.target in _AS_TORCH_DOES)
        if gains_format or not (is_sure or all(_would_convert_to(own, x) for x in readers)):
            _pass_through(node, in_order, order)


def restore_view(node: Node, flow: Dataflow) -> None:
    """Autograd treats a write to a view differently. So a result is one where the original was."""
    op = op_of(node)
    if op and op.name == "alias" and _is_only_view_of_a_result(node):
        node.target = as_no_view  # As it was, before Dynamo traced a patched module.
    elif is_float_tensor(node) and (flow.is_exposed(node) or flow.is_written_after(node, node)):
        was_view = base_of(example(node)) is not example(node)  # The fake is the original's.
        if notes(node).is_from_pattern and (was_view or node.target in _MAY_RETURN_VIEWS):
            _pass_through(node, _as_view if was_view else as_no_view)
        elif op and op.name == "permute" and not was_view and _is_only_view_of_a_result(node):
            _pass_through(node, as_no_view)


def _as_view(tensor: Tensor) -> Tensor:
    return tensor[...]


def _is_only_view_of_a_result(node: Any) -> bool:
    """Whether it comes from a fused op's first result, which nothing else reads."""
    op = op_of(node)
    while op and op.name in ("permute", "movedim", "contiguous", "alias"):
        if not only_reader(op.input):
            return False
        op = op_of(node := op.input)
    is_first = op and op.name == "getitem" and op.args[1] == 0
    return is_fused(op.input if op and is_first else node)


def _pass_through(node: Node, function: Callable[..., Tensor], *args: Any) -> None:
    # At once, before any change of mode. But `patch`, which has none, may yet move a guess.
    place = min(node.users, default=node.next) if is_guess(node) else node.next
    with node.graph.inserting_before(place):
        result = node.graph.call_function(function, (node, *args))
    result.meta["example_value"], notes(result).original = example(node), notes(node).original
    node.replace_all_uses_with(result, lambda user: user is not result)


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """The same values, with these dimensions from outermost to innermost in memory."""
    permuted = tensor.permute(order)
    if not compiling_here() and permuted.is_contiguous():
        return tensor
    return as_no_view(permuted.contiguous().permute(inverse(order)))


def _would_convert_to(order: list[int], reader: Node) -> bool:
    op, dropout = op_of(reader), bind(reader, "dropout", "input", p=0.5, training=True)
    if dropout and (dropout.training is False or dropout.p == 0):
        return all(_would_convert_to(order, user) for user in reader.users)
    return op is not None and op.name in _CONVOLUTIONS and memory_order(example(reader)) == order
