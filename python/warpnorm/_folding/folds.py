"""Decides from a run's readers whether a norm can be folded, and computes the new parameters."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from warpnorm._folding.norms import Norm, is_ordinary_parameter
from warpnorm._folding.readers import Product, Readers
from warpnorm._tensors import memory_of
from warpnorm._torch_internals.modules import tables_of


class CannotFold(Exception):
    """Its text follows the norm's name."""


class Folder:
    def __init__(self, model: nn.Module, readers: Readers) -> None:
        self._parameters, self._uses = readers.parameters, readers.uses
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        self._places = {module: name or "the model" for name, module in model.named_modules()}
        self._products: dict[Norm, list[Product]] = defaultdict(list)
        for name in self._parameters:
            for use in self._uses.get(name, ()):
                if isinstance(use, Product) and use.matrix == name:
                    self._products[use.norm].append(use)
        self._sharers = defaultdict(list)  # All the names that each piece of memory has.
        for prefix, module in model.named_modules():
            for name, value in (item for table in tables_of(module) for item in table.items()):
                if isinstance(value, Tensor):
                    self._sharers[memory_of(value)].append(f"{prefix}.{name}".lstrip("."))

    def layers_of(self, norm: Norm) -> tuple[str, ...]:
        return tuple(each.matrix.removesuffix(".weight") for each in self._products[norm])

    @torch.no_grad()
    def new_values(self, norm: Norm) -> list[tuple[nn.Parameter, Tensor]]:
        """They wait in the host's memory, since a device may have no room for a second copy."""
        self._check_readers(norm)
        values = []
        for name, exact in self._exact_values(norm):
            parameter = self._parameters[name]
            value = exact.to("cpu", parameter.dtype)
            if not value.isfinite().all():
                raise CannotFold(f"would make {name} not finite in {parameter.dtype}")
            values.append((parameter, value))
        return values

    def _check_readers(self, norm: Norm) -> None:
        if norm.reason:
            raise CannotFold(norm.reason)
        if not norm.holders:
            raise CannotFold("is not called")
        if not self._products[norm]:
            raise CannotFold("is read by no linear layer")
        # Such as an expert that got no token, or a head that another call would use.
        beside = (each for holder in norm.holders for each in holder.modules())
        for module in beside:
            for parameter in module.parameters(recurse=False):
                could_read = parameter.dim() > 1 and norm.width in parameter.shape
                name = self._names[parameter]
                if could_read and name not in self._uses and not isinstance(module, nn.Embedding):
                    raise CannotFold(f"may be read by {name}, which this call does not use")

    def _exact_values(self, norm: Norm) -> Iterator[tuple[str, Tensor]]:
        """In float64, so that each is rounded once."""
        scale = None if norm.weight is None else norm.weight.double() + norm.offset
        shift = norm.bias.double() if norm.bias is not None and norm.bias.any() else None
        if shift is not None and norm.is_dropped:
            raise CannotFold("has a bias that dropout drops in training")
        for parameter in norm.parameters:
            neutral = 1 - norm.offset if parameter is norm.weight else 0
            yield (
                self._own(self._names[parameter], norm.module),
                torch.full_like(parameter, neutral),
            )
        for product in self._products[norm]:
            matrix = self._parameters[self._own(product.matrix, product)]
            features_last = matrix.double().movedim(product.dim, 1)
            if scale is not None:
                scaled = features_last * scale.to(matrix.device)
                yield product.matrix, scaled.movedim(1, product.dim)
            if shift is not None:
                if product.bias is None:
                    raise CannotFold(f"has a bias, and none goes with {product.matrix} to take it")
                bias = self._parameters[self._own(product.bias, product)]
                yield product.bias, bias.double() + features_last @ shift.to(matrix.device)

    def _own(self, name: str, use: Product | nn.Module) -> str:
        """The parameter's name, if a change to it would reach nothing but this use."""
        parameter = self._parameters[name]
        if not is_ordinary_parameter(parameter) or 0 in parameter.stride():
            raise CannotFold(f"would change {name}, which is not a plain floating-point parameter")
        if len(sharers := self._sharers[memory_of(parameter)]) > 1:
            raise CannotFold(f"would change {' and '.join(sharers)}, which are tied")
        for other in self._uses.get(name, set()) - {use}:
            if isinstance(other, Product):
                raise CannotFold(
                    f"would change {name}, which serves {other.norm.name} in another product"
                )
            raise CannotFold(
                f"would change {name}, which {self._places[other]} uses on something else"
            )
        return name
