"""The norms of a model. One can be folded if it is `normalised(x) * (weight + offset) + bias`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warpnorm._patching.plans import RowNorm
from warpnorm._patching.survey import obstacle, typical_plan
from warpnorm._tensors import is_in_memory, tensors_in
from warpnorm.nn import LayerNorm, RMSNorm

_OWN_FORWARDS = (LayerNorm.forward, RMSNorm.forward)


@dataclass(eq=False)
class Norm:
    name: str
    module: nn.Module
    weight: nn.Parameter | None = None
    bias: nn.Parameter | None = None
    offset: float = 0.0
    formula: RowNorm | None = None  # As `patch` reads it, unless the forward is warpnorm's.
    reason: str | None = None  # Why it cannot be folded: the first that was found.
    is_dropped: bool = False  # Whether its result meets a dropout, if only in training.
    # The modules whose own code held its result, and so might have passed it to another reader.
    holders: set[nn.Module] = field(default_factory=set)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [each for each in (self.weight, self.bias) if each is not None]

    @property
    def width(self) -> int:
        return self.parameters[0].numel()

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason


def is_ordinary_parameter(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and is_in_memory(value) and value.is_floating_point()


def examine(name: str, module: nn.Module, model: nn.Module) -> Norm:
    norm, attributes = Norm(name, module), ["weight", "bias"]
    if reason := obstacle(module):
        norm.refuse(reason)
    elif isinstance(module, (LayerNorm, RMSNorm)) and type(module).forward in _OWN_FORWARDS:
        norm.offset = module.weight_offset
    elif formula := typical_plan(module, model).row_norm:
        norm.formula, norm.offset = formula, formula.weight_offset
        attributes = [formula.weight or "", formula.bias or ""]
    else:
        norm.refuse("is not a plain LayerNorm or RMSNorm over the last dimension")
    if norm.reason is None:
        norm.weight, norm.bias = (getattr(module, each, None) for each in attributes)
        if not norm.parameters:
            norm.refuse("has no weight and no bias")
        elif not all(map(is_ordinary_parameter, norm.parameters)):
            norm.refuse("has a weight or bias that is not a plain floating-point parameter")
        elif any(each.dim() != 1 or not each.is_contiguous() for each in norm.parameters):
            norm.refuse("has a weight or bias that is not one vector")
    return norm


def followed_its_formula(norm: Norm, arguments: Any, output: Tensor) -> bool:
    """The formula is that of a typical call, and a real one may take another branch."""
    if norm.formula is None:
        return True
    inputs = list(tensors_in(arguments))
    if len(inputs) != 1 or inputs[0].shape != output.shape or not output.numel():
        return False
    normalise = F.layer_norm if norm.formula.name == "layer_norm" else F.rms_norm
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    expected = normalise(inputs[0].to(wide), [norm.width], eps=norm.formula.eps)
    if norm.weight is not None:
        expected = expected * (norm.weight.to(wide) + norm.offset)
    if norm.bias is not None:
        expected = expected + norm.bias
    rounding = max(torch.finfo(each.dtype).eps for each in (inputs[0], output, *norm.parameters))
    return bool((output - expected).abs().max() <= max(4 * rounding, 1e-3) * expected.abs().max())
