"""Which tensors the kernels read as they are, and where their memory is."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from warpnorm._torch_internals.ops import parameters_of
from warpnorm._torch_internals.tracing import FakeTensor

ORDINARY_TYPES = (Tensor, nn.Parameter, FakeTensor)  # torch.export traces with the last.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense tensor of no subclass, on a device that has kernels."""
    return (
        type(value) in ORDINARY_TYPES
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and not value.is_nested
    )


def is_in_memory(tensor: Tensor) -> bool:
    """Whether it is ordinary, and its memory holds its very values."""
    return is_ordinary(tensor) and type(tensor) is not FakeTensor and not tensor.is_neg()


def memory_of(tensor: Tensor) -> StorageWeakRef | None:
    """Equal for dense tensors that share their memory. It does not keep that alive."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return StorageWeakRef(tensor.untyped_storage()) if is_dense else None


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether each element of its memory is one of its own, in whatever order."""
    if tensor.untyped_storage().nbytes() != tensor.nbytes:
        return False
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def whole_memory(tensor: Tensor) -> Tensor:
    """All the memory in which it lies, as one row of its type."""
    return tensor.detach().as_strided(
        (tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0
    )


def as_integers(tensor: Tensor) -> Tensor:
    """The bit patterns of its values, by which NaN equals NaN, and 0 differs from -0."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those in a module's arguments or result, however they are nested."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an op's schema says it writes to, as a dispatch mode gets them."""
    parameters = parameters_of(op)
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return list(tensors_in([given.get(each.name) for each in parameters if each.is_write]))
