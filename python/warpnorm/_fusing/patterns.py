"""The table of patterns. `patch` and the backend both apply all of it.

A formula's pattern looks at the form of a site. A call's pattern looks at one node, which may be
the result of an earlier pattern. Each proposes a `Fusion`, and `rewrite` decides if that is safe.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing import formulas
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import (
    HALVES,
    example,
    is_float_tensor,
    memory_order,
    same_shape,
    same_sizes,
)
from warpnorm._torch_internals import base_of

_CURVES = ("relu", "erf", "tanh", "exp")  # Each activation has one.


@dataclass
class Fusion:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    results: list[Node]  # The nodes whose values the function returns.
    steps: list[Node] = field(default_factory=list)  # Those that go with them.
    order: list[int] | None = None  # The input is permuted so, and the result back.
    numbers: list[Any] = field(default_factory=list)  # As for a site.
    bypassed: list[Node] = field(default_factory=list)


@dataclass
class Derived:
    """An argument that takes a node of its own."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Declined(Exception):
    """The formula is known, but fusing it would not pay. The argument is the reason."""


def _replacing(site: Site, function: Callable[..., Any], **arguments: Any) -> Fusion:
    return Fusion(
        function, arguments, [site.root], list(site.steps), None, site.numbers, site.bypassed
    )


# ---- Formulas ----


def row_norm(site: Site) -> Fusion | None:
    """`xhat * (weight + offset) + bias`, over the dimensions that are innermost in memory."""
    bases = site.form.atoms("base")
    variance = bases[0].argument if len(bases) == 1 else None
    if variance is None or variance.constant < 0 or not (means := variance.atoms("mean")):
        return None
    dims, eps, centered = means[0].detail, variance.constant, len(means) > 1
    xhat = formulas.normalised(site.x, dims, centered, eps)
    roles = [pair for pair in _weights_and_biases(site, xhat, dims) if centered or pair[1] is None]
    if not roles:
        return None
    weight, bias = roles[0]

    order = memory_order(example(site.root))
    if tuple(order[-len(dims) :]) != dims:
        order = sorted(order)  # The last dimensions are worth a copy. Others take two.
        if tuple(order[-len(dims) :]) != dims:
            raise Declined("normalises a dimension that is not innermost: use channels-last")
    scale, offset = (None, 0.0) if weight is None else _without_offset(site, weight)
    arguments: dict[str, Any] = {
        "input": site.input,
        "normalized_shape": _shape(site.input, scale, dims),
        "weight": _squeezed(scale, site, dims),
        "eps": eps,
        "weight_offset": offset,
        "out_dtype": example(site.root).dtype,
    }
    if centered:
        arguments["bias"] = _squeezed(bias and site.uncast(bias), site, dims)
    else:
        rounded = (example(node).dtype for node, form in site.steps.items() if form == xhat)
        arguments["round_before_scale"] = weight is not None and any(t in HALVES for t in rounded)
    fusion = _replacing(
        site, functional.layer_norm if centered else functional.rms_norm, **arguments
    )
    fusion.order = None if order == sorted(order) else order
    return fusion


def activation(site: Site) -> Fusion | None:
    """`kind(x)`. ReLU alone is one kernel already, and torch's saves less for backward."""
    kind = kind_of(site)
    if kind is None or kind == "relu" or any("reads_as" in step.meta for step in site.steps):
        return None
    input: Any = site.input
    if example(input).dtype != (dtype := example(site.root).dtype):
        if any(op and op.name == "cast" for op in map(op_of, site.steps)):
            return None
        input = Derived(Tensor.to, (input, dtype))  # CUDA's autocast widens a power.
    return _replacing(site, functional.activation, input=input, kind=kind)


def gate(site: Site) -> Fusion | None:
    """`kind(x) * up`"""
    if len(site.others) != 1 or not same_shape(up := site.others[0], site.input):
        return None
    if (kind := kind_of(site, up)) is None:
        return None
    for operand in (site.uncast(up), up):
        dtype = torch.promote_types(example(site.input).dtype, example(operand).dtype)
        if dtype == example(site.root).dtype:
            return _replacing(
                site, functional.gated_activation, gate=site.input, up=operand, kind=kind
            )
    return None


def frozen_batch_norm(site: Site) -> Fusion | None:
    """`x * scale + shift`, with one of each for a channel."""
    if example(site.input).ndim < 4 or example(site.input).dtype != example(site.root).dtype:
        return None
    for scale, shift in _weights_and_biases(site, site.x, (1,)):
        if scale is not None and shift is not None:
            return _replacing(site, scale_and_shift, input=site.input, weight=scale, bias=shift)
    return None


def scale_and_shift(
    input: Tensor, weight: Tensor, bias: Tensor, activation: str | None = None
) -> Tensor:
    weight, bias = weight.flatten(), bias.flatten()
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return functional.batch_norm(input, mean, variance, weight, bias, eps=0, activation=activation)


def kind_of(site: Site, up: Node | None = None) -> str | None:
    if len(site.others) != (up is not None) or not any(map(site.form.atoms, _CURVES)):
        return None
    for kind, formula in formulas.ACTIVATIONS.items():
        if site.form == formulas.affine(formula(site.x), site.tensor(up), None):
            return kind
    return None


def _weights_and_biases(site: Site, xhat: Any, dims: formulas.Dims) -> Iterator[tuple[Any, Any]]:
    """The weights and biases along `dims` for which the form is `xhat * weight + bias`."""
    shape = [size if dim in dims else 1 for dim, size in enumerate(example(site.input).shape)]
    for node in site.others:
        if not same_sizes([1] * (len(shape) - example(node).ndim) + [*example(node).shape], shape):
            return
    for weight, bias in permutations([*site.others, None, None][:2]):
        if site.form == formulas.affine(xhat, site.tensor(weight), site.tensor(bias)):
            yield weight, bias


def _without_offset(site: Site, weight: Node) -> tuple[Node, float]:
    weight = site.uncast(weight)
    op = op_of(weight)
    if op and op.name == "add" and not op.kwargs and not op.in_place:
        for tensor, offset in permutations(op.args[:2]):
            if is_float_tensor(tensor) and isinstance(offset, (int, float)):
                site.bypassed.append(weight)
                return site.uncast(tensor), float(offset)
    return weight, 0.0


def _shape(input: Node, weight: Node | None, dims: Sequence[int]) -> Any:
    """`normalized_shape`, read when the graph runs."""
    if weight is not None and example(weight).ndim == len(dims):
        return Derived(getattr, (weight, "shape"))
    return [Derived(Tensor.size, (input, dim)) for dim in dims]


def _squeezed(parameter: Node | None, site: Site, dims: formulas.Dims) -> Node | Derived | None:
    if parameter is None or example(parameter).ndim == len(dims):
        return parameter
    return Derived(Tensor.reshape, (parameter, _shape(site.input, None, dims)))


# ---- Calls ----

_WATCH_GRADIENT = ("register_hook", "retain_grad")
_STATISTICS = ("running_mean", "running_var")
_MODE = ("momentum", "eps", "cudnn_enabled")
# The parameters of torch.nn.functional's function, and of torch's own.
_CHANNEL_NORMS: dict[str, Any] = {
    "group_norm": 2 * [("input", "num_groups", "weight", "bias", "eps", "cudnn_enabled")],
    "batch_norm": [
        ("input", *_STATISTICS, "weight", "bias", "training", *_MODE),
        ("input", "weight", "bias", *_STATISTICS, "training", *_MODE),
    ],
    "instance_norm": [
        ("input", *_STATISTICS, "weight", "bias", "use_input_stats", *_MODE),
        ("input", "weight", "bias", *_STATISTICS, "use_input_stats", *_MODE),
    ],
    "weight_norm": 2 * [("v", "g", "dim")],
}


def channel_norm(node: Node) -> Fusion | None:
    op = op_of(node)
    if op is None or op.name not in _CHANNEL_NORMS:
        return None
    names = _CHANNEL_NORMS[op.name][node.target is not getattr(torch.nn.functional, op.name, None)]
    arguments = dict(zip(names, op.args, strict=False)) | op.kwargs
    arguments.pop("cudnn_enabled", None)
    if any(getattr(example(arguments.get(name)), "requires_grad", 0) for name in _STATISTICS):
        raise Declined("has running statistics that require a gradient")
    return Fusion(getattr(functional, op.name), arguments, [node])


def norm_then_activation(node: Node) -> Fusion | None:
    norm: Any
    kind: Any
    if (op := op_of(node)) and op.name == "relu":
        norm, kind = op.input, "relu"
    elif node.target is functional.activation and node.kwargs.get("bias") is None:
        norm, kind = node.kwargs["input"], node.kwargs["kind"]
    else:
        return None
    if not is_channel_norm(norm) or norm.kwargs.get("activation") is not None:
        return None
    if kind not in ("relu", "gelu", "silu"):
        return None
    return Fusion(norm.target, norm.kwargs | {"activation": kind}, [node], [norm])


def is_channel_norm(node: Any) -> bool:
    norms = (functional.group_norm, functional.batch_norm, functional.instance_norm)
    return isinstance(node, Node) and node.target in (*norms, scale_and_shift)


def packed_gate(node: Node) -> Fusion | None:
    """Halves that are read in place get one gradient, which spares backward a concatenation."""
    if node.target is not functional.gated_activation:
        return None
    halves: Any = [node.kwargs["gate"], node.kwargs.get("up")]
    (whole, first, cut), (other, second, _) = map(_half, halves)
    if whole is None or whole is not other or (first, second) != (0, 1):
        return None
    steps = list(dict.fromkeys([*halves, *cut]))
    return Fusion(
        functional.gated_activation, node.kwargs | {"gate": whole, "up": None}, [node], steps
    )


def _half(node: Node | None) -> tuple[Node | None, int | None, list[Node]]:
    """The tensor of whose last dimension the node is a half, which half, and any node between."""
    if node is None or node.target is not operator.getitem:
        return None, None, []
    source: Any = node.args[0]
    op = op_of(source)
    whole = (
        op.input if op and op.name in ("chunk", "split") and not is_float_tensor(source) else source
    )
    part, all = example(node), example(whole)
    if is_float_tensor(whole) and part.ndim and same_sizes(part.stride(), all.stride()):
        *rows, width = part.shape
        for index in (0, 1):
            expected = [*rows, 2 * width, part.storage_offset() - index * width * part.stride(-1)]
            if (
                same_sizes([*all.shape, all.storage_offset()], expected)
                and base_of(part) is not part
            ):
                return whole, index, [] if whole is source else [source]
    return None, None, []


def add_then_norm(node: Node) -> Fusion | None:
    functions: dict[Any, Any] = {
        functional.layer_norm: functional.add_layer_norm,
        functional.rms_norm: functional.add_rms_norm,
    }
    summed: Any = node.kwargs.get("input") if is_fused(node) else None
    if (operands := addends(summed)) is None or node.target not in functions:
        return None
    # The fused op's `summed` is no ancestor of its norm, so its own gradient lacks the norm's part.
    is_seen = any(user.op == "output" or user.target in _WATCH_GRADIENT for user in summed.users)
    if is_seen and example(summed).requires_grad:
        raise Declined("follows a sum whose gradient may be asked for")
    input, residual = sorted(operands, key=lambda addend: example(addend).dtype.itemsize)
    in_play = [
        example(each).dtype for each in (node, *node.all_input_nodes) if is_float_tensor(each)
    ]
    if example(residual).dtype != example(summed).dtype or (
        node.kwargs.get("round_before_scale") and example(input).dtype not in in_play
    ):
        return None
    arguments: Any = node.kwargs | {"input": input, "residual": residual}
    rank = len(example(arguments["normalized_shape"]) or arguments["normalized_shape"])
    arguments["normalized_shape"] = _shape(input, arguments.get("weight"), range(-rank, 0))
    arguments["out_dtype"] = example(node).dtype
    return Fusion(functions[node.target], arguments, [node, summed])


def addends(node: Any) -> tuple[Any, ...] | None:
    """The operands of a plain sum of two tensors of one shape."""
    op = op_of(node)
    if op and op.name == "add" and not op.kwargs and len(op.args) == 2:
        return op.args if all(is_float_tensor(a) and same_shape(a, node) for a in op.args) else None
    return None


FORMULAS = (row_norm, gate, activation, frozen_batch_norm)
CALLS = (channel_norm, norm_then_activation, packed_gate, add_then_norm)
