"""Fast, accurate normalisation layers and activations for PyTorch, on CUDA and CPU."""

from warpnorm import _dtensor_loader, _stored, nn
from warpnorm._folding import fold_norms
from warpnorm._patching import patch, unpatch
from warpnorm._paths import cmake_prefix_path, get_include, get_library_dir
from warpnorm._recomputing import recompute
from warpnorm._watching import watch
from warpnorm.functional import (
    activation,
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    channels_first_layer_norm,
    channels_first_rms_norm,
    gated_activation,
    gated_rms_norm,
    geglu,
    gelu,
    group_norm,
    hardswish,
    instance_norm,
    layer_norm,
    modulated_layer_norm,
    modulated_rms_norm,
    quantized_rms_norm,
    relu,
    relu6,
    rms_norm,
    silu,
    swiglu,
    weight_norm,
)

_dtensor_loader.load_on_first_use()
_stored.keep_old_names()

__version__ = "0.2.0"

__all__ = [
    "activation",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "channels_first_layer_norm",
    "channels_first_rms_norm",
    "cmake_prefix_path",
    "fold_norms",
    "gated_activation",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "get_include",
    "get_library_dir",
    "group_norm",
    "hardswish",
    "instance_norm",
    "layer_norm",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "nn",
    "patch",
    "quantized_rms_norm",
    "recompute",
    "relu",
    "relu6",
    "rms_norm",
    "silu",
    "swiglu",
    "unpatch",
    "watch",
    "weight_norm",
]
