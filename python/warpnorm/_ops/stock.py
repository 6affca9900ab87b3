"""What the stock definitions share. As in the kernels, half types are computed in float32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_HALVES, _SINGLE = (torch.bfloat16, torch.float16), torch.float32

# The exporter's optimiser takes an addend of 1e-8 or less for zero, and removes the sum.
_SMALLEST_EPS = 2e-8


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def wide(x: Any) -> Any:
    return x.float() if x is not None and x.dtype in _HALVES else x


def offset_by(weight: Tensor | None, offset: float) -> Tensor | None:
    return wide(weight) + offset if weight is not None and offset else wide(weight)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * wide(weight)
    return x if bias is None else x + wide(bias)


def _with_lasting_eps(x: Tensor, eps: float | None) -> tuple[Tensor, float]:
    """An input and an eps with the same norm. A power of two scales both without rounding."""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    if not 0 < eps < _SMALLEST_EPS:
        return x, eps
    factor = 2.0 ** math.ceil(math.log(_SMALLEST_EPS / eps, 4))
    return x * factor, eps * factor**2


def over_rms(x: Tensor, dims: list[int], eps: float | None, floor: bool = False) -> Tensor:
    x, eps = _with_lasting_eps(x, eps)
    mean_square = x.pow(2).mean(dims, keepdim=True)
    return x / (mean_square.clamp(min=eps) if floor else mean_square + eps).sqrt()


def rows_over_rms(x: Tensor, rank: int, eps: float | None, scale: Tensor | None = None) -> Tensor:
    """torch's own function where that serves: from opset 23 it is one `RMSNormalization`."""
    # The older exporter has no rule for it, and the operator computes in float32.
    if torch.jit.is_tracing() or {x.dtype, x.dtype if scale is None else scale.dtype} != {_SINGLE}:
        return affine(over_rms(x, list(range(-rank, 0)), eps), scale)
    x, eps = _with_lasting_eps(x, eps)
    shape = x.shape[-rank:]
    return F.rms_norm(x, shape, x.new_ones(shape) if scale is None else scale, eps)


def rounded(x: Tensor, out_dtype: torch.dtype | None, *operands: Tensor | None) -> Tensor:
    """To the call's half type, if it has one."""
    in_play = [out_dtype, *(each.dtype for each in operands if each is not None)]
    halves = [dtype for dtype in _HALVES if dtype in in_play]
    return x.to(halves[0]).float() if halves else x


def added(
    input: Tensor, residual: Tensor | None, dropout: float = 0.0, branch_scale: Tensor | None = None
) -> Tensor:
    x = wide(input)
    if dropout:  # ONNX's Dropout takes no ratio of 1.
        x = torch.zeros_like(x) if dropout == 1 else F.dropout(x, dropout)
    x = affine(x, branch_scale)
    if residual is None:
        return cast(x, input.dtype).clone()
    return cast(x + wide(residual), residual.dtype)
