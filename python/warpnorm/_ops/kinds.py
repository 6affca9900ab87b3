"""The kinds of activation. ONNX, the rewriter and its reports all follow from this table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Kind(NamedTuple):
    stock: Callable[[Tensor], Tensor]
    # The same on a polynomial of the rewriter's, where `x.apply(name)` is torch's function of that
    # name. If torch has one of the kind's own name, the rewriter reads that as this formula too.
    formula: Callable[[Any], Any]
    follows_norms: bool = False  # Whether FusedActivations, in csrc/core/activations.h, lists it.
    # False where torch's is one cheap kernel already, and mostly saves less for backward.
    gains_alone: bool = True


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + (-x).apply("exp"))


def _gelu(x: Any) -> Any:
    return x / 2 * (1 + (x / math.sqrt(2)).apply("erf"))


def _gelu_tanh(x: Any) -> Any:
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).apply("tanh"))


KINDS = {
    "relu": Kind(F.relu, lambda x: x.apply("relu"), follows_norms=True, gains_alone=False),
    "relu2": Kind(lambda x: F.relu(x).square(), lambda x: x.apply("relu") ** 2),
    "relu6": Kind(F.relu6, lambda x: x.apply("relu6"), follows_norms=True, gains_alone=False),
    "gelu": Kind(F.gelu, _gelu, follows_norms=True),
    "gelu_tanh": Kind(partial(F.gelu, approximate="tanh"), _gelu_tanh),
    "quick_gelu": Kind(lambda x: x * torch.sigmoid(1.702 * x), lambda x: x * _sigmoid(1.702 * x)),
    "silu": Kind(F.silu, lambda x: x * _sigmoid(x), follows_norms=True),
    "hardswish": Kind(F.hardswish, lambda x: x * (x + 3).apply("relu6") / 6, follows_norms=True),
    "sigmoid": Kind(torch.sigmoid, _sigmoid, gains_alone=False),
}
GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}  # By torch's `approximate`.
# Those that torch.nn.functional has under the same name.
TORCH_KINDS = [name for name in KINDS if hasattr(F, name)]


def activated(kind: str | None, x: Tensor) -> Tensor:
    return x if kind is None else KINDS[kind].stock(x)
