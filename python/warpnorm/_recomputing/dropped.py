"""Makes a dropout's result again, from its mask and from an input that backward has anyway.

No hook is told of a dropout, and attention makes its own within one torch call. So the autograd
graph is read, from a saved tensor back to an op's output, or to a result that its node has saved:

    rms_norm -> cast -> dropout -> cast    what LoRA's first layer saves under autocast
    softmax -> dropout                     what attention multiplies the values by

The graph shows no write that is made without a gradient, so the values are checked too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpnorm._recomputing.outputs import is_large_part
from warpnorm._recomputing.recipes import Recipes
from warpnorm._recomputing.saved import Saved, Slot, Source, view_of, with_strides
from warpnorm._tensors import as_integers, fills_its_memory, is_in_memory, whole_memory
from warpnorm._torch_internals.autograd import (
    assert_on_device,
    base_of,
    packed_by,
    result_of,
    saved_argument,
    version_of,
)

Step = Callable[[Tensor], Tensor]

# The nodes of ops that keep the elements in order, and change at most their type or their shape.
_COPIES = {
    "AliasBackward0",
    "CloneBackward0",
    "ReshapeAliasBackward0",
    "ToCopyBackward0",
    "UnsafeViewBackward0",
    "ViewBackward0",
}
_WROTE_UNSEEN = (
    "warpnorm.recompute: the input or the result of a dropout was written to without a gradient. "
    "Write to a copy, or train without recompute."
)


def find_dropped(tensor: Tensor, recipes: Recipes) -> Saved | None:
    """For a dropout's result, a copy of one, or a view of either."""
    if tensor.grad_fn is None or not is_in_memory(tensor):
        return None
    base = base_of(tensor)
    if (way := _way_to(base, recipes)) is None or version_of(base) or base.dtype != tensor.dtype:
        return None
    if base.is_complex() or not fills_its_memory(base) or not is_large_part(tensor, base.numel()):
        return None
    origin, steps = way
    strides = base.stride()

    def make() -> Tensor:
        with torch.no_grad():
            value = origin()
            for step in steps:
                value = step(value)
            return with_strides(value, strides)

    source = _checked_now(make, base) if base.is_cpu else _checked_later(make, base)
    return view_of(tensor, source, guarded=True) if source else None


def _way_to(tensor: Tensor, recipes: Recipes) -> tuple[Callable[[], Tensor], list[Step]] | None:
    """What gives the dropout's input, or a tensor before it, and the steps from there."""
    node: Any = tensor.grad_fn
    steps: list[Step] = []
    output_nr, drops = tensor.output_nr, False
    while node is not None:
        if drops and (origin := _origin(node, output_nr, recipes)):
            return origin, steps[::-1]
        if step := _dropout(node):
            drops = True
        elif (step := _copy(node)) is None:
            return None
        steps.append(step)
        node, output_nr = node.next_functions[0]
    return None


def _origin(node: Any, output_nr: int, recipes: Recipes) -> Callable[[], Tensor] | None:
    if recipe := recipes.at(node, output_nr):
        source = recipe.source()
        source.shared = True
        return source
    name = "output" if node.name().startswith("ScaledDotProduct") else "result"
    slot = _own_slot(node, name) if output_nr == 0 else None
    return slot.saved.load if slot else None


def _own_slot(node: Any, name: str) -> Slot | None:
    slot = packed_by(node, name)
    return slot if isinstance(slot, Slot) and slot.is_at_hand else None


def _dropout(node: Any) -> Step | None:
    if node.name() == "MulBackward0" and (slot := _own_slot(node, "other")) and slot.is_mask:
        return partial(_times, slot.saved)
    if node.name() == "NativeDropoutBackward0" and (slot := _own_slot(node, "result1")):
        p = saved_argument(node, "p")
        return partial(_kept, slot.saved, p) if p < 1 else None
    return None


def _times(mask: Saved, value: Tensor) -> Tensor:
    factor = mask.load()
    return value.to(factor.device) * factor


def _kept(mask: Saved, p: float, value: Tensor) -> Tensor:
    """As torch's CUDA kernel, which rounds the chance to keep before it divides by it."""
    chance = torch.tensor(
        1 - p, dtype=torch.promote_types(value.dtype, torch.float32), device="cpu"
    )
    return _times(mask, value).mul_(chance.reciprocal().item())


def _copy(node: Any) -> Step | None:
    if node.name() == "TransposeBackward0":
        dims = saved_argument(node, "dim0"), saved_argument(node, "dim1")
        return lambda value: value.transpose(*dims)
    if node.name() in _COPIES:
        shape, dtype = result_of(node)
        return lambda value: value.reshape(shape).to(dtype)
    return None


def _checked_now(make: Callable[[], Tensor], expected: Tensor) -> Source | None:
    try:
        value = make()
    except RuntimeError:  # An ingredient was written to, which is for backward to say.
        return None
    is_same = value.is_cpu and torch.equal(as_integers(value), as_integers(expected.detach()))
    return Source(make) if is_same else None


def _checked_later(make: Callable[[], Tensor], expected: Tensor) -> Source:
    """To know now would stall a GPU. So a difference, which is rare, is an error in backward."""
    checksum, device = _checksum(expected), expected.device

    def make_and_check() -> Tensor:
        value = make().to(device)
        assert_on_device(_checksum(value) == checksum, _WROTE_UNSEEN)
        return value

    return Source(make_and_check)


def _checksum(tensor: Tensor) -> Tensor:
    patterns = as_integers(whole_memory(tensor))
    return patterns.sum(dtype=patterns.dtype)
