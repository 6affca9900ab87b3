"""Lets an op that needs no gradient write over an input that is dead, as `relu_` does.

    h = conv2d(x, weight)                        new memory, which only the next line ever sees
    y = batch_norm(h, ..., activation="relu")    so `y` can take the place of `h`

No alias has to be found: a tensor that was just made, and has one reader, cannot have one. What
only a real call can tell, such as strides and modes, the ops of csrc/ops/overwriting.cpp check.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import has_torch_function

from warpnorm import functional
from warpnorm._fusing.effects import effects_of
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example, is_float_tensor, tensors_of
from warpnorm._ops.record import OPS
from warpnorm._recomputing import open_scopes
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals.ops import parameters_of

# Below this, a call through `torch.ops` costs more than the memory that it spares.
FEWEST_ELEMENTS = 2**15

_OVERWRITING: dict[Any, Any] = {
    functional.batch_norm: torch.ops.warpnorm._batch_norm_over.default,
    functional.group_norm: torch.ops.warpnorm._group_norm_over.default,
    functional.activation: torch.ops.warpnorm._activation_over.default,
    functional.gated_activation: torch.ops.warpnorm._gated_activation_over.default,
}
# These return new memory whatever their arguments, unlike `contiguous`, `dropout` or a cast.
_ALLOCATING = {"linear", "matmul", "mm", "bmm", "addmm", "add", "sub", "mul", "cat"}
_ALLOCATING |= {f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)}


def overwrite_dead_inputs(graph: Graph) -> None:
    for node in filter(is_fused, graph.nodes):
        if node.target not in _OVERWRITING or (arguments := _arguments(node)) is None:
            continue
        input = next(iter(arguments.values()))
        if _is_seen_only_by(node, input) and _may_gain(example(node)):
            node.target, node.kwargs = _overwriting(node.target), arguments


def _arguments(node: Node) -> dict[str, Any] | None:
    """For the overwriting op, in its order, if it takes all that the call sets."""
    function: Any = node.target
    defaults, parameters = OPS[function.__name__].defaults, parameters_of(_OVERWRITING[function])
    given = {each.name: node.kwargs[each.name] for each in parameters if each.name in node.kwargs}
    if any(given.get(each.name) is None and not each.has_default_value() for each in parameters):
        return None
    others = node.kwargs.keys() - given.keys() - {"momentum"}  # Only training reads that.
    return given if all(node.kwargs[name] == defaults[name] for name in others) else None


def _is_seen_only_by(reader: Node, value: Node) -> bool:
    op = op_of(value)
    if op is None or op.name not in _ALLOCATING or effects_of(value).writes:
        return False
    operands = (tensor for source in value.all_input_nodes for tensor in tensors_of(source))
    if not is_float_tensor(value) or not all(map(is_ordinary, operands)):
        return False
    return all(user is reader or _asks_size(user) for user in value.users)


def _asks_size(node: Node) -> bool:
    op = op_of(node)
    return op is not None and (op.name == "size" or (op.name, *op.args[1:]) == ("getattr", "shape"))


def _may_gain(result: Tensor) -> bool:
    is_small = isinstance(count := result.numel(), int) and count < FEWEST_ELEMENTS
    return result.is_cpu and not result.requires_grad and not is_small


@cache
def _overwriting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    op = _OVERWRITING[function]
    first = parameters_of(op)[0].name

    @wraps(function)
    def call(**arguments: Any) -> Tensor:
        input: Tensor = arguments[first]
        # `recompute` may want the input again, and a subclass has to see the public op.
        is_free = not open_scopes and not has_torch_function((*arguments.values(),))
        if input.numel() >= FEWEST_ELEMENTS and is_free and op(**arguments):
            return input.data  # Like the function's result, it is no view and was never written.
        return function(**arguments)

    return call
