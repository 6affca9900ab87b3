"""For each op, the call that gives its output's very bits again and changes nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from warpnorm._recomputing.scope import Scope, Small

_GATED = ("gated_activation", "swiglu", "geglu")


class Recording:
    """Stands for `ops`, which take all their arguments by position, within a scope."""

    def __init__(self, ops: Any, scope: Scope) -> None:
        self._ops, self._scope = ops, scope

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._ops, name)
        if name == "weight_norm":  # Its operands are parameters.
            return function
        return lambda *args: self._scope.record(function, args, partial(self._replay, name, args))

    def _replay(self, name: str, args: tuple[Any, ...], result: Any) -> Any:
        if name.startswith("add_"):
            result, summed = result
            rounds = name == "add_rms_norm" and args[6]
            # Without the input, the call may lose its half type or its mixed ones.
            if args[0].dtype not in (result.dtype, summed.dtype) and (
                rounds or args[0].itemsize > summed.itemsize
            ):
                return None
            name, args = name.removeprefix("add_"), (summed, *args[2:-1], result.dtype)
        elif name in ("batch_norm", "instance_norm") and args[5]:  # On the input's statistics.
            args = (args[0], None, None, *args[3:])
        full_size = 2 if name in _GATED else 1
        rest = [Small(each) if isinstance(each, Tensor) else each for each in args[full_size:]]
        return result, getattr(self._ops, name), [*args[:full_size], *rest]
