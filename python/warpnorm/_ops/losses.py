"""Cross-entropy, alone or with the linear layer before it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from warpnorm._ops.declaring import op
from warpnorm._ops.record import stock
from warpnorm._ops.stock import wide

_OPTIONS = {"label_smoothing": "smoothing {:g}", "scale": "scale {:g}", "softcap": "soft cap {:g}"}


@op(details=_OPTIONS, replay=None)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """torch's cross-entropy of ``z = input * scale``, or of ``softcap * tanh(z / softcap)``.

    ``input`` is ``[rows, classes]``, and ``target`` is ``[rows]`` class indices of any integer
    type. Logits of a half type are read as they are, so leave out ``.float()``. The loss is
    float32, or float64 for float64. Backward keeps the input and three numbers a row.

    A class at ``-inf`` has no probability. An ignored row has a gradient of zero whatever it holds,
    and the mean of no rows is NaN. Any other target that is no class raises ``IndexError``, or on
    CUDA fails a device-side assertion.

    >>> logits = torch.tensor([[2.0, 2.0, -torch.inf], [0.0, 1.0, 9.0]], dtype=torch.bfloat16)
    >>> warpnorm.cross_entropy(logits, torch.tensor([1, -100]))
    tensor(0.6931)
    """
    z = wide(input) if scale == 1 else wide(input) * scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    log_p, target = z.log_softmax(1), target.long()
    loss = F.nll_loss(log_p, target, ignore_index=ignore_index, reduction=reduction)
    if not label_smoothing:
        return loss
    # The exporters have no rule for torch's own smoothing.
    counted = target != ignore_index
    smooth = (-log_p.mean(1)).masked_fill(~counted, 0)
    if reduction != "none":
        smooth = smooth.sum() / counted.sum() if reduction == "mean" else smooth.sum()
    return (1 - label_smoothing) * loss + label_smoothing * smooth


@op(details=_OPTIONS, replay=None)
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """:func:`cross_entropy` of ``F.linear(input, weight, bias)``, with the logits made in slices.

    ``input`` is ``[rows, features]``. A slice has at most a quarter of the rows, or up to 128 of
    them if there are few. The matrix products are torch's, and follow autocast. On a CPU, ignored
    rows are skipped.

    The gradients of a mean or a sum are made in forward, so a step takes no further matrix product,
    and a loss that is only looked at belongs under ``torch.no_grad()``. With ``reduction="none"``,
    and in float16, where a loss scale has to act first, backward makes the logits again. Higher
    derivatives, forward-mode AD and ``torch.func`` hold all the logits.

    >>> hidden, head = torch.zeros(6, 8), torch.nn.Linear(8, 1000, bias=False)
    >>> warpnorm.linear_cross_entropy(hidden, head.weight, torch.arange(6))
    tensor(6.9078, grad_fn=...)
    """
    return stock(cross_entropy)(
        F.linear(input, weight, bias),
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        scale=scale,
        softcap=softcap,
    )
