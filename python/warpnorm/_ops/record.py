"""What the rewriter and `recompute` know of each op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Arguments = Mapping[str, Any]  # By the names of the op's parameters.
Function = TypeVar("Function", bound=Callable[..., Any])


class Replay(NamedTuple):
    """A call that gives the very bits of `output` again, and changes nothing."""

    output: Tensor
    arguments: Arguments
    op: str | None = None  # If it is not the same op.


def same_call(given: Arguments, result: Tensor) -> Replay:
    return Replay(result, given)


@dataclass(frozen=True)
class OpInfo:
    function: Callable[..., Any]  # The public one.
    stock: Callable[..., Any]
    defaults: Arguments  # Of every parameter, in order.

    # Its name in reports, and a few words for each argument that is worth them if it is set. Both
    # are format strings, of all arguments and of that one.
    label: str = ""
    details: Mapping[str, str] = field(default_factory=dict)
    # The operands with a value for each element, and those that may have, or may broadcast. The
    # rest are small: weights and statistics.
    full_size: tuple[str, ...] = ("input",)
    broadcast: tuple[str, ...] = ()
    # From a call and its result. None if `recompute` is to keep the output.
    replay: Callable[[Arguments, Any], Replay | None] | None = same_call
    # How many results a call has, where the schema says only `Tensor[]`.
    count_results: Callable[[Arguments], int] | None = None

    def describe(self, given: Arguments) -> list[str]:
        """The label of a call, and then its details."""
        details = [
            words.format(given[name])
            for name, words in self.details.items()
            if given.get(name) and given[name] != self.defaults[name]
        ]
        return [self.label.format_map(given) or self.function.__name__, *details]


OPS: dict[str, OpInfo] = {}


def stock(function: Function) -> Function:
    """The stock definition of a public function."""
    return OPS[function.__name__].stock  # type: ignore[return-value]
