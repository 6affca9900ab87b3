"""LayerNorm and RMSNorm, with and without a residual."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warpnorm._ops.declaring import op
from warpnorm._ops.record import Arguments, Replay, stock
from warpnorm._ops.stock import added, affine, cast, offset_by, rounded, rows_over_rms, wide

OFFSET = {"weight_offset": "{:g} + weight"}
SCALED = {"branch_scale": "scaled branch"}


def norm_of_sum(norm: str, given: Arguments, results: tuple[Tensor, Tensor]) -> Replay | None:
    """The sum holds what dropout and the branch scale did, so neither is needed again."""
    (normed, summed), scale = results, given["branch_scale"]
    lost = [given["input"].dtype]
    if scale is not None:  # A learned one that the columns share is read in float32.
        widened = scale.requires_grad and scale.shape[-1:] != summed.shape[-1:]
        lost.append(torch.promote_types(scale.dtype, torch.float32) if widened else scale.dtype)
    # Without those operands, the call may lose its half type or its mixed ones.
    for dtype in set(lost) - {normed.dtype, summed.dtype}:
        if given.get("round_before_scale") or dtype.itemsize > summed.itemsize:
            return None
    return Replay(normed, {**given, "input": summed, "out_dtype": normed.dtype}, norm)


@op(details=OFFSET)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``(x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias``

    The statistics span the last dimensions, ``normalized_shape``. Without a weight the scale is 1.
    ``out_dtype`` defaults to the input's, or under autocast to what torch's function returns.

    >>> warpnorm.layer_norm(torch.tensor([2.0, 4.0, 4.0, 10.0]), [4], eps=0)
    tensor([-1.0000, -0.3333, -0.3333,  1.6667])
    """
    # The older exporter's sizes are tensors. To convert a symbolic size would fix its value.
    shape = [int(size) if isinstance(size, Tensor) else size for size in normalized_shape]
    output = F.layer_norm(wide(input), shape, offset_by(weight, weight_offset), wide(bias), eps)
    return cast(output, out_dtype or input.dtype)


@op(details=OFFSET)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``x / sqrt(mean(x²) + eps) * (weight + weight_offset)``

    ``eps`` defaults to float32's machine epsilon, or float64's for float64. ``weight_offset=1.0``
    is Gemma's form. ``round_before_scale`` rounds to the call's half type before the weight
    multiplies, as Llama and T5 do. Otherwise as :func:`layer_norm`.

    >>> warpnorm.rms_norm(torch.tensor([2.0, 4.0, 4.0, 10.0]), [4])
    tensor([0.3430, 0.6860, 0.6860, 1.7150])
    """
    x, rank = wide(input).contiguous(), len(normalized_shape)
    scale = offset_by(weight, weight_offset)
    if round_before_scale:
        output = affine(rounded(rows_over_rms(x, rank, eps), out_dtype, input, weight), scale)
    else:
        output = rows_over_rms(x, rank, eps, scale)
    return cast(output, out_dtype or input.dtype)


@op(
    details=OFFSET | {"dropout": "dropout"} | SCALED,
    full_size=("input", "residual"),
    broadcast=("branch_scale",),
    replay=partial(norm_of_sum, "layer_norm"),
)
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(layer_norm(summed), summed)`` of ``dropout(input) * branch_scale + residual``.

    ``summed`` has the residual's dtype, or without one the input's, and the norm sees it as stored.
    ``dropout`` is the chance that an element is zeroed; pass 0 in evaluation.

    ``branch_scale`` is a tensor that broadcasts to the input, and has a gradient: ``[C]`` is
    LayerScale, ``[B, 1, C]`` a DiT's gate, and ``[B, 1, 1]`` stochastic depth. The product is not
    rounded before it is added. Backward keeps ``summed``, and the input too only if the scale
    requires a gradient. A scale that broadcasts along the normalised dimensions is first written
    out along them, which for ``[B, T, 1]`` takes a temporary of the input's size.

    >>> warpnorm.add_layer_norm(torch.tensor([1.0, 5.0]), torch.ones(2), [2], eps=0)
    (tensor([-1.,  1.]), tensor([2., 6.]))
    >>> branch, gamma = torch.tensor([1.0, 5.0]), torch.tensor([8.0, 0.0])
    >>> warpnorm.add_layer_norm(branch, torch.ones(2), [2], eps=0, branch_scale=gamma)
    (tensor([ 1., -1.]), tensor([9., 1.]))
    """
    summed, dtype = added(input, residual, dropout, branch_scale), out_dtype or input.dtype
    arguments = summed, normalized_shape, weight, bias, eps
    return stock(layer_norm)(*arguments, weight_offset=weight_offset, out_dtype=dtype), summed


@op(
    details=OFFSET | {"dropout": "dropout"} | SCALED,
    full_size=("input", "residual"),
    broadcast=("branch_scale",),
    replay=partial(norm_of_sum, "rms_norm"),
)
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(rms_norm(summed), summed)`` of ``dropout(input) * branch_scale + residual``.

    ``summed`` has the residual's dtype, so a float32 stream can run under a bfloat16 model.
    Otherwise as :func:`add_layer_norm`.

    >>> branch = torch.ones(2, 8, dtype=torch.bfloat16)
    >>> normed, stream = warpnorm.add_rms_norm(branch, torch.ones(2, 8), [8])
    >>> normed.dtype, stream.dtype
    (torch.bfloat16, torch.float32)
    """
    summed, dtype = added(input, residual, dropout, branch_scale), out_dtype or input.dtype
    options: Any = {"weight_offset": weight_offset, "round_before_scale": round_before_scale}
    normed = stock(rms_norm)(summed, normalized_shape, weight, eps, **options, out_dtype=dtype)
    return normed, summed
