"""The one account of who reads and writes which memory, and when. Every move is checked against it.

For example, a BatchNorm in training can take in the sum after it only by running later:

    y = batch_norm(x, running_mean, ...)   writes running_mean
    r = x - running_mean                   reads it, so the norm must not move past this
    y + r
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from warpnorm._fusing.effects import effects_of
from warpnorm._fusing.notes import notes
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import is_guess, storages_of, tensors_of

# Besides the storage of each tensor, two things can be read and written.
_OUTSIDE = "all that code outside the graph can reach, any two parts of which may overlap"
_MODES = "the gradient mode and autocast"
_READ_NO_VALUES = ("size", "getattr")


class _Access(NamedTuple):
    reads: set[Hashable]
    writes: set[Hashable]


class Dataflow:
    """Nodes compare by their place in the graph, so each list here stays sorted as it changes."""

    def __init__(self, graph: Graph) -> None:
        self._access: dict[Node, _Access] = {}
        self._readers: dict[Hashable, list[Node]] = defaultdict(list)
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._exposed_from: dict[Hashable, Node] = {}  # When a storage became part of the outside.
        for node in graph.nodes:
            self.add(node)

    def __contains__(self, node: Node) -> bool:
        return node in self._access

    def add(self, node: Node) -> None:
        effects, op = effects_of(node), op_of(node)
        exposed = [*node.all_input_nodes] if effects.is_opaque or node.op == "output" else []
        if effects.is_unknown or node.op in ("placeholder", "get_attr"):
            exposed.append(node)
        for storage in (storage for value in exposed for storage in storages_of(value)):
            self._exposed_from.setdefault(storage, node)

        read = [] if op and op.name in _READ_NO_VALUES else node.all_input_nodes
        access = _Access(self._memory(read, node), self._memory(effects.writes, node))
        if effects.is_opaque:
            access.writes.add(_OUTSIDE)
        # The storage that a reshaped tensor had at this point is lost, so nothing may pass.
        if effects.is_unknown or any(notes(value).is_reshaped for value in effects.writes):
            access.writes.add(_MODES)
        self._access[node] = access
        for table, memories in ((self._readers, access.reads), (self._writers, access.writes)):
            for memory in memories:
                insort(table[memory], node)

    def remove(self, node: Node) -> None:
        access = self._access.pop(node)
        for table, memories in ((self._readers, access.reads), (self._writers, access.writes)):
            for memory in memories:
                del table[memory][bisect_left(table[memory], node)]

    def obstacle(self, moved: Collection[Node], place: Node) -> str | None:
        """Why the nodes cannot all run at `place`, if they cannot."""

        def meets(node: Node, table: dict[Hashable, list[Node]], memories: set[Hashable]) -> bool:
            passed = (other for each in memories for other in _between(table[each], node, place))
            return any(other not in moved for other in passed)

        for node in sorted(moved):
            reads, writes = self._access[node]
            if meets(node, self._writers, {_MODES}):
                return "is interrupted by a change of mode or a call of unknown effect"
            if meets(node, self._writers, reads | writes | storages_of(node)):
                return "has an operand that is changed in place on the way"
            if meets(node, self._readers, writes):
                return "changes in place what is read on the way"
        return None

    def may_overwrite(self, writer: Node, value: object) -> bool:
        """Whether nothing can tell that `writer` overwrites `value` rather than copying it."""
        while isinstance(value, Node) and not is_guess(value):
            if _OUTSIDE in self._memory([value], writer):
                return False
            if not all(user is writer or _only_reads(user, value, writer) for user in value.users):
                return False
            sources = [source for source in value.all_input_nodes if _aliases(source, value)]
            is_part = any(is_fused(x) and len(tensors_of(x)) > 1 for x in sources)
            if is_fused(value) or is_part or not sources:
                return True
            # An in-place op, or one that returns its input: dropout in evaluation, an idle cast.
            writer, value = value, sources[0] if len(sources) == 1 else None
        return False

    def is_written_after(self, value: Node, moment: Node) -> bool:
        """Whether one of the graph's own ops certainly writes to it."""
        writers = (self._writers[storage] for storage in storages_of(value))
        later = (nodes[index] for nodes in writers for index in _after(nodes, moment))
        return any(not effects_of(writer).is_opaque for writer in later)

    def is_exposed(self, value: Node) -> bool:
        """Whether code outside the graph can reach its memory, sooner or later."""
        return any(storage in self._exposed_from for storage in storages_of(value))

    def escapes(self, value: Node) -> bool:
        """Whether code outside the graph gets this very tensor, or a view of it."""
        waiting = [value] if self.is_exposed(value) else []
        for node in waiting:
            if any(user.op == "output" or effects_of(user).is_opaque for user in node.users):
                return True
            waiting += (user for user in node.users if _aliases(user, node))
        return False

    def _memory(self, values: Collection[Node], moment: Node) -> set[Hashable]:
        memory: set[Hashable] = {storage for value in values for storage in storages_of(value)}
        since = (self._exposed_from[each] for each in memory if each in self._exposed_from)
        is_lost = None in memory or any(notes(value).is_reshaped for value in values)
        return memory | {_OUTSIDE} if is_lost or any(each <= moment for each in since) else memory


def _after(nodes: list[Node], moment: Node) -> range:
    return range(bisect_right(nodes, moment), len(nodes))


def _between(nodes: list[Node], one: Node, other: Node) -> Iterator[Node]:
    first, last = sorted((one, other))
    return (nodes[index] for index in range(bisect_right(nodes, first), bisect_left(nodes, last)))


def _aliases(left: Node, right: Node) -> bool:
    return not storages_of(left).isdisjoint(storages_of(right))


def _only_reads(user: Node, value: Node, before: Node) -> bool:
    return user < before and not _aliases(user, value)
