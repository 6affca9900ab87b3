"""RMSNorm with a gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpnorm._ops.declaring import op
from warpnorm._ops.kinds import activated
from warpnorm._ops.stock import (
    affine,
    cast,
    rounded,
    rows_over_rms,
    wide,
)


@op(details={"groups": "grouped", "gate_first": "gate first"}, full_size=("input", "gate"))
def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    kind: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``rms_norm(input) * kind(gate)``, or with ``gate_first``, ``rms_norm(input * kind(gate))``

    The first is Qwen3-Next's form and the second Mamba-2's. ``kind`` is ``"silu"`` or
    ``"sigmoid"``. ``groups`` equal parts of the last dimension are normalised apart, under one
    weight of full width. Otherwise as :func:`rms_norm`.

    >>> x = torch.tensor([1.0, 7.0, 10.0, 70.0])
    >>> warpnorm.gated_rms_norm(x, torch.zeros(4), [4], kind="sigmoid", groups=2)
    tensor([0.1000, 0.7000, 0.1000, 0.7000])
    """
    x, factor = wide(input).contiguous(), activated(kind, wide(gate))
    x = x * factor if gate_first else x
    grouped = x if groups == 1 else x.reshape(*x.shape[:-1], groups, normalized_shape[0] // groups)
    output = rows_over_rms(grouped, len(normalized_shape), eps)
    output = output if groups == 1 else output.reshape(x.shape)
    if round_before_scale:
        output = rounded(output, out_dtype, input, gate, weight)
    output = affine(output, weight)
    return cast(output if gate_first else output * factor, out_dtype or input.dtype)
