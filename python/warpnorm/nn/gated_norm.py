"""The gated norm of state-space and linear-attention layers."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from warpnorm import functional
from warpnorm.nn._additions import WithAdditions, options_repr
from warpnorm.nn.row_norms import as_shape


class GatedRMSNorm(WithAdditions, torch.nn.RMSNorm):
    """`warpnorm.gated_rms_norm` with a learnt weight, called as `norm(input, gate)`.

    The defaults give Qwen3-Next's norm, and `gate_first=True` gives Mamba-2's.

    >>> norm = warpnorm.nn.GatedRMSNorm(2, kind="sigmoid")
    >>> norm(torch.tensor([1.0, 7.0]), torch.zeros(2)).detach()
    tensor([0.1000, 0.7000])
    """

    _always = ("a gate",)

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        kind: str = "silu",
        gate_first: bool = False,
        groups: int = 1,
        round_before_scale: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(as_shape(normalized_shape), eps, elementwise_affine, device, dtype)
        # The op holds the rules for these options, and refuses bad ones now.
        no_rows = torch.empty(0, *self.normalized_shape, device="cpu")
        functional.gated_rms_norm(no_rows, no_rows, self.normalized_shape, kind=kind, groups=groups)
        self.kind = kind
        self.gate_first = gate_first
        self.groups = operator.index(groups)
        self.round_before_scale = round_before_scale
        self.out_dtype = out_dtype

    def forward(self, input: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return functional.gated_rms_norm(
            input,
            gate,
            self.normalized_shape,
            self.weight,
            self.eps,
            kind=self.kind,
            gate_first=self.gate_first,
            groups=self.groups,
            round_before_scale=self.round_before_scale,
            out_dtype=self.out_dtype,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, kind={self.kind!r}, groups={self.groups}, "
            f"elementwise_affine={self.elementwise_affine}"
        ) + options_repr(self, "gate_first", "round_before_scale", "out_dtype")
