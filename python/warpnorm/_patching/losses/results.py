"""Takes the logits out of what a model returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def without(value: Any, is_dropped: Callable[[Tensor], bool]) -> Any:
    """With None for each such tensor, so that all else keeps its place. Dynamo traces this."""
    if isinstance(value, Tensor):
        return None if is_dropped(value) else value
    if isinstance(value, (tuple, list)):
        items = [without(item, is_dropped) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        for key, old in list(value.items()):
            if (new := without(old, is_dropped)) is not old:
                value[key] = new
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            old = getattr(value, field.name, None)
            if (new := without(old, is_dropped)) is not old:
                object.__setattr__(value, field.name, new)  # It may be frozen.
    return value
