"""Records each op's replay: the call that gives its output's very bits again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from warpnorm._ops.record import OPS, Arguments, OpInfo
from warpnorm._recomputing.scope import Copied, Scope

# An operand that broadcasts is small enough to copy if this many tokens share it.
_MANY_TOKENS = 4


class Recording:
    """Stands for `ops`, which take all their arguments by position, within a scope."""

    def __init__(self, ops: Any, scope: Scope) -> None:
        self._ops, self._scope = ops, scope

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._ops, name)
        if OPS[name].replay is None:
            return function
        return lambda *args: self._scope.record(function, args, partial(self._replay, name, args))

    def _replay(self, name: str, args: tuple[Any, ...], result: Any) -> Any:
        op = OPS[name]
        replay = op.replay and op.replay(dict(zip(op.defaults, args, strict=True)), result)
        if replay is None:
            return None
        name, given = replay.op or name, replay.arguments
        operands = [
            Copied(given[key]) if _is_small(OPS[name], key, given) else given[key]
            for key in OPS[name].defaults
        ]
        return replay.output, getattr(self._ops, name), operands


def _is_small(op: OpInfo, name: str, given: Arguments) -> bool:
    if not isinstance(given[name], Tensor) or name in op.full_size:
        return False
    return name not in op.broadcast or _MANY_TOKENS * given[name].numel() <= given["input"].numel()
