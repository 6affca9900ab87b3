"""Loads the DTensor rules when an op first meets a DTensor, since importing that class is slow.

A call with a tensor subclass or under a mode passes the dispatcher's Python key, where each private
op gets a kernel that goes on to torch's own. Calls on ordinary tensors never come here.
"""

import importlib
import sys
from functools import partial
from typing import Any

import torch

from warpnorm._torch_internals import key_compile_caches, never_compiled

_library = torch.library.Library("warpnorm", "FRAGMENT")


@never_compiled
def _load_and_call(kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    key_compile_caches()  # A decomposed program calls no public op.
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module("warpnorm._dtensor")
    return kernel.call_boxed(keys, *args, **kwargs)


def load_on_first_use() -> None:
    for name in ("_fused", "_fused_gradients", "_update_running_stats"):
        kernel = partial(_load_and_call, torch.library.get_kernel(f"warpnorm::{name}", "Python"))
        _library.impl(name, kernel, "Python", with_keyset=True)
