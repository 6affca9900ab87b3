"""The ops in stock torch functions, which `torch.onnx.export` turns into standard ONNX operators.

Each function takes all of its op's arguments by position. As in the kernels, half types are
computed in float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warpnorm._stock_activations import STOCK_ACTIVATIONS
from warpnorm._torch_internals import override_when

_HALVES, _SINGLE = (torch.bfloat16, torch.float16), torch.float32

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}

# The exporter's optimiser takes an addend of 1e-8 or less for zero, and removes the sum.
_SMALLEST_EPS = 2e-8


def exporting() -> bool:
    return torch.onnx.is_in_onnx_export()


def translate_when_exporting(op: Any) -> None:
    """Gives the `torch.export`-based exporter this module's function of the op's name."""
    override_when(exporting, op, globals()[op.overloadpacket.__name__])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _wide(x: Any) -> Any:
    return x.float() if x is not None and x.dtype in _HALVES else x


def _scale(weight: Tensor | None, offset: float) -> Tensor | None:
    return _wide(weight) + offset if weight is not None and offset else _wide(weight)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * _wide(weight)
    return x if bias is None else x + _wide(bias)


def _last_dims(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _with_lasting_eps(x: Tensor, eps: float | None) -> tuple[Tensor, float]:
    """An input and an eps with the same norm. A power of two scales both without rounding."""
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    if not 0 < eps < _SMALLEST_EPS:
        return x, eps
    factor = 2.0 ** math.ceil(math.log(_SMALLEST_EPS / eps, 4))
    return x * factor, eps * factor**2


def _over_rms(x: Tensor, dims: list[int], eps: float | None, floor: bool = False) -> Tensor:
    x, eps = _with_lasting_eps(x, eps)
    mean_square = x.pow(2).mean(dims, keepdim=True)
    return x / (mean_square.clamp(min=eps) if floor else mean_square + eps).sqrt()


def _rows_over_rms(x: Tensor, rank: int, eps: float | None, scale: Tensor | None = None) -> Tensor:
    """torch's own function where that serves: from opset 23 it is one `RMSNormalization`."""
    # The older exporter has no rule for it, and the operator computes in float32.
    if torch.jit.is_tracing() or {x.dtype, x.dtype if scale is None else scale.dtype} != {_SINGLE}:
        return _affine(_over_rms(x, list(range(-rank, 0)), eps), scale)
    x, eps = _with_lasting_eps(x, eps)
    shape = x.shape[-rank:]
    return F.rms_norm(x, shape, x.new_ones(shape) if scale is None else scale, eps)


def _rounded(x: Tensor, out_dtype: torch.dtype | None, *operands: Tensor | None) -> Tensor:
    """To the call's half type, if it has one."""
    in_play = [out_dtype, *(each.dtype for each in operands if each is not None)]
    halves = [dtype for dtype in _HALVES if dtype in in_play]
    return x.to(halves[0]).float() if halves else x


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    out_dtype: torch.dtype | None,
) -> Tensor:
    shape = [int(size) for size in normalized_shape]
    output = F.layer_norm(_wide(input), shape, _scale(weight, weight_offset), _wide(bias), eps)
    return _cast(output, out_dtype or input.dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    weight_offset: float,
    round_before_scale: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    x, rank, scale = _wide(input).contiguous(), len(normalized_shape), _scale(weight, weight_offset)
    if round_before_scale:
        output = _affine(_rounded(_rows_over_rms(x, rank, eps), out_dtype, input, weight), scale)
    else:
        output = _rows_over_rms(x, rank, eps, scale)
    return _cast(output, out_dtype or input.dtype)


def _sum(input: Tensor, residual: Tensor | None, dropout: float = 0.0) -> Tensor:
    x = _wide(input)
    if dropout:  # ONNX's Dropout takes no ratio of 1.
        x = torch.zeros_like(x) if dropout == 1 else F.dropout(x, dropout)
    if residual is None:
        return _cast(x, input.dtype).clone()
    return _cast(x + _wide(residual), residual.dtype)


def _after_add(
    norm: Callable[..., Tensor], input: Tensor, residual: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    *options, out_dtype, dropout = rest
    summed = _sum(input, residual, dropout)
    return norm(summed, *options, out_dtype or input.dtype), summed


add_layer_norm = partial(_after_add, layer_norm)
add_rms_norm = partial(_after_add, rms_norm)


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    kind: str,
    gate_first: bool,
    groups: int,
    round_before_scale: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    x, factor = _wide(input).contiguous(), STOCK_ACTIVATIONS[kind](_wide(gate))
    x = x * factor if gate_first else x
    grouped = x if groups == 1 else x.reshape(*x.shape[:-1], groups, normalized_shape[0] // groups)
    output = _rows_over_rms(grouped, len(normalized_shape), eps)
    output = output if groups == 1 else output.reshape(x.shape)
    if round_before_scale:
        output = _rounded(output, out_dtype, input, gate, weight)
    output = _affine(output, weight)
    return _cast(output if gate_first else output * factor, out_dtype or input.dtype)


def modulated_layer_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype | None,
) -> Tensor:
    normed = layer_norm(_wide(input), input.shape[-1:], weight, bias, eps, 0, None)
    return _cast(_affine(normed, _scale(scale, 1), shift), out_dtype or input.dtype)


def modulated_rms_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    normed = _rows_over_rms(_wide(input).contiguous(), 1, eps, _wide(weight))
    return _cast(_affine(normed, _scale(scale, 1), shift), out_dtype or input.dtype)


class _TracedCastToFp8(torch.autograd.Function):
    """The older exporter has no rule for this cast."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn)

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("Cast", x, to_i=torch.onnx.TensorProtoDataType.FLOAT8E4M3FN)


def _quantized(steps: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return steps.round().to(dtype)
    return _TracedCastToFp8.apply(steps) if torch.jit.is_tracing() else steps.to(dtype)


def quantized_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    weight_offset: float,
    dtype: torch.dtype | None,
) -> list[Tensor]:
    if not isinstance(dtype, torch.dtype):  # A schema cannot spell this default.
        dtype = torch.float8_e4m3fn
    x = input if residual is None else _sum(input, residual)
    normed = rms_norm(x, normalized_shape, weight, eps, weight_offset, False, torch.float32)
    dims = _last_dims(normalized_shape)
    scale = normed.abs().amax(dims, keepdim=True) / _LARGEST[dtype]
    # A runtime's maximum may pass over NaN, and its sum cannot.
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny) + (normed * 0).sum(dims, keepdim=True)
    q = _quantized(normed / scale, dtype)
    return [q, scale] if residual is None else [q, scale, x]


def channels_first_layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    output = layer_norm(input.transpose(1, -1), input.shape[1:2], weight, bias, eps, 0, None)
    return output.transpose(1, -1).contiguous()


def channels_first_rms_norm(
    input: Tensor, weight: Tensor | None, eps: float | None, eps_is_floor: bool
) -> Tensor:
    if weight is not None:
        weight = weight.reshape(-1, *[1] * (input.dim() - 2))
    return _cast(_affine(_over_rms(_wide(input), [1], eps, eps_is_floor), weight), input.dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    output = F.group_norm(_wide(input), num_groups, _wide(weight), _wide(bias), eps)
    return _cast(STOCK_ACTIVATIONS[activation](output), input.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    residual: Tensor | None = None,
) -> Tensor:
    x, mean, variance, weight, bias = map(_wide, (input, running_mean, running_var, weight, bias))
    if training:
        # ONNX keeps no state, so nothing is updated, and the batch can count as one sample.
        pooled = F.instance_norm(x.transpose(0, 1).unsqueeze(0), weight=weight, bias=bias, eps=eps)
        output = pooled.squeeze(0).transpose(0, 1).contiguous()
    else:
        output = F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return _cast(STOCK_ACTIVATIONS[activation](_affine(output, None, residual)), input.dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    activation: str | None,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, 0, eps, activation)
    output = F.instance_norm(_wide(input), weight=_wide(weight), bias=_wide(bias), eps=eps)
    return _cast(STOCK_ACTIVATIONS[activation](output), input.dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int | None) -> Tensor:
    kept = None if dim is None or dim == -1 else dim % v.dim()
    dims = [d for d in range(v.dim()) if d != kept]
    squares = _wide(v).pow(2)
    length = (squares.sum(dims, keepdim=True) if dims else squares).sqrt()
    return _cast(_wide(v) / length * _wide(g).reshape(length.shape), v.dtype)


def activation(input: Tensor, kind: str, bias: Tensor | None) -> Tensor:
    x = _wide(input) if bias is None else _wide(input) + _wide(bias)
    return _cast(STOCK_ACTIVATIONS[kind](x), input.dtype)


def gated_activation(
    gate: Tensor,
    up: Tensor | None,
    kind: str,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    if up is None:
        gate, up = (gate[..., ::2], gate[..., 1::2]) if interleaved else gate.chunk(2, -1)
    x, factor = _wide(gate), _wide(up)
    if limit is not None:
        x, factor = x.clamp(max=limit), factor.clamp(-limit, limit)
    output = _affine(STOCK_ACTIVATIONS[kind](x), _scale(factor, up_offset))
    return _cast(output, torch.promote_types(gate.dtype, up.dtype))


def relu(input: Tensor) -> Tensor:
    return activation(input, "relu", None)


def relu6(input: Tensor) -> Tensor:
    return activation(input, "relu6", None)


def hardswish(input: Tensor) -> Tensor:
    return activation(input, "hardswish", None)


def gelu(input: Tensor, approximate: str) -> Tensor:
    return activation(input, _GELUS[approximate], None)


def silu(input: Tensor) -> Tensor:
    return activation(input, "silu", None)


def swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    return gated_activation(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None, approximate: str) -> Tensor:
    return gated_activation(gate, up, _GELUS[approximate])
