"""Lets a model run, and then puts back all that the run may have changed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from warpnorm._torch_internals.modules import tables_of


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Within the block, the model holds copies of its tensors, except for its parameters."""
    tables = [table for module in model.modules() for table in tables_of(module)]
    before = [dict(table) for table in tables]
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = {each.device.index for each in model.parameters() if each.is_cuda}
    copies: dict[int, Any] = {}
    try:
        for table in tables:
            for name, value in table.items():
                if (copy := _copy_of(value)) is not None:
                    table[name] = copies.setdefault(id(value), copy)
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _copy_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    return None
