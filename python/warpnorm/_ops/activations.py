"""Activations, gated or not."""

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.kinds import GELU_KINDS, activated
from warpnorm._ops.record import stock
from warpnorm._ops.stock import affine, cast, offset_by, wide


@op()
def relu(input: Tensor) -> Tensor:
    """``max(x, 0)``, with NaN passed through.

    >>> warpnorm.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return stock(activation)(input, "relu")


@op()
def relu6(input: Tensor) -> Tensor:
    """``min(max(x, 0), 6)``, with NaN passed through.

    >>> warpnorm.relu6(torch.tensor([-1.0, 2.0, 7.0]))
    tensor([0., 2., 6.])
    """
    return stock(activation)(input, "relu6")


@op()
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """``x * Φ(x)``, or its tanh form with ``approximate="tanh"``. Both are accurate in the tail.

    >>> warpnorm.gelu(torch.tensor([-5.0, -6.0]))
    tensor([-1.4333e-06, -5.9195e-09])
    """
    return stock(activation)(input, GELU_KINDS[approximate])


@op()
def silu(input: Tensor) -> Tensor:
    """``x * sigmoid(x)``

    >>> warpnorm.silu(torch.tensor([-1.0, 1.0]))
    tensor([-0.2689,  0.7311])
    """
    return stock(activation)(input, "silu")


@op()
def hardswish(input: Tensor) -> Tensor:
    """``x * relu6(x + 3) / 6``

    >>> warpnorm.hardswish(torch.tensor([-1.5, 1.5, 4.0]))
    tensor([-0.3750,  1.1250,  4.0000])
    """
    return stock(activation)(input, "hardswish")


@op(label="{kind}")
def activation(input: Tensor, kind: str, bias: Tensor | None = None) -> Tensor:
    """``kind(input + bias)``, with the bias along the last dimension.

    ``kind`` is ``"relu"``, ``"relu2"`` (squared), ``"relu6"``, ``"gelu"``, ``"gelu_tanh"``,
    ``"quick_gelu"`` (``x * sigmoid(1.702 * x)``), ``"silu"``, ``"hardswish"`` or ``"sigmoid"``.

    >>> warpnorm.activation(torch.tensor([-3.0, 2.0]), "relu2", torch.ones(2))
    tensor([0., 9.])
    """
    x = wide(input) if bias is None else wide(input) + wide(bias)
    return cast(activated(kind, x), input.dtype)


@op(
    label="gated {kind}",
    details={"limit": "clamped", "up_offset": "{:g} + up"},
    full_size=("gate", "up"),
)
def gated_activation(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    kind: str,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """``kind(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)``

    ``kind`` is any that :func:`activation` takes, and without a ``limit`` nothing is clamped.
    Without ``up``, ``gate`` holds both along its last dimension, gate first: as two halves, or with
    ``interleaved`` in turns.

    >>> warpnorm.gated_activation(torch.tensor([-1.0, 2.0, 10.0, 20.0]), kind="relu")
    tensor([ 0., 40.])
    >>> pairs = torch.tensor([2.0, 3.0, 10.0, -20.0])
    >>> warpnorm.gated_activation(pairs, kind="relu", limit=7, up_offset=1, interleaved=True)
    tensor([  8., -42.])
    """
    if up is None:
        gate, up = (gate[..., ::2], gate[..., 1::2]) if interleaved else gate.chunk(2, -1)
    x, factor = wide(gate), wide(up)
    if limit is not None:
        x, factor = x.clamp(max=limit), factor.clamp(-limit, limit)
    output = affine(activated(kind, x), offset_by(factor, up_offset))
    return cast(output, torch.promote_types(gate.dtype, up.dtype))


@op(full_size=("gate", "up"))
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """``silu(gate) * up``, packed or separate as for :func:`gated_activation`.

    >>> warpnorm.swiglu(torch.tensor([1.0]), torch.tensor([2.0]))
    tensor([1.4621])
    """
    return stock(gated_activation)(gate, up, kind="silu")


@op(full_size=("gate", "up"))
def geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    """``gelu(gate) * up``, packed or separate as for :func:`gated_activation`.

    >>> warpnorm.geglu(torch.tensor([1.0, 2.0]))
    tensor([1.6827])
    """
    return stock(gated_activation)(gate, up, kind=GELU_KINDS[approximate])
