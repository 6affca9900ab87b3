"""Norms of `[N, C, ...]` tensors, and the sum and the activation that may follow them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import _recomputing, functional
from warpnorm._fusing.effects import STATISTICS
from warpnorm._fusing.fusion import Declined, Derived, Fusion
from warpnorm._fusing.operands import (
    addends,
    normalized_dims,
    only_reader,
    permutation,
    whole_weight,
)
from warpnorm._fusing.sites import Site
from warpnorm._fusing.spellings import bind, channel_norm_arguments, is_fused, op_of
from warpnorm._fusing.values import example, inverse
from warpnorm._ops.kinds import KINDS

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channel_norm(node: Node) -> Fusion | None:
    """One of torch's functions."""
    op, arguments = op_of(node), channel_norm_arguments(node)
    if op is None or arguments is None:
        return None
    if any(getattr(example(arguments.get(name)), "requires_grad", 0) for name in STATISTICS):
        raise Declined("has running statistics that require a gradient")
    return Fusion(getattr(functional, op.name), arguments, [node])


def frozen_batch_norm(site: Site) -> Fusion | None:
    """`x * scale + shift`, with one of each for a channel."""
    if example(site.input).ndim < 4 or example(site.input).dtype != example(site.root).dtype:
        return None
    for scale, shift in site.weights_and_biases(site.x, (1,)):
        if scale is not None and shift is not None:
            arguments = {"input": site.input, "weight": scale, "bias": shift}
            return site.replaced_by(scale_and_shift, arguments)
    return None


def scale_and_shift(input: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    weight, bias = weight.flatten(), bias.flatten()
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return functional.batch_norm(input, mean, variance, weight, bias, eps=0, **options)


def batch_norm_then_add(node: Node) -> Fusion | None:
    """`batch_norm(input) + residual`. Of two norms the later takes the sum, so neither moves."""
    earlier, later = sorted(addends(node) or (node, node))
    for norm, residual in ((later, earlier), (earlier, later)):
        if (
            norm is not residual
            and norm.target in (functional.batch_norm, scale_and_shift)
            and norm.kwargs.get("activation") is norm.kwargs.get("residual") is None
            and only_reader(norm) is node
            and example(norm).dtype == example(node).dtype
        ):
            return Fusion(norm.target, norm.kwargs | {"residual": residual}, [node], [norm])
    return None


def norm_then_activation(node: Node) -> Fusion | None:
    """`kind(norm(input))`"""
    if (op := op_of(node)) and op.name in KINDS and (call := bind(node, op.name, "input")):
        norm, kind = call.input, op.name
    elif is_fused(node) and (activation := bind(node, "activation", "input kind")):
        norm, kind = activation.input, activation.kind
    else:
        return None
    if not is_channel_norm(norm) or norm.kwargs.get("activation") is not None:
        return None
    if kind not in KINDS or not KINDS[kind].follows_norms:
        return None
    return Fusion(norm.target, norm.kwargs | {"activation": kind}, [node], [norm])


def block_end(node: Node) -> Fusion | None:
    """`relu(norm(input) + shortcut)`, where the norm took in no sum. Only `recompute` gains."""
    if not (relu := bind(node, "relu", "input")) or not (terms := addends(relu.input)):
        return None
    dtype = torch.promote_types(*(example(term).dtype for term in terms))
    if not any(map(is_channel_norm, terms)) or example(node).dtype != dtype:
        return None
    return Fusion(end_block, {"input": terms[0], "residual": terms[1]}, [node], [relu.input])


def end_block(input: Tensor, residual: Tensor) -> Tensor:
    return _recomputing.remakeable(_relu_of_sum, input, residual)


def _relu_of_sum(input: Tensor, residual: Tensor) -> Tensor:
    return (input + residual).relu_()


def is_channel_norm(node: Any) -> bool:
    norms = (functional.group_norm, functional.batch_norm, functional.instance_norm)
    return isinstance(node, Node) and node.target in (*norms, scale_and_shift)


def permuted_row_norm(norm: Node) -> Fusion | None:
    """A row norm between two permutes, which move the channels to the end and back."""
    if not is_fused(norm) or norm.target not in (functional.layer_norm, functional.rms_norm):
        return None
    moved: Any = norm.kwargs["input"]
    rank, result = example(moved).ndim, only_reader(norm)
    order = [0, *range(2, rank), 1]
    if rank < 3 or (permutation(moved), permutation(result)) != (order, inverse(order)):
        return None
    assert result is not None
    if len(normalized_dims(norm)) > 1 or example(norm).dtype != example(moved).dtype:
        return None
    if norm.kwargs.get("round_before_scale"):
        return None
    steps = [norm]
    if (op := op_of(copy := only_reader(result))) and op.name == "contiguous":
        steps, result = [norm, result], copy
    formats = (torch.contiguous_format, _CHANNELS_LAST.get(rank, torch.contiguous_format))
    format = next((f for f in formats if example(result).is_contiguous(memory_format=f)), None)
    if format is None:
        return None

    input = moved.args[0]
    if not example(input).is_contiguous(memory_format=format):
        input = Derived(Tensor.contiguous, (input,), {"memory_format": format})  # The op keeps it.
    arguments = {"input": input, "weight": whole_weight(norm)}
    arguments |= {key: norm.kwargs[key] for key in ("bias", "eps") if key in norm.kwargs}
    centered = norm.target is functional.layer_norm
    function: Any = (
        functional.channels_first_layer_norm if centered else functional.channels_first_rms_norm
    )
    return Fusion(function, arguments, [result], steps, bypassed=[moved])  # type: ignore[list-item]
