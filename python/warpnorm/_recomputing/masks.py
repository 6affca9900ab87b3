"""Keeps a mask for backward as one bit an element.

Dropout draws its mask as ever, and autograd hands that to the hooks: booleans on a GPU, and on a
CPU a tensor of the input's type that holds 0 or 1 / (1 - p).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from warpnorm._recomputing.saved import Hooks, Saved, Source, Version, keep
from warpnorm._tensors import as_integers, fills_its_memory, is_in_memory, whole_memory
from warpnorm._torch_internals.autograd import base_of, version_of

# A smaller mask takes less memory than the Python objects that would stand for it.
_FEWEST_ELEMENTS = 1024
# A CPU's dropout draws into its mask, and then divides it. Other tensors are not worth a look.
_VERSION_OF_DRAWN = 2
_LOW_BIT_OF_EACH_BYTE = 0x0101010101010101


def keep_as_bits(tensor: Tensor, hooks: Hooks | None) -> Saved | None:
    """As `keep`, if the tensor holds nothing but zeros and one other value."""
    if tensor.requires_grad or type(tensor) is not Tensor or not is_in_memory(tensor):
        return None
    if tensor.numel() < _FEWEST_ELEMENTS or not fills_its_memory(tensor):
        return None
    flags, value = whole_memory(tensor), None
    if tensor.dtype == torch.bool:
        flags = flags.view(torch.uint8) != 0  # True may be any byte: Pillow's is 255.
    else:
        is_drawn = tensor.is_floating_point() and version_of(tensor) == _VERSION_OF_DRAWN
        # A frozen weight is often at that version too, but a linear layer saves a view of it.
        if not (is_drawn and tensor.is_cpu and base_of(tensor) is tensor):
            return None
        patterns = as_integers(flags)
        value = patterns.max()
        flags = patterns == value
        if patterns.count_nonzero() != flags.count_nonzero():
            return None

    bits = keep(_pack(flags), hooks)
    dtype, geometry = tensor.dtype, (tensor.shape, tensor.stride())

    def make() -> Tensor:
        mask = _unpack(bits.load())
        if value is not None:
            mask = mask.to(value.dtype).mul_(value)
        return mask.view(dtype).as_strided(*geometry)

    return Saved(Source(make), Version(tensor) if hooks is None else None)


def _pack(flags: Tensor) -> Tensor:
    """Lays the eight eighths of the flags over one another, each in its own bit of the bytes."""
    if missing := -flags.numel() % 64:
        flags = F.pad(flags, (0, missing))
    eighths = flags.view(torch.int64).view(8, -1)
    return (eighths << _shifts(flags)).sum(0)


def _unpack(bits: Tensor) -> Tensor:
    return (bits >> _shifts(bits)).bitwise_and_(_LOW_BIT_OF_EACH_BYTE).view(torch.uint8)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, device=like.device).unsqueeze(1)
