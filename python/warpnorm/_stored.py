"""All that stored data needs of Python: the names that pickles hold, where those have moved.

A pickle names each class and function by its file: modules, their hooks, what `torch.fx.wrap`
marks, and `_patching.forward`'s `new_patched` and `Patch`. Whoever moves one adds it here. A module
that gains an attribute gives it a default on its class, or in `__setstate__`.
"""

import sys
from types import ModuleType

from warpnorm._patching import forward
from warpnorm.nn import channel_norms, row_norms

# For each file that is gone, the files that now have its names.
_MOVED = {
    "warpnorm._patching.subclass": [forward],  # Format 1: patched models.
    "warpnorm.nn.norms": [row_norms, channel_norms],  # Formats 1 and 2: modules and fx graphs.
}


def keep_old_names() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[old] = ModuleType(old)
        for home in homes:
            own = {
                name: x
                for name, x in vars(home).items()
                if getattr(x, "__module__", None) == home.__name__
            }
            vars(module).update(own)
