"""The terms in which a measurement is described: an op, its operands and its grid of shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Function = Callable[..., Any]
Probe = Callable[[list[Any]], tuple[Tensor, ...]]  # runs a contender on other values, same seed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("contiguous", "channels_last")
MODES = ("forward", "forward+backward")
EPS = 1e-5


@dataclass(frozen=True)
class Operand:
    """One positional argument of an op.

    Every op works on independent slices: rows, groups or channels. `axis` is the dimension that
    they divide, or None for an operand that all of them share. An int with an axis counts them.
    """

    value: Any
    axis: int | None = None
    learned: bool = False


@dataclass(frozen=True)
class Case:
    op: "Op"
    shape: Shape
    dtype: str
    layout: str
    device: str

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(DTYPES[self.dtype])

    def activations(self) -> Tensor:
        """A random tensor of the case's shape and memory format."""
        if self.layout == "contiguous":
            return self.random(*self.shape)
        batch, channels, *image = self.shape
        return self.random(batch, *image, channels).movedim(-1, 1)

    def bytes_moved(self, mode: str) -> int:
        """The least traffic that the op needs, leaving out parameters and statistics."""
        forward, backward = self.op.passes
        passes = forward if mode == "forward" else forward + backward
        return round(passes * math.prod(self.shape) * DTYPES[self.dtype].itemsize)


@dataclass(frozen=True)
class Grid:
    shapes: tuple[Shape, ...]  # from real models
    more_shapes: tuple[Shape, ...] = ()  # those that --full adds
    gpu_shapes: tuple[Shape, ...] = ()
    layouts: tuple[str, ...] = ("contiguous",)
    ranks: tuple[int, ...] = (2,)
    dtypes: tuple[str, ...] = tuple(DTYPES)


@dataclass(frozen=True)
class Check:
    """How to judge an op whose stock function, in float64, is not the one right answer.

    `definition` takes its place. Where a contender has a free choice, such as which elements to
    drop, `choice` finds out what it chose, and `definition` gets that as its last operand.
    """

    definition: Function
    choice: Callable[[Probe, list[Any]], Tensor] | None = None
    decode: Function | None = None  # from the contender's results to the definition's
    tolerance: float | None = None


def one_gradient(case: Case) -> list[Tensor]:
    return [case.activations()]


@dataclass(frozen=True)
class Op:
    """`ours` and `stock` compute the same function of `operands`."""

    name: str
    family: str
    grid: Grid
    operands: Callable[[Case], list[Operand]]
    ours: Function
    stock: Function
    # The inputs' worth of bytes read or written, forward and backward. 0 is for no backward.
    passes: tuple[float, float] = (2, 3)
    grad_outputs: Callable[[Case], list[Tensor]] = one_gradient
    check: Check | None = None

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES if self.passes[1] else MODES[:1]
