"""LayerNorm and RMSNorm over dimension 1."""

from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.record import stock
from warpnorm._ops.row_norms import layer_norm
from warpnorm._ops.stock import affine, cast, over_rms, wide


@op()
def channels_first_layer_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """``(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`` over dimension 1 of ``[N, C, ...]``.

    Contiguous and channels-last input are both read in place, and the result keeps the format.

    >>> x = torch.tensor([[[1.0, 30.0], [3.0, 10.0]]])
    >>> warpnorm.channels_first_layer_norm(x, eps=0).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    output = stock(layer_norm)(input.transpose(1, -1), input.shape[1:2], weight, bias, eps)
    return output.transpose(1, -1).contiguous()


@op()
def channels_first_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    eps_is_floor: bool = False,
) -> Tensor:
    """``x / sqrt(mean(x²) + eps) * weight`` over dimension 1 of ``[N, C, ...]``.

    ``eps`` is as for :func:`rms_norm`, and layouts as for :func:`channels_first_layer_norm`. With
    ``eps_is_floor`` the divisor is ``sqrt(max(mean(x²), eps))``, as in ``F.normalize``.

    >>> warpnorm.channels_first_rms_norm(torch.tensor([[[1.0, 70.0], [7.0, 10.0]]]))
    tensor([[[0.2000, 1.4000],
             [1.4000, 0.2000]]])
    """
    if weight is not None:
        weight = weight.reshape(-1, *[1] * (input.dim() - 2))
    return cast(affine(over_rms(wide(input), [1], eps, eps_is_floor), weight), input.dtype)
