"""Runs the fused ops on DTensors. `_dtensor_loader` imports this module, which registers them.

Each op has free dimensions, along which its work divides into independent parts. A shard along one
of those is computed where it lies, and any other placement is replicated first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from warpnorm._torch_internals import never_compiled, parameters_of

Arguments = dict[str, Any]

# Operands that every part shares. All others divide as the input does.
PARAMETERS = {"weight", "bias", "mean", "variance", "running_mean", "running_var"}


@dataclass(frozen=True)
class Rule:
    free_dims: Callable[[Arguments], int]  # how many leading dimensions are free
    parameter_gradients: int = 0  # how many of the last results these are


def row_dims(call: Arguments) -> int:
    return call["input"].dim() - call["dims"]


def pointwise_dims(call: Arguments) -> int:
    return call["input"].dim() - call["packed"]


def channel_dims(call: Arguments) -> int:
    return 1 if call["reduction"] == "group" else 0


RULES = {
    "_row_norm": Rule(row_dims),
    "_row_norm_backward": Rule(row_dims, parameter_gradients=2),
    "_activation": Rule(pointwise_dims),
    "_activation_backward": Rule(pointwise_dims, parameter_gradients=1),
    "_channel_norm": Rule(channel_dims),
    "_channel_norm_backward": Rule(channel_dims, parameter_gradients=2),
    "_update_running_stats": Rule(lambda call: 0),
}


def distributed_operands(call: Arguments) -> dict[str, DTensor]:
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    operands = {name: value for name, value in tensors.items() if isinstance(value, DTensor)}
    first, leader = next(iter(operands.items()))
    for name in tensors:
        if name not in operands:
            raise RuntimeError(
                f"warpnorm: {first} is a DTensor but {name} is a plain tensor; distribute both"
            )
        if operands[name].device_mesh != leader.device_mesh:
            raise RuntimeError(
                f"warpnorm: {first} is on {leader.device_mesh}, "
                f"but {name} is on {operands[name].device_mesh}"
            )
        placements = operands[name].placements
        if name.startswith("running_") and not all(p.is_replicate() for p in placements):
            raise RuntimeError(f"warpnorm: {name} must be replicated, but is placed {placements}")
    return operands


def first_free_shard(placements: Sequence[Placement], free_dims: int) -> Placement:
    return next((p for p in placements if type(p) is Shard and p.dim < free_dims), Replicate())


def local_part(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    # This runs below autograd, where torch 2.11 cannot redistribute a tensor that requires grad.
    return cast(DTensor, tensor.detach()).redistribute(placements=placements).to_local()


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def as_tuple(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else (results,)


@never_compiled
def dispatch(rule: Rule, cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    call = dict(zip((argument.name for argument in parameters_of(op)), args, strict=True))
    operands = distributed_operands(call)
    # This checks the call alike on every rank, and gives the results' global shapes.
    wholes = as_tuple(op(**call | {name: on_meta(tensor) for name, tensor in operands.items()}))

    # One placement for each dimension of the mesh. Saved operands lead a gradient's own.
    divided = [name for name in operands if name not in PARAMETERS]
    divided.sort(key=lambda name: name.startswith("grad_"))
    mesh, last_dim = operands[divided[0]].device_mesh, operands[divided[0]].dim() - 1
    layout = [
        first_free_shard(placements, rule.free_dims(call))
        for placements in zip(*(operands[name].placements for name in divided), strict=True)
    ]
    # Only an activation has its last dimension free, and its bias then divides too.
    shared = [Shard(0) if p.is_shard(last_dim) else Replicate() for p in layout]
    summed = [
        Shard(0) if p.is_shard(last_dim) else Partial() if p.is_shard() else p for p in layout
    ]

    if mesh.get_coordinate() is None:  # this rank holds no part of anything
        parts = tuple(x if x is None else torch.empty(0, dtype=x.dtype) for x in wholes)
    else:
        local = {
            name: local_part(tensor, shared if name in PARAMETERS else layout)
            for name, tensor in operands.items()
        }
        parts = as_tuple(op(**call | local))

    placed = [layout] * (len(parts) - rule.parameter_gradients) + [
        summed
    ] * rule.parameter_gradients
    results = tuple(
        None
        if part is None or whole is None
        else DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())
        for part, whole, placements in zip(parts, wholes, placed, strict=True)
    )
    return results if len(results) > 1 else results[0]


for name, rule in RULES.items():
    torch.library.register_torch_dispatch(f"warpnorm::{name}", DTensor, partial(dispatch, rule))
