"""Drop-in LayerNorm and RMSNorm.

Options beyond torch's are keyword-only and have class-level defaults, so that a module pickled
before an option existed still loads.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.types import Device

from warpnorm import functional
from warpnorm.nn._additions import WithAdditions, options_repr
from warpnorm.nn._tracing import as_leaf


def as_shape(shape: Any) -> list[int]:
    """In Python's own integers: a compiler would take NumPy's for tensors."""
    try:
        return [operator.index(size) for size in (shape if numpy.iterable(shape) else [shape])]
    except TypeError:
        raise TypeError(
            f"normalized_shape must be an int or a sequence of ints, but got {shape!r}"
        ) from None


def _check_no_branch(dropout: float, branch_scale: Tensor | None) -> None:
    if dropout:
        raise ValueError(f"dropout={dropout} needs a residual to add the dropped input to")
    if branch_scale is not None:
        raise ValueError("branch_scale needs a residual to add the scaled input to")


# torch.fx records the wrapped functions whole, so their choices are made when the graph runs.
@torch.fx.wrap
def _layer_norm(
    input: Tensor,
    residual: Tensor | None,
    args: tuple[Any, Any, Any, Any],
    offset: float,
    out_dtype: torch.dtype | None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> Any:
    if residual is None:
        _check_no_branch(dropout, branch_scale)
        return functional.layer_norm(input, *args, weight_offset=offset, out_dtype=out_dtype)
    return functional.add_layer_norm(
        input,
        residual,
        *args,
        weight_offset=offset,
        out_dtype=out_dtype,
        dropout=dropout,
        branch_scale=branch_scale,
    )


@torch.fx.wrap
def _rms_norm(
    input: Tensor,
    residual: Tensor | None,
    args: tuple[Any, Any, Any],
    offset: float,
    rounds: bool,
    out_dtype: torch.dtype | None,
    dropout: float = 0.0,
    branch_scale: Tensor | None = None,
) -> Any:
    if residual is None:
        _check_no_branch(dropout, branch_scale)
        return functional.rms_norm(
            input, *args, weight_offset=offset, round_before_scale=rounds, out_dtype=out_dtype
        )
    return functional.add_rms_norm(
        input,
        residual,
        *args,
        weight_offset=offset,
        round_before_scale=rounds,
        out_dtype=out_dtype,
        dropout=dropout,
        branch_scale=branch_scale,
    )


class LayerNorm(WithAdditions, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `warpnorm.layer_norm`.

    Called with a residual, it runs `warpnorm.add_layer_norm` with the call's `dropout` and
    `branch_scale`, and returns `(normed, summed)`. The weight starts at `1 - weight_offset`, so
    that the scale starts at 1.

    >>> norm = warpnorm.nn.LayerNorm(4)
    >>> normed, summed = norm(torch.tensor([1.0, 3.0, 3.0, 9.0]), torch.ones(4))
    >>> normed.detach(), summed.detach()
    (tensor([-1.0000, -0.3333, -0.3333,  1.6667]), tensor([ 2.,  4.,  4., 10.]))
    """

    _options = ("weight_offset", "out_dtype")
    weight_offset: float = 0.0
    out_dtype: torch.dtype | None = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(as_shape(normalized_shape), eps, elementwise_affine, bias, device, dtype)
        self.weight_offset = weight_offset
        self.out_dtype = out_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        dropout: float = 0.0,
        branch_scale: Tensor | None = None,
    ) -> Any:
        if isinstance(input, Proxy):
            leaf = as_leaf(
                self, LayerNorm, input, residual, dropout=dropout, branch_scale=branch_scale
            )
            if leaf is not None:
                return leaf
        args = (self.normalized_shape, self.weight, self.bias, self.eps)
        return _layer_norm(
            input, residual, args, self.weight_offset, self.out_dtype, dropout, branch_scale
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + options_repr(self, *self._options)


class RMSNorm(WithAdditions, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `warpnorm.rms_norm`.

    Called with a residual, it runs `warpnorm.add_rms_norm` with the call's `dropout` and
    `branch_scale`, and returns `(normed, summed)`. The weight starts at `1 - weight_offset`, so
    that the scale starts at 1.

    >>> gemma_norm = warpnorm.nn.RMSNorm(4, eps=1e-6, weight_offset=1.0)
    >>> gemma_norm(torch.tensor([2.0, 4.0, 4.0, 10.0])).detach()
    tensor([0.3430, 0.6860, 0.6860, 1.7150])
    """

    _options = ("weight_offset", "round_before_scale", "out_dtype")
    weight_offset: float = 0.0
    round_before_scale: bool = False
    out_dtype: torch.dtype | None = None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        round_before_scale: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(as_shape(normalized_shape), eps, elementwise_affine, device, dtype)
        self.weight_offset = weight_offset
        self.round_before_scale = round_before_scale
        self.out_dtype = out_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        dropout: float = 0.0,
        branch_scale: Tensor | None = None,
    ) -> Any:
        if isinstance(input, Proxy):
            leaf = as_leaf(
                self, RMSNorm, input, residual, dropout=dropout, branch_scale=branch_scale
            )
            if leaf is not None:
                return leaf
        args = (self.normalized_shape, self.weight, self.eps)
        return _rms_norm(
            input,
            residual,
            args,
            self.weight_offset,
            self.round_before_scale,
            self.out_dtype,
            dropout,
            branch_scale,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + options_repr(self, *self._options)
