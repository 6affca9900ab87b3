"""Follows a head's result to the loss, within one call of the module that owns both.

    logits = self.head(hidden)              the real tensor, of class `Watched` until the call ends
    wide = logits.float().view(-1, size)    a `StandIn`, which takes no memory
    F.cross_entropy(wide, target)           `cross_entropy(logits, target)`

With `logits=False` the head's result is a stand-in too. Any other call makes the stand-ins real,
and runs on plain tensors, as does everything once the owner has returned.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from warpnorm._fusing.logits import ARITHMETIC, HEADS, MOVES, STEPS, Logits, loss_of
from warpnorm._fusing.spellings import Op
from warpnorm._native import bindings
from warpnorm._patching.losses.deferred import Deferred, make, stay_on_path
from warpnorm._patching.losses.eager import (
    Lineage,
    fused_loss,
    lineage_after,
    op_for,
)
from warpnorm._patching.losses.finding import Head
from warpnorm._patching.losses.steps import defer_head, defer_step
from warpnorm._recomputing import saving_unseen
from warpnorm._tensors import is_in_memory, tensors_in
from warpnorm._torch_internals.autograd import (
    innermost_saved_tensors_hooks,
    is_in_backward,
    is_transformed,
)
from warpnorm._torch_internals.dynamo import never_compiled
from warpnorm._torch_internals.tensors import copy_on_write, subclasses_ignored

# What a stand-in answers without being made.
_PROPERTIES = "shape ndim dtype device is_cpu is_cuda requires_grad layout is_nested"
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_GRADIENT_READERS = (Tensor.register_hook, Tensor.retain_grad)


class Watched(Tensor):
    @classmethod
    @never_compiled  # A compiled graph would run with this switched off.
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


class StandIn(Watched, Deferred):
    # In `x.view(-1, x.size(-1))` a graph breaks with `x.view` on the stack. Dynamo would compile
    # anew for each built-in method that is bound to a new tensor.
    view: Any = never_compiled(lambda *args, **kwargs: Tensor.view(*args, **kwargs))
    reshape: Any = never_compiled(lambda *args, **kwargs: Tensor.reshape(*args, **kwargs))


class _Origin(NamedTuple):
    scope: "Scope"
    lineage: Lineage  # Empty for the input of a head.
    is_skipped: bool = False  # A loss's gradient will pass it by.


class _Current(threading.local):
    def __init__(self) -> None:
        self.scope: Scope | None = None  # torch 2.11's Dynamo would read a class's default instead.


current = _Current()
_origins = WeakIdKeyDictionary()


def _intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _QUESTIONS:
        with subclasses_ignored():
            return function(*args, **kwargs)
    if function in _GRADIENT_READERS and args[0] in _origins and _origins[args[0]].is_skipped:
        raise RuntimeError(
            f"{function.__name__} comes after a loss that patch(logits=False) has computed without "
            "these logits, so it would miss that gradient: call it first, or patch with logits=True"
        )
    op = op_for(function, args, kwargs)
    origin = _origins.get(op.input) if op.name and isinstance(op.input, Tensor) else None
    if origin and origin.scope.is_in_force():
        result = origin.scope.take(function, op, origin)
        if result is not None:
            return result

    ours = [x for x in tensors_in((args, kwargs)) if isinstance(x, Watched)]
    if any(isinstance(x, StandIn) and x.successor is not None for x in ours):
        args, kwargs = map_aggregate((args, kwargs), _past_husk)
        return function(*args, **kwargs)
    for tensor in ours:
        if isinstance(tensor, StandIn):
            _origins[tensor].scope.make_all()
    try:
        for tensor in ours:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        result = function(*args, **kwargs)
    finally:
        ours = [x for x in ours if x in _origins and _origins[x].scope.is_open]
        for tensor in ours:
            tensor.__class__ = Watched
    if ours and (scope := _origins[ours[0]].scope).is_in_force():
        scope.follow(op, ours[0], result)
    return result


def plain(value: Any) -> Any:
    """A patched module must fuse on it as it will when a checkpoint runs that module again."""
    value = _past_husk(value)
    if type(value) is StandIn:
        _origins[value].scope.make_all()
    if type(value) is Watched:
        value.__class__ = Tensor  # type: ignore[assignment]
    return value


def _past_husk(value: Any) -> Any:
    return value.successor if isinstance(value, StandIn) and value.successor is not None else value


def _context() -> Any:
    """A checkpoint changes one of these, and runs its part again in backward, outside any scope."""
    return (
        torch.is_grad_enabled(),
        innermost_saved_tensors_hooks(),
        torch.is_inference_mode_enabled(),
    )


class Scope:
    def __init__(self, heads: list[Head], drops: bool) -> None:
        self.drops, self.is_open = drops, True
        self._is_bare = {id(head.module): head.is_bare for head in heads}
        self._outer, self._context = current.scope, _context()
        self._tensors: list[weakref.ref[Tensor]] = []  # In the order of their making.
        self._read: set[object] = set()  # The lineages of the losses' inputs.

    def open(self) -> "Scope | None":
        """None if the call is better left to the scope around it, whose owner may have the loss."""
        outer = self._outer
        is_alike = outer and outer.drops == self.drops and outer.is_in_force()
        if outer and is_alike and all(map(outer._is_bare.get, self._is_bare)):
            return None
        current.scope = self
        return self

    def close(self, has_failed: bool) -> None:
        current.scope, self.is_open = self._outer, False
        try:
            if not has_failed:
                self.make_all()
            elif not is_in_backward():  # Where a checkpoint ends its second run by an exception.
                with suppress(Exception):  # For want of memory. A stand-in still works as a tensor.
                    self.make_all()
        finally:
            for tensor in self._alive(Watched):
                tensor.__class__ = Tensor
                del _origins[tensor]

    def is_in_force(self) -> bool:
        is_plain = not (bindings.is_tracing() or is_transformed())
        return current.scope is self and _context() == self._context and is_plain

    def are_logits(self, tensor: Tensor) -> bool:
        """Whether a fused loss has read it, or what came of it."""
        origin = _origins.get(tensor)
        return bool(origin and origin.lineage and origin.lineage[0] in self._read)

    def make_all(self) -> None:
        """All at once, since any may be a view of what is about to be written to."""
        is_elsewhere = innermost_saved_tensors_hooks() != self._context[1]
        with subclasses_ignored(), saving_unseen() if is_elsewhere else nullcontext():
            for stand_in in self._alive(StandIn):
                make(stand_in)
                if self.is_open:
                    stand_in.__class__ = Watched

    def _alive(self, cls: type) -> list[Any]:
        return [tensor for ref in self._tensors if type(tensor := ref()) is cls]

    def _add(self, tensor: Tensor, lineage: Lineage) -> Tensor:
        if type(tensor) is Tensor:
            tensor.__class__ = Watched
        if (old := _origins.get(tensor)) is None:
            self._tensors.append(weakref.ref(tensor))
        _origins[tensor] = _Origin(self, lineage, old is not None and old.is_skipped)
        return tensor

    # ---- Real tensors ----

    def call_head(self, forward: Callable[..., Any], head: Any, args: Any, kwargs: Any) -> Any:
        if id(head) not in self._is_bare or not self.is_in_force():
            return forward(head, args, kwargs)
        is_linear = type(head).forward is nn.Linear.forward and len(args) == 1 and not kwargs
        if self.drops and self._is_bare[id(head)] and is_linear:
            op = op_for(F.linear, (*args, head.weight, head.bias), {})
            if (stand_in := self._defer_head(F.linear, op)) is not None:
                return stand_in
        result = forward(head, args, kwargs)
        if _can_be_watched(result) and not any(result is x for x in tensors_in((args, kwargs))):
            self._add(result, (object(),) if isinstance(head, nn.Linear) else ())
        return result

    def follow(self, op: Op, operand: Tensor, result: Any) -> None:
        """Watches what may still be on the way to a loss, such as the sum that LoRA makes."""
        if not _can_be_watched(result):
            return
        lineage = _origins[operand].lineage
        name = op.name if op.input is operand else ""
        if not lineage and name in HEADS:
            self._add(result, (object(),))
        elif not lineage and name:
            self._add(result, ())
        elif name in STEPS:
            self._add(result, lineage_after(op, lineage))
        elif lineage and name not in HEADS and result.size(-1) == operand.size(-1):
            self._add(result, (object(), *lineage))

    # ---- Calls that do not run as they are written ----

    def take(self, function: Any, op: Op, origin: _Origin) -> Tensor | None:
        if op.name == "cross_entropy":
            return self._fuse(op, origin)
        if not origin.lineage:
            is_bare = all(self._is_bare.values())
            return self._defer_head(function, op) if self.drops and is_bare else None
        # The logits that are to be returned have to be computed anyway.
        kinds = ("cast", *(ARITHMETIC if self.drops else ()))
        is_due = op.name in kinds or (op.name in MOVES and isinstance(op.input, StandIn))
        result = defer_step(StandIn, function, op) if is_due else None
        return None if result is None else self._add(result, lineage_after(op, origin.lineage))

    def _fuse(self, op: Op, origin: _Origin) -> Tensor | None:
        loss = loss_of(op)
        if loss is None or not is_in_memory(loss.target):
            return None
        input = loss.input
        if isinstance(input, StandIn):
            input.recipe.check()
            on_rows = (lambda rows: rows) if self.drops else partial(stay_on_path, input)
            result = fused_loss(input.recipe.logits, loss, on_rows)
        else:
            with subclasses_ignored():
                if input.stride(1) != 1:
                    return None
                logits = Logits(copy_on_write(input), axis=1 - input.ndim)
            result = fused_loss(logits, loss)
        if result is not None:
            self._read.update(origin.lineage)
            while self.drops and isinstance(input, StandIn):
                _origins[input] = _origins[input]._replace(is_skipped=True)
                input = input.recipe.previous
        return result

    def _defer_head(self, function: Any, op: Op) -> Tensor | None:
        is_real = type(op.input) is Watched or is_in_memory(op.input)
        stand_in = defer_head(StandIn, function, op) if is_real and op.name in HEADS else None
        return None if stand_in is None else self._add(stand_in, (object(),))


def _can_be_watched(value: Any) -> bool:
    is_plain = type(value) is Tensor and is_in_memory(value)
    return is_plain and value.is_floating_point() and value.ndim > 1
