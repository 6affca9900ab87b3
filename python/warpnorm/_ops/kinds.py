"""The kinds of activation. csrc/core/activations.h has their kernels' formulas."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
}
GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}  # By torch's `approximate`.


def activated(kind: str | None, x: Tensor) -> Tensor:
    return x if kind is None else ACTIVATIONS[kind](x)
