"""Modules on warpnorm's fused ops. Those that torch also has are subclasses of torch's."""

from warpnorm.nn.activations import GELU, SiLU
from warpnorm.nn.channel_norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from warpnorm.nn.channels_first import ChannelsFirstLayerNorm, ChannelsFirstRMSNorm
from warpnorm.nn.feed_forward import FeedForward, GatedFeedForward, SwiGLU
from warpnorm.nn.gated_norm import GatedRMSNorm
from warpnorm.nn.recurrent import LayerNormLSTMCell
from warpnorm.nn.residual import ResidualStack
from warpnorm.nn.row_norms import LayerNorm, RMSNorm
from warpnorm.nn.weight_norm import weight_norm

__all__ = [
    "GELU",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "ChannelsFirstLayerNorm",
    "ChannelsFirstRMSNorm",
    "FeedForward",
    "GatedFeedForward",
    "GatedRMSNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNormLSTMCell",
    "RMSNorm",
    "ResidualStack",
    "SiLU",
    "SwiGLU",
    "weight_norm",
]
