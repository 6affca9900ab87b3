"""Puts a fused op in the place of the nodes that a pattern matched, if nothing can tell."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.patterns import Declined, Derived, Fusion
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import can_mix, example, inverse, is_float_tensor, widens

# Ops that can go when nothing reads them any more.
_REMOVABLE = {"cast", "add", "size", "getattr", "getitem"}


def check_rounding(site: Site) -> None:
    """The kernels compute in float32 or wider, and round once. Coarser steps are the code's own."""
    input, output = example(site.input).dtype, example(site.root).dtype
    for node, form in site.steps.items():
        dtype = example(node).dtype if is_float_tensor(node) else input
        is_usual = dtype in (input, output, torch.promote_types(input, torch.float32))
        if not is_usual or (form == site.x and not widens(input, dtype)):
            raise Declined(f"passes through {dtype}")


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, Dataflow(graph)

    def check(self, fusion: Fusion) -> None:
        merged = {*fusion.results, *fusion.steps}
        operands = list(_operands(fusion.arguments))
        tensors = [node for node in operands if isinstance(example(node), Tensor)]
        tensors += fusion.results
        if not all(map(is_float_tensor, tensors)):
            raise Declined("has a tensor that no kernel reads")
        if not can_mix(dtypes := {example(node).dtype for node in tensors}):
            raise Declined(f"mixes {' and '.join(sorted(map(str, dtypes)))}")
        if len({example(node).device for node in tensors}) > 1:
            raise Declined("mixes devices")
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
        merged = {*fusion.results, *fusion.steps}
        ready = max(map(position, _operands(fusion.arguments)))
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
            return node

        def build(value: Any) -> Any:
            if isinstance(value, Derived):
                return derive(value.function, *map_aggregate(value.args, build))
            return value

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
                results = [derive(operator.getitem, fused, index) for index in (0, 1)]

        merged = sorted({*fusion.results, *fusion.steps}, key=self.flow.position.__getitem__)
        for old, new in zip(fusion.results, results, strict=True):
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


def on_examples(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs the function on the fake values of the nodes among its arguments."""
    tensors: list[Any] = []
    args, kwargs = torch.fx.node.map_arg((args, kwargs), example)
    map_aggregate((args, kwargs), lambda v: tensors.append(v) if isinstance(v, Tensor) else None)
    with tensors[0].fake_mode:
        return function(*args, **kwargs)


def _operands(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, Derived):
        yield from _operands(value.args)
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _operands(item)
