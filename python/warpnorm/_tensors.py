"""Which tensors the kernels read as they are."""

from typing import Any

import torch
from torch import Tensor, nn

from warpnorm._torch_internals import FakeTensor

ORDINARY_TYPES = (Tensor, nn.Parameter, FakeTensor)  # torch.export traces with the last.


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense tensor of no subclass, on a device that has kernels."""
    return (
        type(value) in ORDINARY_TYPES
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and not value.is_nested
    )


def is_in_memory(tensor: Tensor) -> bool:
    """Whether it is ordinary, and its memory holds its very values."""
    return is_ordinary(tensor) and type(tensor) is not FakeTensor and not tensor.is_neg()
