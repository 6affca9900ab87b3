"""Runs a module's code where it can reach nothing but stand-ins, and notes all that it reads.

So looking at a module has no side effect, and the notes, as `guards`, say exactly when what was
seen still holds. Whatever cannot be guarded or recorded is a `Refusal`.
"""

import builtins
import dis
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from functools import cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from warpnorm._torch_internals import assert_that, attribute_source, weight_norm

_CONSTANTS = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)
_CONSTANTS += (torch.memory_format,)  # type: ignore[assignment]
_PURE = {abs, all, any, bool, enumerate, getattr, hasattr, int, len, list, max, min, range}
_PURE |= {reversed, slice, str, sum, tuple, zip, torch.finfo, torch.promote_types, assert_that}
_PURE |= {nullcontext}
_PURE |= {function for function in vars(math).values() if callable(function)}
# Their answers depend on the moment, so each becomes a guard.
_QUERIES = {torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype}
_QUERIES |= {torch.get_default_dtype, torch.jit.is_scripting, torch.jit.is_tracing}
_INERT_CONSTRUCTORS = (nn.Module.__module__, nn.SiLU.__module__)
_FORBIDDEN = {
    "has a try block": {"SETUP_FINALLY", "PUSH_EXC_INFO"},
    "changes a global": {"STORE_GLOBAL", "DELETE_GLOBAL"},
}


class Refusal(Exception):
    """The module is not to be fused. The argument is the reason, for the report."""


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(reason)

    return refuse


def _untracked(label: str) -> Refusal:
    return Refusal(f"reads {label}, whose changes cannot be tracked")


class StandIn:
    """Stands for `real`, with attributes from `read` and calls through `call`."""

    def __init__(self, real: Any, read: Callable[[str], Any], call: Callable[..., Any]) -> None:
        object.__setattr__(self, "parts", (real, read, call))

    def __getattribute__(self, name: str) -> Any:
        real, read, _ = _parts(self)
        return StandIn if name == "__class__" and not isinstance(real, nn.Module) else read(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _parts(self)[2](*args, **kwargs)

    __setattr__ = __delattr__ = _refuse("sets an attribute")
    __eq__ = __bool__ = _refuse("compares objects")


def _parts(stand_in: StandIn) -> Any:
    return object.__getattribute__(stand_in, "parts")


class _Registry(StandIn):
    """Stands for a dict of classes or functions, such as a table of activations by name."""

    def __getitem__(self, key: str) -> Any:
        return _parts(self)[1]("__getitem__")(key)

    __iter__ = __contains__ = _refuse("searches a dict")


class _FixedList(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse("changes a list")
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse("changes a list")


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any], importer: Callable[..., Any]) -> None:
        super().__init__(__builtins__={"__import__": importer})
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


class Sandbox:
    """`recorder` supplies what stands for tensors, for torch's ops and for a module's children."""

    def __init__(self, recorder: Any) -> None:
        self.guards: dict[str, None] = {}  # Python expressions, in the order they must be tried.
        self.names: dict[str, Any] = {}  # The objects that those name.
        self._recorder = recorder
        self._stand_ins: dict[int, StandIn] = {}  # One for each object, so that `is` works.
        self._registries: dict[int, tuple[str, str]] = {}  # The source and the label of each.

    def name(self, value: Any) -> str:
        self.names[name := f"o{id(value):x}"] = value
        return name

    def guard(self, expression: str) -> None:
        self.guards[expression] = None

    def forward(self, module: nn.Module, path: str) -> Callable[..., Any]:
        """The forward of the module's class, on a stand-in for the module at `path`."""
        cls = type(module)
        self.guard(f"type({path}) is {self.name(cls)}")
        if (cls.__getattr__, cls.__getattribute__) != (
            nn.Module.__getattr__,
            object.__getattribute__,
        ):
            raise Refusal("looks up its attributes in its own way")

        def read(name: str) -> Any:
            return self._attribute(module, path, this, name)

        this = StandIn(module, read, _refuse("calls itself"))
        return partial(self.admit(cls.forward, f"{self.name(cls)}.forward", "its forward"), this)

    def _attribute(self, module: nn.Module, path: str, this: StandIn, name: str) -> Any:
        label, cls = f"self.{name}", self.name(type(module))
        if name == "__class__":
            return self.admit(type(module), None, label)
        member = inspect.getattr_static(type(module), name, None)
        if isinstance(member, property):
            return self.admit(member.fget, f"{cls}.{name}.fget", label)(this)
        runs_code = hasattr(member, "__get__") and name not in vars(module)
        if runs_code and not isinstance(member, (FunctionType, staticmethod)):
            raise _untracked(label)
        if not hasattr(module, name):
            self.guard(f"not hasattr({path}, {name!r})")
            raise AttributeError(name)
        value, source = getattr(module, name), path + attribute_source(module, name)
        if isinstance(value, MethodType) and value.__self__ is module:
            self.guard(f"{source}.__self__ is {path}")
            return partial(self.admit(value.__func__, f"{source}.__func__", label), this)
        if isinstance(value, nn.Module):
            self.guard(f"{source} is not None")
            call = partial(self._recorder.call_child, value, name, source)
            return StandIn(None, _refuse(f"inspects its child {name}"), call)
        return self.admit(value, source, label)

    def admit(self, value: Any, source: str | None, label: str) -> Any:
        """What the code gets for the value at `source`, which is None if it never changes."""

        def guard(template: str) -> None:
            if source is not None:  # Plans last, and so does all that they name.
                own = "{1}" in template and self.name(value)
                self.guard(template.format(source, own, self.name(type(value))))

        if isinstance(value, Tensor) and source is not None:
            return self._recorder.attribute(value, source, label)
        if isinstance(value, _CONSTANTS):
            is_unique = value is None or isinstance(value, (bool, torch.dtype))
            guard("{0} is {1}" if is_unique else "type({0}) is {2} and {0} == {1}")
            return value
        if type(value) in (tuple, list, torch.Size):
            if all(isinstance(item, _CONSTANTS) for item in value):
                if source is not None:
                    self.guard(f"{source} == {self.name(type(value)(value))}")
                return _FixedList(value) if isinstance(value, list) else value
        elif isinstance(value, partial) and not value.args:
            guard("type({0}) is {2} and not {0}.args")
            keywords = value.keywords.items()
            self.guard(f"len({source}.keywords) == {len(keywords)}")
            options = {k: self.admit(v, f"{source}.keywords[{k!r}]", label) for k, v in keywords}
            return partial(self.admit(value.func, f"{source}.func", label), **options)
        elif (
            isinstance(value, (ModuleType, type)) or inspect.isroutine(value)
        ) and not _holds_state(value):
            if not isinstance(value, ModuleType):
                guard("{0} is {1}")
            stand_in = StandIn(value, partial(self._member, value), self._callable(value))
            return self._stand_ins.setdefault(id(value), stand_in)
        guard("type({0}) is {2}")
        if isinstance(value, dict) and source is not None:
            return self._registry(value, source, label)
        raise _untracked(label)

    def _registry(self, table: dict[Any, Any], source: str, label: str) -> StandIn:
        def read(name: str) -> Any:
            if name != "__getitem__":
                raise _untracked(label)
            return partial(self._member(type(table), name), this)

        self._registries[id(table)] = source, label
        this = _Registry(table, read, _refuse("calls a dict"))
        return this

    def _entry(self, registry: StandIn, key: Any) -> Any:
        source, label = self._registries[id(table := _parts(registry)[0])]
        if type(key) is not str or not callable(value := dict.get(table, key)):
            raise _untracked(label)
        return self.admit(value, f"dict.__getitem__({source}, {key!r})", label)

    def _construct(self, cls: Any) -> StandIn:
        """A new module whose making runs none but torch's code. It must be an activation."""
        is_inert = type(cls) is type and cls.__new__ is object.__new__
        is_inert = is_inert and cls.__setattr__ is nn.Module.__setattr__
        constructor = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if not is_inert or constructor.__module__ not in _INERT_CONSTRUCTORS:
            raise Refusal(f"makes a {cls.__name__}")
        self.guard(f"{self.name(cls)}.__init__ is {self.name(cls.__init__)}")
        module = cls()
        call = partial(self._recorder.call_activation, module, self.name(module))
        return StandIn(None, _refuse(f"inspects a new {cls.__name__}"), call)

    def _member(self, owner: Any, name: str) -> Any:
        if name == "apply" and isinstance(owner, type):
            raise Refusal("defines its own gradient")
        label = f"{getattr(owner, '__name__', '')}.{name}"
        value = getattr(owner, name)
        # What torch and math define stays as it is, unless someone has replaced it.
        fixed = isinstance(owner, ModuleType) and owner.__name__.split(".")[0] in ("torch", "math")
        fixed = fixed and (not isinstance(value, FunctionType) or value in _tensor_ops())
        fixed = fixed or (value is dict.__getitem__ and owner is dict)
        return self.admit(value, None if fixed else f"{self.name(owner)}.{name}", label)

    def _callable(self, function: Any) -> Callable[..., Any]:
        special = {isinstance: self._isinstance, super: self._super, float: self._recorder.float}
        special |= {torch.autocast: self._recorder.autocast, dict.__getitem__: self._entry}
        if isinstance(function, (MethodType, ModuleType)):
            return _refuse(f"calls {function.__name__}")
        if function in special:
            return special[function]
        if function in _PURE:
            return function
        if function in _QUERIES:
            return partial(self.query, function)
        if function in _tensor_ops():
            return partial(self._recorder.call, function)
        if isinstance(function, type) and issubclass(function, nn.Module):
            return partial(self._construct, function)
        if isinstance(function, FunctionType):
            return lambda *args, **kwargs: self._confined(function)(*args, **kwargs)
        return _refuse(f"calls {function.__name__}")

    def query(self, function: Callable[..., Any], *args: Any) -> Any:
        answer = function(*args)
        self.guard(f"{self.name(function)}(*{self.name(args)}) == {self.name(answer)}")
        return answer

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        kinds = tuple(_parts(kind)[0] for kind in (kinds if type(kinds) is tuple else [kinds]))
        if issubclass(type(value), StandIn):
            real = _parts(value)[0]
            if not isinstance(real, (type, FunctionType)):  # Those are guarded by identity.
                raise Refusal("branches on types")
            return isinstance(real, kinds)
        return self._recorder.isinstance(value, kinds)

    def _super(self, cls: Any = None, this: Any = None) -> StandIn:
        if cls is None:  # As Python does it, from the calling frame.
            frame = sys._getframe(2)
            cls, this = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        start, bases = _parts(cls)[0], type(_parts(this)[0]).__mro__

        def read(name: str) -> Any:
            owner = next(base for base in bases[bases.index(start) + 1 :] if name in vars(base))
            return partial(self._member(owner, name), this)

        return StandIn(None, read, _refuse("calls super"))

    def _import(self, name: str, scope: Any, local: Any, members: Any, level: int) -> Any:
        if level or name not in sys.modules:
            raise Refusal(f"imports {name}")
        return self.admit(sys.modules[name if members else name.partition(".")[0]], None, name)

    def _confined(self, function: FunctionType) -> FunctionType:
        if reason := _forbidden(function.__code__):
            raise Refusal(reason)

        def look_up(name: str) -> Any:
            if name not in function.__globals__:
                return self.admit(getattr(builtins, name), None, name)
            return self.admit(
                function.__globals__[name], f"{self.name(function.__globals__)}[{name!r}]", name
            )

        def enclose(name: str, cell: CellType) -> CellType:
            source = None if name == "__class__" else f"{self.name(cell)}.cell_contents"
            return CellType(self.admit(cell.cell_contents, source, name))

        closure = tuple(map(enclose, function.__code__.co_freevars, function.__closure__ or ()))
        defaults = tuple(
            self.admit(value, None, "a default") for value in function.__defaults__ or ()
        )
        confined = FunctionType(
            function.__code__, _Globals(look_up, self._import), None, defaults, closure
        )
        keywords = (function.__kwdefaults__ or {}).items()
        confined.__kwdefaults__ = {name: self.admit(value, None, name) for name, value in keywords}
        return confined


def _holds_state(function: Any) -> bool:
    """Whether it is bound to a module or a tensor, or has one in its closure."""
    held = [getattr(function, "__self__", None)]
    if isinstance(function, FunctionType):
        held += (cell.cell_contents for cell in function.__closure__ or ())
    return any(isinstance(each, (nn.Module, Tensor)) for each in held)


@cache
def _tensor_ops() -> set[Any]:
    overridable = torch.overrides.get_overridable_functions().values()
    hard = (torch.nn.functional.hardswish, torch.nn.functional.hardsigmoid, weight_norm)
    return {*hard, *(function for functions in overridable for function in functions)}


@cache
def _forbidden(code: CodeType, outer: tuple[str, ...] | None = None) -> str | None:
    """What the code could do behind the stand-ins' back."""
    outer = code.co_freevars if outer is None else outer
    for instruction, following in pairwise(dis.get_instructions(code)):
        if following.opname == "WITH_EXCEPT_START":  # It can only enter what it is given.
            continue
        if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outer:
            return f"changes {instruction.argval}"
        for reason, opnames in _FORBIDDEN.items():
            if instruction.opname in opnames:
                return reason
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, (_forbidden(each, outer) for each in inner)), None)
