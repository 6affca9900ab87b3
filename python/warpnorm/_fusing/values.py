"""What is known of a node's value, from the fake tensor that its tracer left on it."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm._fusing.notes import notes
from warpnorm._tensors import is_ordinary, tensors_in
from warpnorm._torch_internals.tracing import FakeTensor

HALVES = (torch.bfloat16, torch.float16)
_FAMILIES = (*({torch.float32, half} for half in HALVES), {torch.float64})


def example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def tensors_of(node: object) -> list[Tensor]:
    """Its value if that is a tensor, or else those in it."""
    return list(tensors_in(example(node)))


# For the storage of a fake, that of another, where the real tensors may share one.
_SHARED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def storages_of(node: object) -> set[int | None]:
    """None stands for that of a sparse tensor or one within vmap, which cannot be seen."""
    storages = map(_storage, tensors_of(node))
    return {None if storage is None else id(storage) for storage in storages}


def may_share(result: Tensor, operand: Tensor) -> None:
    """From now on they have one storage, as do their views."""
    own, other = _storage(result), _storage(operand)
    if own is not None and other is not None and own is not other:
        _SHARED[own] = other


def _storage(tensor: Tensor) -> Any:
    try:
        storage = tensor.untyped_storage()
    except NotImplementedError:
        return None
    return _SHARED.get(storage, storage)


def is_float_tensor(node: object) -> bool:
    value = example(node)
    return isinstance(value, FakeTensor) and is_ordinary(value) and value.is_floating_point()


def is_guess(node: Node) -> bool:
    """Whether its tracer could not know the value's sizes, and will check them in each call."""
    return notes(node).is_guess


def can_mix(dtypes: Iterable[torch.dtype]) -> bool:
    """Whether one call of a fused op can have all these types."""
    return any(map(set(dtypes).issubset, _FAMILIES))


def widens(narrow: torch.dtype, wide: torch.dtype) -> bool:
    return narrow == wide or narrow.itemsize < wide.itemsize


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether they are equal for every input that the graph serves."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return len(left) == len(right) and all(
        statically_known_true(a == b) for a, b in zip(left, right, strict=True)
    )


def same_shape(left: Node, right: Node) -> bool:
    return same_sizes(example(left).shape, example(right).shape)


def broadcasts_by_row(node: Node, whole: Node) -> bool:
    """Whether it has the whole's last dimension, and broadcasts to it in the others."""
    sizes, wanted = example(node).shape, example(whole).shape
    pairs = zip(reversed(sizes), reversed(wanted), strict=False)
    fits = all(same_sizes([size], [1]) or same_sizes([size], [full]) for size, full in pairs)
    return fits and 0 < len(sizes) <= len(wanted) and same_sizes(sizes[-1:], wanted[-1:])


def hint(number: Any) -> Any:
    """The value of a symbolic number in the traced call, if that is known. It adds no guard."""
    return number if isinstance(number, (int, float)) else number.node.hint


def symbols_in(number: Any) -> set[Any]:
    return set() if isinstance(number, (int, float)) else number.node.expr.free_symbols


def is_constant(number: Any) -> bool:
    """Whether its value is known, and depends on no size that may change."""
    return hint(number) is not None and not any(each.is_integer for each in symbols_in(number))


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions from outermost to innermost. Those of size 1 stay where they are."""

    def stride(dim: int) -> int:
        value: Any = tensor.stride(dim)
        if hint(value) is not None:
            return hint(value)
        return int(value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, 1000)))

    order = list(range(tensor.ndim))
    dims = [dim for dim in order if hint(tensor.size(dim)) != 1]
    for place, dim in zip(dims, sorted(dims, key=stride, reverse=True), strict=True):
        order[place] = dim
    return order


def lies_in_order(tensor: Tensor, *, or_channels_last: bool) -> bool:
    """Whether its dimensions are in their own order in memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    wide = [dim for dim in memory_order(tensor) if hint(tensor.size(dim)) != 1]
    channels_last = sorted(wide, key=lambda dim: tensor.ndim if dim == 1 else dim)
    return wide == sorted(wide) or (or_channels_last and tensor.ndim > 3 and wide == channels_last)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]
