"""Loads the DTensor rules when an op first meets a DTensor, since importing that class is slow.

A call with a tensor subclass or under a mode passes the dispatcher's Python key, where each private
op gets a kernel that goes on to torch's own. Calls on ordinary tensors never come here.
"""

import importlib
import sys
from functools import partial
from typing import Any

import torch

from warpnorm._torch_internals.dynamo import never_compiled
from warpnorm._torch_internals.inductor import key_compile_caches

_library = torch.library.Library("warpnorm", "FRAGMENT")

# The private ops, by the module that has their rules.
_RULES = {
    "warpnorm._dtensor": ("_fused", "_fused_gradients", "_update_running_stats"),
    "warpnorm._dtensor_losses": (
        "_cross_entropy",
        "_cross_entropy_backward",
        "_linear_cross_entropy",
        "_linear_cross_entropy_gradients",
    ),
}


@never_compiled
def _load_and_call(rules: str, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    key_compile_caches()  # A decomposed program calls no public op.
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module(rules)
    return kernel.call_boxed(keys, *args, **kwargs)


def load_on_first_use() -> None:
    for rules, names in _RULES.items():
        for name in names:
            own = torch.library.get_kernel(f"warpnorm::{name}", "Python")
            _library.impl(name, partial(_load_and_call, rules, own), "Python", with_keyset=True)
