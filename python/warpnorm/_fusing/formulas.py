"""What the fused ops compute, and what torch's elementwise ops and reductions compute, as forms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpnorm._fusing.algebra import Algebra, Polynomial, Unsupported
from warpnorm._ops.kinds import GELU_KINDS, KINDS, TORCH_KINDS

Dims = tuple[int, ...]


def _call_of(kind: str) -> Callable[[Polynomial], Polynomial]:
    return lambda input: KINDS[kind].formula(input)


def _curve(name: str) -> Callable[[Polynomial], Polynomial]:
    return lambda input: input.apply(name)


# The functions that the activations are made of. Each activation has one.
CURVES = {
    curve for kind in KINDS.values() for curve in kind.formula(Algebra(0).tensor(None)).curves()
}


def normalised(x: Polynomial, dims: Dims, centered: bool, eps: float) -> Polynomial:
    deviation = x - x.mean(dims) if centered else x
    return deviation * ((deviation**2).mean(dims) + eps) ** -0.5


def floored(x: Polynomial, dims: Dims, eps: float) -> Polynomial:
    """An RMSNorm by `max(mean square, eps)`, which is `eps` and the excess over it."""
    return x * (((x**2).mean(dims) - eps).apply("excess") + eps) ** -0.5


def affine(xhat: Polynomial, weight: Polynomial | None, bias: Polynomial | None) -> Polynomial:
    scaled = xhat if weight is None else xhat * weight
    return scaled if bias is None else scaled + bias


# By the names of `spellings`, and with torch's parameters. A call that has others is no match.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, *, alpha=1: input + other * alpha,
    "sub": lambda input, other, *, alpha=1: input - other * alpha,
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input / other,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + tensor1 * tensor2 * value,
    "neg": lambda input: -input,
    "reciprocal": lambda input: input**-1,
    "pow": lambda input, exponent: input**exponent,
    "square": lambda input: input**2,
    "sqrt": lambda input: input**0.5,
    "rsqrt": lambda input: input**-0.5,
    **{name: _curve(name) for name in CURVES},
    **{kind: _call_of(kind) for kind in TORCH_KINDS},
    "gelu": lambda input, approximate="none": KINDS[GELU_KINDS[approximate]].formula(input),
    "activation": lambda input, kind: KINDS[kind].formula(input),
    "getitem": lambda pair, index: pair[index],  # Of `var_mean`.
}


class Reductions:
    """torch's reductions, on a tensor of `rank` dimensions. `count` multiplies sizes."""

    def __init__(self, rank: int, dtype: torch.dtype, count: Callable[[Dims], Any]) -> None:
        self._rank, self._dtype, self._count = rank, dtype, count

    def _dims(self, dim: int | Sequence[int], keepdim: bool = True) -> Dims:
        dims = [dim] if isinstance(dim, int) else dim
        if not (dims and keepdim and self._rank):
            raise Unsupported
        return tuple(sorted(each % self._rank for each in dims))

    def mean(
        self, input: Polynomial, dim: Any, keepdim: bool = False, dtype: Any = None
    ) -> Polynomial:
        return input.mean(self._dims(dim, keepdim))

    def sum(
        self, input: Polynomial, dim: Any, keepdim: bool = False, dtype: Any = None
    ) -> Polynomial:
        return self.mean(input, dim, keepdim) * self._count(self._dims(dim))

    def var(
        self,
        input: Polynomial,
        dim: Any,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> Polynomial:
        if unbiased if correction is None else correction:
            raise Unsupported
        return self.mean((input - self.mean(input, dim, keepdim)) ** 2, dim, keepdim)

    def std(self, *args: Any, **kwargs: Any) -> Polynomial:
        return self.var(*args, **kwargs) ** 0.5

    def var_mean(
        self, input: Polynomial, dim: Any, *args: Any, **kwargs: Any
    ) -> tuple[Polynomial, Polynomial]:
        return self.var(input, dim, *args, **kwargs), input.mean(self._dims(dim))

    def norm(
        self, input: Polynomial, p: Any = 2, dim: Any = None, keepdim: bool = False
    ) -> Polynomial:
        if p != 2:
            raise Unsupported
        return self.sum(input**2, dim, keepdim) ** 0.5

    def vector_norm(
        self, x: Polynomial, ord: Any = 2, dim: Any = None, keepdim: bool = False
    ) -> Polynomial:
        return self.norm(x, ord, dim, keepdim)

    def normalize(
        self, input: Polynomial, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
    ) -> Polynomial:
        """`input / max(length, eps)`. In float16 that eps is 0, and tinier ones have no square."""
        if p != 2 or out is not None or self._dtype == torch.float16 or not eps >= 1e-15:
            raise Unsupported
        count = self._count(dims := self._dims(dim))
        return floored(input, dims, eps**2 / count) / count**0.5

    def layer_norm(
        self,
        input: Polynomial,
        normalized_shape: Sequence[int],
        weight: Polynomial | None = None,
        bias: Polynomial | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> Polynomial:
        dims = self._dims(range(-len(normalized_shape), 0))
        return affine(normalised(input, dims, True, eps), weight, bias)

    def rms_norm(
        self,
        input: Polynomial,
        normalized_shape: Sequence[int],
        weight: Polynomial | None = None,
        eps: float | None = None,
    ) -> Polynomial:
        if eps is None:
            eps = torch.finfo(torch.promote_types(self._dtype, torch.float32)).eps
        dims = self._dims(range(-len(normalized_shape), 0))
        return affine(normalised(input, dims, False, eps), weight, None)


REDUCTIONS = {name for name in vars(Reductions) if not name.startswith("_")}
