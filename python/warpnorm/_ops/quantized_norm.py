"""RMSNorm into fp8 or int8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.record import stock
from warpnorm._ops.row_norms import OFFSET, rms_norm
from warpnorm._ops.stock import added

_LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


class _TracedCastToFp8(torch.autograd.Function):
    """The older exporter has no rule for this cast."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn)

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("Cast", x, to_i=torch.onnx.TensorProtoDataType.FLOAT8E4M3FN)


def _quantized(steps: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return steps.round().to(dtype)
    return _TracedCastToFp8.apply(steps) if torch.jit.is_tracing() else steps.to(dtype)


@op(
    details=OFFSET | {"residual": "residual"},
    full_size=("input", "residual"),
    replay=None,
    count_results=lambda given: 2 if given["residual"] is None else 3,
)
def quantized_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, ...]:
    """Returns ``(q, scale)``, where ``q * scale`` is ``rms_norm(input)`` rounded to ``dtype``.

    ``dtype`` is ``torch.float8_e4m3fn`` or ``torch.int8``. ``scale`` has one float32 for each row:
    the row's largest magnitude over 448 or 127. With a ``residual`` the norm is that of
    :func:`add_rms_norm`, and ``summed`` comes third. There is no gradient.

    >>> warpnorm.quantized_rms_norm(torch.tensor([1.0, -7.0]), [2], dtype=torch.int8)
    (tensor([  18, -127], dtype=torch.int8), tensor([0.0110]))
    """
    if not isinstance(dtype, torch.dtype):  # A schema cannot spell this default.
        dtype = torch.float8_e4m3fn
    x = input if residual is None else added(input, residual)
    normed = stock(rms_norm)(
        x, normalized_shape, weight, eps, weight_offset=weight_offset, out_dtype=torch.float32
    )
    dims = list(range(-len(normalized_shape), 0))
    scale = normed.abs().amax(dims, keepdim=True) / _LARGEST[dtype]
    # A runtime's maximum may pass over NaN, and its sum cannot.
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny) + (normed * 0).sum(dims, keepdim=True)
    q = _quantized(normed / scale, dtype)
    return (q, scale) if residual is None else (q, scale, x)
