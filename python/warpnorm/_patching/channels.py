"""Fuses torch's GroupNorm, BatchNorm and InstanceNorm, and their subclasses.

Their own forward still runs, with its modes and counters. Only its functional call is redirected,
so there is nothing to probe.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from warpnorm import functional
from warpnorm._patching.facts import is_plain

CHANNEL_NORMS = (nn.GroupNorm, _NormBase)

_DTYPE_FAMILIES = (
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.float16),
    (torch.float64,),
)


class RedirectChannelNorms(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.group_norm and _supported(*args, *kwargs.values()):
            return functional.group_norm(*args, **kwargs)
        if func is F.batch_norm and _supported(*args, *kwargs.values()):
            return functional.batch_norm(*args, **kwargs)
        if func is F.instance_norm and _supported(*args, *kwargs.values()):
            # Torch's result is contiguous, and the caller's `view` may rely on that.
            return functional.instance_norm(*args, **kwargs).contiguous()
        return func(*args, **kwargs)


def _supported(*arguments: Any) -> bool:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return all(is_plain(tensor) for tensor in tensors) and any(
        all(tensor.dtype in family for tensor in tensors) for family in _DTYPE_FAMILIES
    )


def calls_functional(cls: type[nn.Module]) -> bool:
    """Whether forward names a function that is redirected, itself or through its base class."""
    for base in cls.__mro__:
        if "forward" in vars(base):
            names = set(base.forward.__code__.co_names)  # type: ignore[attr-defined]
            if names & {"group_norm", "batch_norm", "instance_norm", "_apply_instance_norm"}:
                return True
            if "forward" not in names:
                break
    return False
