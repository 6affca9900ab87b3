"""How to make an op's output again, and how to tell that a saved tensor is that output."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from warpnorm._recomputing.outputs import Output
from warpnorm._recomputing.saved import Saved, Source, view_of, with_strides
from warpnorm._tensors import is_in_memory
from warpnorm._torch_internals.autograd import base_of, version_of

# The outputs along a chain of recipes are all alive while its end is made.
MAX_DEPTH = 16


class Ingredient(NamedTuple):
    saved: Saved
    strides: tuple[int, ...]

    def load(self) -> Tensor:
        """With the strides that it had, which offloading may change and the bits depend on."""
        return with_strides(self.saved.load(), self.strides)


class Recipe:
    def __init__(
        self, output: Tensor, function: Callable[..., Tensor], arguments: Sequence[Any], depth: int
    ) -> None:
        self.depth = depth
        self.output, self.output_nr = Output(output), output.output_nr
        self._function, self._arguments = function, arguments
        device = output.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._source: Callable[[], Source | None] = lambda: None

    def source(self) -> Source:
        """The one source for all who read the output. It is theirs, so it goes when they do."""
        if (source := self._source()) is None:
            source = Source(self._make)
            self._source = weakref.ref(source)
        return source

    def _make(self) -> Tensor:
        # Loading may rerun a checkpointed forward, which sets its own modes.
        arguments = [
            each.load() if isinstance(each, Ingredient) else each for each in self._arguments
        ]
        with torch.no_grad(), torch.autocast(*self._autocast):
            return self._function(*arguments)


class Recipes:
    """Each is noted on its output's node, and owned by what the op saved."""

    def __init__(self) -> None:
        self._key = object()

    def add(self, output: Tensor, recipe: Recipe) -> None:
        node: Any = output.grad_fn
        node.metadata[self._key] = weakref.ref(recipe)

    def at(self, node: Any, output_nr: int) -> Recipe | None:
        reference = node.metadata.get(self._key)
        recipe = reference and reference()
        is_valid = recipe and recipe.output_nr == output_nr and not recipe.output.version.changed
        return recipe if is_valid else None

    def find(self, tensor: Tensor, guarded: bool) -> tuple[Recipe, Saved] | None:
        """For an output, a cast of one, or a view of either, if nothing has written to it.

        If `guarded`, a later write to it is an error in backward, as it is under no hooks.
        """
        if tensor.grad_fn is None or not is_in_memory(tensor):
            return None
        base = base_of(tensor)
        node: Any = tensor.grad_fn
        output_nr = tensor.output_nr
        # An alias that is no view, as the rewriter makes, counts its own writes. It must have none.
        is_alias = type(base.grad_fn).__name__ == "AliasBackward0" and version_of(base) == 0
        while (recipe := self.at(node, output_nr)) is None and (
            node is not base.grad_fn or is_alias
        ):
            # A custom function that returns a view may have written to it behind autograd's back.
            custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
            if custom or len(node.next_functions) != 1:
                return None
            ((node, output_nr),) = node.next_functions
            if node is None:
                return None
        if recipe is not None and recipe.output.is_read_by(tensor):
            return recipe, view_of(tensor, recipe.source(), guarded)
        is_copy = node.name() == "ToCopyBackward0" and version_of(base) == 0
        recipe = self.at(*node.next_functions[0]) if is_copy else None
        if recipe is not None and recipe.output.is_cast_to(base, tensor):
            return recipe, view_of(tensor, _cast(base, recipe.source()), guarded)
        return None


def _cast(copy: Tensor, original: Source) -> Source:
    shape, strides, dtype, device = copy.shape, copy.stride(), copy.dtype, copy.device
    return Source(
        lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(original())
    )
