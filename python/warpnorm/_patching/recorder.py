"""Records the torch calls of a forward as a graph, on fake tensors of made-up sizes.

One graph serves all batch sizes. So a size is a number only if the call's guards fix it; any other
is a node, on which the code cannot branch. A placeholder is a Python expression, such as
`module._parameters['weight']`, that is evaluated at its place in the graph.
"""

import operator
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from warpnorm._fusing.notes import notes
from warpnorm._fusing.spellings import Op, op_of
from warpnorm._fusing.values import example, is_float_tensor, is_guess
from warpnorm._patching.bytecode import Refusal
from warpnorm._patching.calls import autocast_dtype
from warpnorm._patching.children import changed_by_a_hook, is_left_alone
from warpnorm._patching.source import Names, invoke
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals.modules import attribute_source
from warpnorm._torch_internals.ops import weight_norm

# What the guards of a call fix about each tensor.
_PROPERTIES = {"dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_nested", "is_sparse"}
_METHODS = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size"}
_BROADCASTING = {"add", "sub", "mul", "addcmul"}
# What a scale or a shift may come from, as in `1 + child(y)[:, None].float()`. None: an argument.
_MODULATING = {None, "call", "getitem", "unsqueeze", "view", "reshape", "expand", "add", "cast"}


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which could not hold nodes."""


class NeedsSizes(Exception):
    """A child is a row norm at the sizes that are the argument, so they are worth a new trace."""


@cache
def tensor_ops() -> set[Any]:
    listed = chain.from_iterable(torch.overrides.get_overridable_functions().values())
    others = (F.hardswish, F.hardsigmoid, weight_norm, Tensor.new_zeros, Tensor.new_ones)
    return {*listed, *others, Tensor.unflatten} - {torch.autocast}


class Recorder:
    def __init__(self, plan_of: Callable[[nn.Module, Tensor], Any]) -> None:
        """`plan_of(child, input)` is the plan for that call of a child, or None."""
        self.guards: dict[str, bool] = {}  # Python expressions in order, with `for_kernels`.
        self.name = Names()
        self._plan_of = plan_of

    def start(self, like: Tensor, fixed: dict[int, int]) -> None:
        """A new graph, for an input like this fake, of whose sizes those in `fixed` are real."""
        self.graph = Graph()
        self.held: dict[Node, str] = {}  # The tensors that are no arguments, with their labels.
        self.unreadable: set[Node] = set()  # Those that only pass for ordinary tensors.
        self.asked: set[str] = set()  # What the code has asked of tensors, such as "dtype".
        self.blocks = ExitStack()
        self.unhooked: dict[str, None] = {}  # Guards on the children that come before some state.
        self._like, self._fixed = like, fixed
        self._called: dict[str, bool] = {}  # Each child, and whether its own code is known.
        self._read: dict[str, Node] = {}  # Since the last call of a child.
        self._open: list[ExitStack] = []  # The autocast blocks.

    # ---- Guards ----

    def guard(self, condition: str, label: str = "", for_kernels: bool = False) -> None:
        """Guards are tried before the call. One on state has a label: a child may change that."""
        self.guards[condition] = for_kernels and not self._called
        for source, is_known in self._called.items() if label else ():
            if not is_known:
                raise Refusal(f"reads {label} after it calls a child, which may change that")
            self.unhooked[f"{self.name(is_left_alone)}({source})"] = None
        if label and self._called:
            self.read(f"{condition} or {self.name(changed_by_a_hook)}(module, {label!r})")

    def query(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._open:
            raise Refusal(f"asks {function.__name__} within an autocast block")
        answer = function(*args)
        self.guard(f"{self.name(function)}(*{self.name(args)}) == {self.name(answer)}", "a mode")
        return answer

    def read(self, source: str, value: Any = None) -> Node:
        if source not in self._read:
            self._read[source] = node = self.graph.placeholder("read")
            node.meta["example_value"], notes(node).source = value, source
        return self._read[source]

    def held_tensor(self, tensor: Tensor, source: str, label: str) -> Node:
        """A parameter or a buffer. One that is sharded, empty or on "meta" may not stay so."""
        shape, dtype, grad = tuple(tensor.shape), tensor.dtype, tensor.requires_grad
        place = "t.is_cpu" if tensor.is_cpu else f"t.device == {self.name(tensor.device)}"
        self.guard(f"type({source}) is {self.name(type(tensor))}", label)
        self.guard(
            f"(t := {source}).dtype is {self.name(dtype)} and {place} and t.shape == {shape} "
            f"and t.requires_grad is {grad}",
            label,
            for_kernels=True,
        )
        if is_empty := shape == (0,):
            shape = tuple(self._fixed.values()) or self._like.shape[-1:]
        device = self._like.device if tensor.is_meta else tensor.device
        node = self.read(source, torch.empty(shape, dtype=dtype, device=device, requires_grad=grad))
        self.held[node] = label.removeprefix("self.")
        if is_empty or not is_ordinary(tensor):
            self.unreadable.add(node)
        return node

    # ---- What the code may know of a node ----

    def known_tensor(self, node: Node, asked: str | None = None) -> Tensor:
        if notes(node).type_is_guess:
            raise Refusal("inspects what a child returns")
        if not isinstance(example(node), Tensor):
            raise Refusal("branches on types")
        self.asked |= {asked} if asked else set()
        return example(node)

    def attribute(self, node: Node, name: str) -> Any:
        if name in _PROPERTIES:
            return getattr(self.known_tensor(node, name), name)
        if name == "shape":
            return self._size(node)
        if name == "size":
            return partial(self._size, node)
        if name in (fields := getattr(example(node), "__match_args__", ())):  # As of `max`.
            return self.call(operator.getitem, node, fields.index(name))
        method = getattr(Tensor, name, None)
        if isinstance(example(node), Tensor) and callable(method) and method in tensor_ops():
            return partial(self.call, name, node)
        raise Refusal(f"reads the {name} of a tensor")

    def _size(self, node: Node, dim: Any = None) -> Any:
        if dim is None:
            rank = self.known_tensor(node, "ndim").ndim
            return Shape(self._size(node, dim) for dim in range(rank))
        like_input = example(node).shape == self._like.shape and not is_guess(node)
        if node in self.held or (like_input and dim % self._like.ndim in self._fixed):
            return self.known_tensor(node, "size").size(dim)
        return self.call("size", node, dim)

    def is_instance(self, node: Node, classes: Any) -> bool:
        self.known_tensor(node, "type")
        listed = classes if type(classes) is tuple else [classes]
        if any(each is not Tensor and issubclass(each, Tensor) for each in listed):
            raise Refusal("branches on types")
        return issubclass(Tensor, classes)

    def refuse_branch(self, node: Node) -> NoReturn:
        if node.target in (operator.eq, operator.ne) and type(example(node)) is bool:
            raise ValueError("it compares a size")  # Another guess may fix that size.
        raise Refusal("branches on values or sizes")

    def parts(self, node: Node) -> list[Node]:
        if not isinstance(example(node), tuple):
            raise Refusal("iterates over a tensor, or over what a child returns")
        return [self.call(operator.getitem, node, index) for index in range(len(example(node)))]

    # ---- Recording ----

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Records a function, or the method that a string names."""
        name = getattr(target, "__name__", target)
        if name in _METHODS:
            return getattr(self.known_tensor(args[0], name), name)()
        node = self._add(target, args, kwargs, leaves=False)
        if not (sources := node.all_input_nodes):
            raise Refusal(f"makes a tensor with {name}")
        op = op_of(node)
        fakes = self._guess_again(sources) if op and op.name in _BROADCASTING else {}
        notes(node).is_guess = bool(fakes) or any(map(is_guess, sources))
        notes(node).type_is_guess = bool(fakes) or any(notes(x).type_is_guess for x in sources)
        values: Any
        values, options = map_arg((node.args, node.kwargs), lambda x: fakes.get(x, example(x)))
        tensors = [each for each in map(example, sources) if torch.is_tensor(each)]
        before = [(each.shape, each.stride()) for each in tensors]
        if target is float:
            result: Any = 1.0  # It only has to be a number.
        elif node.op == "call_method":
            result = getattr(values[0], target)(*values[1:], **options)
        else:
            result = target(*values, **options)
        node.meta["example_value"] = result
        if before != [(each.shape, each.stride()) for each in tensors]:
            raise Refusal("reshapes a tensor in place")
        gives_tensors = all(map(torch.is_tensor, result if isinstance(result, tuple) else [result]))
        if tensors and not gives_tensors and name not in ("size", "numel", "float", "setitem"):
            raise Refusal(f"asks a tensor for {name}")
        is_squeeze = op is not None and op.name == "squeeze"
        if is_squeeze and (len(args) + len(kwargs) < 2 or result.ndim == values[0].ndim):
            raise Refusal("squeezes a size that may or may not be 1")
        return node

    def _guess_again(self, operands: list[Node]) -> dict[Node, Tensor]:
        """Guesses have made-up sizes. One that meets the input is taken to be like it after all."""
        tensors, fakes = list(filter(is_float_tensor, operands)), {}
        alike = [each for each in tensors if example(each).shape == self._like.shape]
        waiting = [each for each in tensors if alike and each not in alike]
        for node in filter(is_guess, waiting):
            fakes[node] = needing_grad(example(alike[0]).to(example(node).dtype))
            name = op.name if (op := op_of(node)) else None
            if name in _MODULATING:
                node.meta["example_value"], notes(node).type_is_guess = fakes[node], True
            if name in ("add", "cast"):
                waiting += filter(is_float_tensor, node.all_input_nodes)
        return fakes

    def _add(self, target: Any, args: Any, kwargs: Any, leaves: bool) -> Node:
        kind = "call_method" if isinstance(target, str) else "call_function"
        kwargs = {key: as_argument(value, leaves) for key, value in kwargs.items()}
        node = self.graph.create_node(kind, target, as_argument(tuple(args), leaves), kwargs)
        if self._open:  # The graph has no such block, so the plan must do without this node.
            notes(node).sets_autocast = True
        return node

    def block(self, manager: Any, *leaving: None) -> Any:
        """Enters a `with`, or with the arguments of `__exit__`, leaves it."""
        if isinstance(manager, nullcontext):
            return manager.enter_result
        if leaving:
            return self._open.pop().close()
        self._open.append(self.blocks.enter_context(ExitStack()))
        return self._open[-1].enter_context(manager)

    def call_child(self, child: nn.Module, source: str, label: str, args: Any, kwargs: Any) -> Node:
        """Its result is guessed to be like the input. Its weights are never read, so LoRA works."""
        input: Any = args[0] if len(args) == 1 and not kwargs and is_float_tensor(args[0]) else None
        plan = input and self._plan_of(child, example(input))
        if fits := plan and f"{self.name(plan.fits)}({source})":
            self.guard(fits)
        rest: tuple[Any, ...] = ()
        if plan and plan.activation:
            name, rest, guess = "activation", (plan.activation,), example(input)
        elif not label:
            raise Refusal(f"makes a {type(child).__name__}")
        elif plan and (norm := plan.row_norm) and self._is_sized_for(norm, input):
            name, rest = norm.name, self._norm_arguments(norm, child, source)
            guess = self._like.new_empty(self._like.shape, dtype=norm.dtype)
        else:
            dtype = autocast_dtype(self._like.device)
            name, guess = "call", self._like.new_empty(self._like.shape, dtype=dtype)
        node = self._add(invoke, (self.read(source), *args), kwargs, leaves=True)
        node.meta["example_value"], own = needing_grad(guess), notes(node)
        own.is_guess = own.type_is_guess = True
        own.child, own.holds = label.removeprefix("self."), fits
        own.reads_as = lambda node: Op(name, (*node.args[1:], *rest), {}, name == "call")
        is_torchs = type(child).__module__.startswith("torch.nn.") and not [*child.children()]
        self._read, self._called[source] = {}, is_torchs or bool(plan and not plan.refusal)
        return node

    def _is_sized_for(self, norm: Any, input: Node) -> bool:
        if is_guess(input) or example(input).shape != self._like.shape or norm.weight_offset:
            return False
        if norm.sizes and norm.sizes.keys().isdisjoint(self._fixed):
            raise NeedsSizes(norm.sizes)
        return all(self._like.size(dim) == size for dim, size in norm.sizes.items())

    def _norm_arguments(self, norm: Any, child: nn.Module, source: str) -> tuple[Any, ...]:
        """Those of torch's function, after the input."""
        tensors = (
            name
            and self.held_tensor(getattr(child, name), source + attribute_source(child, name), "")
            for name in (norm.weight, norm.bias)[: 2 if norm.name == "layer_norm" else 1]
        )
        return [0] * norm.dims, *tensors, norm.eps


def needing_grad(fake: Tensor) -> Tensor:
    """Whether the real one requires a gradient is not guarded, so it does wherever it can."""
    can = torch.is_grad_enabled() and fake.is_floating_point()
    return torch.empty_like(fake, requires_grad=can).clone()  # No leaf, which could not be written.


def as_argument(value: Any, leaves: bool) -> Any:
    """The value in a graph. One that `leaves` for other code must be the same thing there."""
    kind = type(value)
    if kind is tuple or (kind in (list, Shape) and not leaves):
        return (list if kind is list else tuple)(as_argument(item, leaves) for item in value)
    if kind is slice:
        return slice(*as_argument((value.start, value.stop, value.step), leaves))
    if kind in (Node, type(None), type(...), bool, int, float, str):
        return value
    if kind in (torch.dtype, torch.device, torch.memory_format):
        return value
    raise Refusal(f"hands on a {kind.__name__.lower()}")
