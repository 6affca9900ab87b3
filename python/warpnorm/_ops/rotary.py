"""Rotary embedding, alone or after an RMSNorm."""

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.record import Arguments, Replay, stock
from warpnorm._ops.stock import affine, cast, offset_by, rounded, rows_over_rms, wide

# A model's layers share one cos and one sin, so `recompute` is not to copy them for each.
_NOT_COPIED = ("input", "cos", "sin")


def _if_input_is_saved(given: Arguments, result: Tensor) -> Replay | None:
    """Otherwise a replay would keep the input, which is as large as what it spares."""
    learned = given["cos"].requires_grad or given["sin"].requires_grad
    return Replay(result, given) if learned else None


@op(details={"interleaved": "interleaved"}, full_size=_NOT_COPIED, replay=_if_input_is_saved)
def rotary(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``x * cos + turn(x) * sin`` over the first ``cos.size(-1)`` columns. The rest pass through.

    ``turn`` maps the two halves ``(a, b)`` of those columns to ``(-b, a)``, as Llama's
    ``rotate_half`` does. With ``interleaved`` it does so to each two neighbours, as in GPT-J and
    Flux. ``cos`` and ``sin`` have a value for each column that turns, not one for each pair. Their
    other dimensions broadcast to the input's: ``[S, D]`` serves ``[B, H, S, D]``, and ``[S, 1, D]``
    serves ``[B, S, H, D]``.

    The result has the input's dtype, even beside a float32 ``cos``, unless ``out_dtype`` is given.
    A transposed view or a slice of a packed projection is read in place. The result is laid out as
    torch would: in the input's order of dimensions, or contiguous if some columns pass through.

    Backward keeps only ``cos`` and ``sin``. If they need gradients it keeps the input too, and
    computes those two with elementary torch ops, which is several times slower.

    >>> x, cos, sin = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0]), torch.zeros(4), torch.ones(4)
    >>> warpnorm.rotary(x, cos, sin)
    tensor([-3., -4.,  1.,  2.,  5.])
    >>> warpnorm.rotary(x, cos, sin, interleaved=True)
    tensor([-2.,  1., -4.,  3.,  5.])
    """
    whole, angles = wide(input), cos.shape[-1]
    x = whole[..., :angles]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    else:
        turned = torch.cat([-x[..., angles // 2 :], x[..., : angles // 2]], -1)
    output = x * wide(cos) + turned * wide(sin)
    if angles != input.shape[-1]:
        output = torch.cat([output, whole[..., angles:]], -1)
    return cast(output, out_dtype or input.dtype)


@op(
    details={"interleaved": "interleaved", "weight_offset": "{:g} + weight"},
    full_size=_NOT_COPIED,
)
def rotary_rms_norm(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``rotary(rms_norm(input))`` in one pass: the norm of queries and keys, and their turn.

    The norm spans the last dimension, however few columns turn, and its result is not rounded
    before it turns. ``weight`` is ``[D]``, or broadcasts to give each head its own: ``[H, 1, D]``
    for input of shape ``[B, H, S, D]``, and ``[H, D]`` for ``[B, S, H, D]``. Backward keeps the
    operands and nothing else. Otherwise as :func:`rotary` and :func:`rms_norm`.

    >>> x, cos, sin = torch.tensor([1.0, 7.0]), torch.zeros(2), torch.ones(2)
    >>> warpnorm.rotary_rms_norm(x, cos, sin, torch.tensor([10.0, 1.0]))
    tensor([-1.4000,  2.0000])
    """
    normed = rows_over_rms(wide(input), 1, eps)
    if round_before_scale:
        normed = rounded(normed, out_dtype, input, weight)
    normed = affine(normed, offset_by(weight, weight_offset))
    return stock(rotary)(
        normed, cos, sin, interleaved=interleaved, out_dtype=out_dtype or input.dtype
    )
