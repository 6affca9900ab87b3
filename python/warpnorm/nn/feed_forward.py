"""A Transformer's feed-forward blocks, gated or not.

The projections are called, never read, so they can be replaced by LoRA or quantised layers.
"""

import torch
from torch import Tensor
from torch.nn import Linear
from torch.types import Device

from warpnorm import functional


def _checked(kind: str) -> str:
    """Lets the op, which holds the list of kinds, refuse an unknown one at construction."""
    functional.activation(torch.empty(0, device="cpu"), kind)
    return kind


def _gated_size(hidden_size: int, bias: bool) -> int:
    """The intermediate size that brings a gated block closest in parameters to an ungated one."""
    # Besides the output's bias, a unit has a row in each projection into it, and a column out.
    ungated_unit = (hidden_size + bias) + hidden_size
    gated_unit = 2 * (hidden_size + bias) + hidden_size
    return round(4 * hidden_size * ungated_unit / gated_unit)


class FeedForward(torch.nn.Module):
    """`down_proj(activation(up_proj(x)))`. The intermediate size defaults to `4 * hidden_size`.

    >>> block = warpnorm.nn.FeedForward(768)
    >>> block.intermediate_size, block(torch.randn(2, 768)).shape
    (3072, torch.Size([2, 768]))
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        activation: str = "gelu",
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if intermediate_size is None:
            intermediate_size = 4 * hidden_size
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = _checked(activation)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.down_proj(functional.activation(self.up_proj(input), self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GatedFeedForward(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, where `up_proj` gives the values.

    The intermediate size defaults to about `8 / 3 * hidden_size`, which matches the parameter
    count of `FeedForward(hidden_size)`. With `bias=False` the keys are those of Llama's MLP.

    >>> warpnorm.nn.GatedFeedForward(768, activation="gelu").intermediate_size
    2048
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        activation: str = "silu",
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if intermediate_size is None:
            intermediate_size = _gated_size(hidden_size, bias)
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = _checked(activation)
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        gate, up = self.gate_proj(input), self.up_proj(input)
        return self.down_proj(functional.gated_activation(gate, up, kind=self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class SwiGLU(GatedFeedForward):
    """`GatedFeedForward` with SiLU: `down_proj(silu(gate_proj(x)) * up_proj(x))`.

    >>> list(warpnorm.nn.SwiGLU(64, 172, bias=False).state_dict())
    ['gate_proj.weight', 'up_proj.weight', 'down_proj.weight']
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            hidden_size, intermediate_size, "silu", bias=bias, device=device, dtype=dtype
        )
