"""What one node does besides returning a value: which of its operands it writes to or reshapes."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warpnorm._fusing.fusion import nodes_in
from warpnorm._fusing.spellings import channel_norm_arguments, is_fused, op_of, schemas_of, spelling
from warpnorm._fusing.values import example, tensors_of
from warpnorm._torch_internals.autograd import version_of
from warpnorm._torch_internals.dynamo import log_api_usage

STATISTICS = ("running_mean", "running_var")


class Effects(NamedTuple):
    writes: tuple[Node, ...] = ()
    # It runs code that the graph does not show, which may keep its operands, and read or write
    # whatever else can be reached from outside the graph.
    is_opaque: bool = False
    # It may also set the gradient mode or autocast, and return a tensor that others hold.
    is_unknown: bool = False


def effects_of(node: Node) -> Effects:
    """A call has every effect, unless it is torch's or warpnorm's and known to have fewer."""
    operands = tuple(node.all_input_nodes)
    if not node.op.startswith("call_") or node.target is log_api_usage:
        return Effects()
    if is_fused(node):
        return _of_norm(getattr(node.target, "__name__", ""), node.kwargs)
    op = op_of(node)
    if op is None or (example(node) is None and not op.in_place and _may_set_state(node)):
        return Effects(operands, is_opaque=True, is_unknown=True)
    if op.name == "call":  # A child module.
        return Effects(operands, is_opaque=True)
    if arguments := channel_norm_arguments(node):
        return _of_norm(op.name, arguments)
    if _writes_unannounced(spelling(node)) or _renormalises(node):
        return Effects(operands)
    return Effects(tuple(nodes_in([op.input if op.in_place else None, op.kwargs.get("out")])))


def reshaped_by(node: Node) -> list[Node]:
    """The operands whose shape, strides or storage it may change, or that it may detach."""
    effects, op = effects_of(node), op_of(node)
    if effects.is_unknown:
        return [x for x in effects.writes if any(map(_was_written, tensors_of(x)))]
    if op is None or not effects.writes:
        return []
    if op.name == "requires_grad":
        return [x for x in effects.writes if not example(x).requires_grad]
    in_place_view = any(torch.Tag.inplace_view in each.tags for each in schemas_of(spelling(node)))
    return list(effects.writes) if in_place_view or op.kwargs.get("out") is not None else []


def _was_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or version_of(tensor) > 0


def _of_norm(name: str, arguments: Any) -> Effects:
    mode = arguments.get("training", arguments.get("use_input_stats", name == "instance_norm"))
    updated = [] if mode is False else [arguments.get(each) for each in STATISTICS]
    return Effects(tuple(nodes_in(updated)))


def _may_set_state(node: Node) -> bool:
    """Of the calls that return nothing, only an assertion about sizes is known to be idle."""
    return not node.all_input_nodes or any(map(tensors_of, node.all_input_nodes))


@cache
def _writes_unannounced(name: str | None) -> bool:
    """Whether an op of that name writes to more than a trailing underscore or `out=` says."""
    return any(
        argument.name.startswith("running_")
        or (argument.is_write and not argument.kwarg_only and (index or name[-1] != "_"))
        for schema in schemas_of(name)
        for index, argument in enumerate(schema.arguments)
        if name and not argument.is_out
    )


def _renormalises(node: Node) -> bool:
    """`F.embedding(max_norm=...)` writes to its weight, which no schema says."""
    names = getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get("max_norm") is not None
