"""Whether a tensor that autograd takes for an op's output still holds what the op wrote.

Autograd's versions miss all that goes through `.data`, as in a binarised layer:

    y.data = y.data.sign()   # other memory, which shows on any device
    y.data.sign_()           # other values, which are compared where that waits for no device
"""

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from warpnorm._recomputing.saved import Version
from warpnorm._tensors import memory_of, whole_memory

# Each check reads the whole output, which is too dear for one of many small slices.
_MOST_SLICES = 16


class Output:
    """Remembers an op's output without holding its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = Version(tensor)
        self._tensor = TensorWeakRef(tensor)
        self._memory = memory_of(tensor)
        self._dtype, self._numel, self._strides = tensor.dtype, tensor.numel(), tensor.stride()
        self._checksum = _checksum(tensor) if tensor.is_cpu else None

    def is_read_by(self, tensor: Tensor) -> bool:
        """Whether the tensor is the output or a view of it, with the values that the op wrote."""
        if tensor.dtype != self._dtype or memory_of(tensor) != self._memory:
            return False
        if not is_large_part(tensor, self._numel):
            return False
        return not tensor.is_cpu or _checksum(tensor) == self._checksum

    def is_cast_to(self, copy: Tensor, view: Tensor) -> bool:
        """Whether the copy holds the values that the op wrote, and its view reads them."""
        output = self._tensor()
        if (
            output is None
            or output.stride() != self._strides
            or not is_large_part(view, self._numel)
        ):
            return False
        if (view.dtype, memory_of(view)) != (copy.dtype, memory_of(copy)):
            return False
        compares = output.is_cpu and copy.is_cpu
        return self.is_read_by(output) and (
            not compares or _checksum(output.detach().to(copy.dtype)) == _checksum(copy)
        )


def is_large_part(view: Tensor, whole: int) -> bool:
    return view.numel() * _MOST_SLICES >= whole


def _checksum(tensor: Tensor) -> tuple[int, list[int]]:
    """Of all its memory: the wrapping sum of the 64-bit words, and the bytes left over."""
    values = whole_memory(tensor)
    if (rest := values.numel() % (8 // tensor.itemsize)) == 0:
        return int(values.view(torch.int64).sum()), []
    return int(values[:-rest].view(torch.int64).sum()), values[-rest:].view(torch.uint8).tolist()
