"""Sees every op of a run, and notes which of them read a norm's result or a parameter.

Tensors are followed by their memory, so a view needs no rule. Three kinds of op are understood:

    views      read nothing
    carriers   copy whole rows, as a cast or `result[:, last]` does, and the copy is followed too
    products   `rows @ matrix + bias`, into which a scale and a shift of the rows can move

Any other op that reads a result keeps its norm from being folded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from warpnorm._folding.norms import Norm
from warpnorm._tensors import memory_of, tensors_in, written_by
from warpnorm._torch_internals.ops import TorchDispatchMode, to_copy

aten = torch.ops.aten
_COPIES = (aten.clone.default, to_copy)
# These reach a tensor's memory without any op.
_EXPORTS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}


class Rows(NamedTuple):
    """Memory that holds a norm's result, with one feature after another at a distance of `step`."""

    norm: Norm
    dtype: torch.dtype
    step: int

    def are_whole_in(self, view: Tensor) -> bool:
        """Whether the view's last dimension runs through the features, from first to last."""
        width, span = self.norm.width, self.norm.width * self.step
        if (view.dtype, view.shape[-1:], view.stride()[-1:]) != (
            self.dtype,
            (width,),
            (self.step,),
        ):
            return False
        others = zip(view.shape[:-1], view.stride(), strict=False)
        reach = sum((size - 1) * (stride % span) for size, stride in others)
        return view.storage_offset() % span + reach < self.step


class Product(NamedTuple):
    """A norm's result times a parameter, plus another or nothing. Parameters go by their names."""

    norm: Norm
    matrix: str
    dim: int  # The matrix's, along which the features lie.
    bias: str | None


class Readers(TorchDispatchMode):
    def __init__(self, model: nn.Module, place: Callable[[], tuple[str, nn.Module]]) -> None:
        super().__init__()
        self.results: dict[StorageWeakRef, Rows] = {}
        self.parameters = dict(model.named_parameters())
        # For each parameter: the products, and the modules whose code reads it in any other way.
        self.uses: dict[str, set[Product | nn.Module]] = defaultdict(set)
        self.overwritten: dict[str, Tensor] = {}  # What the run found in the parameters it wrote.
        self._names = {memory_of(p): name for name, p in self.parameters.items() if memory_of(p)}
        self._place = place
        self._looking = True

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        before, self._looking = self._looking, False
        try:
            yield
        finally:
            self._looking = before

    def follow(self, norm: Norm, tensor: Tensor) -> None:
        """Takes the tensor for the norm's result, or for a copy of some of its rows."""
        memory = memory_of(tensor)
        rows = (
            Rows(norm, tensor.dtype, max(1, tensor.stride(-1))) if memory and tensor.dim() else None
        )
        if memory and rows and rows.are_whole_in(tensor):
            self.results[memory] = rows
        else:
            norm.refuse("has a result that is not a dense tensor of whole rows")

    def norms_in(self, value: Any) -> list[Norm]:
        found = map(self.results.get, map(memory_of, tensors_in(value)))  # type: ignore[arg-type]
        return [rows.norm for rows in found if rows]

    def read(self, value: Any, by: str) -> None:
        """Notes a reader into which nothing can be folded."""
        if self._looking:
            place, module = self._place()
            for norm in self.norms_in(value):
                norm.refuse(f"is read by {by} in {place}")
            for name in filter(None, map(self._name_of, tensors_in(value))):
                self.uses[name].add(module)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(cls is not Tensor for cls in types):
            return NotImplemented  # The subclass turns the op into others, which come back here.
        operands = list(tensors_in((args, kwargs)))
        if not self._looking or not (self.norms_in(operands) or any(map(self._name_of, operands))):
            return op(*args, **kwargs)
        if not kwargs and self._is_product(op, args):
            return op(*args)
        if op is aten.dropout.default and args[1] > 0:
            for norm in self.norms_in(operands):
                norm.is_dropped = True
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        written = written_by(op, args, kwargs)
        for name in filter(None, map(self._name_of, written)):
            self.overwritten.setdefault(name, self.parameters[name].detach().clone())
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        memories = {memory_of(each) for each in tensors_in(result)}
        is_view = not written and memories == {memory_of(operands[0])}
        needs_only_a_type = name.endswith("_like") or name.startswith("new_")
        skips_first = is_view or needs_only_a_type or self._is_carrier(op, args, result)
        self.read(operands[skips_first:], name)
        return result

    def _name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(memory_of(tensor))

    def _whole_rows(self, tensor: Tensor) -> Norm | None:
        rows = self.results.get(memory_of(tensor))  # type: ignore[arg-type]
        return rows.norm if rows and rows.are_whole_in(tensor) else None

    def _whole_parameter(self, tensor: Tensor) -> str | None:
        if (name := self._name_of(tensor)) is None:
            return None
        parameter = self.parameters[name]
        return (
            name
            if (tensor.shape, tensor.stride()) == (parameter.shape, parameter.stride())
            else None
        )

    def _is_carrier(self, op: Any, args: Any, result: Any) -> bool:
        source = args[0]
        if op in _COPIES:
            if not result.is_floating_point() or result.itemsize < 2:
                return False
            if (name := self._whole_parameter(source)) and result.stride() == source.stride():
                self._names[memory_of(result)] = name  # As under autocast.
                return True
        elif op is aten.index_select.default:
            if args[1] in (-1, source.dim() - 1):
                return False
        elif op is aten.index.Tensor:
            masks = [
                each for each in tensors_in(args[1]) if each.dtype in (torch.bool, torch.uint8)
            ]
            if len(args[1]) + sum(mask.dim() - 1 for mask in masks) >= source.dim():
                return False
        else:
            return False
        if norm := self._whole_rows(source):
            self.follow(norm, result)
        return norm is not None

    def _is_product(self, op: Any, args: Any) -> bool:
        rows: Any
        matrix: Any
        bias: Any
        if op is aten.linear.default:
            rows, matrix, bias = (*args, None)[:3]
        elif op is aten.addmm.default:
            bias, rows, matrix = args
        elif op in (aten.matmul.default, aten.mm.default):
            (rows, matrix), bias = args, None
        else:
            return False
        if (norm := self._whole_rows(rows)) is None or matrix.dim() != 2:
            return False
        name, dim = self._whole_parameter(matrix), 1 if op is aten.linear.default else 0
        if name is None:
            name, dim = self._whole_parameter(matrix.T), 1 - dim
        if name is None:
            return False
        has_own_bias = bias is not None and bias.shape == (self.parameters[name].shape[1 - dim],)
        product = Product(norm, name, dim, self._whole_parameter(bias) if has_own_bias else None)
        self.uses[name].add(product)
        if product.bias:
            self.uses[product.bias].add(product)
        else:
            self.read(bias, op.overloadpacket.__name__)
        return True


class Exports(TorchFunctionMode):
    """Tells the readers of memory that is handed to NumPy, Python or a foreign kernel."""

    def __init__(self, readers: Readers) -> None:
        super().__init__()
        self._readers = readers

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", None)) in _EXPORTS:
            self._readers.read(args, name)
        return function(*args, **(kwargs or {}))
