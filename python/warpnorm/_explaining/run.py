"""Runs the model once through the backend, and credits each op to the module that wrote it.

Dynamo compiles a piece of code once, and then runs that graph for every layer of the same class. So
a graph's modules are named from the one that was being called when it was compiled, and again from
the one that is being called each time that it runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from warpnorm._fusing.labels import WHY_UNFUSED, describe
from warpnorm._fusing.notes import notes
from warpnorm._fusing.patterns.channels import end_block
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._torch_internals.dynamo import module_ids_of, modules_being_called


class Run:
    """It does not hold the model, since Dynamo may keep a graph for long."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        # By module name:
        self.fused: dict[str, list[str]] = defaultdict(list)
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.compiled: set[str] = set()

    def call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        def warpnorm(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            """Under the backend's name, since Dynamo is adjusted for that."""
            return self._compile(module, inputs)

        # The stance also reaches what is compiled already.
        with torch.compiler.set_stance("default", force_backend=warpnorm):
            torch.compile(lambda: model(*args, **kwargs), backend="warpnorm")()

    def _compile(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from warpnorm._fusing.backend import compile_graph  # Which imports Dynamo.

        first_caller = self._caller()
        nodes = list(_nodes(module))
        compiled = {name for node in nodes for name in self._path(node, first_caller)}
        notable = {node for node in nodes if (op := op_of(node)) and op.name in WHY_UNFUSED}
        fused: list[tuple[str, str]] = []
        skipped: list[tuple[str, str]] = []

        def read_outcome() -> None:
            for node in _nodes(module):
                if notes(node).why_unfused:
                    skipped.append((self._path(node, first_caller)[-1], notes(node).why_unfused))
                elif is_fused(node) and node.target is not end_block:  # Which has no kernel.
                    taken_in = (x for x in notes(node).replaced if x in notable or is_fused(x))
                    owners = {self._path(x, first_caller)[-1] for x in (node, *taken_in)}
                    fused.extend((owner, describe(node)) for owner in owners)

        graph = compile_graph(module, inputs, after_fusing=read_outcome)

        def run(*values: Any) -> Any:
            caller = self._caller()
            self.compiled.update(_moved(name, first_caller, caller) for name in compiled)
            for outcomes, entries in ((self.fused, fused), (self.skipped, skipped)):
                for name, outcome in entries:
                    outcomes[_moved(name, first_caller, caller)].append(outcome)
            return graph(*values)

        return run

    def _caller(self) -> str:
        """The innermost of the model's modules that Python is calling, outside any graph."""
        return next((self.names[id(m)] for m in modules_being_called() if id(m) in self.names), "")

    def _path(self, node: Node, caller: str) -> list[str]:
        """The modules within whose calls the node was made, from the outermost."""
        return [caller, *(self.names[each] for each in module_ids_of(node) if each in self.names)]


def _nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def _moved(name: str, old: str, new: str) -> str:
    """The name of the module that is to `new` what `name` is to `old`."""
    if old == new or not f"{name}.".startswith(f"{old}.".lstrip(".")):
        return name
    return f"{new}.{name.removeprefix(old).lstrip('.')}".strip(".")
