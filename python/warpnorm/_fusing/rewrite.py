"""Puts a fused op in the place of the nodes that a pattern matched, if nothing can tell."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.formulas import ELEMENTWISE
from warpnorm._fusing.fusion import Declined, Derived, Fusion, nodes_in
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import (
    can_mix,
    example,
    inverse,
    is_float_tensor,
    is_guess,
    same_shape,
    widens,
)

# Ops that can go when nothing reads them any more.
_REMOVABLE = {"cast", "add", "mul", "floordiv", "neg", "size", "getattr", "getitem"}
_REMOVABLE |= {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "movedim"}
_KEEP_SHAPE = {*ELEMENTWISE, "cast"} - {"getitem"}
_SHAPE = ("getattr", "shape")


def check_rounding(site: Site) -> None:
    """The kernels compute in float32 or wider, and round once. Coarser steps are the code's own."""
    _check_types(site.steps, [site.input], [site.root])
    for node, form in site.steps.items():
        if form == site.x and not widens(example(site.input).dtype, dtype := example(node).dtype):
            raise Declined(f"passes through {dtype}")


def _check_types(steps: Iterable[Node], inputs: list[Node], results: list[Node]) -> None:
    usual = {example(node).dtype for node in (*inputs, *results)}
    usual |= {torch.promote_types(example(node).dtype, torch.float32) for node in inputs}
    for node in steps:
        if is_float_tensor(node) and example(node).dtype not in usual:
            raise Declined(f"passes through {example(node).dtype}")


def ask_size_earlier(node: Node) -> None:
    """Asks the first tensor that had the size, so that the steps since then can be merged."""
    query = op_of(node)
    if not query or not (query.name == "size" or (query.name, *query.args[1:]) == _SHAPE):
        return
    tensor = query.input
    while is_float_tensor(tensor) and not is_guess(tensor) and (op := op_of(tensor)):
        alike = (x for x in tensor.all_input_nodes if is_float_tensor(x) and same_shape(x, tensor))
        if op.name not in _KEEP_SHAPE or (tensor := next(alike, None)) is None:
            return
        node.replace_input_with(node.all_input_nodes[0], tensor)


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, Dataflow(graph)

    def check(self, fusion: Fusion) -> None:
        merged = _merged(fusion)
        operands = list(nodes_in(fusion.arguments))
        tensors = [node for node in operands if isinstance(example(node), Tensor)]
        tensors += (node for node in fusion.results if example(node).itemsize > 1)  # Not quantised.
        if not all(map(is_float_tensor, tensors)):
            raise Declined("has a tensor that no kernel reads")
        if not can_mix(dtypes := {example(node).dtype for node in tensors}):
            raise Declined(f"mixes {' and '.join(sorted(map(str, dtypes)))}")
        if len({example(node).device for node in tensors}) > 1:
            raise Declined("mixes devices")
        inputs = [fusion.arguments.get(name) for name in ("input", "gate", "up")]
        _check_types(fusion.steps, list(nodes_in(inputs[0] or inputs)), fusion.results)
        if any(node.users.keys() - merged for node in merged.difference(fusion.results)):
            raise Declined("has an intermediate value that is also used elsewhere")
        for node in merged:
            if (op := op_of(node)) and op.in_place and not self.flow.may_overwrite(node, op.input):
                raise Declined("works in place")
        if self._place(fusion) is None:
            raise Declined("has a result that is read before its operands exist")
        if reason := self.flow.obstacle([*merged, *fusion.bypassed], operands):
            raise Declined(reason)
        # A sum is saved in the place of its operands.
        saved = fusion.results[1:] or operands
        if example(fusion.results[0]).requires_grad and self.flow.is_overwritten_later(
            merged, saved
        ):
            raise Declined("has an operand that is changed in place before backward reads it")

    def _place(self, fusion: Fusion) -> Node | None:
        """The first of the merged nodes that comes after the operands, if it is early enough."""
        position = self.flow.position.__getitem__
        merged = _merged(fusion)
        ready = max(map(position, nodes_in(fusion.arguments)))
        place = min((node for node in merged if position(node) > ready), key=position, default=None)
        readers = {user for node in fusion.results for user in node.users} - merged
        return (
            place if place and all(position(user) > position(place) for user in readers) else None
        )

    def apply(self, fusion: Fusion) -> Node:
        place, first = self._place(fusion), fusion.results[0]
        assert place is not None

        def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
            if getattr(Tensor, function.__name__, None) is function:
                node = self.graph.call_method(function.__name__, args, kwargs)
            else:
                node = self.graph.call_function(function, args, kwargs)
            # Between the place and the node before it, and after any made earlier.
            self.flow.position[node] = (
                self.flow.position[node.prev] + self.flow.position[place]
            ) / 2
            return node

        def derive(function: Callable[..., Any], *args: Any) -> Node:
            node = call(function, *args)
            node.meta["example_value"] = on_examples(function, args, {})
            node.meta["guessed"] = any(map(is_guess, node.all_input_nodes))
            return node

        built: dict[int, Node] = {}

        def build(value: Any) -> Any:
            if isinstance(value, Derived) and id(value) not in built:
                built[id(value)] = derive(value.function, *map_aggregate(value.args, build))
            return built.get(id(value), value)

        with self.graph.inserting_before(place):
            arguments: Any = dict(map_aggregate(fusion.arguments, build))
            if fusion.order:
                arguments["input"] = derive(Tensor.permute, arguments["input"], fusion.order)
            fused = call(fusion.function, **arguments)
            fused.meta = first.meta | {"fused": True}
            results = [fused]
            if fusion.order:
                fused.meta["example_value"] = on_examples(Tensor.permute, (first, fusion.order), {})
                results = [derive(Tensor.permute, fused, inverse(fusion.order))]
            elif len(fusion.results) > 1:
                fused.meta["example_value"] = tuple(map(example, fusion.results))
                results = [
                    derive(operator.getitem, fused, index) for index in range(len(fusion.results))
                ]

        merged = sorted(_merged(fusion), key=self.flow.position.__getitem__)
        for old, new in zip(fusion.results, results, strict=True):
            new.meta["original"] = old.meta.get("original")
            old.replace_all_uses_with(new, lambda user: user not in merged)
        sources = [source for node in merged for source in node.all_input_nodes]
        for node in reversed(merged):
            self._erase(node)
        self._erase_unused(sources)
        return fused

    def _erase(self, node: Node) -> None:
        self.flow.forget(node)
        self.graph.erase_node(node)

    def _erase_unused(self, nodes: list[Node]) -> None:
        for node in nodes:
            op = None if node.users or node not in self.flow else op_of(node)
            if op and op.name in _REMOVABLE and not op.in_place:
                nodes += node.all_input_nodes
                self._erase(node)


def _merged(fusion: Fusion) -> set[Node]:
    """The results and the steps, with any size of theirs that only they need."""
    merged = {*fusion.results, *fusion.steps}
    readers = {user for node in merged for user in node.users}
    sizes = (user for user in readers if (op := op_of(user)) and op.name == "size")
    return merged | {size for size in sizes if size.users.keys() <= merged}


def on_examples(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs the function on the fake values of the nodes among its arguments."""
    tensors: list[Any] = []
    args, kwargs = torch.fx.node.map_arg((args, kwargs), example)
    map_aggregate((args, kwargs), lambda v: tensors.append(v) if isinstance(v, Tensor) else None)
    with tensors[0].fake_mode:
        return function(*args, **kwargs)
