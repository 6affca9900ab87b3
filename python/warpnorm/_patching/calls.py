"""Describes a call's arguments by all but their sizes and values, and makes up others like them."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpnorm._fusing.values import inverse
from warpnorm._tensors import ORDINARY_TYPES, is_ordinary
from warpnorm._torch_internals.ops import is_any_autocast_enabled

# Even, so that they can be halved, and otherwise unlike each other and any real width.
MADE_UP_SIZES = [2 * prime for prime in (419, 421, 431, 433, 439, 443)]


class Layout(NamedTuple):
    dtype: torch.dtype
    order: tuple[int, ...]  # Dimensions from outermost to innermost in memory.
    like_first: bool = True  # Whether it has the shape of the call's first tensor.


class CallKind(NamedTuple):
    """All its tensors are on one device."""

    device: torch.device
    autocast: torch.dtype | None
    grad: bool
    arguments: tuple[tuple[int | str, Any], ...]  # A position or keyword; a Layout or a constant.

    @property
    def first(self) -> Layout:
        return next(iter(self.layouts.values()))

    @property
    def layouts(self) -> dict[int | str, Layout]:
        return {key: Layout(*value) for key, value in self.arguments if isinstance(value, tuple)}


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """The fields of a CallKind, as plain tuples that torch.compile can take for constants."""
    first, arguments = None, []
    for key, value in [*enumerate(args), *kwargs.items()]:
        if is_ordinary(value) and 0 < value.ndim <= len(MADE_UP_SIZES):
            if first is not None and value.device != first.device:
                return None
            if not value.is_contiguous() and 0 in value.stride():
                return None  # An expanded tensor has no order in memory.
            first = value if first is None else first
            value = (value.dtype, _memory_order(value), _same_shape(value, first))
        elif not (value is None or isinstance(value, (bool, str, torch.dtype))):
            return None
        arguments.append((key, value))
    if first is None:
        return None
    return first.device, autocast_dtype(first.device), torch.is_grad_enabled(), tuple(arguments)


def _same_shape(left: Tensor, right: Tensor) -> bool:
    # Under torch.compile the comparison may be symbolic, and a branch makes it a constant.
    return True if left.shape == right.shape else False  # noqa: SIM210


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    # An insertion sort, because torch.compile cannot call `sorted` on symbolic strides.
    order: list[int] = []
    contiguous = tensor.is_contiguous()
    for dim in range(tensor.ndim):
        place = dim
        while not contiguous and place > 0 and tensor.stride(order[place - 1]) < tensor.stride(dim):
            place -= 1
        order.insert(place, dim)
    return tuple(order)


def typical_call(order: tuple[int, ...], alike: bool, count: int, *owners: nn.Module) -> CallKind:
    """`count` tensors like the first float parameter among `owners`, of one shape if `alike`."""
    parameters = chain.from_iterable(owner.parameters() for owner in owners)
    like = next((each for each in parameters if each.is_floating_point()), None)
    dtype = like.dtype if like is not None and like.itemsize > 1 else torch.float32
    device = like.device if like is not None and like.is_cuda else torch.device("cpu")
    layouts = ((dtype, order, alike or index == 0) for index in range(count))
    return CallKind(
        device, autocast_dtype(device), torch.is_grad_enabled(), tuple(enumerate(layouts))
    )


def source_of(key: int | str) -> str:
    return f"args[{key}]" if isinstance(key, int) else f"kwargs[{key!r}]"


def guards_of(call: CallKind, name: Callable[[Any], str]) -> Iterator[str]:
    """Python expressions that hold for just such a call. They name its first tensor `x`."""
    positional = sum(isinstance(key, int) for key, _ in call.arguments)
    yield f"len(args) == {positional} and len(kwargs) == {len(call.arguments) - positional}"
    yield f"{name(torch.is_grad_enabled)}() is {call.grad}"
    kind, t = call.device.type, "x"
    enabled = f"{name(torch.is_autocast_enabled)}({kind!r})"
    if call.autocast:
        yield f"{enabled} and {name(torch.get_autocast_dtype)}({kind!r}) is {name(call.autocast)}"
    else:
        yield f"not ({name(is_any_autocast_enabled)}() and {enabled})"
    for key, value in call.arguments:
        if key not in call.layouts:
            yield f"type({source_of(key)}) is {name(type(value))}"
            yield f"{source_of(key)} == {name(value)}"
            continue
        dtype, order, like_first = value
        yield f"type({t} := {source_of(key)}) in {name(ORDINARY_TYPES)}"
        yield f"{t}.dtype is {name(dtype)}"
        yield f"{t}.is_cpu" if kind == "cpu" else f"{t}.device == {name(call.device)}"
        yield f"{t}.layout is {name(torch.strided)} and not {t}.is_nested"
        if t == "t":
            yield "t.shape == x.shape" if like_first else "t.shape != x.shape"
        if t == "x" or not like_first:
            yield f"{t}.ndim == {len(order)}"
        ordered = f"(s := {t}.stride())" + " >= s".join(f"[{dim}]" for dim in order) + " > 0"
        yield f"({t}.is_contiguous() or {ordered})" if list(order) == sorted(order) else ordered
        t = "t"


def fixed_sizes(module: nn.Module, rank: int) -> Iterator[dict[int, int]]:
    """Guesses at the input's sizes that the module prescribes, as sizes by dimension."""
    yield {}
    value: Any
    shapes = []
    for value in (
        *module.parameters(recurse=False),
        *module.buffers(recurse=False),
        *vars(module).values(),
    ):
        is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        sizes = value.shape if is_tensor else value if isinstance(value, (tuple, list)) else [value]
        shapes.append(tuple(size for size in sizes if type(size) is int and size > 1))
        shapes += [tuple(sizes)] * is_tensor  # With its sizes of 1.
    for shape in dict.fromkeys(shapes):
        # The last dimensions, or the channels of a batch or of one sample.
        for start in dict.fromkeys((rank - len(shape), 1, 0)):
            if shape and 0 <= start <= rank - len(shape):
                yield dict(enumerate(shape, start))


def made_up_tensor(layout: Layout, device: torch.device, fixed: dict[int, int]) -> Tensor:
    sizes = [fixed.get(dim, MADE_UP_SIZES[dim]) for dim in layout.order]
    return torch.empty(sizes, dtype=layout.dtype, device=device).permute(inverse(layout.order))
