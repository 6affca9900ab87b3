"""Runs a class's forward on a stand-in built from facts, so that no real module is touched.

Agreement on a few inputs says little about a function that branches or clamps. So forward may
call only the operations that the probe allows, and may read only attributes that are facts.
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warpnorm._patching.facts import Fact, Facts


# These two pass through a forward's own `except Exception`.
class Refusal(BaseException):
    """The module is not to be fused. The argument is the reason, for the report."""


class MissingFact(BaseException):
    """Forward read an attribute that is not among the facts. The argument is its name."""


def look_up(facts: Facts, name: str) -> Fact:
    for known, fact in facts:
        if known == name:
            return fact
    raise MissingFact(name)


def stand_in(
    cls: type,
    facts: Facts,
    tensor: Callable[[str], Tensor],
    child: Callable[[str], Any],
) -> Any:
    """An instance of `cls` whose tensors and children come from the two callbacks."""
    instance: Any = object.__new__(_stand_in_class(cls))

    def build(name: str, fact: Fact) -> Any:
        match fact:
            case ("constant", value):
                return value
            case ("tensor", *_):
                return tensor(name)
            case ("module",):
                return child(name)
            case ("sequence", *items) if all(item[0] == "constant" for item in items):
                return tuple(item[1] for item in items)
            case ("property", getter):
                return getter(instance)
            case ("method", function):
                return MethodType(function, instance)
            case ("function", function) if function.__closure__ is None:
                return function
            case ("partial", function, *keywords):
                return partial(build(name, function), **{k: build(name, v) for k, v in keywords})
            case ("missing",):
                raise AttributeError(name)
        raise Refusal(f"reads self.{name}, whose changes cannot be tracked")

    def read(name: str) -> Any:
        return cls if name == "__class__" else build(name, look_up(facts, name))

    object.__setattr__(instance, "read", read)
    return instance


@cache
def _stand_in_class(cls: type) -> type:
    def get(self: Any, name: str) -> Any:
        return object.__getattribute__(self, "__dict__")["read"](name)

    def refuse(self: Any, name: str, value: Any) -> None:
        raise Refusal(f"sets self.{name}")

    def missing(self: Any, name: str) -> None:
        raise AttributeError(name)

    members = {"__getattribute__": get, "__getattr__": missing, "__setattr__": refuse}
    return type(cls.__name__, (cls,), members)


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recorder(TorchFunctionMode):
    """Records torch calls, and refuses one that is not allowed before it runs.

    Sizes are hidden, since a probe's differ from the real ones. With `show_width` the last
    is visible, and those of the `parameters` always are.
    """

    def __init__(
        self,
        allowed: Collection[str],
        inputs: Collection[Tensor],
        parameters: Collection[Tensor] = (),
        show_width: bool = False,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.operands: set[int] = set()  # The ids of the tensors that were computed with.
        self._allowed = allowed
        self._parameters = parameters
        self._show_width = show_width
        self._grad_enabled = torch.is_grad_enabled()
        self._versions = [(given, given._version) for given in (*inputs, *parameters)]
        self._known = {id(given) for given, _ in self._versions}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        operands = {id(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)}
        if name == "set_grad_enabled" or torch.is_grad_enabled() != self._grad_enabled:
            raise Refusal("defines its own gradient")
        if not operands <= self._known:
            raise Refusal("uses a tensor from outside the module")
        if name in ("shape", "size"):
            return self._size(*args, **kwargs)
        if name not in self._allowed:
            raise Refusal(f"uses {name}")

        result = func(*args, **kwargs)
        if any(given._version != version for given, version in self._versions):
            raise Refusal("works in place")
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, Tensor):
                if not each.is_floating_point():
                    raise Refusal(f"computes in {each.dtype}")
                self._known.add(id(each))
                self.operands |= operands
        self.calls.append(Call(name, args, kwargs, result))
        return result

    def _size(self, tensor: Tensor, dim: int | None = None) -> Any:
        is_parameter = any(tensor is parameter for parameter in self._parameters)
        shape: Any = tensor.shape if is_parameter else _HiddenShape(tensor.shape, self._show_width)
        return shape if dim is None else shape[dim]


class _HiddenShape:
    def __init__(self, shape: torch.Size, show_width: bool) -> None:
        self._shape = shape
        self._show_width = show_width

    def __len__(self) -> int:
        return len(self._shape)

    def __getitem__(self, index: int | slice) -> Any:
        if self._show_width and index in (-1, slice(-1, None)):
            return self._shape[index]
        raise Refusal("depends on the input's sizes")

    def __eq__(self, other: object) -> bool:
        raise Refusal("depends on the input's sizes")
