"""Who writes what and when: all that decides whether a computation may be moved or merged."""

from collections.abc import Collection, Iterable

from torch import Tensor
from torch.fx import Graph, Node

from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example
from warpnorm._torch_internals import log_api_usage

_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
_OUTSIDE = 0  # Stands for the memory of all the graph's inputs, any two of which may overlap.


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, float] = {node: index for index, node in enumerate(graph.nodes)}
        given = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
        self._given = {_storage(node) for node in given}
        self._writes = {node: self._memory(_written(node)) for node in graph.nodes}
        self._writes = {node: memory for node, memory in self._writes.items() if memory}
        self._erased: set[Node] = set()
        self._barriers = [self.position[node] for node in graph.nodes if _is_barrier(node)]

    def _memory(self, nodes: Iterable[Node]) -> set[int]:
        storages = filter(None, map(_storage, nodes))
        return {_OUTSIDE if storage in self._given else storage for storage in storages}

    def __contains__(self, node: Node) -> bool:
        """Whether the node is still in the graph."""
        return node not in self._erased

    def forget(self, node: Node) -> None:
        self._erased.add(node)
        self._writes.pop(node, None)

    def may_overwrite(self, writer: Node, value: object) -> bool:
        """Whether nothing can tell that `writer` overwrites `value` rather than copying it."""
        op = op_of(value)
        if not isinstance(value, Node) or not (op or is_fused(value)):
            return False
        for user in value.users:
            after = self.position[user] > self.position[writer]
            if user is not writer and (after or _aliases(user, value)):
                return False
        sources = [source for source in value.all_input_nodes if _aliases(source, value)]
        if is_fused(value) or not sources:
            return _storage(value) not in self._given
        # An in-place op, or one that returns its input: dropout in evaluation, an idle cast.
        return len(sources) == 1 and self.may_overwrite(value, sources[0])

    def obstacle(self, merged: Collection[Node], operands: Iterable[Node]) -> str | None:
        """Why the merged nodes cannot all run at one moment, if they cannot."""
        positions = [self.position[node] for node in merged]
        first, last = min(positions), max(positions)
        if any(first < barrier < last for barrier in self._barriers):
            return "is interrupted by a change of mode or a call of unknown effect"
        if self._is_written([*operands, *merged], first, last, merged):
            return "has an operand that is changed in place on the way"
        return None

    def is_overwritten_later(self, merged: Collection[Node], operands: Iterable[Node]) -> bool:
        last = max(self.position[node] for node in merged)
        # Only what is certain counts here: autograd raises an error for the rest.
        storages = {_storage(node) for node in operands}
        ops = (op_of(writer) for writer in self._writes if self.position[writer] > last)
        return any(op and op.in_place and _storage(op.input) in storages - {None} for op in ops)

    def _is_written(
        self, nodes: Iterable[Node], first: float, last: float, but: Collection[Node]
    ) -> bool:
        memory = self._memory(nodes)
        return any(
            first < self.position[writer] < last and writer not in but and memory & written
            for writer, written in self._writes.items()
        )


def _storage(node: Node) -> int | None:
    value = example(node)
    if isinstance(value, (tuple, list)) and value:  # The parts of a split share theirs.
        value = value[0]
    try:
        return id(value.untyped_storage()) if isinstance(value, Tensor) else None
    except NotImplementedError:  # A sparse tensor has none, nor has one within vmap.
        return None


def _aliases(left: Node, right: Node) -> bool:
    return _storage(left) == _storage(right)


def _written(node: Node) -> list[Node]:
    op = op_of(node)
    if op is None and not is_fused(node):
        return [] if node.op == "output" else node.all_input_nodes
    name = op.name if op else getattr(node.target, "__name__", "")
    if name in _UPDATE_STATISTICS:
        return [
            each for each in node.all_input_nodes[1:] if each is not node.kwargs.get("residual")
        ]
    if op is None:
        return []
    if op.in_place:
        return [op.input] if isinstance(op.input, Node) else node.all_input_nodes
    return node.all_input_nodes if op.kwargs.get("out") is not None else []


def _is_barrier(node: Node) -> bool:
    """Gradient mode and autocast change in calls that have no tensor operand."""
    if node.op != "call_function" or is_fused(node) or node.target is log_api_usage:
        return False
    return op_of(node) is None or (example(node) is None and not node.all_input_nodes)
