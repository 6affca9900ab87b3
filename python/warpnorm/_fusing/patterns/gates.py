"""Activations, and gates: `kind(gate) * up`, which may be clamped, offset and packed."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing import formulas
from warpnorm._fusing.fusion import Derived, Fusion
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import uncast, unclamp, without_offset
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import bind, is_fused, op_of
from warpnorm._fusing.values import HALVES, example, is_float_tensor, same_shape, same_sizes
from warpnorm._ops.kinds import KINDS
from warpnorm._torch_internals.autograd import base_of


def kind_of(site: Site, up: Node | None = None) -> str | None:
    if len(site.others) != (up is not None) or formulas.CURVES.isdisjoint(site.form.curves()):
        return None
    for name, kind in KINDS.items():
        if site.form == formulas.affine(kind.formula(site.x), site.tensor(up), None):
            return name
    return None


def activation(site: Site) -> Fusion | None:
    """`kind(x)`"""
    kind = kind_of(site)
    is_one_call = any(is_fused(step) or notes(step).reads_as for step in site.steps)
    if kind is None or not KINDS[kind].gains_alone or is_one_call:
        return None
    input: Any = site.input
    if example(input).dtype != (dtype := example(site.root).dtype):
        if any(op and op.name == "cast" for op in map(op_of, site.steps)):
            return None
        input = Derived(Tensor.to, (input, dtype))  # CUDA's autocast widens a power.
    return site.replaced_by(functional.activation, {"input": input, "kind": kind})


def gate(site: Site) -> Fusion | None:
    """`kind(x) * up`"""
    if len(site.others) != 1 or not same_shape(up := site.others[0], site.input):
        return None
    kind = kind_of(site, up)
    # `x * sigmoid(f(x))` is an activation that warpnorm does not have.
    if kind is None or (kind == "sigmoid" and _is_function_of(site.input, uncast(up, []))):
        return None
    for operand in (uncast(up, site.bypassed), up):
        dtype = torch.promote_types(example(site.input).dtype, example(operand).dtype)
        if dtype == example(site.root).dtype:
            arguments = {"gate": site.input, "up": operand, "kind": kind}
            return site.replaced_by(functional.gated_activation, arguments)
    return None


def _is_function_of(node: Node, x: Node, depth: int = 5) -> bool:
    op = op_of(node)
    is_pointwise = op is not None and (op.name in formulas.ELEMENTWISE or op.name == "cast")
    sources = node.all_input_nodes if is_pointwise and depth else []
    return node is x or any(_is_function_of(source, x, depth - 1) for source in sources)


def glu(node: Node) -> Fusion | None:
    """torch's function, whose gate is the second half."""
    if not (given := bind(node, "glu", "input", dim=-1)) or not is_float_tensor(given.input):
        return None
    halves = Derived(Tensor.chunk, (given.input, 2, given.dim))
    up, gate = (Derived(operator.getitem, (halves, index)) for index in (0, 1))
    return Fusion(functional.gated_activation, {"gate": gate, "up": up, "kind": "sigmoid"}, [node])


def is_bare_gate(node: Any) -> bool:
    """Whether it is a fused gate on two tensors, with no limit and no offset."""
    return _is_unclamped_gate(node) and not node.kwargs.get("up_offset")


def _is_unclamped_gate(node: Any) -> bool:
    return (
        isinstance(node, Node)
        and node.target is functional.gated_activation
        and node.kwargs.get("up") is not None
        and node.kwargs.get("limit") is None
    )


def offset_gate(node: Node) -> Fusion | None:
    """`kind(gate) * (up + offset)`"""
    if not is_bare_gate(node):
        return None
    given: Any = node.kwargs
    steps: list[Node] = []
    up, offset = without_offset(given["up"], steps)
    if not offset or example(up).dtype != example(given["up"]).dtype:
        return None
    arguments = given | {"up": up, "up_offset": offset}
    return Fusion(functional.gated_activation, arguments, [node], steps)


def clamped_gate(node: Node) -> Fusion | None:
    """`kind(min(gate, limit)) * clamp(up, -limit, limit)`"""
    if not _is_unclamped_gate(node):
        return None
    given: Any = node.kwargs
    steps: list[Node] = []
    assumed: list[Any] = []
    gate, floor, limit = unclamp(given["gate"], steps, assumed)
    up, *bounds = unclamp(given["up"], steps, assumed)
    if floor is not None or limit is None or not 0 < limit < 2**15 or bounds != [-limit, limit]:
        return None
    # torch rounds the limit to a half type, and the kernel does not.
    halves = {example(gate).dtype, example(up).dtype}.intersection(HALVES)
    if any(2 * math.frexp(limit)[0] % torch.finfo(dtype).eps for dtype in halves):
        return None
    arguments = given | {"gate": gate, "up": up, "limit": float(limit)}
    return Fusion(functional.gated_activation, arguments, [node], steps, numbers=assumed)


def packed_gate(node: Node) -> Fusion | None:
    """Halves that are read in place get one gradient, which spares backward a concatenation."""
    if node.target is not functional.gated_activation:
        return None
    halves: Any = [node.kwargs["gate"], node.kwargs.get("up")]
    whole, cut = _cut_from(halves[0])
    if whole is None or _cut_from(halves[1])[0] is not whole:
        return None
    for interleaved in (False, True):
        if all(_is_half(half, whole, index, interleaved) for index, half in enumerate(halves)):
            arguments = node.kwargs | {"gate": whole, "up": None, "interleaved": interleaved}
            return Fusion(functional.gated_activation, arguments, [node], [*halves, *cut])
    return None


def _cut_from(node: Node | None) -> tuple[Node | None, list[Node]]:
    """The tensor of which the node is a piece with all its rows, and any node between."""
    if node is None or node.target is not operator.getitem:
        return None, []
    source, index = node.args
    assert isinstance(source, Node)
    if not is_float_tensor(source):
        op = op_of(source)
        is_cut = op and op.name in ("chunk", "split") and is_float_tensor(op.input)
        return (op.input, [source]) if op and is_cut else (None, [])
    *rows, columns = index if isinstance(index, tuple) and index else (index,)
    is_cut = isinstance(columns, slice) and (columns.step is None or columns.stop is None)
    return (source if is_cut and all(i in (..., slice(None)) for i in rows) else None), []


def _is_half(half: Node, whole: Node, index: int, interleaved: bool) -> bool:
    part, full = example(half), example(whole)
    if not part.ndim or part.ndim != full.ndim or base_of(part) is part:
        return False
    *rows, width = part.shape
    *strides, stride = full.stride()
    start, step = (index, 2) if interleaved else (index * width, 1)
    return same_sizes(
        [*full.shape, *strides, step * stride, full.storage_offset() + start * stride],
        [*rows, 2 * width, *part.stride(), part.storage_offset()],
    )
