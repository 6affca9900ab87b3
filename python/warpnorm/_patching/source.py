"""Writes a graph as Python. Guards and ops in one straight function take the least time."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from warpnorm._fusing.notes import notes


class Names(dict[str, Any]):
    """The globals of generated code. Called with an object, it gives the name for that."""

    def __call__(self, value: Any) -> str:
        self[name := f"o{id(value):x}"] = value
        return name


def invoke(child: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The target of a node that calls a child."""
    return child(*args, **kwargs)


def statements(nodes: Iterable[Node], name: Names) -> str:
    """One for each node. The last is returned, and each other is freed after its last use."""

    def spell(value: Any) -> str:
        if isinstance(value, Node):
            return f"_{value.name}"
        if isinstance(value, (tuple, list)):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {spell(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{spell((value.start, value.stop, value.step))}"
        # torch.compile would make a symbol of a number that it finds by name.
        is_literal = type(value) in (bool, int, float) and math.isfinite(value)
        return repr(value) if is_literal else name(value)

    nodes, lines = [*nodes], []
    last_user = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    for node in nodes:
        args = [*map(spell, node.args), *(f"{k}={spell(v)}" for k, v in node.kwargs.items())]
        if node.op == "call_function" and node.target is not invoke:
            value = f"{name(node.target)}({', '.join(args)})"
        elif node.op.startswith("call_"):
            method = "" if node.target is invoke else f".{node.target}"
            value = f"{args[0]}{method}({', '.join(args[1:])})"
        else:
            value = notes(node).source if node.op == "placeholder" else args[0]
        dead = [each for each in (node, *node.all_input_nodes) if last_user[each] is node]
        lines += [f"{spell(node)} = {value}", *(f"del {spell(each)}" for each in dead)]
    return "; ".join([*lines[: -len(dead) - 1], f"return {value}"])


def function_of(nodes: Iterable[Node], inputs: Iterable[Node]) -> Callable[..., Any]:
    names, parameters = Names(), ", ".join(f"_{node.name}" for node in inputs)
    source = f"def function({parameters}): {statements(nodes, names)}"
    exec(source, scope := dict(names))
    return scope["function"]
