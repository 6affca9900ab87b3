"""Runs the losses on DTensors, as `_dtensor` does the steps.

Rows that are sharded are computed where they lie. Sharded classes or features are gathered first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from warpnorm._dtensor import Layout, distributed, local_part, named, on_meta
from warpnorm._torch_internals.dynamo import never_compiled

# For each result of each op, whether it has a part for each row if it is no scalar. The rest are
# sums over the rows.
_BY_ROW = {
    "_cross_entropy": (True, True),
    "_cross_entropy_backward": (True,),
    "_linear_cross_entropy": (True,),
    "_linear_cross_entropy_gradients": (True, True, False, False),
}


@never_compiled
def dispatch(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    call, tensors = named(op, args)
    mesh = distributed({"input": call["input"], "target": call["target"]} | tensors, {})
    # This checks the call alike on every rank, and gives the results' global shapes.
    wholes = op(**call | {name: on_meta(tensor) for name, tensor in tensors.items()})

    rows = [p if p == Shard(0) else Replicate() for p in call["input"].placements]
    everywhere = [Replicate()] * mesh.ndim
    summed = [Partial() if placement.is_shard() else placement for placement in rows]

    def layout_of(name: str, tensor: Tensor) -> Layout:
        return everywhere if name in ("weight", "bias") or tensor.dim() == 0 else rows

    def assembled(by_row: bool, part: Tensor | None, whole: Tensor | None) -> Tensor | None:
        if whole is None:
            return None
        part = torch.empty(0, dtype=whole.dtype) if part is None else part
        placements = rows if by_row and whole.dim() else summed
        result = DTensor.from_local(
            part, mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        # `item()` would give only this rank's term of a loss that was left partial.
        return result if whole.dim() else result.redistribute(placements=everywhere)

    by_row = _BY_ROW[op.__name__.partition(".")[0]]
    if mesh.get_coordinate() is None:  # this rank holds no part of anything
        parts: Any = None if len(by_row) == 1 else [None] * len(by_row)
    else:
        local = {name: local_part(x, layout_of(name, x)) for name, x in tensors.items()}
        parts = op(**call | local)
    if len(by_row) == 1:
        return assembled(by_row[0], parts, wholes)
    return tuple(map(assembled, by_row, parts, wholes))


for _name in _BY_ROW:
    torch.library.register_torch_dispatch(f"warpnorm::{_name}", DTensor, dispatch)
