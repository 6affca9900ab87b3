"""`F.normalize` over the last dimension, which is an RMSNorm with a floor and a constant weight."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.operands import number, only_reader, scaling, unclamp
from warpnorm._fusing.spellings import bind, op_of, works_in_place
from warpnorm._fusing.values import example, is_float_tensor, is_guess, memory_order, same_sizes
from warpnorm._ops.stock import cast


def unit_rows(node: Node) -> Fusion | None:
    """`x / max(length, eps)`, and the numbers and the one weight that then multiply it."""
    fusion = Fusion(normalize, {}, [node])
    if (found := _normalized(node, fusion)) is None:
        return None
    input, power, dim, eps = found
    if power != 2 or not is_float_tensor(input) or example(input).ndim < 2:
        return None
    value, dims = example(input), list(dim) if isinstance(dim, (list, tuple)) else [dim]
    if dims not in ([-1], [value.ndim - 1]):
        return None
    if example(node).dtype != value.dtype:
        raise Declined(f"returns {example(node).dtype} for {value.dtype}")
    # Below these, torch rounds eps to 0, or the op its square.
    if eps and not eps >= max(1e-15, torch.finfo(value.dtype).tiny):
        raise Declined(f"has an eps that is too small for {value.dtype}")
    fusion.arguments = {"input": input, "weight": None, "gain": 1.0, "eps": eps}
    while (reader := only_reader(fusion.results[0])) and _take_in(reader, fusion):
        fusion.steps.append(fusion.results[0])
        fusion.results = [reader]
    if isinstance(value.size(-1), torch.SymInt):  # A compiler would fix it, as part of `eps`.
        fusion.numbers.append(value.size(-1))
    order = memory_order(example(fusion.results[0]))
    fusion.order = order if order != sorted(order) and order[-1] == value.ndim - 1 else None
    return fusion


def _normalized(node: Node, fusion: Fusion) -> tuple[Any, Any, Any, float] | None:
    """The arguments of `F.normalize`, from a call of it or from its formula."""
    if call := bind(node, "normalize", "input", p=2, dim=1, eps=1e-12, out=None):
        eps = number(call.eps, fusion.numbers)
        return (call.input, call.p, call.dim, eps) if call.out is None else None
    if not (divide := bind(node, "div", "input other")) or not is_float_tensor(
        divisor := divide.other
    ):
        return None
    if (op := op_of(divisor)) and op.name == "expand_as" and op.args[1:] == (divide.input,):
        fusion.steps.append(divisor)
        divisor = op.input
    length, floor, ceiling = unclamp(divisor, fusion.steps, fusion.numbers)
    fusion.steps.append(length)
    call = bind(length, "norm", "input", p=2, dim=None, keepdim=False)
    call = call or bind(length, "vector_norm", "input", ord=2, dim=None, keepdim=False)
    if not (call and call.input is divide.input and call.keepdim is True and ceiling is None):
        return None
    return call.input, call.p if hasattr(call, "p") else call.ord, call.dim, floor or 0.0


def _take_in(reader: Node, fusion: Fusion) -> bool:
    """Adds the reader's factor to the arguments, if it is a number or the weight."""
    last, arguments, assumed = fusion.results[0], fusion.arguments, list[Any]()
    product = scaling(reader, assumed)
    if not product or product.input is not last or works_in_place(reader) or is_guess(reader):
        return False
    if example(reader).dtype != example(last).dtype:
        return False
    if not isinstance(factor := product.factor, Node):
        arguments["gain"] *= factor
    elif arguments["weight"] is None and same_sizes(
        example(factor).shape, example(last).shape[-1:]
    ):
        arguments["weight"] = factor
    else:
        return False
    fusion.numbers += assumed
    return True


def normalize(input: Tensor, weight: Tensor | None, gain: float, eps: float) -> Tensor:
    """Only the channels-first op has a floor. It takes adjacent channels as a row, in place."""
    width, wide = input.size(-1) or 1, torch.promote_types(input.dtype, torch.float32)
    if weight is None:
        weight = input.new_full(input.shape[-1:], gain / width**0.5, dtype=wide)
    else:
        weight = weight.to(wide) * (gain / width**0.5)
    channels, floor = input.movedim(-1, 1), eps**2 / width
    normed = functional.channels_first_rms_norm(channels, weight, floor, eps_is_floor=True)
    return cast(normed.movedim(1, -1), input.dtype)  # Autocast may have widened it.
