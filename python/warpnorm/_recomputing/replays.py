"""For each op, the call that gives its output's very bits again and changes nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from warpnorm._recomputing.scope import Scope, Small

# The positions of an op's full-size operands, where the input is not the only one.
_FULL_SIZE = {
    "batch_norm": (0, 9),
    "gated_activation": (0, 1),
    "gated_rms_norm": (0, 1),
    "geglu": (0, 1),
    "swiglu": (0, 1),
}
# A scale or a shift is small enough to copy if this many tokens share it.
_MANY_TOKENS = 4


class Recording:
    """Stands for `ops`, which take all their arguments by position, within a scope."""

    def __init__(self, ops: Any, scope: Scope) -> None:
        self._ops, self._scope = ops, scope

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._ops, name)
        # The first one's operands are parameters, and the second has no backward.
        if name in ("weight_norm", "quantized_rms_norm"):
            return function
        return lambda *args: self._scope.record(function, args, partial(self._replay, name, args))

    def _replay(self, name: str, args: tuple[Any, ...], result: Any) -> Any:
        full_size: tuple[int, ...] = _FULL_SIZE.get(name, (0,))
        if name.startswith("add_"):  # The sum holds what dropout did, so nothing is drawn again.
            result, summed = result
            rounds = name == "add_rms_norm" and args[6]
            # Without the input, the call may lose its half type or its mixed ones.
            if args[0].dtype not in (result.dtype, summed.dtype) and (
                rounds or args[0].itemsize > summed.itemsize
            ):
                return None
            name, args = name.removeprefix("add_"), (summed, *args[2:-2], result.dtype)
        elif name.startswith("modulated_"):
            full_size += tuple(i for i in (1, 2) if _is_large(args[i], input=args[0]))
        elif name in ("batch_norm", "instance_norm") and args[5]:  # On the input's statistics.
            args = (args[0], None, None, *args[3:])
        operands = [
            Small(each) if isinstance(each, Tensor) and i not in full_size else each
            for i, each in enumerate(args)
        ]
        return result, getattr(self._ops, name), operands


def _is_large(modulation: Tensor | None, input: Tensor) -> bool:
    return modulation is not None and _MANY_TOKENS * modulation.numel() > input.numel()
