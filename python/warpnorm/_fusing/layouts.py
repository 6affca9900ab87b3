"""Gives each fused result the strides that it replaces, which a later `view` may rely on."""

from typing import Any

import torch
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.rewrite import on_examples
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, inverse, memory_order

_CONVOLUTIONS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}


def restore_layout(fused: Node) -> None:
    function: Any = fused.target
    if function is functional.group_norm and example(fused).is_cpu:
        return  # It keeps the format as torch's kernel does, though not all of torch's fakes do.
    with torch.no_grad():
        got = on_examples(
            getattr(torch.ops.warpnorm, function.__name__, function), (), fused.kwargs
        )
    # Several results are read through a node each.
    for node in list(fused.users) if isinstance(got, (tuple, list)) else [fused]:
        own = memory_order(got if node is fused else got[node.args[1]])
        order, readers = memory_order(example(node)), list(node.users)
        if order == own or all(_would_convert_to(own, reader) for reader in readers):
            continue
        with fused.graph.inserting_before(node.next):
            permuted = fused.graph.call_method("permute", (node, order))
            copy = fused.graph.call_method("contiguous", (permuted,))
            result = fused.graph.call_method("permute", (copy, inverse(order)))
        result.meta.update(example_value=example(node), original=node.meta.get("original"))
        for reader in readers:
            reader.replace_input_with(node, result)


def _would_convert_to(order: list[int], reader: Node) -> bool:
    op = op_of(reader)
    if op and op.name == "dropout" and example(reader) is example(op.input):  # It drops nothing.
        return all(_would_convert_to(order, user) for user in reader.users)
    return op is not None and op.name in _CONVOLUTIONS and memory_order(example(reader)) == order
