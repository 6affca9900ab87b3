"""Records the torch calls of a forward as a graph, on fake tensors of made-up sizes.

One graph serves all batch sizes. So a size is a number only if the call's guards fix it; any other
is a node, on which the code cannot branch.
"""

import dis
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.parameter import is_lazy

from warpnorm._fusing import activation_kind
from warpnorm._fusing.spellings import AUGMENTED, Op, op_of
from warpnorm._fusing.values import example, is_float_tensor, is_guess
from warpnorm._patching.sandbox import Refusal, Sandbox
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals import attribute_source

_TYPE_PROPERTIES = {"dtype", "device", "ndim", "layout"}
_TYPE_PROPERTIES |= {"is_cuda", "is_cpu", "is_nested", "is_sparse"}
_TYPE_METHODS = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size"}
_BROADCASTING = {"add", "sub", "mul", "addcmul"}


class RowNorm(NamedTuple):
    """What a module computes, if that is just a LayerNorm or an RMSNorm."""

    name: str
    dims: int
    weight: str | None  # The names of its attributes.
    bias: str | None
    weight_offset: float
    eps: float
    dtype: torch.dtype  # Of the result.
    sizes: dict[int, int]  # Those that it prescribes for its input, by dimension.
    holds: Callable[[nn.Module], bool]  # Whether all this is still true of the module.


class NeedsSizes(Exception):
    """A child is a row norm at the sizes that are the argument, so they are worth a new trace."""


class Value(Proxy):
    """A tensor, or a number that is not known until the call."""

    tracer: "Recorder"

    def __getattr__(self, name: str) -> Any:
        value = example(self.node)
        if name in _TYPE_PROPERTIES | _TYPE_METHODS:
            return getattr(self.tracer.known_tensor(self), name)
        if name == "shape":
            return self.size()
        if isinstance(value, tuple) and name in (fields := getattr(value, "__match_args__", ())):
            return self.tracer.call(operator.getitem, self, fields.index(name))
        if name.startswith("_") or not callable(getattr(type(value), name, None)):
            raise Refusal(f"reads a tensor's {name}")
        return super().__getattr__(name)

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return tuple(self.size(dim) for dim in range(self.ndim))
        if self.tracer.is_fixed(self.node, dim):
            return example(self.node).size(dim)
        return self.tracer.create_proxy("call_method", "size", (self, dim), {})

    def __iter__(self) -> Any:
        # How many parts there are depends on the sizes, unless the code says: `a, b = ...`.
        frame = sys._getframe(1)
        unpacks = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "UNPACK_SEQUENCE"
        if not (unpacks and isinstance(example(self.node), tuple)):
            raise Refusal("iterates over a tensor")
        indices = range(len(example(self.node)))
        return (self.tracer.call(operator.getitem, self, index) for index in indices)

    def __bool__(self) -> bool:
        if self.node.target in (operator.eq, operator.ne) and type(example(self.node)) is bool:
            raise ValueError("it compares a size")  # Another guess may fix that size.
        raise Refusal("branches on values or sizes")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            raise Refusal(f"sets a tensor's {name}")
        super().__setattr__(name, value)


def _augment(function: Callable[..., Any]) -> None:
    """fx would record `a += b` as `a + b`, and refuse `a[i] = b`."""
    setattr(Value, f"__{function.__name__}__", lambda a, *rest: a.tracer.call(function, a, *rest))


for _name in AUGMENTED:
    _augment(getattr(operator, _name))


class Recorder(GraphAppendingTracer):
    def __init__(
        self,
        like: Tensor,
        fixed: Collection[int] = (),
        as_row_norm: Callable[[nn.Module, Tensor], RowNorm | None] = lambda child, input: None,
    ) -> None:
        """Inputs are like the fake tensor `like`, of whose sizes those at `fixed` are real."""
        super().__init__(Graph())
        self.sandbox = Sandbox(self)
        self.sources: dict[Node, str] = {}  # Where the value of each placeholder is found.
        self.attributes: dict[Node, str] = {}  # The names of those that the module holds.
        self.unreadable: set[Node] = set()  # Those that only pass for ordinary tensors.
        self._like, self._fixed, self._as_row_norm = like, fixed, as_row_norm

    def proxy(self, node: Node) -> Value:
        return Value(node, self)

    def placeholder(self, source: str, value: Any) -> Value:
        for node, known in self.sources.items():
            if known == source:
                return self.proxy(node)
        last = next(reversed(self.sources), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            node = self.graph.placeholder(f"operand_{len(self.sources)}")
        node.meta["example_value"], self.sources[node] = value, source
        return self.proxy(node)

    def attribute(self, tensor: Tensor, source: str, label: str) -> Value:
        """A parameter or a buffer. One that is sharded or on the meta device may not stay so."""
        name, guard = self.sandbox.name, self.sandbox.guard
        guard(f"type({source}) is {name(type(tensor))}")
        shape, dtype = tuple(tensor.shape), tensor.dtype
        place = "t.is_cpu" if tensor.is_cpu else f"t.device == {name(tensor.device)}"
        guard(f"(t := {source}).dtype is {name(dtype)} and {place} and t.shape == {shape}")
        device = self._like.device if tensor.is_meta else tensor.device
        value = self.placeholder(source, torch.empty(shape, dtype=dtype, device=device))
        self.attributes[value.node] = label.removeprefix("self.")
        if not is_ordinary(tensor):
            self.unreadable.add(value.node)
        return value

    def call_child(
        self, child: nn.Module, name: str | None, source: str, /, *args: Any, **kwargs: Any
    ) -> Value:
        """Only activations and norms are looked into, so that LoRA and quantised layers work."""
        operands: Any = self.create_arg(((self.placeholder(source, None), *args), kwargs))
        node = self.graph.call_function(invoke, *operands)
        input: Any = node.args[1] if len(args) == 1 and not kwargs else None
        if is_float_tensor(input) and (kind := self._kind(child, source, example(input))):
            guess = torch.empty_like(example(input))
            node.meta["reads_as"] = lambda node: Op("activation", (node.args[1], kind), {}, False)
        elif is_float_tensor(input) and (norm := self._row_norm(child, source, input)):
            guess = example(input).new_empty(example(input).shape, dtype=norm.dtype)
            rest = self._norm_arguments(norm, child, source)
            node.meta["reads_as"] = lambda node: Op(norm.name, (node.args[1], *rest), {}, False)
        else:
            device = self._like.device.type
            casts = torch.is_autocast_enabled(device)
            dtype = torch.get_autocast_dtype(device) if casts else self._like.dtype
            guess = self._like.new_empty(self._like.shape, dtype=dtype)
            node.meta["reads_as"] = lambda node: Op("call", node.args[1:], {}, in_place=True)
        node.meta.update(guessed=True, type_is_guessed=True, example_value=guess, child=name)
        return self.proxy(node)

    def call_activation(self, module: nn.Module, source: str, /, *args: Any) -> Value:
        """The code makes this module anew in each call. One will do for all, as it has no state."""
        result = self.call_child(module, None, source, *args)
        if result.node.meta["reads_as"](result.node).name != "activation":
            raise Refusal(f"makes a {type(module).__name__}")
        return result

    def _kind(self, child: nn.Module, source: str, like: Tensor) -> str | None:
        """The activation that a call of the child is, hooks aside, if it is one."""
        self.sandbox.guard(f"type({source}) is {self.sandbox.name(type(child))}")
        if not is_bare(child) or type(child).__call__ is not nn.Module.__call__:
            return None
        inner = Recorder(torch.empty_like(like))
        try:
            input = inner.placeholder("input", inner._like)
            result = inner.sandbox.forward(child, source)(input)
            inner.graph.output(result.node)
        except Exception:
            return None
        self.sandbox.guards |= inner.sandbox.guards
        self.sandbox.names |= inner.sandbox.names
        return activation_kind(inner.graph, input.node)

    def _row_norm(self, child: nn.Module, source: str, input: Node) -> RowNorm | None:
        """The norm that a call of the child is, hooks aside, if it is one."""
        if is_guess(input) or example(input).shape != self._like.shape:
            return None
        if list(child.children()) or type(child).__call__ is not nn.Module.__call__:
            return None
        if any(is_lazy(each) or each.ndim != 1 for each in child.parameters()):
            return None
        norm = self._as_row_norm(child, example(input))
        if norm is None or norm.weight_offset:
            return None
        if norm.sizes.keys().isdisjoint(self._fixed) and norm.sizes:
            raise NeedsSizes(norm.sizes)
        if any(self._like.size(dim) != size for dim, size in norm.sizes.items()):
            return None
        self.sandbox.guard(f"{self.sandbox.name(norm.holds)}({source})")
        return norm

    def _norm_arguments(self, norm: RowNorm, child: nn.Module, source: str) -> tuple[Any, ...]:
        """Those of torch's function, after the input."""
        names = [norm.weight, norm.bias] if norm.name == "layer_norm" else [norm.weight]
        tensors = (
            name
            and self.attribute(
                getattr(child, name), source + attribute_source(child, name), ""
            ).node
            for name in names
        )
        return [0] * norm.dims, *tensors, norm.eps

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        sources = node.all_input_nodes
        for doubt in ("guessed", "type_is_guessed"):
            node.meta[doubt] = any(source.meta.get(doubt) for source in sources)
        values, options = map_arg((args, kwargs), example)
        op = op_of(node)
        if op and op.name in _BROADCASTING and (whole := self._broadcast_to(sources)):
            # A guess has made-up sizes, which need not broadcast as the real ones do.
            values = map_arg(args, lambda each: self._resized(each, whole))
            node.meta["type_is_guessed"] = True
        if target is float:
            node.meta["example_value"] = 1.0  # It only has to be a number.
        elif kind == "call_method":
            node.meta["example_value"] = getattr(values[0], target)(*values[1:], **options)
        else:
            node.meta["example_value"] = target(*values, **options)
        if (
            op
            and op.name == "squeeze"
            and (len(args) + len(kwargs) < 2 or example(node).ndim == values[0].ndim)
        ):
            raise Refusal("squeezes a size that may or may not be 1")
        return node

    def _broadcast_to(self, sources: list[Node]) -> Node | None:
        """The operand that is like the input, if another is a guess of some other shape."""
        tensors = list(filter(is_float_tensor, sources))
        alike = [node for node in tensors if example(node).shape == self._like.shape]
        return alike[0] if alike and any(is_guess(n) for n in tensors if n not in alike) else None

    def _resized(self, node: Node, whole: Node) -> Any:
        value = example(node)
        if is_float_tensor(node) and is_guess(node) and value.shape != self._like.shape:
            return torch.empty_like(example(whole), dtype=value.dtype)
        return value

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function.__name__ in _TYPE_METHODS:
            return getattr(args[0], function.__name__)()
        values: list[Any] = []
        map_aggregate((args, kwargs), values.append)
        if not any(isinstance(value, Value) for value in values):
            raise Refusal(f"makes a tensor with {function.__name__}")
        return self.create_proxy("call_function", function, args, kwargs)

    @contextmanager
    def autocast(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """The graph has no such block, so the plan must do without the nodes that depend on it."""
        before = set(self.graph.nodes)
        with torch.autocast(*args, **kwargs):
            yield
        for node in set(self.graph.nodes) - before - self.sources.keys():
            node.meta["sets_autocast"] = True

    def float(self, value: Any) -> Any:
        return self.call(float, value) if isinstance(value, Value) else float(value)

    def isinstance(self, value: Any, kinds: tuple[type, ...]) -> bool:
        if not isinstance(value, Value):
            return isinstance(value, kinds)
        if any(issubclass(kind, nn.Parameter) for kind in kinds):
            raise Refusal("branches on types")
        return issubclass(Tensor, kinds) if self.known_tensor(value) is not None else False

    def known_tensor(self, value: Value) -> Tensor:
        if value.node.meta.get("type_is_guessed"):
            raise Refusal("inspects what a child returns")
        if not isinstance(tensor := example(value.node), Tensor):
            raise Refusal("branches on types")
        return tensor

    def is_fixed(self, node: Node, dim: int) -> bool:
        like_input = example(node).shape == self._like.shape and not is_guess(node)
        return node in self.attributes or (like_input and dim % self._like.ndim in self._fixed)


def is_bare(module: nn.Module) -> bool:
    """Whether it has no children and no parameters, as an activation."""
    return not [*module.children(), *module.parameters()]


def invoke(child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return child(*args, **kwargs)
