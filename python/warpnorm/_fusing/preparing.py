"""Readies a graph for the patterns. Nothing here changes what the graph computes."""

from typing import Any

import torch
from torch.fx import Graph, Node

from warpnorm import functional
from warpnorm._fusing.effects import reshaped_by
from warpnorm._fusing.formulas import ELEMENTWISE
from warpnorm._fusing.layouts import doubt_strides
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import scaling
from warpnorm._fusing.spellings import RESHAPES, op_of
from warpnorm._fusing.values import (
    example,
    is_constant,
    is_float_tensor,
    is_guess,
    may_share,
    same_shape,
)
from warpnorm._ops.kinds import GELU_KINDS, KINDS
from warpnorm._torch_internals.ops import parameters_of

_KEEP_SHAPE = {*ELEMENTWISE, "cast", "batch_norm", "group_norm", "instance_norm"} - {"getitem"}


def prepare(graph: Graph) -> None:
    _drop_idle_questions(graph)
    for node in graph.nodes:
        respell_own_op(node)
    study(graph)


def study(graph: Graph) -> None:
    """The part of `prepare` that leaves every call spelt as it is."""
    _note_reshaped(graph)
    doubt_strides(graph)
    _join_storages(graph)
    _ask_sizes_earlier(graph)
    for node in graph.nodes:
        _make_like_unscaled(node)


def _drop_idle_questions(graph: Graph) -> None:
    """A patched module's checks leave each `x.is_cpu` in Dynamo's graph, as a reader of `x`."""
    for node in graph.find_nodes(op="call_function", target=getattr):
        if not node.users and str(node.args[1]).startswith("is_"):
            graph.erase_node(node)


def respell_own_op(node: Node) -> None:
    """Writes a call of a warpnorm op as the patterns write theirs, so that they can build on it."""
    packet = getattr(node.target, "overloadpacket", node.target)
    name = getattr(packet, "__name__", "")
    if name not in functional.__all__ or packet is not getattr(torch.ops.warpnorm, name):
        return
    names = (argument.name for argument in parameters_of(packet.default))
    arguments: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    for key, value in arguments.items():
        # Tracing the op has fixed its symbolic floats already.
        if isinstance(number := example(value), torch.SymFloat) and is_constant(number):
            arguments[key] = float(number)
    if name in KINDS:
        kind = GELU_KINDS[str(arguments.pop("approximate", "none"))] if name == "gelu" else name
        name, arguments["kind"] = "activation", kind
    node.target, node.args, node.kwargs = getattr(functional, name), (), arguments
    notes(node).is_fused = True


def _note_reshaped(graph: Graph) -> None:
    """`h.squeeze_(0)` changes the very fake that the earlier nodes of `h` hold."""
    changed = {id(example(value)) for node in graph.nodes for value in reshaped_by(node)}
    for node in graph.nodes if changed else ():
        notes(node).is_reshaped = example(node) is not None and id(example(node)) in changed


def _join_storages(graph: Graph) -> None:
    """Finds results that may be views of their operand, though their fakes are copies.

    A dropout that drops nothing returns its input. Whether `reshape` copies turns on strides.
    """
    for node in graph.nodes:
        if not (op := op_of(node)) or not (is_float_tensor(node) and is_float_tensor(op.input)):
            continue
        may_view = op.name in (*RESHAPES, "contiguous", "ravel") or "memory_format" in op.kwargs
        if "dropout" in op.name or (may_view and notes(op.input).has_doubtful_strides):
            may_share(example(node), example(op.input))


def _ask_sizes_earlier(graph: Graph) -> None:
    """Asks the first tensor that had the size, so that the steps since then can be merged."""
    first: dict[Node, Node] = {}
    for node in graph.nodes:
        if (op := op_of(node)) is None:
            continue
        if op.name == "size" or (op.name, *op.args[1:]) == ("getattr", "shape"):
            if op.input in first:
                node.replace_input_with(op.input, first[op.input])
        elif op.name in _KEEP_SHAPE and _has_known_shape(node):
            sources = (
                x for x in node.all_input_nodes if is_float_tensor(x) and same_shape(x, node)
            )
            if (source := next(sources, None)) and not notes(source).is_reshaped:
                first[node] = first.get(source, source)


def _make_like_unscaled(node: Node) -> None:
    """Stochastic depth calls `new_empty` on a scaled branch, which need not exist for that."""
    if not (op := op_of(node)) or op.name not in ("new_empty", "new_ones", "new_zeros", "new_full"):
        return
    if (product := scaling(op.input, [])) and _has_known_shape(op.input):
        node.update_arg(0, product.input)
        node.kwargs = node.kwargs | {"dtype": example(node).dtype, "device": example(node).device}


def _has_known_shape(node: Node) -> bool:
    return is_float_tensor(node) and not is_guess(node) and not notes(node).is_reshaped
