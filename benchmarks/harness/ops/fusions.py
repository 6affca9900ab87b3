"""The fused steps of recent architectures. Each stock function is the step as models write it."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpnorm

from ..cases import EPS, LAYOUTS, Case, Check, Function, Grid, Op, Operand, Probe, Shape
from .channels import RESNET, batch_operands
from .operands import HALVES, inputs, parameters, two_gradients, wide
from .rows import PROMPT, after_add, row_operands

# ---- Gated norms ----

MAMBA = Grid(((1024, 2048),), ((1, 2048), (1024, 5120)), ((32768, 4096),))
HEADS = Grid(((16384, 128),), ((32, 128),), ((524288, 128),))


def qwen_norm(input: Tensor, gate: Tensor, shape: Shape, weight: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(input, shape, weight, eps) * F.silu(wide(gate))).to(input.dtype)


def mamba_norm(input: Tensor, gate: Tensor, shape: Shape, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(input * F.silu(wide(gate)), shape, None, eps).to(input.dtype)


def gated_norm(name: str, grid: Grid, stock: Function, **options: Any) -> Op:
    operands = partial(row_operands, addends=2, affine=1)
    ours = partial(warpnorm.gated_rms_norm, **options)
    return Op(name, "gated norms", grid, operands, ours, stock, (3, 5))


# ---- Modulated norms ----

DIT = Grid(((4, 256, 1152),), ((1, 4096, 3072),), ((8, 4096, 3072),), ranks=(2, 3))


def modulated_operands(case: Case) -> list[Operand]:
    """A scale and a shift for each sample."""
    samples, *tokens, width = case.shape
    shape = samples, *(1 for _ in tokens), width
    return [*inputs(case), *(Operand(case.random(*shape), 0, learned=True) for _ in range(2))]


def modulated(name: str) -> Op:
    def stock(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return getattr(F, name)(input, input.shape[-1:], eps=EPS) * (1 + scale) + shift

    ours = partial(getattr(warpnorm, f"modulated_{name}"), eps=EPS)
    return Op(f"modulated_{name}", "modulated norms", DIT, modulated_operands, ours, stock)


# ---- Channels-first norms ----

CONVNEXT = Grid(
    ((8, 96, 56, 56),), ((1, 256, 64, 64),), ((128, 96, 56, 56),), layouts=LAYOUTS, ranks=(3, 4, 5)
)


def channels_first(name: str, affine: int) -> Op:
    def operands(case: Case) -> list[Operand]:
        return [*inputs(case), *parameters(case, affine, axis=None), Operand(EPS)]

    def stock(input: Tensor, *rest: Any) -> Tensor:
        return getattr(F, name)(input.movedim(1, -1), input.shape[1:2], *rest).movedim(-1, 1)

    ours = getattr(warpnorm, f"channels_first_{name}")
    return Op(f"channels_first_{name}", "channels-first norms", CONVNEXT, operands, ours, stock)


# ---- Dropout before the add ----

BERT = Grid(((2048, 768),), ((1024, 4096),), ((32768, 1024),))
DROPOUT = 0.1


def kept_elements(run: Probe, values: list[Any]) -> Tensor:
    """Where ones survive. If their share is far from what was asked, NaN, which fails the check."""
    input, residual, *rest = values
    kept = (run([torch.ones_like(input), torch.zeros_like(residual), *rest])[1] != 0).float()
    deviation = math.sqrt(DROPOUT * (1 - DROPOUT) / kept.numel())
    return kept if abs(kept.mean() - (1 - DROPOUT)) < 6 * deviation else kept * math.nan


def with_dropout(name: str, affine: int) -> Op:
    add_norm = after_add(getattr(F, name))

    def stock(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return add_norm(F.dropout(input, DROPOUT), *rest)

    def definition(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return add_norm(input * rest[-1] / (1 - DROPOUT), *rest[:-1])

    return Op(
        f"add_{name}_dropout",
        "row norms + dropout",
        BERT,
        partial(row_operands, addends=2, affine=affine),
        partial(getattr(warpnorm, f"add_{name}"), dropout=DROPOUT),
        stock,
        (4, 5),
        two_gradients,
        Check(definition, choice=kept_elements),
    )


# ---- The end of a ResNet block ----

KINK = 1e-4  # This near to zero, rounding decides on which side of ReLU a value falls.


def block_end(name: str, training: bool) -> Op:
    def operands(case: Case) -> list[Operand]:
        return [*inputs(case, axis=1), *batch_operands(case, training)]

    def ours(residual: Tensor, *rest: Any) -> Tensor:
        return warpnorm.batch_norm(*rest, residual=residual, activation="relu")

    def stock(residual: Tensor, *rest: Any) -> Tensor:
        return F.batch_norm(*rest).add_(residual).relu_()

    def definition(residual: Tensor, *rest: Any) -> Tensor:
        summed = F.batch_norm(*rest[:-1]) + residual
        return summed * torch.where(summed.abs() < KINK, rest[-1], summed > 0)

    check = Check(definition, choice=lambda run, values: run(values)[0] > 0)
    passes = (3, 5 if training else 0)
    return Op(name, "BatchNorm + add + ReLU", RESNET, operands, ours, stock, passes, check=check)


# ---- Other gates ----

EXPERTS = Grid(((512, 5760),), ((1, 5760),), ((16384, 5760),))
LIMIT = 7.0


def gpt_oss_gate(packed: Tensor) -> Tensor:
    gate, up = packed[..., ::2].clamp(max=LIMIT), packed[..., 1::2].clamp(-LIMIT, LIMIT)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


def sigmoid_gate(packed: Tensor) -> Tensor:
    gate, up = packed.chunk(2, -1)
    return gate.sigmoid() * up


def packed_gate(name: str, stock: Function, **options: Any) -> Op:
    def grad_outputs(case: Case) -> list[Tensor]:
        return [case.random(case.shape[0], case.shape[1] // 2)]

    ours = partial(warpnorm.gated_activation, **options)
    return Op(name, "gated activations", EXPERTS, inputs, ours, stock, (1.5, 2.5), grad_outputs)


# ---- Quantised norms ----


def quantized(name: str, dtype: torch.dtype, largest: float, half_step: float) -> Op:
    """`half_step` is the most that rounding moves a value, over the row's largest."""

    def stock(input: Tensor, shape: Shape, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed = F.rms_norm(wide(input), shape, wide(weight), eps)
        scale = normed.abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        steps = normed / scale
        return (steps if dtype.is_floating_point else steps.round()).to(dtype), scale

    return Op(
        f"quantized_rms_norm_{name}",
        "quantised RMSNorm",
        replace(PROMPT, dtypes=HALVES),
        partial(row_operands, addends=1, affine=1),
        partial(warpnorm.quantized_rms_norm, dtype=dtype),
        stock,
        (1.5, 0),
        check=Check(
            F.rms_norm, decode=lambda q, scale: q.float() * scale, tolerance=half_step + 1e-5
        ),
    )


OPS = [
    gated_norm("gated_rms_norm", HEADS, qwen_norm),
    gated_norm("gated_rms_norm_gate_first", MAMBA, mamba_norm, gate_first=True),
    modulated("layer_norm"),
    modulated("rms_norm"),
    channels_first("layer_norm", affine=2),
    channels_first("rms_norm", affine=1),
    with_dropout("layer_norm", affine=2),
    with_dropout("rms_norm", affine=1),
    block_end("batch_norm_residual", training=True),
    block_end("batch_norm_residual_eval", training=False),
    packed_gate(
        "clamped_swiglu",
        gpt_oss_gate,
        kind="quick_gelu",
        limit=LIMIT,
        up_offset=1.0,
        interleaved=True,
    ),
    packed_gate("sigmoid_gate", sigmoid_gate, kind="sigmoid"),
    quantized("fp8", torch.float8_e4m3fn, largest=448, half_step=16 / 448),
    quantized("int8", torch.int8, largest=127, half_step=0.5 / 127),
]
