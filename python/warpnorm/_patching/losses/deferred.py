"""A stand-in for a tensor that is computed only if something other than the fused loss reads it.

It is computed from a private copy of its source, so that no later write can change it. Once it is
made, the very Python object *is* the real tensor, wherever the model has put it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx.node import map_aggregate

from warpnorm._fusing.logits import Logits
from warpnorm._torch_internals.autograd import version_of
from warpnorm._torch_internals.ops import parameters_of
from warpnorm._torch_internals.tensors import tensor_without_memory, trade_places


class Step(NamedTuple):
    """`function(previous, *operands)`"""

    function: Callable[..., Tensor]
    operands: tuple[Tensor, ...] = ()
    is_view: bool = False


@dataclass
class Recipe:
    """How a stand-in is made, and what the fused loss reads in its place."""

    previous: Tensor  # A real tensor, or another stand-in.
    step: Step
    layout: Tensor  # On the meta device.
    logits: Logits
    source: Tensor  # The first `previous`,
    steps: tuple[Step, ...]  # and all the steps from there.
    states: list[Any] = field(init=False)  # Of their operands. A weight is too large to copy.
    shell: Tensor | None = None  # See `stay_on_path`.
    made_any: list[bool] = field(default_factory=list)  # Shared by all that have its source.

    def __post_init__(self) -> None:
        self.states = self._states()

    def _states(self) -> list[Any]:
        operands = _operands(self.steps)
        return [(None if x.is_inference() else version_of(x), x.data_ptr()) for x in operands]

    def check(self) -> None:
        if self.states != self._states():
            raise RuntimeError(
                "the head's weight was changed in place before its logits were read, which "
                "patch(logits=False) had put off: patch with logits=True"
            )


class Deferred(Tensor):
    """`scope` adds a `__torch_function__`. Here is what serves the callers that pass that by."""

    recipe: Recipe
    successor: Tensor | None = None  # Of the husk that `make` leaves, which C++ may still hold.

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def value(x: Any) -> Any:
            if not isinstance(x, Deferred):
                return x
            if x.successor is not None:
                return x.successor
            x.recipe.check()
            return _replay(x.recipe.steps, x.recipe.source, _operands(x.recipe.steps))

        written = (x for x, each in zip(args, parameters_of(func), strict=False) if each.is_write)
        if any(isinstance(x, Deferred) and x.successor is None for x in written):
            raise RuntimeError(
                f"{func} cannot write, from outside Python, to logits that patch has put off: "
                "clone them first, or exclude the model's head"
            )
        return func(*map_aggregate(args, value), **map_aggregate(kwargs or {}, value))


def defer(cls: type[Deferred], previous: Tensor, step: Step, layout: Tensor, logits: Logits) -> Any:
    """A stand-in for the step's result. If `previous` is real, nothing else may write to it."""
    if isinstance(previous, Deferred):
        old = previous.recipe
        old.check()
        recipe = Recipe(previous, step, layout, logits, old.source, (*old.steps, step))
        recipe.made_any = old.made_any
    else:
        recipe = Recipe(previous, step, layout, logits, previous, (step,))
    stand_in = _Replayed.apply(cls, layout, recipe.steps, recipe.source, *_operands(recipe.steps))
    stand_in.recipe = recipe
    return stand_in


def make(stand_in: Deferred) -> None:
    """Turns it into a plain tensor, as its `previous` is by now.

    It is made in the modes in which it was put off, whatever those of its first reader are.
    """
    recipe = stand_in.recipe
    recipe.check()
    needs_grad = stand_in.requires_grad and recipe.shell is None
    with torch.inference_mode(stand_in.is_inference()), torch.set_grad_enabled(needs_grad):
        real = recipe.step.function(recipe.previous, *recipe.step.operands)
        real = real.view_as(real) if real is recipe.previous else real
        if recipe.shell is not None:
            recipe.shell.data, real = real, recipe.shell
            recipe.made_any.append(True)
    del stand_in.recipe
    trade_places(stand_in, real)
    real.successor = stand_in  # type: ignore[attr-defined]


def _operands(steps: tuple[Step, ...]) -> list[Tensor]:
    return [operand for step in steps for operand in step.operands]


def _replay(steps: tuple[Step, ...], value: Tensor, operands: list[Tensor]) -> Tensor:
    remaining = iter(operands)
    for step in steps:
        value = step.function(value, *(next(remaining) for _ in step.operands))
    return value


class _Replayed(Function):
    """A stand-in's own gradient. Only a custom `Function` or C++, given one, comes this way."""

    @staticmethod
    def forward(ctx: Any, cls: type, layout: Tensor, steps: Any, *inputs: Tensor) -> Tensor:
        ctx.steps, ctx.inputs = steps, inputs  # Not saved, or every step would pay for hooks.
        return tensor_without_memory(cls, layout, inputs[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.inputs]  # Or their hooks would run twice.
            value = _replay(ctx.steps, inputs[0], inputs[1:])
        wanted = [x for x in inputs if x.requires_grad]
        grads = iter(torch.autograd.grad(value, wanted, grad, create_graph=torch.is_grad_enabled()))
        return None, None, None, *(next(grads) if x.requires_grad else None for x in inputs)


def stay_on_path(stand_in: Deferred, rows: Tensor) -> Tensor:
    """`rows`, which the loss reads in place of a stand-in that only casts and moves them.

    The model may yet return `logits.float()`, and the user ask for the loss's gradient there. So
    each stand-in on the way gets a shell: its place in autograd's graph, without its values. `make`
    fills the shell, and the gradient takes the long way if any was filled.
    """
    if not rows.requires_grad:
        return rows
    shell = _shell(stand_in).movedim(1, -1).flatten(0, -2)
    return _Fork.apply(rows, shell, stand_in.recipe.made_any)


def _shell(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    recipe = tensor.recipe
    if recipe.shell is None:
        inner, step = _shell(recipe.previous), recipe.step
        recipe.shell = step.function(inner) if step.is_view else _Shell.apply(inner, recipe.layout)
    return recipe.shell


class _Shell(Function):
    """Of a cast or a copy."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layout: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape = input.shape
        return input.new_empty_strided(layout.shape, [0] * layout.ndim, dtype=layout.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else grad.reshape(ctx.shape), None


class _Fork(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shell: Tensor, made_any: list[bool]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.made_any = made_any
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return (None, grad, None) if ctx.made_any else (grad, None, None)
