"""Activations and gates on what a module's children return.

That is not known until the call, so these are the only fusions made on it, and each call checks.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from warpnorm import _recomputing, functional
from warpnorm._fusing.patterns import Declined, Fusion
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example
from warpnorm._patching.calls import MADE_UP_SIZES
from warpnorm._patching.recorder import invoke
from warpnorm._stock_activations import STOCK_ACTIVATIONS
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals import allows_saved_tensors_hooks, has_hooks

ACROSS_MODULES = 'spans several modules, which torch.compile(model, backend="warpnorm") can fuse'


def veto(fusion: Fusion) -> None:
    """Lets through the fusions on guessed values that `activate` can check."""
    if set(fusion.numbers) & set(MADE_UP_SIZES):
        raise Declined("holds at one width only")
    root, *sums = fusion.results
    if any(user.op == "output" or user.target is invoke for node in sums for user in node.users):
        raise Declined("follows a sum whose gradient may be asked for")
    if not root.meta.get("guessed"):
        return
    ops = [op for op in map(op_of, fusion.steps) if op]
    calls = [step for step in fusion.steps if step.target is invoke]
    operands: Any = [value for value in fusion.arguments.values() if isinstance(value, Node)]
    is_checkable = (
        fusion.function in (functional.gated_activation, functional.activation)
    ) and not any(op.in_place or op.name == "cast" for op in ops)
    if not is_checkable or not operands or (calls and len(ops) != 2):
        raise Declined(ACROSS_MODULES)
    values = [example(node) for node in (root, *operands)]
    if len({(value.dtype, value.stride(-1)) for value in values}) > 1:
        raise Declined("mixes types or layouts")
    # The guess may have the wrong rank, so only a cut of dimension -1 is known to be the last.
    if fusion.arguments.get("up", True) is None:
        cuts = [(*op.args[1:], *op.kwargs.values()) for op in ops if op.name == "chunk"]
        if cuts != [(2, -1)] or not values[1].is_contiguous():
            raise Declined("is not cut along its last dimension")
    if calls:
        root.meta["child"] = calls[0].args[0]


def check_when_run(fused: Node) -> None:
    if fused.meta.get("guessed"):
        arguments, gated = fused.kwargs, fused.target is functional.gated_activation
        tensors = (arguments["gate"], arguments["up"]) if gated else (arguments["input"], None)
        fused.target, fused.kwargs = activate, {}
        fused.args = (
            *tensors,
            gated,
            arguments["kind"],
            example(fused).dtype,
            fused.meta.get("child"),
        )


def activate(
    input: Tensor, up: Tensor | None, gated: bool, kind: str, dtype: torch.dtype, child: Any
) -> Tensor:
    """`kind(input)`, or a gated product. `child` is the module that the code calls for `kind`."""
    fits = (
        is_ordinary(input)
        and input.dtype == dtype
        and not (child is not None and is_wrapped(child))
    )
    stock = STOCK_ACTIVATIONS[kind] if child is None else child
    if not gated:
        return functional.activation(input, kind) if fits else stock(input)
    if up is None:
        fits = fits and input.is_contiguous() and input.size(-1) % 2 == 0
    else:
        fits = fits and is_ordinary(up) and up.dtype == dtype
        fits = fits and up.shape == input.shape and up.stride() == input.stride()

    def unfused() -> Tensor:
        gate, value = input.chunk(2, -1) if up is None else (input, up)
        return stock(gate) * value

    if not fits:
        return unfused()
    if child is None or not has_hooks(child):
        return functional.gated_activation(input, up, kind=kind)
    if torch.compiler.is_compiling() or not (
        torch.is_grad_enabled() and allows_saved_tensors_hooks()
    ):
        return unfused()
    # A hook needs the unfused value. But checkpointing pairs the saved tensors of two runs by their
    # order, and the hook may be there in only one. So it is shown what the fused op saves.
    functional.gated_activation(input, up, kind=kind)
    with _recomputing.saving_unseen():
        return unfused()


def is_wrapped(module: nn.Module) -> bool:
    """Whether the module has a forward of its own, other than its class's and `patch`'s."""
    forward: Any = module.__dict__.get("forward")
    if not isinstance(forward, MethodType):
        return forward is not None
    if forward.__self__ is module:
        return forward.__func__ is not type(module).forward
    return forward.__self__ is not module.__dict__.get("_warpnorm")
