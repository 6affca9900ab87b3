"""Puts off a head, or a step after it, if the fused loss can do it, or else returns None."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpnorm._fusing.logits import MOVES, Logits
from warpnorm._fusing.spellings import Op
from warpnorm._patching.losses.deferred import Deferred, Step, defer
from warpnorm._patching.losses.eager import result_type, without_autocast
from warpnorm._tensors import is_in_memory, tensors_in
from warpnorm._torch_internals.autograd import base_of
from warpnorm._torch_internals.tensors import copy_on_write, subclasses_ignored


def defer_head(cls: type[Deferred], function: Any, op: Op) -> Tensor | None:
    """Its operands get autocast's type now, as the loss may run under another."""
    hidden, *weights = (x for x in op.args if x is not None)
    if op.kwargs or not all(map(is_in_memory, weights)) or not hidden.is_floating_point():
        return None
    autocast = torch.get_autocast_dtype(hidden.device.type)
    dtype = result_type(hidden, autocast)
    if any((x.device, result_type(x, autocast)) != (hidden.device, dtype) for x in weights):
        return None
    if Logits.of_head(op, dtype) is None:
        return None
    classes, width = weights[0].shape if op.name == "linear" else reversed(weights[0].shape)
    if width != hidden.size(-1):
        return None
    with subclasses_ignored():
        hidden, weights = hidden.to(dtype, copy=True), [x.to(dtype) for x in weights]
    logits: Any = Logits.of_head(op._replace(args=(hidden, *weights)), dtype)
    layout = torch.empty((*hidden.shape[:-1], classes), dtype=dtype, device="meta")
    return defer(cls, hidden, Step(partial(_in_own_type, function), (*weights,)), layout, logits)


def _in_own_type(function: Any, input: Tensor, *weights: Tensor) -> Tensor:
    with without_autocast(input):
        return function(input, *weights)


def defer_step(cls: type[Deferred], function: Any, op: Op) -> Tensor | None:
    """A step that would return its operand, such as an idle cast, still does."""
    previous, *rest = op.args
    with subclasses_ignored():
        if (layouts := _layouts(function, op)) is None:
            return None
        before, after = layouts
        if after is before:
            return previous
        if isinstance(previous, Deferred):
            logits = previous.recipe.logits
        else:
            logits = Logits(previous := copy_on_write(previous))

    options = op.kwargs
    if op.name == "cast":
        step = Step(partial(Tensor.to, dtype=after.dtype))
    elif op.name != "add":
        is_view = base_of(after) is before
        step = Step(lambda x: function(x, *rest, **options), is_view=is_view)
    elif _is_row_of(previous, rest[0]):
        rest = [rest[0].clone()]
        step = Step(function, (*rest,))
    else:
        return None
    followed = logits.after(op._replace(args=(previous, *rest)), before, after)
    return None if followed is None else defer(cls, previous, step, after, followed)


def _layouts(function: Any, op: Op) -> tuple[Tensor, Tensor] | None:
    """The first operand and the result on the meta device, as one object if the op returns it."""
    tensor, *rest = op.args
    before = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    if op.name in MOVES:
        if not [*tensors_in((rest, op.kwargs))]:
            with suppress(NotImplementedError):  # As for a mask in a list or an array.
                return before, function(before, *rest, **op.kwargs)
        return None
    if op.name == "cast":
        if op.kwargs.keys() - {"dtype", "device"} or len(rest) > 2:
            return None
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        if (cast := function(empty, *rest, **op.kwargs)).device != tensor.device:
            return None
        return before, before if cast is empty else torch.empty_like(before, dtype=cast.dtype)
    if op.kwargs or len(rest) != (0 if op.name == "tanh" else 1):
        return None
    other = rest[0] if rest and isinstance(rest[0], Tensor) else tensor
    return before, torch.empty_like(before, dtype=torch.promote_types(tensor.dtype, other.dtype))


def _is_row_of(logits: Tensor, value: Any) -> bool:
    is_row = is_in_memory(value) and value.numel() == logits.size(-1)
    return is_row and value.device == logits.device
