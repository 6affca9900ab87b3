"""Fast, accurate normalisation layers and activations for PyTorch, on CUDA and CPU."""

from warpnorm import _dtensor_loader, _stored, functional, nn
from warpnorm._explaining import explain
from warpnorm._folding import fold_norms
from warpnorm._patching import patch, unpatch
from warpnorm._paths import cmake_prefix_path, get_include, get_library_dir
from warpnorm._recomputing import recompute
from warpnorm._watching import watch
from warpnorm.functional import *  # noqa: F403

_dtensor_loader.load_on_first_use()
_stored.keep_old_names()

__version__ = "0.2.0"

__all__ = [
    "cmake_prefix_path",
    "explain",
    "fold_norms",
    "get_include",
    "get_library_dir",
    "nn",
    "patch",
    "recompute",
    "unpatch",
    "watch",
]
__all__ += functional.__all__
