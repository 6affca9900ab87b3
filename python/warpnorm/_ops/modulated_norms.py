"""Adaptive LayerNorm and RMSNorm."""

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.record import stock
from warpnorm._ops.row_norms import layer_norm
from warpnorm._ops.stock import affine, cast, offset_by, rows_over_rms, wide


@op(broadcast=("scale", "shift"))
def modulated_layer_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``layer_norm(input) * (1 + scale) + shift`` over the last dimension: DiT's adaptive norm.

    ``scale`` and ``shift`` each broadcast to the input's shape, as ``[B, 1, C]`` per sample or
    ``[B, T, C]`` per token does. Slices of one projection are read in place.

    >>> shift, scale = torch.tensor([[[10.0, 20.0, 1.0, 2.0]]]).chunk(2, -1)
    >>> tokens = torch.tensor([[[1.0, 3.0], [8.0, 4.0]]])
    >>> warpnorm.modulated_layer_norm(tokens, scale, shift, eps=0).tolist()
    [[[8.0, 23.0], [12.0, 17.0]]]
    """
    normed = stock(layer_norm)(wide(input), input.shape[-1:], weight, bias, eps)
    return cast(affine(normed, offset_by(scale, 1), shift), out_dtype or input.dtype)


@op(broadcast=("scale", "shift"))
def modulated_rms_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``rms_norm(input) * (1 + scale) + shift``. Otherwise as :func:`modulated_layer_norm`.

    >>> warpnorm.modulated_rms_norm(torch.tensor([1.0, 7.0]), torch.tensor([1.0, -0.5]))
    tensor([0.4000, 0.7000])
    """
    normed = rows_over_rms(wide(input).contiguous(), 1, eps, wide(weight))
    return cast(affine(normed, offset_by(scale, 1), shift), out_dtype or input.dtype)
