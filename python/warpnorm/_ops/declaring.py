"""`@op`: from one Python definition to the public function, the ONNX translation and the record.

    @op(details={"weight_offset": "{:g} + weight"})
    def rms_norm(input, ...):
        '''The public docstring.'''
        return ...  # in stock torch functions

The name becomes a function of the same signature that calls the native op. The body is the op's
stock definition, which `torch.onnx.export` turns into standard ONNX operators.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic as is_overridden

from warpnorm._native import bindings
from warpnorm._ops.record import OPS, Function, OpInfo
from warpnorm._recomputing import open_scopes, recording
from warpnorm._torch_internals.ops import override_when
from warpnorm._torch_internals.tracing import compiling_here

# Like the bindings, these hold each op as a function of all its arguments by position.
_TORCH_OPS, _STOCK = SimpleNamespace(), SimpleNamespace()


def _exporting() -> bool:
    return torch.onnx.is_in_onnx_export()


def _route(*tensors: Tensor | None) -> Any:
    """The quick bindings, unless a tracer, a mode or a tensor subclass has to see the call."""
    if is_compiling() and compiling_here():
        return _TORCH_OPS
    if bindings.is_tracing() and _exporting():  # The older exporter uses torch.jit.trace.
        return _STOCK
    ops = _TORCH_OPS if is_overridden(*tensors) else bindings
    return recording(ops) if open_scopes else ops


# A public function. It is compiled from this, since `*args` and `**kwargs`, or a call of `_route`
# on the usual way, would cost a good part of what a small kernel does.
_PUBLIC = """
def {name}{signature}:
    if is_compiling() or bindings.is_tracing() or open_scopes or is_overridden({tensors}):
        return _route({tensors}).{name}({arguments})
    return bindings.{name}({arguments})
"""


def op(**facts: Any) -> Callable[[Function], Function]:
    """`facts` are fields of the op's record."""

    def declare(stock: Function) -> Any:
        name, parameters = stock.__name__, inspect.signature(stock).parameters
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        record = OPS[name] = OpInfo(_public(stock), stock, defaults, **facts)
        # An overload, not a packet: a jagged tensor takes anything called "rms_norm" for torch's.
        overload = getattr(torch.ops.warpnorm, name).default
        setattr(_TORCH_OPS, name, _by_position(overload, record))
        setattr(_STOCK, name, _by_position(stock, record))
        override_when(_exporting, overload, getattr(_STOCK, name))
        return record.function

    return declare


def _public(stock: Callable[..., Any]) -> Callable[..., Any]:
    name, signature = stock.__name__, inspect.signature(stock)
    parameters = signature.parameters.values()
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    tensors = [each.name for each in parameters if each.annotation in (Tensor, Tensor | None)]
    source = _PUBLIC.format(
        name=name,
        signature=bare,
        tensors=", ".join(tensors),
        arguments=", ".join(signature.parameters),
    )
    made: dict[str, Callable[..., Any]] = {}
    exec(compile(source, f"<warpnorm.{name}>", "exec"), globals(), made)
    for attribute in ("__defaults__", "__kwdefaults__", "__annotations__", "__doc__"):
        setattr(made[name], attribute, getattr(stock, attribute))
    made[name].__module__ = "warpnorm.functional"  # Which pickles name.
    return made[name]


def _by_position(function: Callable[..., Any], record: OpInfo) -> Callable[..., Any]:
    parameters = inspect.signature(record.stock).parameters.values()
    keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
    split, count_results = len(parameters) - len(keywords), record.count_results

    def call(*args: Any) -> Any:
        named = dict(zip(keywords, args[split:], strict=True))
        results = function(*args[:split], **named)
        if count_results is None:
            return results
        # By index, since torch.fx cannot iterate over a result.
        return tuple(results[index] for index in range(count_results(named)))

    return call
