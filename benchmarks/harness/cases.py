"""What is measured: the ops, their operands and the grid of shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpnorm

Shape = tuple[int, ...]
Function = Callable[..., Any]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = ("contiguous", "channels_last")
MODES = ("forward", "forward+backward")
EPS = 1e-5
GROUPS = 32  # as in diffusion U-Nets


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
        return passes * math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Grid:
    shapes: tuple[Shape, ...]
    gpu_shapes: tuple[Shape, ...] = ()
    layouts: tuple[str, ...] = ("contiguous",)
    ranks: tuple[int, ...] = (2,)


@dataclass(frozen=True)
class Op:
    """`ours` and `stock` compute the same function of `operands`."""

    name: str
    family: str
    grid: Grid
    operands: Callable[[Case], list[Operand]]
    ours: Function
    stock: Function
    passes: tuple[int, int] = (2, 3)  # full-size tensors read or written: forward, backward
    outputs: int = 1


ROWS = Grid(
    ((1, 4096), (32, 4096), (512, 768), (16384, 128), (1024, 4096), (8192, 4096), (64, 65536)),
    (*((32768, width) for width in (256, 1024, 4096, 8192, 16384)), (524288, 128), (4096, 65536)),
)
POINTWISE = Grid(((1, 11008), (512, 3072), (2048, 11008)), ((16384, 14336),))
CHANNELS = Grid(
    ((2, 320, 64, 64), (1, 128, 256, 256), (32, 256, 14, 14)),
    ((16, 320, 128, 128), (4, 128, 512, 512), (256, 256, 56, 56)),
    layouts=LAYOUTS,
    ranks=(3, 4, 5),
)
WEIGHTS = Grid(((512, 512, 7), (4096, 4096)), ranks=(2, 3, 4, 5))


def inputs(case: Case, count: int = 1, axis: int = 0) -> list[Operand]:
    return [Operand(case.activations(), axis, learned=True) for _ in range(count)]


def parameters(case: Case, count: int, axis: int | None) -> list[Operand]:
    return [Operand(case.random(case.shape[1]), axis, learned=True) for _ in range(count)]


def row_operands(case: Case, *, addends: int, affine: int) -> list[Operand]:
    width = Operand(case.shape[1:])
    return [*inputs(case, addends), width, *parameters(case, affine, axis=None), Operand(EPS)]


def group_operands(case: Case) -> list[Operand]:
    groups = Operand(math.gcd(GROUPS, case.shape[1]), axis=0)
    return [*inputs(case, axis=1), groups, *parameters(case, 2, axis=0)]


def instance_operands(case: Case) -> list[Operand]:
    return [*inputs(case, axis=1), Operand(None), Operand(None), *parameters(case, 2, axis=0)]


def batch_operands(case: Case) -> list[Operand]:
    running = [Operand(case.random(case.shape[1]).abs(), axis=0) for _ in ("mean", "var")]
    training = Operand(True)
    return [*inputs(case, axis=1), *running, *parameters(case, 2, axis=0), training]


def weight_operands(case: Case) -> list[Operand]:
    rows, *rest = case.shape
    # Results of order 1, so that a kernel that returned zeros could not pass the check.
    gain = case.random(rows, *(1 for _ in rest)) * math.sqrt(math.prod(rest))
    return [*inputs(case), Operand(gain, axis=0, learned=True), Operand(0)]


def after_add(norm: Function) -> Function:
    def add_norm(input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        summed = input + residual
        return norm(summed, *rest), summed

    return add_norm


def gated(activation: Function) -> Function:
    return lambda gate, up: activation(gate) * up


def then_silu(norm: Function) -> Function:
    return lambda *arguments: F.silu(norm(*arguments))


def row_norms(name: str, affine: int) -> list[Op]:
    ours, fused, stock = getattr(warpnorm, name), getattr(warpnorm, f"add_{name}"), getattr(F, name)
    one, two = (partial(row_operands, addends=addends, affine=affine) for addends in (1, 2))
    return [
        Op(name, "row norms", ROWS, one, ours, stock),
        Op(f"add_{name}", "row norms", ROWS, two, fused, after_add(stock), (4, 4), outputs=2),
    ]


def plain_activation(name: str, family: str, ours: Function, stock: Function) -> Op:
    return Op(name, family, POINTWISE, inputs, ours, stock)


def gated_activation(name: str, ours: Function, activation: Function) -> Op:
    operands = partial(inputs, count=2)
    return Op(name, "gated activations", POINTWISE, operands, ours, gated(activation), (3, 5))


def channel_norms(name: str, operands: Callable[[Case], list[Operand]]) -> list[Op]:
    ours, stock = getattr(warpnorm, name), getattr(F, name)
    fused = partial(ours, activation="silu")
    return [
        Op(name, "channel norms", CHANNELS, operands, ours, stock),
        Op(f"{name}_silu", "channel norms + SiLU", CHANNELS, operands, fused, then_silu(stock)),
    ]


OPS = {
    op.name: op
    for op in (
        *row_norms("layer_norm", affine=2),
        *row_norms("rms_norm", affine=1),
        plain_activation("relu", "ReLU", warpnorm.relu, F.relu),
        plain_activation("gelu", "GELU and SiLU", warpnorm.gelu, F.gelu),
        plain_activation(
            "gelu_tanh",
            "GELU and SiLU",
            partial(warpnorm.gelu, approximate="tanh"),
            partial(F.gelu, approximate="tanh"),
        ),
        plain_activation("silu", "GELU and SiLU", warpnorm.silu, F.silu),
        gated_activation("swiglu", warpnorm.swiglu, F.silu),
        gated_activation("geglu", warpnorm.geglu, F.gelu),
        *channel_norms("group_norm", group_operands),
        *channel_norms("instance_norm", instance_operands),
        *channel_norms("batch_norm", batch_operands),
        Op(
            "weight_norm",
            "weight norm",
            WEIGHTS,
            weight_operands,
            warpnorm.weight_norm,
            torch._weight_norm,  # what torch.nn.utils.parametrizations.weight_norm calls
        ),
    )
}
