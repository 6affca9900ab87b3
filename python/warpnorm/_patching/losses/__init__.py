"""How `patch` fuses a model's cross-entropy, though it cannot trace the forward that computes it.

finding    which module owns a loss, and which of its layers are heads
scope      within one call of the owner, follows a head's result to the loss, and fuses that
deferred   a stand-in for a value that the fused loss may never need, such as `logits.float()`
steps      which calls can be put off so
eager      torch's functions as the ops of `_fusing.logits`, and the fused loss on real tensors
results    takes the logits out of what the owner returns
tracing    the same under torch.compile and torch.export
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from warpnorm._patching.losses import scope, tracing
from warpnorm._patching.losses.finding import find_heads, holds_compiled_function
from warpnorm._patching.losses.results import without
from warpnorm._patching.losses.scope import plain as plain
from warpnorm._tensors import is_in_memory
from warpnorm._torch_internals.dynamo import never_compiled, while_compiling
from warpnorm._torch_internals.tracing import compiling_here

# A patched module's part in a loss. Users' pickles hold these words.
Role = Literal["", "head", "owner", "owner without logits"]
Forward = Callable[[nn.Module, Any, Any], Any]
_FEWEST_BYTES = 1024  # 128 tokens.


def around(forward: Forward, role: Role, tap: Callable[[nn.Module], None]) -> Forward:
    """`tap` gives a module the role of a head. It may be new, as after resizing the vocabulary."""
    if role == "head":
        return partial(_call_head, forward)
    return partial(_call_owner, forward, role, tap) if role else forward


def _call_owner(
    forward: Forward,
    role: Role,
    tap: Callable[[nn.Module], None],
    owner: nn.Module,
    args: Any,
    kwargs: Any,
) -> Any:
    if not (owner.training or torch.is_grad_enabled() or _may_evaluate(args, kwargs)):
        return forward(owner, args, kwargs)
    drops = role == "owner without logits" and owner.training
    if is_dynamo_compiling():
        # Dynamo cannot resume within `try`. So if the graph breaks, this function runs uncompiled,
        # and the head finds a scope.
        try:
            result = forward(owner, args, kwargs)
        finally:
            pass
        while_compiling(tracing.fuse_when_traced)
        return without(result, tracing.are_logits) if drops else result
    if (opened := _open(owner, drops, tap)) is None:
        return forward(owner, args, kwargs)
    try:
        result = _finish(opened, forward(owner, args, kwargs))
    except BaseException:
        _close(opened, True)
        raise
    _close(opened, False)
    return result


def _may_evaluate(args: Any, kwargs: Any) -> bool:
    """Whether it may have both inputs and targets. A step of decoding has no time for a scope."""
    if is_dynamo_compiling():  # To ask would put a guard on a size.
        return False
    tensors = filter(is_in_memory, (*args, *kwargs.values()))
    return sum(x.nbytes >= _FEWEST_BYTES for x in tensors) > 1


def _call_head(forward: Forward, head: nn.Module, args: Any, kwargs: Any) -> Any:
    if (current := scope.current.scope) is None:
        return forward(head, args, kwargs)
    if is_dynamo_compiling() and not current.drops:
        while_compiling(tracing.fuse_when_traced)
        return forward(head, args, kwargs)
    # This breaks a graph, but only in a model whose graph has broken already.
    return _call_in(current, forward, head, args, kwargs)


@never_compiled
def _call_in(current: scope.Scope, forward: Forward, head: Any, args: Any, kwargs: Any) -> Any:
    return current.call_head(forward, head, args, kwargs)


@never_compiled
def _open(owner: nn.Module, drops: bool, tap: Callable[[nn.Module], None]) -> Any:
    if compiling_here():
        return tracing.ExportScope(drops).open()
    if holds_compiled_function(owner):
        return None
    heads = find_heads(owner)
    for head in heads:
        tap(head.module)
    return scope.Scope(heads, drops).open()


@never_compiled
def _finish(opened: Any, result: Any) -> Any:
    return without(result, opened.are_logits) if opened.drops else result


@never_compiled
def _close(opened: Any, has_failed: bool) -> None:
    opened.close(has_failed)
