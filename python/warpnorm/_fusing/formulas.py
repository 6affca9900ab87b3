"""What the fused ops compute, and what torch's elementwise ops and reductions compute, as forms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpnorm._fusing.algebra import Form, Unsupported

Dims = tuple[int, ...]


def sigmoid(x: Form) -> Form:
    return 1 / (1 + (-x).apply("exp"))


def gelu_tanh(x: Form) -> Form:
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).apply("tanh"))


ACTIVATIONS: dict[str, Callable[[Form], Form]] = {
    "relu": lambda x: x.apply("relu"),
    "relu2": lambda x: x.apply("relu") ** 2,
    "gelu": lambda x: x / 2 * (1 + (x / math.sqrt(2)).apply("erf")),
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
}
GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}


def normalised(x: Form, dims: Dims, centered: bool, eps: float) -> Form:
    deviation = x - x.mean(dims) if centered else x
    return deviation * ((deviation**2).mean(dims) + eps) ** -0.5


def floored(x: Form, dims: Dims, eps: float) -> Form:
    """An RMSNorm by `max(mean square, eps)`, which is `eps` and the excess over it."""
    return x * (((x**2).mean(dims) - eps).apply("excess") + eps) ** -0.5


def affine(xhat: Form, weight: Form | None, bias: Form | None) -> Form:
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
    "exp": lambda input: input.apply("exp"),
    "erf": lambda input: input.apply("erf"),
    "tanh": lambda input: input.apply("tanh"),
    "sigmoid": lambda input: sigmoid(input),
    "relu": lambda input: ACTIVATIONS["relu"](input),
    "silu": lambda input: ACTIVATIONS["silu"](input),
    "gelu": lambda input, approximate="none": ACTIVATIONS[GELU_KINDS[approximate]](input),
    "activation": lambda input, kind: ACTIVATIONS[kind](input),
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

    def mean(self, input: Form, dim: Any, keepdim: bool = False, dtype: Any = None) -> Form:
        return input.mean(self._dims(dim, keepdim))

    def sum(self, input: Form, dim: Any, keepdim: bool = False, dtype: Any = None) -> Form:
        return self.mean(input, dim, keepdim) * self._count(self._dims(dim))

    def var(
        self,
        input: Form,
        dim: Any,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> Form:
        if unbiased if correction is None else correction:
            raise Unsupported
        return self.mean((input - self.mean(input, dim, keepdim)) ** 2, dim, keepdim)

    def std(self, *args: Any, **kwargs: Any) -> Form:
        return self.var(*args, **kwargs) ** 0.5

    def var_mean(self, input: Form, dim: Any, *args: Any, **kwargs: Any) -> tuple[Form, Form]:
        return self.var(input, dim, *args, **kwargs), input.mean(self._dims(dim))

    def norm(self, input: Form, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Form:
        if p != 2:
            raise Unsupported
        return self.sum(input**2, dim, keepdim) ** 0.5

    def vector_norm(self, x: Form, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Form:
        return self.norm(x, ord, dim, keepdim)

    def normalize(
        self, input: Form, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
    ) -> Form:
        """`input / max(length, eps)`. In float16 that eps is 0, and tinier ones have no square."""
        if p != 2 or out is not None or self._dtype == torch.float16 or not eps >= 1e-15:
            raise Unsupported
        count = self._count(dims := self._dims(dim))
        return floored(input, dims, eps**2 / count) / count**0.5

    def layer_norm(
        self,
        input: Form,
        normalized_shape: Sequence[int],
        weight: Form | None = None,
        bias: Form | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> Form:
        dims = self._dims(range(-len(normalized_shape), 0))
        return affine(normalised(input, dims, True, eps), weight, bias)

    def rms_norm(
        self,
        input: Form,
        normalized_shape: Sequence[int],
        weight: Form | None = None,
        eps: float | None = None,
    ) -> Form:
        if eps is None:
            eps = torch.finfo(torch.promote_types(self._dtype, torch.float32)).eps
        dims = self._dims(range(-len(normalized_shape), 0))
        return affine(normalised(input, dims, False, eps), weight, None)


REDUCTIONS = {name for name in vars(Reductions) if not name.startswith("_")}
