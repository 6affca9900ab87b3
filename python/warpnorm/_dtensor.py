"""Runs the fused ops on DTensors. `_dtensor_loader` imports this module, which registers them.

Each family of kernels has free dimensions, along which its work divides into independent parts. A
shard along one of those is computed where it lies, and any other placement is replicated first. How
each operand divides follows from the extent that its step declares in csrc/core/steps.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from warpnorm._torch_internals.dynamo import never_compiled
from warpnorm._torch_internals.ops import parameters_of

Arguments = dict[str, Any]
Layout = Sequence[Placement]  # One placement for each dimension of the mesh.


# The arguments of `_fused` and `_fused_gradients` that hold a step's operands, in its order.
SLOTS = ("input", *"abcdef")


def free_dims(family: str, call: Arguments) -> Sequence[int]:
    rank = call["input"].dim()
    return {
        "rows": range(rank - call["size"]),
        "channels_first": [0, *range(2, rank)],
        "channels": [0] if call["form"] == "group" else [],
        "pointwise": range(rank if call["form"] == "apart" else rank - 1),
        "rotary": range(rank - 1),
    }[family]


def distributed(tensors: dict[str, Tensor], names: dict[str, str]) -> DeviceMesh:
    """The mesh of `tensors`, which must all be on one. `names` are what users call them."""
    first, leader = next((key, x) for key, x in tensors.items() if isinstance(x, DTensor))
    for key, tensor in tensors.items():
        one, other = names.get(first, first), names.get(key, key)
        if not isinstance(tensor, DTensor):
            raise RuntimeError(
                f"warpnorm: {one} is a DTensor but {other} is a plain tensor; distribute both"
            )
        if tensor.device_mesh != leader.device_mesh:
            raise RuntimeError(
                f"warpnorm: {one} is on {leader.device_mesh}, "
                f"but {other} is on {tensor.device_mesh}"
            )
    return leader.device_mesh


def shared_layout(layout: Layout, rank: int, operand: Tensor, otherwise: Placement) -> Layout:
    """For an operand that broadcasts to an input of that rank and layout."""

    def follow(placement: Placement) -> Placement:
        if not isinstance(placement, Shard):
            return placement
        dim = placement.dim - rank + operand.dim()
        varies = 0 <= dim < operand.dim() and operand.shape[dim] != 1
        return Shard(dim) if varies else otherwise

    return [follow(placement) for placement in layout]


def part_key(key: Tensor, mesh: DeviceMesh, layout: Layout) -> Tensor:
    """A key that replicas share and that differs between shards, however the ranks are seeded.

    Replicas take the key of the first among them. Shards need not agree, and so exchange nothing.
    """
    among_replicas = [Replicate() if placement.is_shard() else Shard(0) for placement in layout]
    key = DTensor.from_local(key, mesh, among_replicas).full_tensor()[:1]
    index = 0
    for size, place, placement in zip(mesh.shape, mesh.get_coordinate() or (), layout, strict=True):
        index = index * size + (place if placement.is_shard() else 0)
    return key ^ (index * 0x9E3779B97F4A7C15 % 2**63)  # far apart in both halves


def local_part(tensor: Tensor, placements: Layout) -> Tensor:
    # This runs below autograd, where torch 2.11 cannot redistribute a tensor that requires grad.
    return cast(DTensor, tensor.detach()).redistribute(placements=placements).to_local()


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def named(op: Any, args: Sequence[Any]) -> tuple[Arguments, dict[str, Tensor]]:
    # The dispatcher leaves out the last argument if it has its default.
    call = dict(zip((argument.name for argument in parameters_of(op)), args, strict=False))
    return call, {name: value for name, value in call.items() if isinstance(value, Tensor)}


@never_compiled
def dispatch(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    call, tensors = named(op, args)
    family, names, declared = torch.ops.warpnorm._declaration(call["step"])
    known = dict.fromkeys(("branch", "grad_output", "grad_summed", "stats"), "element")
    known |= zip(SLOTS, declared, strict=False)
    extents = {name: known[name] for name in tensors}
    operands = {name: tensors[name] for name in tensors if extents[name] != "key"}
    mesh = distributed(operands, dict(zip(SLOTS, names, strict=False)))
    # This checks the call alike on every rank, and gives the results' global shapes.
    wholes = op(**call | {name: on_meta(tensor) for name, tensor in tensors.items()})

    # Saved operands lead a gradient's own. A mask is drawn again only under forward's layout.
    backward, rank = "grad_output" in call, call["input"].dim()
    leaders = [name for name in operands if extents[name] == "element"]
    leaders.sort(key=lambda name: name.startswith("grad_"))
    if backward and "key" in extents.values():
        leaders = ["input"]
    free = free_dims(family, call)
    layout = [
        next((p for p in placements if type(p) is Shard and p.dim in free), Replicate())
        for placements in zip(*(call[name].placements for name in leaders), strict=True)
    ]

    def layout_of(extent: str, tensor: Tensor, otherwise: Placement) -> Layout:
        if extent == "element":
            return layout
        # A channel's parameters lie along dimension 1.
        return shared_layout(
            layout, 2 if family.startswith("channels") else rank, tensor, otherwise
        )

    if mesh.get_coordinate() is None:  # this rank holds no part of anything
        parts = tuple(x if x is None else torch.empty(0, dtype=x.dtype) for x in wholes)
    else:
        local = {
            name: local_part(tensor, layout_of(extents[name], tensor, Replicate()))
            if name in operands
            else part_key(tensor, mesh, layout)
            for name, tensor in tensors.items()
        }
        parts = op(**call | local)

    def assembled(index: int, part: Tensor | None, whole: Tensor | None) -> Tensor | None:
        if part is None or whole is None:
            return None
        extent = declared[index] if backward else "element"
        placements = layout_of(extent, whole, Partial())
        return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())

    return tuple(map(assembled, range(len(parts)), parts, wholes))


@never_compiled
def update_running_stats(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    """Every rank updates its own copy, from the statistics of all samples."""
    call, tensors = named(op, args)
    mesh = distributed(tensors, {})
    for name in ("running_mean", "running_var"):
        placements = call[name].placements
        if not all(placement.is_replicate() for placement in placements):
            raise RuntimeError(f"warpnorm: {name} must be replicated, but is placed {placements}")
    op(**call | {name: on_meta(tensor) for name, tensor in tensors.items()})
    if mesh.get_coordinate() is not None:
        everywhere = [Replicate()] * mesh.ndim
        op(**call | {name: local_part(tensor, everywhere) for name, tensor in tensors.items()})


torch.library.register_torch_dispatch("warpnorm::_fused", DTensor, dispatch)
torch.library.register_torch_dispatch("warpnorm::_fused_gradients", DTensor, dispatch)
torch.library.register_torch_dispatch(
    "warpnorm::_update_running_stats", DTensor, update_running_stats
)
