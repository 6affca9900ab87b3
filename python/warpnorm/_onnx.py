"""The ops in stock torch functions, which `torch.onnx.export` turns into standard ONNX operators.

Each function takes all of its op's arguments by position. As in the kernels, half types are
computed in float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from warpnorm._stock_activations import STOCK_ACTIVATIONS
from warpnorm._torch_internals import override_when

_HALVES = (torch.bfloat16, torch.float16)

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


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
    x, out_dtype = _wide(input).contiguous(), out_dtype or input.dtype
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    dims = list(range(-len(normalized_shape), 0))
    output = x / (x.pow(2).mean(dims, keepdim=True) + eps).sqrt()
    in_play = (input.dtype, out_dtype, None if weight is None else weight.dtype)
    halves = [dtype for dtype in _HALVES if dtype in in_play]
    if round_before_scale and halves:
        output = output.to(halves[0]).float()
    scale = _scale(weight, weight_offset)
    return _cast(output if scale is None else output * scale, out_dtype)


def _after_add(
    norm: Callable[..., Tensor], input: Tensor, residual: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *options, out_dtype = rest
    summed = _cast(_wide(input) + _wide(residual), residual.dtype)
    return norm(summed, *options, out_dtype or input.dtype), summed


add_layer_norm = partial(_after_add, layer_norm)
add_rms_norm = partial(_after_add, rms_norm)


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
) -> Tensor:
    x, mean, variance, weight, bias = map(_wide, (input, running_mean, running_var, weight, bias))
    if training:
        # ONNX keeps no state, so nothing is updated, and the batch can count as one sample.
        pooled = F.instance_norm(x.transpose(0, 1).unsqueeze(0), weight=weight, bias=bias, eps=eps)
        output = pooled.squeeze(0).transpose(0, 1).contiguous()
    else:
        output = F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return _cast(STOCK_ACTIVATIONS[activation](output), input.dtype)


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


def gated_activation(gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    output = STOCK_ACTIVATIONS[kind](_wide(gate)) * _wide(up)
    return _cast(output, torch.promote_types(gate.dtype, up.dtype))


def relu(input: Tensor) -> Tensor:
    return activation(input, "relu", None)


def gelu(input: Tensor, approximate: str) -> Tensor:
    return activation(input, _GELUS[approximate], None)


def silu(input: Tensor) -> Tensor:
    return activation(input, "silu", None)


def swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    return gated_activation(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None, approximate: str) -> Tensor:
    return gated_activation(gate, up, _GELUS[approximate])
