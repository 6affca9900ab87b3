"""Puts a fused op in the place of the nodes that a pattern matched, if nothing can tell.

Patterns only propose. Whatever makes a change safe is checked here, for all of them alike.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.fusion import Declined, Derived, Fusion, nodes_in
from warpnorm._fusing.notes import notes
from warpnorm._fusing.saving import saved_by
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import (
    can_mix,
    example,
    hint,
    inverse,
    is_float_tensor,
    is_guess,
    memory_order,
    tensors_of,
    widens,
)
from warpnorm._torch_internals.tracing import fake_errors_unlogged

# Ops that can go when nothing reads them any more.
_REMOVABLE = {"cast", "add", "sub", "mul", "floordiv", "neg", "size", "getattr", "getitem"}
_REMOVABLE |= {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "movedim"}


def check_rounding(site: Site) -> None:
    """The kernels compute in float32 or wider, and round once. Coarser steps are the code's own."""
    _check_steps(site.steps, [site.input], [site.root])
    for node, form in site.steps.items():
        if form == site.x and not widens(example(site.input).dtype, dtype := example(node).dtype):
            raise Declined(f"passes through {dtype}")


def _check_steps(steps: Iterable[Node], inputs: list[Node], results: list[Node]) -> None:
    usual = {example(node).dtype for node in (*inputs, *results)}
    usual |= {torch.promote_types(example(node).dtype, torch.float32) for node in inputs}
    for node in steps:
        if is_float_tensor(node) and example(node).dtype not in usual:
            raise Declined(f"passes through {example(node).dtype}")


class Rewrite:
    """One proposal. Making it checks it, and raises `Declined`. Only `apply` changes the graph."""

    def __init__(self, fusion: Fusion, graph: Graph, flow: Dataflow) -> None:
        self.fusion, self.graph, self.flow = fusion, graph, flow
        self.operands = list(nodes_in(fusion.arguments))
        self.merged = {*fusion.results, *fusion.steps}
        for size in sorted(_sizes_from(self.merged), reverse=True):
            if size.users.keys() <= self.merged:
                self.merged.add(size)
        self.arguments = dict(fusion.arguments)
        if fusion.order:
            self.arguments["input"] = Derived(
                Tensor.permute, (self.arguments["input"], fusion.order)
            )
        self._values: dict[int, Any] = {}  # The fake of each derived argument.

        self._check_values()
        self._check_readers()
        self.place = self._find_place()
        if reason := flow.obstacle({*self.merged, *fusion.bypassed}, self.place):
            raise Declined(reason)
        self._check_gradients()
        self.fakes, self.own_orders = self._try_on_fakes()

    # ---- The checks ----

    def _check_values(self) -> None:
        fusion = self.fusion
        involved = [*self.merged, *fusion.bypassed, *self.operands]
        if any(notes(node).is_reshaped for node in involved):
            raise Declined("has a tensor that is reshaped in place")
        if any(notes(node).has_doubtful_strides for node in involved):
            raise Declined("has a tensor whose strides are not known until it runs")
        tensors = [node for node in self.operands if isinstance(example(node), Tensor)]
        if fusion.is_loss:
            tensors = [node for node in tensors if node not in nodes_in(fusion.arguments["target"])]
        tensors = [node for node in tensors if not example(node).is_complex()]  # Read in its parts.
        tensors += (node for node in fusion.results if example(node).itemsize > 1)  # Not quantised.
        if not all(map(is_float_tensor, tensors)):
            raise Declined("has a tensor that no kernel reads")
        if not can_mix(dtypes := {example(node).dtype for node in tensors}):
            raise Declined(f"mixes {' and '.join(sorted(map(str, dtypes)))}")
        if len({example(node).device for node in tensors}) > 1:
            raise Declined("mixes devices")
        inputs = [fusion.arguments.get(name) for name in ("input", "gate", "up")]
        steps = [] if fusion.is_loss else fusion.steps
        _check_steps(steps, list(nodes_in(inputs[0] or inputs)), fusion.results)

    def _check_readers(self) -> None:
        """The steps go, and with them their values and their writes."""
        steps = self.merged.difference(self.fusion.results)
        if any(node.users.keys() - self.merged for node in steps) or self.merged & {*self.operands}:
            raise Declined("has an intermediate value that is also used elsewhere")
        for node in self.merged:
            if not (op := op_of(node)) or not op.in_place:
                continue
            fills_result = op.name == "setitem" and op.input in self.fusion.results
            if not (fills_result or self.flow.may_overwrite(node, op.input)):
                raise Declined("works in place")

    def _find_place(self) -> Node:
        """The first of the merged nodes that comes after the operands."""
        ready = max(self.operands)
        place = min((node for node in self.merged if node > ready), default=None)
        readers = {user for node in self.fusion.results for user in node.users} - self.merged
        if place is None or any(reader < place for reader in readers):
            raise Declined("has a result that is read before its operands exist")
        return place

    def _check_gradients(self) -> None:
        """A sum that the op returns, and a step that it bypasses, no longer lead to its result."""
        result, *sums = self.fusion.results
        if not example(result).requires_grad:
            return
        for node in sums:  # Which the op also saves.
            if not example(node).requires_grad:
                raise Declined("follows a sum that needs no gradient")
            if self.flow.is_written_after(node, max(self.merged)):
                raise Declined("has an operand that is changed in place before backward reads it")
        kept = {id(example(node)) for node in self.operands}  # An idle cast returns the operand.
        for node in (*sums, *(x for x in self.fusion.bypassed if id(example(x)) not in kept)):
            if example(node).requires_grad and self.flow.escapes(node):
                raise Declined("has an intermediate value whose gradient may be asked for")

    def _try_on_fakes(self) -> tuple[list[Tensor], list[list[int]]]:
        """An op may refuse what the code that it replaces takes, or need sizes that are unknown.

        Returns the fakes that its results replace, and the order in memory that it gives each.
        """
        fusion = self.fusion
        function = getattr(torch.ops.warpnorm, fusion.function.__name__, fusion.function)
        wanted = [example(node) for node in fusion.results]
        try:
            with _quietly(wanted[0]):
                with torch.set_grad_enabled(any(each.requires_grad for each in wanted)):
                    arguments = map_aggregate(self.arguments, self._value)
                with torch.no_grad():
                    results = function(**arguments)
                if fusion.order:  # Detached, since the op's result is no view.
                    turned = wanted[0].permute(fusion.order).detach()
                    wanted[0] = turned.requires_grad_(wanted[0].requires_grad)
                if fusion.is_loss:
                    wide = wanted[0].detach().to(results.dtype)
                    wanted[0] = wide.requires_grad_(wanted[0].requires_grad)
        except Exception as error:
            raise Declined(f"is refused by the op ({str(error).splitlines()[0]})") from None
        results = [results] if isinstance(results, Tensor) else list(results)
        if any(_sizes(a) != _sizes(b) for a, b in zip(results, wanted, strict=False)):
            raise Declined("has a result of another shape than the op's")
        return wanted, [memory_order(result) for result in results]

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, Derived):
            return example(argument) if isinstance(argument, Node) else argument
        if id(argument) not in self._values:
            values = map_aggregate(argument.args, self._value)
            self._values[id(argument)] = argument.function(*values, **argument.options)
        return self._values[id(argument)]

    # ---- The change ----

    def apply(self) -> None:
        fusion, first = self.fusion, self.fusion.results[0]
        built: dict[int, Node] = {}
        for number in fusion.numbers:
            (float if isinstance(number, torch.SymFloat) else int)(number)  # Makes it a guard.

        def build(argument: Any) -> Any:
            if isinstance(argument, Derived) and id(argument) not in built:
                args = map_aggregate(argument.args, build)
                built[id(argument)] = self._call(
                    self._value(argument), argument.function, *args, **argument.options
                )
            return built.get(id(argument), argument)

        with self.graph.inserting_before(self.place):
            arguments: Any = dict(map_aggregate(self.arguments, build))
            fused = self.graph.call_function(fusion.function, (), arguments)
            value = tuple(self.fakes) if len(self.fakes) > 1 else self.fakes[0]
            own = replace(notes(first), is_fused=True, is_from_pattern=True, copies={})
            own.saved, own.own_orders = saved_by(self.merged, fusion.arguments), self.own_orders
            own.replaced = [x for node in self.merged for x in (node, *notes(node).replaced)]
            fused.meta = first.meta | {"example_value": value, "warpnorm": own}
            self.flow.add(fused)
            results = [fused]
            if fusion.order:
                results = [self._call(example(first), Tensor.permute, fused, inverse(fusion.order))]
            elif fusion.is_loss and example(fused).dtype != example(first).dtype:
                results = [self._call(example(first), Tensor.to, fused, example(first).dtype)]
            elif len(fusion.results) > 1:
                results = [self._call(x, operator.getitem, fused, i) for i, x in enumerate(value)]

        for old, new in zip(fusion.results, results, strict=True):
            notes(new).original = notes(old).original
            old.replace_all_uses_with(new, lambda user: user not in self.merged)
        unused = [source for node in self.merged for source in node.all_input_nodes]
        for node in sorted(self.merged, reverse=True):
            self._erase(node)
        for node in unused:
            op = None if node.users or node not in self.flow else op_of(node)
            if op and op.name in _REMOVABLE and not op.in_place and "out" not in op.kwargs:
                unused += node.all_input_nodes
                self._erase(node)

    def _call(self, value: Any, function: Callable[..., Any], *args: Any, **options: Any) -> Node:
        if getattr(Tensor, function.__name__, None) is function:
            node = self.graph.call_method(function.__name__, args, options)
        else:
            node = self.graph.call_function(function, args, options)
        node.meta["example_value"] = value
        notes(node).is_guess = any(map(is_guess, node.all_input_nodes))
        self.flow.add(node)
        return node

    def _erase(self, node: Node) -> None:
        self.flow.remove(node)
        self.graph.erase_node(node)


def _sizes_from(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes that ask these for their sizes, and compute with them."""
    for user in {user for node in nodes for user in node.users}:
        if (op := op_of(user)) and op.name in _REMOVABLE and not tensors_of(user):
            yield from (user, *_sizes_from([user]))


def _sizes(fake: Tensor) -> list[int | None]:
    return [hint(size) for size in fake.shape]


@contextmanager
def _quietly(fake: Any) -> Iterator[None]:
    """In the fake's mode, with no new guard on a size, and no log of an error."""
    mode = fake.fake_mode
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, unguarded, fake_errors_unlogged():
        yield
