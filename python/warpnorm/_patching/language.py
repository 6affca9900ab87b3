"""The kinds of value that a forward may hold, and all that it may do with each.

constant   None, a bool, number, string, enum, dtype, device or range, or a tuple, list or set of
           them. Anything goes, since the result is a constant too.
Node       A tensor, a size, or what a child returned. torch's ops on it are recorded.
sequence   A tuple, list or shape. It is indexed, joined and iterated, but never changed.
This       The module itself. Its attributes are read.
Child      Another module. It is called, and that is all.
code       A Python module, class or function. It is called, or its attributes are read.
Table      A dict of classes or functions by name. It is indexed.

Each value that comes from outside passes `admit`, which guards it. All else is a `Refusal`.
"""

import builtins
import copy
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from warpnorm._fusing.values import example
from warpnorm._patching.bytecode import Frame, Refusal
from warpnorm._patching.recorder import Recorder, Shape, tensor_ops
from warpnorm._torch_internals.modules import attribute_source
from warpnorm._torch_internals.ops import assert_that

_UNIQUE = (type(None), type(...), bool, torch.dtype, torch.memory_format, torch.layout)
_SCALARS = (*_UNIQUE, int, float, str, range, torch.device, torch.finfo)
_SEQUENCES = (tuple, list, Shape)
# These take constants alone.
_PURE = {abs, bool, float, frozenset, int, len, max, min, range, round, slice, sum}
_PURE |= {torch.autocast, nullcontext}
_PURE |= {torch.finfo, torch.promote_types, assert_that, *filter(callable, vars(math).values())}
# Their answers depend on the moment, so each becomes a guard.
_QUERIES = {torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype}
_QUERIES |= {torch.get_default_dtype, torch.jit.is_scripting, torch.jit.is_tracing}


@dataclass(eq=False)
class Held:
    value: Any
    source: str  # The expression that finds it in each call.
    label: str = ""  # Its name in the report.


class This(Held): ...


class Child(Held): ...


class Table(Held): ...


@dataclass(eq=False)
class Super:
    start: type
    instance: Held


_OPEN = (This, ModuleType)  # Those whose missing attributes are guarded too.


def is_constant(value: Any) -> bool:
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    if type(value) in (*_SEQUENCES, frozenset):
        return all(map(is_constant, value))
    return type(value) in _SCALARS or isinstance(value, Enum)


def _in_words(value: Any) -> str:
    if isinstance(value, Held):
        return value.label or "itself"
    return "a tensor" if isinstance(value, Node) else f"a {type(value).__name__}"


class Language:
    def __init__(self, recorder: Recorder, module: nn.Module) -> None:
        self.recorder, self.guard, self.name = recorder, recorder.guard, recorder.name
        self.this = This(module, "module")
        self.guard(f"type(module) is {self.name(type(module))}")

    def forward(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Records a call of the forward of the module's class."""
        cls = type(self.this.value)
        lookups = cls.__getattr__, cls.__getattribute__
        if lookups != (nn.Module.__getattr__, object.__getattribute__):
            raise Refusal("looks up its attributes in its own way")
        return self.call(self.attribute(cls, "forward"), [self.this, *args], kwargs)

    # ---- Values from outside ----

    def admit(self, value: Any, source: str | None, label: str) -> Any:
        """What the code gets for the value at `source`, which is None if it never changes."""
        kind, name = type(value), self.name
        if source is None:
            if _is_code(value) or (is_constant(value) and kind is not list):
                return value
        elif isinstance(value, Tensor):
            return self.recorder.held_tensor(value, source, label)
        elif kind in _UNIQUE or _is_code(value):
            self.guard(f"{source} is {name(value)}", label if kind in _UNIQUE else "")
            return value
        elif kind is torch.Size or is_constant(value):
            same = name(copy.deepcopy(value))
            self.guard(f"type(t := {source}) is {name(kind)} and t == {same}", label)
            return Shape(value) if kind is torch.Size else value
        else:
            self.guard(f"type({source}) is {name(kind)}")
            if isinstance(value, (nn.Module, dict)):
                return (Table if isinstance(value, dict) else Child)(value, source, label)
            if kind is partial and not value.args:
                given = value.keywords.items()
                self.guard(f"not {source}.args and len({source}.keywords) == {len(given)}")
                kwargs = {k: self.admit(v, f"{source}.keywords[{k!r}]", label) for k, v in given}
                return self._bound(self.admit(value.func, f"{source}.func", label), **kwargs)
        raise Refusal(f"reads {label}, whose changes cannot be tracked")

    def global_(self, function: FunctionType, name: str) -> Any:
        if name not in function.__globals__:
            return self.admit(getattr(builtins, name), None, name)
        source = f"{self.name(function.__globals__)}[{name!r}]"
        return self.admit(function.__globals__[name], source, name)

    def enclosed(self, function: FunctionType, name: str) -> Any:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        # torch.compile can follow a cell only as part of a function.
        reader = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))
        source = None if name == "__class__" else f"{self.name(reader)}()"
        return self.admit(cell.cell_contents, source, name)

    # ---- Attributes ----

    def attribute(self, owner: Any, name: str) -> Any:
        match owner:
            case Node():
                return self.recorder.attribute(owner, name)
            case This():
                return self._own_attribute(owner, name)
            case Super(start, instance):
                bases = type(instance.value).__mro__
                base = next(base for base in bases[bases.index(start) + 1 :] if name in vars(base))
                if isinstance(vars(base)[name], FunctionType) or base is dict:
                    return self._bound(self.attribute(base, name), instance)
            case torch.autocast() | nullcontext() if name in ("__enter__", "__exit__"):
                return partial(self.recorder.block, owner)
            case torch.device() | torch.dtype() | torch.finfo():
                return self.admit(getattr(owner, name), None, name)
            case type() if issubclass(owner, torch.autograd.Function):
                raise Refusal("defines its own gradient")
            case ModuleType() | type():
                value = self._look_up(owner, self.name(owner), name)
                # What torch and math define stays as it is, unless someone has replaced it.
                fixed = owner.__name__.split(".")[0] in ("torch", "math")
                fixed = fixed and (not isinstance(value, FunctionType) or value in tensor_ops())
                fixed = fixed and (_is_code(value) or type(value) in (torch.dtype, float))
                source = None if fixed or owner is dict else f"{self.name(owner)}.{name}"
                return self.admit(value, source, f"{owner.__name__}.{name}")
        raise Refusal(f"reads the {name} of {_in_words(owner)}")

    def _own_attribute(self, this: This, name: str) -> Any:
        module, label = this.value, f"self.{name}"
        if name == "__class__":
            return type(module)
        member = inspect.getattr_static(type(module), name, None)
        if isinstance(member, property):
            getter = self.admit(member.fget, f"{self.name(type(module))}.{name}.fget", label)
            return self.call(getter, [this], {})
        runs_code = hasattr(member, "__get__") and name not in vars(module)
        if runs_code and not isinstance(member, (FunctionType, staticmethod)):
            raise Refusal(f"reads {label}, whose changes cannot be tracked")
        value = self._look_up(module, "module", name)
        source = "module" + attribute_source(module, name)
        if isinstance(value, MethodType) and value.__self__ is module:
            self.guard(f"{source}.__self__ is module")
            return self._bound(self.admit(value.__func__, f"{source}.__func__", label), this)
        return self.admit(value, source, label)

    def _look_up(self, owner: Any, source: str, name: str) -> Any:
        if not hasattr(owner, name):
            self.guard(f"not hasattr({source}, {name!r})", name)
        return getattr(owner, name)

    # ---- Operators ----

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        indexes = function in (operator.getitem, operator.setitem)
        if indexes and isinstance(first, Node):
            return self.recorder.call(function, *operands)
        if function is operator.getitem and isinstance(first, Table):
            return self.call(self.attribute(type(first.value), "__getitem__"), [first, last], {})
        if type(first) is list and function in (operator.setitem, operator.iadd, operator.imul):
            raise Refusal("changes a list")
        joins = function in (operator.add, operator.iadd) and type(last) in _SEQUENCES
        picks = indexes and is_constant(last)
        if is_constant(operands) or (type(first) in _SEQUENCES and (joins or picks)):
            result = function(*operands)
            return (
                Shape(result) if Shape in map(type, operands) and type(result) is tuple else result
            )
        is_arithmetic = {*map(type, operands)} <= {Node, int, float, bool}
        if is_arithmetic and function is not operator.contains:
            return self.recorder.call(function, *operands)
        raise Refusal(f"applies {function.__name__} to {' and '.join(map(_in_words, operands))}")

    def is_same(self, left: Any, right: Any) -> bool:
        """`is`, where one side is an object of which there is only one, such as None."""
        if not any(type(x) in _UNIQUE or isinstance(x, Enum) or _is_code(x) for x in (left, right)):
            raise Refusal(f"asks whether {_in_words(left)} is {_in_words(right)}")
        for node in (each for each in (left, right) if isinstance(each, Node)):
            self.recorder.known_tensor(node)
        return left is right

    def truth(self, value: Any) -> bool:
        if type(value) in (*_SCALARS, *_SEQUENCES, dict):
            return bool(value)
        if isinstance(value, Node):
            self.recorder.refuse_branch(value)
        raise Refusal(f"branches on {_in_words(value)}")

    def items(self, value: Any) -> Iterator[Any]:
        if type(value) in (*_SEQUENCES, range, zip, enumerate) or inspect.isgenerator(value):
            return (item for item in value)
        raise Refusal(f"iterates over {_in_words(value)}")

    def unpack(self, value: Any, count: int) -> list[Any]:
        items = self.recorder.parts(value) if isinstance(value, Node) else [*self.items(value)]
        if len(items) != count:
            raise ValueError(f"it unpacks {len(items)} values into {count}")
        return items

    # ---- Calls ----

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, Child):
            return self.recorder.call_child(callee.value, callee.source, callee.label, args, kwargs)
        if isinstance(callee, partial):  # A method, made here: `admit` lets no other in.
            return callee(*args, **kwargs)
        if not _is_code(callee):
            raise Refusal(f"calls {_in_words(callee)}")
        if callee in tensor_ops() or (callee is float and isinstance(args[0], Node)):
            return self.recorder.call(callee, *args, **kwargs)
        if is_constant([*args, *kwargs.values()]):
            if callee in _PURE or (callee in (str, format) and type(args[0]) in _SCALARS):
                return callee(*args, **kwargs)
            if callee in _QUERIES and not kwargs:
                return self.recorder.query(callee, *args)
        if isinstance(callee, FunctionType):
            return Frame(self, callee, callee.__code__, self._bind(callee, args, kwargs)).run()
        if not kwargs and (result := self._builtin(callee, args)) is not NotImplemented:
            return result
        if callee in _PURE and any(type(example(each)) is int for each in args):
            raise ValueError(f"it gives a size to {callee.__name__}")  # Another guess may fix that.
        raise Refusal(f"calls {callee.__name__}")

    def _bound(self, callee: Any, /, *first: Any, **given: Any) -> Any:
        return partial(lambda *args, **kwargs: self.call(callee, [*args], kwargs), *first, **given)

    def _bind(self, function: FunctionType, args: list[Any], kwargs: Any) -> dict[str, Any]:
        # A copy, since a decorator may have given the function another's signature.
        bare = FunctionType(function.__code__, {}, "", function.__defaults__, function.__closure__)
        bare.__kwdefaults__ = function.__kwdefaults__
        bound = inspect.signature(bare).bind(*args, **kwargs)
        for name, parameter in bound.signature.parameters.items():
            if name not in bound.arguments and parameter.default is not parameter.empty:
                self.admit(parameter.default, None, name)
        bound.apply_defaults()
        return dict(bound.arguments)

    def _builtin(self, callee: Any, args: list[Any]) -> Any:
        match callee, *args:
            case builtins.len, tuple() | list():
                return len(args[0])
            case builtins.tuple | builtins.list | builtins.any | builtins.all, iterable:
                items = self.items(iterable)
                return callee(map(self.truth, items) if callee in (any, all) else items)
            case builtins.zip | builtins.enumerate, *iterables:
                return callee(*map(self.items, iterables))
            case builtins.type, value if type(value) in (tuple, list):
                return type(value)
            case builtins.isinstance, value, classes:
                if isinstance(value, Node):
                    return self.recorder.is_instance(value, classes)
                if is_constant(value) or type(value) in _SEQUENCES or _is_code(value):
                    return isinstance(torch.Size() if type(value) is Shape else value, classes)
            case builtins.getattr | builtins.hasattr, owner, name, *rest if type(owner) in _OPEN:
                try:
                    value = self.attribute(owner, name)
                except AttributeError:
                    return callee(object(), name, *rest)
                return callee is hasattr or value
            case builtins.super, type() as start, This() | Table() as instance:
                return Super(start, instance)
            case dict.__getitem__, Table(table, source, label), str(key):
                if callable(entry := dict.get(table, key)):
                    return self.admit(entry, f"dict.__getitem__({source}, {key!r})", label)
            case (type() as cls,) if _is_inert_module(cls):
                self.attribute(cls, "__init__")  # Which guards it.
                module = cls()  # One serves all calls, so the recorder takes only an activation.
                return Child(module, self.name(module))
        return NotImplemented


def _is_code(value: Any) -> bool:
    """Plans last, and so does all that they name. So this is nothing that holds a model."""
    held = [getattr(value, "__self__", None)] if inspect.isroutine(value) else []
    if isinstance(value, FunctionType):
        held += (cell.cell_contents for cell in value.__closure__ or ())
    if type(value) in (MethodType, partial) or any(
        isinstance(x, (nn.Module, Tensor)) for x in held
    ):
        return False
    return bool(held) or isinstance(value, (ModuleType, type))


def _is_inert_module(cls: Any) -> bool:
    """Whether making one runs none but torch's code, and draws no weights."""
    constructor = next(base for base in cls.__mro__ if "__init__" in vars(base))
    is_plain = type(cls) is type and cls.__new__ is object.__new__
    is_plain = is_plain and cls.__setattr__ is nn.Module.__setattr__
    return is_plain and constructor.__module__ in (nn.Module.__module__, nn.SiLU.__module__)
