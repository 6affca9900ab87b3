"""What a pattern proposes: a call of a fused op, and the nodes that it would replace."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node


@dataclass
class Fusion:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    results: list[Node]  # The nodes whose values the function returns.
    steps: list[Node] = field(default_factory=list)  # Those that go with them.
    # Casts and offsets of operands, which the op does itself. They stay if others read them.
    bypassed: list[Node] = field(default_factory=list)
    # Sizes and symbolic numbers, whose present values the match assumes.
    numbers: list[Any] = field(default_factory=list)
    order: list[int] | None = None  # The input is permuted so, and the result back.
    # Its target holds integers, its steps' types are checked, and its result is cast back.
    is_loss: bool = False


@dataclass
class Derived:
    """An argument that takes a node of its own."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)  # Keywords, which hold no nodes.


class Declined(Exception):
    """The formula is known, but fusing it would not be safe or pay. The argument is the reason."""


def nodes_in(argument: Any) -> Iterator[Node]:
    if isinstance(argument, Node):
        yield argument
    elif isinstance(argument, Derived):
        yield from nodes_in(argument.args)
    elif isinstance(argument, (dict, list, tuple)):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from nodes_in(item)
