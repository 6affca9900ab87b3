"""The ops as Python functions.

Those that ``torch.nn.functional`` also has take its parameters; additions are keyword-only.
"""

from warpnorm._ops.activations import (
    activation,
    gated_activation,
    geglu,
    gelu,
    hardswish,
    relu,
    relu6,
    silu,
    swiglu,
)
from warpnorm._ops.channel_norms import batch_norm, group_norm, instance_norm, weight_norm
from warpnorm._ops.channels_first_norms import channels_first_layer_norm, channels_first_rms_norm
from warpnorm._ops.gated_norm import gated_rms_norm
from warpnorm._ops.losses import cross_entropy, linear_cross_entropy
from warpnorm._ops.modulated_norms import (
    add_modulated_layer_norm,
    add_modulated_rms_norm,
    modulated_layer_norm,
    modulated_rms_norm,
)
from warpnorm._ops.quantized_norm import quantized_rms_norm
from warpnorm._ops.rotary import rotary, rotary_rms_norm
from warpnorm._ops.row_norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = [
    "activation",
    "add_layer_norm",
    "add_modulated_layer_norm",
    "add_modulated_rms_norm",
    "add_rms_norm",
    "batch_norm",
    "channels_first_layer_norm",
    "channels_first_rms_norm",
    "cross_entropy",
    "gated_activation",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_norm",
    "hardswish",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "quantized_rms_norm",
    "relu",
    "relu6",
    "rms_norm",
    "rotary",
    "rotary_rms_norm",
    "silu",
    "swiglu",
    "weight_norm",
]
