"""Adaptive LayerNorm and RMSNorm, with and without a residual."""

from functools import partial

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.record import stock
from warpnorm._ops.row_norms import SCALED, layer_norm, norm_of_sum
from warpnorm._ops.stock import added, affine, cast, offset_by, rows_over_rms, wide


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


@op(
    details=SCALED,
    full_size=("input", "residual"),
    broadcast=("scale", "shift", "branch_scale"),
    replay=partial(norm_of_sum, "modulated_layer_norm"),
)
def add_modulated_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    branch_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(modulated_layer_norm(summed), summed)`` of ``input * branch_scale + residual``.

    It is the step between two sublayers of a DiT block, whose gate is the ``branch_scale``. The sum
    and the dtypes are as in :func:`add_layer_norm`. Slices of one projection are read in place.

    >>> gate, shift, scale = torch.tensor([[[2.0, 0.0, 10.0, 20.0, 1.0, 2.0]]]).chunk(3, -1)
    >>> update, stream = torch.tensor([[[1.0, 3.0]]]), torch.ones(1, 1, 2)
    >>> warpnorm.add_modulated_layer_norm(update, stream, scale, shift, eps=0, branch_scale=gate)
    (tensor([[[12., 17.]]]), tensor([[[3., 1.]]]))
    """
    summed = added(input, residual, branch_scale=branch_scale)
    arguments = summed, scale, shift, weight, bias, eps
    return stock(modulated_layer_norm)(*arguments, out_dtype=out_dtype or input.dtype), summed


@op(
    details=SCALED,
    full_size=("input", "residual"),
    broadcast=("scale", "shift", "branch_scale"),
    replay=partial(norm_of_sum, "modulated_rms_norm"),
)
def add_modulated_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    branch_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(modulated_rms_norm(summed), summed)`` of ``input * branch_scale + residual``.

    Otherwise as :func:`add_modulated_layer_norm`.

    >>> update, stream, scale = torch.tensor([[0.0, 3.0], [1.0, 1.0], [1.0, -0.5]])
    >>> warpnorm.add_modulated_rms_norm(update, stream, scale, branch_scale=torch.tensor(2.0))
    (tensor([0.4000, 0.7000]), tensor([1., 7.]))
    """
    summed = added(input, residual, branch_scale=branch_scale)
    arguments = summed, scale, shift, weight, eps
    return stock(modulated_rms_norm)(*arguments, out_dtype=out_dtype or input.dtype), summed
