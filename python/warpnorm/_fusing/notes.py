"""What is known of a node besides its value. Dynamo's key for that is "example_value"."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch.fx import Node


class Saved(IntEnum):
    """When code saves a tensor for backward."""

    NEVER = 0
    WITH_GRADIENTS = 1  # If all its full-size operands need one.
    ALWAYS = 2


@dataclass
class Notes:
    # Found by `prepare`:
    is_reshaped: bool = False  # A later op changed its fake in place.
    has_doubtful_strides: bool = False

    # Of a call of one of warpnorm's functions, which has only keyword arguments:
    is_fused: bool = False
    is_from_pattern: bool = False  # Rather than the user's own call,
    is_from_patch: bool = False  # or that of a patched module which Dynamo has traced.
    own_orders: list[list[int]] = field(default_factory=list)  # Of each result, in memory.
    saved: dict[int | None, Saved] = field(default_factory=dict)  # By the code that it replaced.
    copies: dict[str, Saved] = field(default_factory=dict)  # The arguments that it must not save.
    replaced: list[Node] = field(default_factory=list)  # The nodes that are gone, for `explain`.

    stands_for: str = ""  # The formula that it is part of, where its op does not betray that.
    why_unfused: str = ""  # Of a norm or an activation that remains: its name and the reason.

    # Left by `patch`'s recorder:
    source: str = ""  # The Python expression that gives a placeholder its value.
    original: Any = None  # Its twin in a copy of the graph that no pattern changes.
    is_guess: bool = False  # Its sizes are not known until a call, which checks them.
    type_is_guess: bool = False
    sets_autocast: bool = False  # It stood in an autocast block, which the graph does not have.
    # Of a call of a child:
    child: str = ""  # The child's name.
    reads_as: Callable[[Node], Any] | None = None  # Gives the `Op` that the child computes,
    holds: Any = None  # and this Python expression says whether it still does.


def notes(node: Node) -> Notes:
    if "warpnorm" not in node.meta:
        node.meta["warpnorm"] = Notes()
    return node.meta["warpnorm"]
