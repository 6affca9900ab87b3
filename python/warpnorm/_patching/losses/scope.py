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
from warpnorm._patching.losses.deferred import Deferred, Step, defer, make, stay_on_path
from warpnorm._patching.losses.eager import fused_loss, op_for, result_type, without_autocast
from warpnorm._patching.losses.finding import Head
from warpnorm._recomputing import saving_unseen
from warpnorm._tensors import is_in_memory, tensors_in
from warpnorm._torch_internals import (
    base_of,
    copy_on_write,
    innermost_saved_tensors_hooks,
    is_transformed,
    never_compiled,
    subclasses_ignored,
)

# What a stand-in answers without being made.
_PROPERTIES = "shape ndim dtype device is_cpu is_cuda requires_grad layout is_nested"
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}


class Watched(Tensor):
    @classmethod
    @never_compiled  # A compiled graph would run with this switched off.
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercept(func, args, kwargs or {})


class StandIn(Watched, Deferred):
    pass


class _Origin(NamedTuple):
    """Where a tensor comes from. Its views, casts and scalings have the same origin."""

    scope: "Scope"
    # A token for it, and one for each tensor since the head. The input of a head has none.
    lineage: tuple[object, ...]


class _Current(threading.local):
    scope: "Scope | None" = None


current = _Current()
_origins = WeakIdKeyDictionary()


def _intercept(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _QUESTIONS:
        with subclasses_ignored():
            return function(*args, **kwargs)
    op = op_for(function, args, kwargs)
    origin = _origins.get(op.input) if op.name and isinstance(op.input, Tensor) else None
    is_followed = origin and origin.scope.is_in_force()
    if is_followed and (result := origin.scope.take(function, op, origin)) is not None:
        return result

    ours = [x for x in tensors_in((args, kwargs)) if isinstance(x, Watched)]
    if any(isinstance(x, StandIn) and x.real is not None for x in ours):
        args, kwargs = map_aggregate((args, kwargs), _past_husk)  # type: ignore[misc]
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
    if ours and (origin := _origins[ours[0]]).scope.is_in_force():
        origin.scope.follow(op, ours[0], result)
    return result


def _past_husk(value: Any) -> Any:
    return value.real if isinstance(value, StandIn) and value.real is not None else value


def _context() -> Any:
    """A checkpoint changes one of these, and runs its part again in backward, outside any scope."""
    return torch.is_grad_enabled(), innermost_saved_tensors_hooks()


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
            # What cannot be made, as for want of memory, still works as a tensor.
            with suppress(Exception) if has_failed else nullcontext():
                self.make_all()
        finally:
            for tensor in self._alive(Watched):
                tensor.__class__ = Tensor
                del _origins[tensor]

    def is_in_force(self) -> bool:
        is_plain = not (bindings.is_tracing() or is_transformed())
        return current.scope is self and _context() == self._context and is_plain

    def are_logits(self, tensor: Tensor) -> bool:
        """Whether a fused loss has read it, or something of its origin."""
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

    def _add(self, tensor: Tensor, lineage: tuple[object, ...]) -> Tensor:
        if type(tensor) is Tensor:
            tensor.__class__ = Watched
        if tensor not in _origins:
            self._tensors.append(weakref.ref(tensor))
        _origins[tensor] = _Origin(self, lineage)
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
        if op.name in HEADS:
            if not lineage and op.input is operand:
                self._add(result, (object(),))
        elif op.name in STEPS and op.name != "add":
            self._add(result, lineage)
        elif result.size(-1) == operand.size(-1) and (lineage or op.name == "dropout"):
            self._add(result, lineage and (object(), *lineage))

    # ---- Calls that do not run as they are written ----

    def take(self, function: Any, op: Op, origin: _Origin) -> Tensor | None:
        if op.name == "cross_entropy":
            return self._fuse(op, origin)
        if not origin.lineage:
            is_bare = all(self._is_bare.values())
            return self._defer_head(function, op) if self.drops and is_bare else None
        # The logits that are to be returned have to be computed anyway.
        kinds = ("cast", *(ARITHMETIC if self.drops else ()))
        if op.name in kinds or (op.name in MOVES and isinstance(op.input, StandIn)):
            return self._defer_step(function, op, origin)
        return None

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
        return result

    def _defer_head(self, function: Any, op: Op) -> Tensor | None:
        operands = [x for x in op.args if x is not None]
        if op.name not in HEADS or op.kwargs or not all(map(_is_float, operands)):
            return None
        hidden, weight = operands[:2]
        autocast = torch.get_autocast_dtype(hidden.device.type)
        dtype = result_type(hidden, autocast)
        if any((x.device, result_type(x, autocast)) != (hidden.device, dtype) for x in operands):
            return None
        if Logits.of_head(op, dtype) is None:
            return None
        classes, width = weight.shape if op.name == "linear" else reversed(weight.shape)
        if width != hidden.size(-1):
            return None
        with subclasses_ignored():
            hidden, *rest = hidden.to(dtype, copy=True), *(x.to(dtype) for x in operands[1:])
        logits: Any = Logits.of_head(op._replace(args=(hidden, *rest)), dtype)
        layout = torch.empty((*hidden.shape[:-1], classes), dtype=dtype, device="meta")
        step = Step(partial(_in_own_type, function), tuple(rest))
        return self._add(defer(StandIn, hidden, step, layout, logits), (object(),))

    def _defer_step(self, function: Any, op: Op, origin: _Origin) -> Tensor | None:
        previous, *rest = op.args
        if (layouts := _layouts(function, op)) is None:
            return None
        before, after = layouts
        if after is before:
            return previous
        if isinstance(previous, StandIn):
            logits = previous.recipe.logits
        else:
            with subclasses_ignored():
                logits = Logits(previous := copy_on_write(previous))
        step = Step(
            lambda x: function(x, *rest, **op.kwargs), (), base_of(after) is base_of(before)
        )
        op = op._replace(args=(None, *rest))  # `step` must not keep the tensor alive.
        if op.name == "cast":
            step = Step(partial(Tensor.to, dtype=after.dtype))
        elif op.name == "add" and logits.weight is not None and _is_bias(rest[0], previous):
            step = Step(function, (rest[0].clone(),))
            op = op._replace(args=(None, *step.operands))
        elif op.name == "add":
            return None
        if (followed := logits.after(op, before, after)) is None:
            return None
        return self._add(defer(StandIn, previous, step, after, followed), origin.lineage)


def _layouts(function: Any, op: Op) -> tuple[Tensor, Tensor] | None:
    """The first operand and the result on the meta device, as one object if the op returns it."""
    tensor, *rest = op.args
    if op.name in MOVES and [*tensors_in((rest, op.kwargs))]:
        return None
    with subclasses_ignored():
        before = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
    if op.name in MOVES:
        return before, function(before, *rest, **op.kwargs)
    if op.name == "cast":
        if op.kwargs.keys() - {"dtype", "device"} or len(rest) > 2:
            return None
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        with subclasses_ignored():
            cast = function(empty, *rest, **op.kwargs)
        if cast.device != tensor.device:
            return None
        return before, before if cast is empty else torch.empty_like(before, dtype=cast.dtype)
    if op.kwargs or len(rest) != (op.name != "tanh"):
        return None
    dtypes = [x.dtype for x in rest if isinstance(x, Tensor)] or [tensor.dtype]
    return before, torch.empty_like(before, dtype=torch.promote_types(tensor.dtype, dtypes[0]))


def _in_own_type(function: Any, input: Tensor, *operands: Tensor) -> Tensor:
    with without_autocast(input):
        return function(input, *operands)


def _is_float(value: Any) -> bool:
    return (type(value) is Watched or is_in_memory(value)) and value.is_floating_point()


def _is_bias(value: Any, logits: Tensor) -> bool:
    is_row = is_in_memory(value) and value.numel() == logits.size(-1)
    return is_row and value.device == logits.device


def _can_be_watched(value: Any) -> bool:
    return type(value) is Tensor and _is_float(value) and value.ndim > 1
