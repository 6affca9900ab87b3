"""Norms over the channels of each position of an image or a video.

They do not subclass torch's LayerNorm and RMSNorm, which tools take to span the last dimension.
"""

import operator

import torch
from torch import Tensor
from torch.types import Device

from warpnorm import functional


@torch.fx.wrap
def _with_channels(input: Tensor, channels: int) -> Tensor:
    """Without a weight, the op itself would take any number."""
    if input.dim() < 2 or input.shape[1] != channels:
        raise RuntimeError(
            f"warpnorm: expected input of shape [N, {channels}, ...], but got {list(input.shape)}"
        )
    return input


class _ChannelsFirstNorm(torch.nn.Module):
    weight: Tensor | None

    def __init__(self, num_channels: int, elementwise_affine: bool) -> None:
        super().__init__()
        self.num_channels = operator.index(num_channels)
        self.elementwise_affine = elementwise_affine

    def _register(self, name: str, wanted: bool, device: Device, dtype: torch.dtype | None) -> None:
        values = torch.empty(self.num_channels, device=device, dtype=dtype)
        self.register_parameter(name, torch.nn.Parameter(values) if wanted else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class ChannelsFirstLayerNorm(_ChannelsFirstNorm):
    """`warpnorm.channels_first_layer_norm` with learnt parameters, as in ConvNeXt and SAM.

    It has the keys of a `torch.nn.LayerNorm(num_channels)`.

    >>> norm = warpnorm.nn.ChannelsFirstLayerNorm(2, eps=0)
    >>> norm(torch.tensor([[[1.0, 30.0], [3.0, 10.0]]])).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """

    bias: Tensor | None

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_channels, elementwise_affine)
        self.eps = eps
        self._register("weight", elementwise_affine, device, dtype)
        self._register("bias", elementwise_affine and bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            input = _with_channels(input, self.num_channels)
        return functional.channels_first_layer_norm(input, self.weight, self.bias, self.eps)


class ChannelsFirstRMSNorm(_ChannelsFirstNorm):
    """`warpnorm.channels_first_rms_norm` with a learnt weight.

    It has the keys of a `torch.nn.RMSNorm(num_channels)`.

    >>> warpnorm.nn.ChannelsFirstRMSNorm(2)(torch.tensor([[[1.0], [7.0]]])).detach().flatten()
    tensor([0.2000, 1.4000])
    """

    def __init__(
        self,
        num_channels: int,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_channels, elementwise_affine)
        self.eps = eps
        self._register("weight", elementwise_affine, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            input = _with_channels(input, self.num_channels)
        return functional.channels_first_rms_norm(input, self.weight, self.eps)
