"""Norms over the channels of each position of an image or a video.

They subclass torch's LayerNorm and RMSNorm, by which tools know to spare a norm weight decay.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from warpnorm import functional
from warpnorm.nn._additions import WithAdditions


@torch.fx.wrap
def _with_channels(input: Tensor, channels: int) -> Tensor:
    """Without a weight, the op itself would take any number."""
    if input.dim() < 2 or input.shape[1] != channels:
        raise RuntimeError(
            f"warpnorm: expected input of shape [N, {channels}, ...], but got {list(input.shape)}"
        )
    return input


class _ChannelsFirstNorm(WithAdditions):
    _always = ("its features in dimension 1",)
    num_channels: int

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of format 2 lack this attribute of torch's class.
        super().__setstate__({"normalized_shape": (state["num_channels"],)} | state)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class ChannelsFirstLayerNorm(_ChannelsFirstNorm, torch.nn.LayerNorm):
    """`warpnorm.channels_first_layer_norm` with learnt parameters, as in ConvNeXt and SAM.

    It has the keys of a `torch.nn.LayerNorm(num_channels)`.

    >>> norm = warpnorm.nn.ChannelsFirstLayerNorm(2, eps=0)
    >>> norm(torch.tensor([[[1.0, 30.0], [3.0, 10.0]]])).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(operator.index(num_channels), eps, elementwise_affine, bias, device, dtype)
        (self.num_channels,) = self.normalized_shape

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            input = _with_channels(input, self.num_channels)
        return functional.channels_first_layer_norm(input, self.weight, self.bias, self.eps)


class ChannelsFirstRMSNorm(_ChannelsFirstNorm, torch.nn.RMSNorm):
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
        super().__init__(operator.index(num_channels), eps, elementwise_affine, device, dtype)
        (self.num_channels,) = self.normalized_shape

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            input = _with_channels(input, self.num_channels)
        return functional.channels_first_rms_norm(input, self.weight, self.eps)
