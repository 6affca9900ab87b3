"""LayerNorm and RMSNorm: alone, modulated, and after a residual add."""

import operator
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing import formulas
from warpnorm._fusing.algebra import Polynomial
from warpnorm._fusing.fusion import Declined, Derived, Fusion
from warpnorm._fusing.operands import (
    normalized_shape,
    uncast,
    without_offset,
)
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import (
    HALVES,
    broadcasts_by_row,
    example,
    is_float_tensor,
    is_guess,
    memory_order,
)

_VIEWS = ("getitem", "unsqueeze", "view", "reshape", "expand", "expand_as")


class _Norm(NamedTuple):
    xhat: Polynomial
    dims: formulas.Dims
    eps: float
    centered: bool
    eps_is_floor: bool = False


def _norm_in(site: Site) -> _Norm | None:
    """The norm that the form must have, if it has any."""
    bases = site.form.atoms("base")
    variance = bases[0].argument if len(bases) == 1 else None
    if variance is None or variance.constant < 0 or not (means := variance.atoms("mean")):
        return None
    dims, eps, centered = means[0].detail, variance.constant, len(means) > 1
    if variance.atoms("excess"):
        return _Norm(formulas.floored(site.x, dims, eps), dims, eps, False, eps_is_floor=True)
    return _Norm(formulas.normalised(site.x, dims, centered, eps), dims, eps, centered)


def row_norm(site: Site) -> Fusion | None:
    """`xhat * (weight + offset) + bias`"""
    if (norm := _norm_in(site)) is None or any(map(is_fused, site.steps)):
        return None
    xhat, dims, eps, centered, eps_is_floor = norm
    roles = [pair for pair in site.weights_and_biases(xhat, dims) if centered or pair[1] is None]
    if not roles:
        return None
    weight, bias = roles[0]
    if eps_is_floor:
        return _channels_first(site, norm, weight, bias)

    order = memory_order(example(site.root))
    if tuple(order[-len(dims) :]) != dims:
        order = sorted(order)  # The last dimensions are worth a copy. Others take two.
        if tuple(order[-len(dims) :]) != dims:
            return _channels_first(site, norm, weight, bias)
    scale, offset = (None, 0.0) if weight is None else without_offset(weight, site.bypassed)
    arguments: dict[str, Any] = {
        "input": site.input,
        "normalized_shape": normalized_shape(site.input, scale, dims),
        "weight": _parameter(scale, site, dims),
        "eps": eps,
        "weight_offset": offset,
        "out_dtype": example(site.root).dtype,
    }
    if centered:
        arguments["bias"] = _parameter(bias, site, dims)
    else:
        rounded = (example(node).dtype for node, form in site.steps.items() if form == xhat)
        arguments["round_before_scale"] = weight is not None and any(t in HALVES for t in rounded)
    fusion = site.replaced_by(functional.layer_norm if centered else functional.rms_norm, arguments)
    fusion.order = None if order == sorted(order) else order
    return fusion


def _channels_first(site: Site, norm: _Norm, weight: Node | None, bias: Node | None) -> Fusion:
    if norm.dims != (1,):
        raise Declined("would be a channels-first norm, were it over dimension 1")
    input: Any = site.input
    if (dtype := example(site.root).dtype) != example(input).dtype:
        if dtype.itemsize <= example(input).itemsize:
            raise Declined(f"rounds a channels-first norm to {dtype}")
        input = Derived(Tensor.to, (input, dtype))  # These ops have no `out_dtype`.
    arguments = {"input": input, "weight": _parameter(weight, site, (1,)), "eps": norm.eps}
    if norm.eps_is_floor:
        arguments["eps_is_floor"] = True
    if not norm.centered:
        return site.replaced_by(functional.channels_first_rms_norm, arguments)
    arguments["bias"] = _parameter(bias, site, (1,))
    return site.replaced_by(functional.channels_first_layer_norm, arguments)


def _parameter(node: Node | None, site: Site, dims: formulas.Dims) -> Node | Derived | None:
    """A weight or a bias, with no dimensions but `dims`."""
    if node is None or example(node := uncast(node, site.bypassed)).ndim == len(dims):
        return node
    return Derived(Tensor.reshape, (node, normalized_shape(site.input, None, dims)))


def modulated_norm(site: Site) -> Fusion | None:
    """`(xhat * weight + bias) * (1 + scale) + shift`, with a scale for each sample or token."""
    norm = _norm_in(site)
    if norm is None or norm.eps_is_floor or norm.dims != (example(site.input).ndim - 1,):
        return None
    for factor, shift, weight, bias in _modulations(site, norm):
        normed = formulas.affine(norm.xhat, site.tensor(weight), site.tensor(bias))
        if site.form == formulas.affine(normed, 1 + site.tensor(factor), site.tensor(shift)):
            scale: Any = uncast(factor, site.bypassed)
        elif site.form != formulas.affine(normed, site.tensor(factor), site.tensor(shift)) or (
            (scale := _less_one(factor, site)) is None
        ):
            continue
        arguments = {
            "input": site.input,
            "scale": scale,
            "shift": shift and uncast(shift, site.bypassed),
            "weight": _parameter(weight, site, norm.dims),
            "eps": norm.eps,
            "out_dtype": example(site.root).dtype,
        }
        if not norm.centered:
            return site.replaced_by(functional.modulated_rms_norm, arguments)
        arguments["bias"] = _parameter(bias, site, norm.dims)
        return site.replaced_by(functional.modulated_layer_norm, arguments)
    return None


def _modulations(site: Site, norm: _Norm) -> Iterator[tuple[Any, ...]]:
    """The ways in which the site's other tensors could be a factor, shift, weight and bias."""
    others = site.others
    if not all(is_guess(node) or broadcasts_by_row(node, site.input) for node in others):
        return
    shared = {None, *(node for node in others if site.lies_along(node, norm.dims))}
    for roles in dict.fromkeys(permutations([*others, *[None] * 4][:4])):
        factor, shift, weight, bias = roles
        is_residual = factor in shared and shift not in shared  # Better fused with the next norm.
        if factor and {weight, bias} <= shared and (norm.centered or not bias) and not is_residual:
            yield roles


def _less_one(factor: Node, site: Site) -> Node | Derived | None:
    """The `scale` of `1 + scale`. Any other factor would lose its small values to the 1."""
    passed: list[Node] = []
    scale, offset = without_offset(factor, passed)
    sizes = (example(node).itemsize for node in (site.input, site.root))
    if offset == 1 and example(uncast(factor, [])).itemsize >= min(sizes):
        site.bypassed += passed
        return scale
    # After a view or a coarse rounding, the 1 is taken off again, which is exact.
    source = uncast(factor, [])
    while (op := op_of(source)) and op.name in _VIEWS and is_float_tensor(op.input):
        source = uncast(op.input, [])
    return Derived(operator.sub, (factor, 1)) if without_offset(source, [])[1] == 1 else None
