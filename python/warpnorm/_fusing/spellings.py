"""Reads a graph's node as one of torch's ops, be it written as a function, method or operator."""

import inspect
import operator
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.notes import notes
from warpnorm._torch_internals.ops import native_pad, parameters_of

# A function counts only if it is the very one that such a namespace holds.
_NAMESPACES = (torch.nn.functional, torch, torch.special, torch.linalg, torch.Tensor, operator)

_SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "expit": "sigmoid",
    "clip": "clamp",
    "moveaxis": "movedim",
    "absolute": "abs",
    "linalg_vector_norm": "vector_norm",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("divide", "truediv", "true_divide"), "div"),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), "cast"),
}
_VIEW_ATTRIBUTES = ("numpy_T", "mT", "matrix_H", "mH")  # How torch 2.14 records `x.T` and its kin.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's, which torch takes too.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
RESHAPES |= {"squeeze", "unsqueeze"}
PERMUTES = {"permute", "transpose", "movedim"}
AUGMENTED = {f"i{name}": name for name in _ARITHMETIC + _BITWISE} | {"setitem": "setitem"}


class Op(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool  # Whether it writes to its first operand.

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")


def is_fused(node: object) -> bool:
    """Whether the node calls one of warpnorm's functions. It then has only keyword arguments."""
    return isinstance(node, Node) and notes(node).is_fused


def op_of(node: object) -> Op | None:
    """The op that the node runs, if it is torch's, or an activation that a gate can take in."""
    if not isinstance(node, Node):
        return None
    if reads_as := notes(node).reads_as:  # Whoever made the graph knows what this call does.
        return reads_as(node)
    if node.target is functional.activation and node.kwargs.get("bias") is None:
        return Op("activation", (node.kwargs["input"], node.kwargs["kind"]), {}, False)
    if (name := spelling(node)) is None:
        return None
    args, kwargs = node.args, {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}
    bare = name.strip("_")
    in_place = (name.endswith("_") and not name.endswith("__")) or bare in AUGMENTED
    in_place = in_place and name not in ("and_", "or_", "not_", "is_")
    name = AUGMENTED.get(bare, bare)
    parameters = getattr(getattr(node.target, "__code__", None), "co_varnames", ())[: len(args)]
    if parameters[-1:] == ("inplace",):
        args, kwargs["inplace"] = args[:-1], args[-1]
    in_place = bool(kwargs.pop("inplace", 0)) or in_place
    if name == "hardtanh" and (*args[1:], *kwargs.values()) == (0, 6):  # As nn.ReLU6 calls it.
        return Op("relu6", args[:1], {}, in_place)
    return Op(_SYNONYMS.get(name, name), args, kwargs, in_place)


def works_in_place(node: object) -> bool:
    return (op := op_of(node)) is not None and op.in_place


def bind(node: object, name: str, required: str, **optional: Any) -> Any:
    """The arguments by name, if the node calls that op with these parameters and no others.

    So `up.add(2, other)` and `torch.add(a, b, alpha=2)` are no `bind(node, "add", "input other")`.
    """
    op, names = op_of(node), [*required.split(), *optional]
    if op is None or op.name != name or len(op.args) > len(names):
        return None
    given = optional | dict(zip(names, op.args, strict=False)) | op.kwargs
    return SimpleNamespace(**given) if given.keys() == set(names) else None


def channel_norm_arguments(node: Node) -> dict[str, Any] | None:
    """Those of one of torch's channel norms, under the names that warpnorm's has for them too."""
    op = op_of(node)
    if op is None or op.name not in ("group_norm", "batch_norm", "instance_norm", "weight_norm"):
        return None
    if node.target is getattr(torch.nn.functional, op.name, None):
        names = list(inspect.signature(node.target).parameters)
    else:  # torch's own has them in another order.
        names = [argument.name for argument in schemas_of(spelling(node))[0].arguments]
    arguments = dict(zip(names, op.args, strict=False)) | op.kwargs
    return {key: value for key, value in arguments.items() if key != "cudnn_enabled"}


class Schema(NamedTuple):
    arguments: list[torch.Argument]
    tags: list[torch.Tag]


@cache
def schemas_of(name: str | None) -> list[Schema]:
    """Those of the ATen ops of that name."""
    packet = getattr(torch.ops.aten, name or "", None)
    if packet is None or not hasattr(packet, "overloads"):
        return []
    overloads = (getattr(packet, each) for each in packet.overloads())
    return [Schema(parameters_of(op), op.tags) for op in overloads]


def spelling(node: Node) -> str | None:
    """The name that the node calls, if that is torch's."""
    target: Any = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if hasattr(target, "overloadpacket"):
        return target.overloadpacket.__name__ if target.namespace == "aten" else None
    name = getattr(target, "__name__", "")
    if name in _VIEW_ATTRIBUTES and target is getattr(torch.ops.aten, name):
        return name
    short = name.removeprefix("linalg_").removeprefix("special_")
    held = (vars(space).get(key) for space in _NAMESPACES for key in (name, short))
    known = target is getattr or target is native_pad or target is getattr(torch.Tensor, name, None)
    return name if known or any(target is function for function in held) else None
