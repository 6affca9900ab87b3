"""Tensors that stand for others."""

from typing import Any

import torch
from torch import Tensor

# A subclass can call torch as a plain tensor would only by `super()`, which converts the results.
subclasses_ignored = torch._C.DisableTorchFunctionSubclass


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that takes memory only if either of the two is written to while both are alive."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # The memory is not from torch's allocator.
        return tensor.clone()


def tensor_without_memory(cls: type, layout: Tensor, device: torch.device) -> Tensor:
    """Of a subclass with a `__torch_dispatch__`, which sees even C++ read it."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, layout.shape, layout.stride(), dtype=layout.dtype, device=device)


def trade_places(one: Tensor, other: Tensor) -> None:
    """Each Python object becomes the other's tensor. `swap_tensors` refuses any that is in use."""
    torch._C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__
