"""Which modules compute a cross-entropy, and which of their layers may make its logits.

Both are guesses, and a wrong one costs only the gain: each call fuses what it really computes.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional as F

from warpnorm._patching.children import is_wrapped
from warpnorm._torch_internals.dynamo import is_compiled_function
from warpnorm._torch_internals.modules import children_of, has_hooks, tables_of

_DEPTH = 16  # Of calls, decorators and tables between a forward and its loss. transformers has 8.


class Head(NamedTuple):
    module: nn.Module
    # No hook or wrapper runs between its result and the owner. FSDP's would free the weight.
    is_bare: bool


def find_heads(owner: nn.Module) -> list[Head]:
    """The linear layers as wide as the vocabulary, or else the last layer.

    That may be a norm, whose result the owner multiplies by the embedding's weight.
    """
    layers = list(_layers(owner, is_bare=True))
    after_blocks = layers[len(layers) - layers[::-1].index(None) :] if None in layers else layers
    modules: list[Any] = [layer.module for layer in layers if layer]
    classes = max((x.num_embeddings for x in modules if isinstance(x, nn.Embedding)), default=None)
    linear: list[Any] = [x for x in layers if x and isinstance(x.module, nn.Linear)]
    wide = [x for x in linear if x.module.out_features == classes]
    last = [x for x in after_blocks if x and not isinstance(x.module, nn.Embedding)]
    if last and last[-1] not in linear:  # Any of the linear layers may then read it.
        last[-1] = Head(last[-1].module, all(x.is_bare for x in (last[-1], *linear)))
    return [x for x in wide if x.module.in_features != classes] or (wide or last or linear)[-1:]


def _layers(parent: nn.Module, is_bare: bool) -> Iterator[Head | None]:
    """Those with weights and no children, and None in place of each block of a stack."""
    children = [child for child in children_of(parent).values() if child is not None]
    for child in children:
        is_inner = isinstance(parent, nn.Sequential) and child is not children[-1]
        own = is_bare and not (has_hooks(child) or is_wrapped(child))
        if not children_of(child):
            # DataParallel's replicas and FSDP's layers hold their weights as plain attributes.
            if "weight" in vars(child) or next(child.parameters(recurse=False), None) is not None:
                yield Head(child, own)
        elif is_inner or isinstance(parent, nn.ModuleList):
            yield None
        else:
            yield from _layers(child, own)


def holds_compiled_function(owner: nn.Module) -> bool:
    """Such as a compiled loss, whose graph a watched tensor would break."""
    names = _read_forward(owner)[1] - {"forward"}
    held = (value for name, value in vars(owner).items() if name in names)
    return any(type(value) is FunctionType and is_compiled_function(value) for value in held)


def computes_loss(module: nn.Module) -> bool:
    """Whether its forward may call `F.cross_entropy`, itself or by a function or loss module."""
    found, names = _read_forward(module)
    held = [table[name] for table in tables_of(module) for name in names & table.keys()]
    return found or any(map(_is_loss, held))


def _is_loss(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is None and computes_loss(value)
    while isinstance(value, (partial, MethodType)):
        value = value.func if isinstance(value, partial) else value.__func__
    return isinstance(value, FunctionType) and _read(value, object)[0]


def _read_forward(module: Any) -> tuple[bool, frozenset[str]]:
    return _read(type(module).forward, module.__class__)


@cache
def _read(function: Any, cls: type) -> tuple[bool, frozenset[str]]:
    """Whether the code that it may reach mentions the loss, and the names that it mentions."""
    values = [function]
    seen: set[Any] = set()
    names: set[str] = set()
    for _ in range(_DEPTH):
        is_held = any(x is F.cross_entropy or x is nn.CrossEntropyLoss for x in values)
        if is_held or names & {"cross_entropy", "CrossEntropyLoss"}:
            return True, frozenset(names)
        fresh = {id(x): x for x in values if id(x) not in seen}
        seen |= fresh.keys()
        values = [inner for x in fresh.values() for inner in _reached_from(x, cls, names)]
    return False, frozenset(names)


def _reached_from(value: Any, cls: type, all_names: set[str]) -> Iterator[Any]:
    if isinstance(value, property):
        yield value.fget
    elif isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif type(value) is dict:  # A table of losses.
        yield from (item for item in value.values() if isinstance(item, FunctionType))
    elif isinstance(value, type) and issubclass(value, nn.Module):
        yield value.forward
    elif isinstance(value, FunctionType) and not is_compiled_function(value):
        with suppress(ValueError):  # An empty cell.
            yield from (cell.cell_contents for cell in value.__closure__ or ())
        package = value.__globals__.get("__name__", "").partition(".")[0]
        is_library = package in sys.stdlib_module_names or package in ("torch", "warpnorm")
        if is_library and package != "__main__" and value is not nn.CrossEntropyLoss.forward:
            return
        all_names |= (names := set(_names(value.__code__)))
        spaces = [value.__globals__, *map(vars, cls.__mro__)]
        for space in spaces:  # Which grows by each Python module that is named.
            for found in (space[name] for name in names & space.keys()):
                if not isinstance(found, ModuleType):
                    yield found
                elif not any(vars(found) is other for other in spaces):
                    spaces.append(vars(found))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
