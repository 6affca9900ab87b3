"""The saved-tensor hooks of one `recompute` block."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpnorm._recomputing.dropped import find_dropped
from warpnorm._recomputing.masks import keep_as_bits
from warpnorm._recomputing.recipes import MAX_DEPTH, Ingredient, Recipe, Recipes
from warpnorm._recomputing.saved import Hooks, Saved, Slot, keep
from warpnorm._tensors import is_in_memory
from warpnorm._torch_internals.autograd import base_of, innermost_saved_tensors_hooks
from warpnorm._torch_internals.dynamo import never_traced

# From a call's result: its output, and the call that makes it again, or None if there is none.
FindReplay = Callable[[Any], tuple[Tensor, Callable[..., Tensor], Sequence[Any]] | None]


_COMMON_RECIPES = Recipes()


class Copied:
    """Marks a weight or a running statistic among a replay's arguments.

    It is copied, because FSDP may free it, and a later call update it, before backward gets here.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Scope:
    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer  # They get all that is kept.
        # Scopes share their recipes, since DDP cuts a compiled graph before each large layer. But
        # checkpointing reruns a scope alone, and must then be given the same tensors.
        self._recipes = _COMMON_RECIPES if outer is None else Recipes()
        self._held_back: list[tuple[Slot, Tensor]] | None = None
        # A cast is checked against the output, which `norm(x).to(dtype)` has let go of by then.
        self._latest_output: Tensor | None = None

    def close(self) -> None:
        self._latest_output = None

    @staticmethod
    def innermost() -> "Scope | None":
        hooks = innermost_saved_tensors_hooks()
        scope = hooks and getattr(hooks[0], "__self__", None)
        return scope if isinstance(scope, Scope) else None

    @never_traced
    def pack(self, tensor: Tensor) -> Slot:
        slot = Slot(is_at_hand=self._outer is None)
        if self._held_back is not None:
            self._held_back.append((slot, tensor))
        elif bits := keep_as_bits(tensor, self._outer):
            slot.saved, slot.is_mask = bits, True
        else:
            slot.saved = self._save(tensor)
        return slot

    @staticmethod
    @never_traced  # Compiled autograd would.
    def unpack(slot: Slot) -> Tensor:
        return slot.saved.load()

    def _find(self, tensor: Tensor) -> tuple[Recipe, Saved] | None:
        return self._recipes.find(tensor, guarded=self._outer is None)

    def _save(self, tensor: Tensor) -> Saved:
        if found := self._find(tensor):
            recipe, saved = found
            recipe.source().shared = True
            return saved
        if self._outer is None and (dropped := find_dropped(tensor, self._recipes)):
            return dropped
        return keep(tensor, self._outer)

    def _keep(self, operand: Tensor) -> Saved:
        """Detached, since an output stays as it is when its operand is given other data."""
        return keep(operand, self._outer) if self._outer else keep(operand.detach())

    def record(
        self, function: Callable[..., Any], arguments: Sequence[Any], replay: FindReplay
    ) -> Any:
        """Calls the function, and notes how to make its output again.

        What it saves waits until then, because that may be the output, or part of the recipe.
        """
        held_back = self._held_back = []
        try:
            result = function(*arguments)
        finally:
            self._held_back = None
        with torch.no_grad():
            kept: dict[int, Saved] = {}
            recipe = self._recipe(replay(result), kept) if held_back else None
            for slot, tensor in held_back:
                slot.saved = kept.get(id(tensor)) or self._save(tensor)
                slot.recipe = recipe
        return result

    def _recipe(self, replay: Any, kept: dict[int, Saved]) -> Recipe | None:
        if replay is None:
            return None
        output, function, arguments = replay
        operands = {id(each): each for each in arguments if isinstance(each, Tensor)}
        copied = [each.tensor for each in arguments if isinstance(each, Copied)]
        if not all(map(is_in_memory, (output, *copied))) or not all(map(_lasts, operands.values())):
            return None
        found = {key: self._find(tensor) for key, tensor in operands.items()}
        depth = 1 + max((each[0].depth for each in found.values() if each), default=0)
        if depth > MAX_DEPTH:
            return None
        saved = {}
        for key, each in found.items():
            saved[key] = each[1] if each else kept.setdefault(key, self._keep(operands[key]))
            # Checkpointing lets a tensor be unpacked only once in a pass.
            saved[key].source.shared = not each and self._outer is not None

        def stored(value: Any) -> Any:
            if isinstance(value, Tensor):
                return Ingredient(saved[id(value)], value.stride())
            return value.tensor.clone() if isinstance(value, Copied) else value

        recipe = Recipe(output, function, list(map(stored, arguments)), depth)
        self._recipes.add(output, recipe)
        self._latest_output = output
        return recipe


def _lasts(operand: Tensor) -> bool:
    """Whether backward can count on the operand, as it lies now."""
    is_parameter = isinstance(operand, nn.Parameter) or isinstance(base_of(operand), nn.Parameter)
    return is_in_memory(operand) and not is_parameter and 0 not in operand.stride()
