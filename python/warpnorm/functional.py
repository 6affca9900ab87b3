"""The ops as Python functions.

Those that ``torch.nn.functional`` also has take its parameters; additions are keyword-only.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from warpnorm import _onnx
from warpnorm._native import bindings
from warpnorm._recomputing import open_scopes, recording
from warpnorm._torch_internals import compiling_here, parameters_of

__all__ = [
    "activation",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "channels_first_layer_norm",
    "channels_first_rms_norm",
    "gated_activation",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_norm",
    "hardswish",
    "instance_norm",
    "layer_norm",
    "modulated_layer_norm",
    "modulated_rms_norm",
    "quantized_rms_norm",
    "relu",
    "relu6",
    "rms_norm",
    "silu",
    "swiglu",
    "weight_norm",
]


def _by_position(op: Any) -> Callable[..., Any]:
    """Lets a torch op take all its arguments by position, as the bindings do: keywords are slow."""
    keywords = [argument.name for argument in parameters_of(op) if argument.kwarg_only]
    split = len(parameters_of(op)) - len(keywords)
    return lambda *args: op(*args[:split], **dict(zip(keywords, args[split:], strict=True)))


# Overloads rather than packets: a jagged tensor takes anything called "rms_norm" for torch's own.
_OVERLOADS = {name: getattr(torch.ops.warpnorm, name).default for name in __all__}
_TORCH_OPS = SimpleNamespace(**{name: _by_position(op) for name, op in _OVERLOADS.items()})

for _op in _OVERLOADS.values():
    _onnx.translate_when_exporting(_op)


def _ops(*tensors: Tensor | None) -> Any:
    """The quick bindings, unless a tracer, a mode or a tensor subclass has to see the call."""
    if is_compiling() and compiling_here():
        return _TORCH_OPS
    if bindings.is_tracing() and _onnx.exporting():  # The older exporter uses torch.jit.trace.
        return _onnx
    ops = _TORCH_OPS if has_torch_function(tensors) else bindings
    return recording(ops) if open_scopes else ops


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``(x - mean(x)) / sqrt(var(x) + eps) * (weight + weight_offset) + bias``

    The statistics span the last dimensions, ``normalized_shape``. Without a weight the scale is 1.
    ``out_dtype`` defaults to the input's, or under autocast to what torch's function returns.

    >>> warpnorm.layer_norm(torch.tensor([2.0, 4.0, 4.0, 10.0]), [4], eps=0)
    tensor([-1.0000, -0.3333, -0.3333,  1.6667])
    """
    return _ops(input, weight, bias).layer_norm(
        input, normalized_shape, weight, bias, eps, weight_offset, out_dtype
    )


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``x / sqrt(mean(x²) + eps) * (weight + weight_offset)``

    ``eps`` defaults to float32's machine epsilon, or float64's for float64. ``weight_offset=1.0``
    is Gemma's form. ``round_before_scale`` rounds to the call's half type before the weight
    multiplies, as Llama and T5 do. Otherwise as :func:`layer_norm`.

    >>> warpnorm.rms_norm(torch.tensor([2.0, 4.0, 4.0, 10.0]), [4])
    tensor([0.3430, 0.6860, 0.6860, 1.7150])
    """
    return _ops(input, weight).rms_norm(
        input, normalized_shape, weight, eps, weight_offset, round_before_scale, out_dtype
    )


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns ``(layer_norm(summed), summed)``, where ``summed = dropout(input) + residual``.

    ``summed`` has the residual's dtype, or without one the input's, and the norm sees it as stored.
    ``dropout`` is the chance that an element is zeroed; pass 0 in evaluation.

    >>> warpnorm.add_layer_norm(torch.tensor([1.0, 5.0]), torch.ones(2), [2], eps=0)
    (tensor([-1.,  1.]), tensor([2., 6.]))
    """
    return _ops(input, residual, weight, bias).add_layer_norm(
        input, residual, normalized_shape, weight, bias, eps, weight_offset, out_dtype, dropout
    )


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns ``(rms_norm(summed), summed)``, where ``summed = dropout(input) + residual``.

    ``summed`` has the residual's dtype, so a float32 stream can run under a bfloat16 model.
    Otherwise as :func:`add_layer_norm`.

    >>> branch = torch.ones(2, 8, dtype=torch.bfloat16)
    >>> normed, stream = warpnorm.add_rms_norm(branch, torch.ones(2, 8), [8])
    >>> normed.dtype, stream.dtype
    (torch.bfloat16, torch.float32)
    """
    return _ops(input, residual, weight).add_rms_norm(
        input,
        residual,
        normalized_shape,
        weight,
        eps,
        weight_offset,
        round_before_scale,
        out_dtype,
        dropout,
    )


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    kind: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``rms_norm(input) * kind(gate)``, or with ``gate_first``, ``rms_norm(input * kind(gate))``

    The first is Qwen3-Next's form and the second Mamba-2's. ``kind`` is ``"silu"`` or
    ``"sigmoid"``. ``groups`` equal parts of the last dimension are normalised apart, under one
    weight of full width. Otherwise as :func:`rms_norm`.

    >>> x = torch.tensor([1.0, 7.0, 10.0, 70.0])
    >>> warpnorm.gated_rms_norm(x, torch.zeros(4), [4], kind="sigmoid", groups=2)
    tensor([0.1000, 0.7000, 0.1000, 0.7000])
    """
    return _ops(input, gate, weight).gated_rms_norm(
        input,
        gate,
        normalized_shape,
        weight,
        eps,
        kind,
        gate_first,
        groups,
        round_before_scale,
        out_dtype,
    )


def modulated_layer_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``layer_norm(input) * (1 + scale) + shift`` over the last dimension: DiT's adaptive norm.

    ``scale`` and ``shift`` each broadcast to the input's shape, as ``[B, 1, C]`` per sample or
    ``[B, T, C]`` per token does. Slices of one projection are read in place.

    >>> shift, scale = torch.tensor([[[10.0, 20.0, 1.0, 2.0]]]).chunk(2, -1)
    >>> tokens = torch.tensor([[[1.0, 3.0], [8.0, 4.0]]])
    >>> warpnorm.modulated_layer_norm(tokens, scale, shift, eps=0).tolist()
    [[[8.0, 23.0], [12.0, 17.0]]]
    """
    return _ops(input, scale, shift, weight, bias).modulated_layer_norm(
        input, scale, shift, weight, bias, eps, out_dtype
    )


def modulated_rms_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``rms_norm(input) * (1 + scale) + shift``. Otherwise as :func:`modulated_layer_norm`.

    >>> warpnorm.modulated_rms_norm(torch.tensor([1.0, 7.0]), torch.tensor([1.0, -0.5]))
    tensor([0.4000, 0.7000])
    """
    return _ops(input, scale, shift, weight).modulated_rms_norm(
        input, scale, shift, weight, eps, out_dtype
    )


def quantized_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, ...]:
    """Returns ``(q, scale)``, where ``q * scale`` is ``rms_norm(input)`` rounded to ``dtype``.

    ``dtype`` is ``torch.float8_e4m3fn`` or ``torch.int8``. ``scale`` has one float32 for each row:
    the row's largest magnitude over 448 or 127. With a ``residual`` the norm is that of
    :func:`add_rms_norm`, and ``summed`` comes third. There is no gradient.

    >>> warpnorm.quantized_rms_norm(torch.tensor([1.0, -7.0]), [2], dtype=torch.int8)
    (tensor([  18, -127], dtype=torch.int8), tensor([0.0110]))
    """
    results = _ops(input, weight, residual).quantized_rms_norm(
        input, normalized_shape, weight, eps, residual, weight_offset, dtype
    )
    # By index, since torch.fx cannot iterate over a result.
    return (results[0], results[1]) if residual is None else (results[0], results[1], results[2])


def channels_first_layer_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """``(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`` over dimension 1 of ``[N, C, ...]``.

    Contiguous and channels-last input are both read in place, and the result keeps the format.

    >>> x = torch.tensor([[[1.0, 30.0], [3.0, 10.0]]])
    >>> warpnorm.channels_first_layer_norm(x, eps=0).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    return _ops(input, weight, bias).channels_first_layer_norm(input, weight, bias, eps)


def channels_first_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    eps_is_floor: bool = False,
) -> Tensor:
    """``x / sqrt(mean(x²) + eps) * weight`` over dimension 1 of ``[N, C, ...]``.

    ``eps`` is as for :func:`rms_norm`, and layouts as for :func:`channels_first_layer_norm`. With
    ``eps_is_floor`` the divisor is ``sqrt(max(mean(x²), eps))``, as in ``F.normalize``.

    >>> warpnorm.channels_first_rms_norm(torch.tensor([[[1.0, 70.0], [7.0, 10.0]]]))
    tensor([[[0.2000, 1.4000],
             [1.4000, 0.2000]]])
    """
    return _ops(input, weight).channels_first_rms_norm(input, weight, eps, eps_is_floor)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """``activation((x - mean) / sqrt(var + eps) * weight + bias)``, per sample and channel group.

    ``activation`` is ``None``, ``"relu"``, ``"relu6"``, ``"gelu"``, ``"silu"`` or ``"hardswish"``.

    >>> warpnorm.group_norm(torch.tensor([[1.0, 3.0, 30.0, 10.0]]), 2, eps=0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    return _ops(input, weight, bias).group_norm(input, num_groups, weight, bias, eps, activation)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """``activation((x - mean) / sqrt(var + eps) * weight + bias + residual)``, per channel.

    Training uses the batch's statistics, and moves the running ones toward them by ``momentum``.
    Evaluation uses the running ones. ``activation`` is as for :func:`group_norm`. ``residual`` has
    the input's shape, like the shortcut at the end of a ResNet block.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> y = warpnorm.batch_norm(torch.tensor([[0.0], [2.0]]), mean, var, training=True)
    >>> mean, var
    (tensor([0.1000]), tensor([1.1000]))
    """
    return _ops(input, running_mean, running_var, weight, bias, residual).batch_norm(
        input,
        running_mean,
        running_var,
        weight,
        bias,
        training,
        momentum,
        eps,
        activation,
        residual,
    )


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """``activation((x - mean) / sqrt(var + eps) * weight + bias)``, per sample and channel.

    The running statistics follow the average over samples. Otherwise as :func:`batch_norm`.

    >>> warpnorm.instance_norm(torch.tensor([[[1.0, 3.0], [30.0, 10.0]]]), eps=0).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    return _ops(input, running_mean, running_var, weight, bias).instance_norm(
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps, activation
    )


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """``g * v / |v|``, with one length for each index of ``dim``.

    As in torch, ``dim=None`` and ``dim=-1`` both take one length for the whole tensor.

    >>> warpnorm.weight_norm(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0]]))
    tensor([[1.2000, 1.6000]])
    """
    return _ops(v, g).weight_norm(v, g, dim)


def relu(input: Tensor) -> Tensor:
    """``max(x, 0)``, with NaN passed through.

    >>> warpnorm.relu(torch.tensor([-1.0, 2.0]))
    tensor([0., 2.])
    """
    return _ops(input).relu(input)


def relu6(input: Tensor) -> Tensor:
    """``min(max(x, 0), 6)``, with NaN passed through.

    >>> warpnorm.relu6(torch.tensor([-1.0, 2.0, 7.0]))
    tensor([0., 2., 6.])
    """
    return _ops(input).relu6(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """``x * Φ(x)``, or its tanh form with ``approximate="tanh"``. Both are accurate in the tail.

    >>> warpnorm.gelu(torch.tensor([-5.0, -6.0]))
    tensor([-1.4333e-06, -5.9195e-09])
    """
    return _ops(input).gelu(input, approximate)


def silu(input: Tensor) -> Tensor:
    """``x * sigmoid(x)``

    >>> warpnorm.silu(torch.tensor([-1.0, 1.0]))
    tensor([-0.2689,  0.7311])
    """
    return _ops(input).silu(input)


def hardswish(input: Tensor) -> Tensor:
    """``x * relu6(x + 3) / 6``

    >>> warpnorm.hardswish(torch.tensor([-1.5, 1.5, 4.0]))
    tensor([-0.3750,  1.1250,  4.0000])
    """
    return _ops(input).hardswish(input)


def activation(input: Tensor, kind: str, bias: Tensor | None = None) -> Tensor:
    """``kind(input + bias)``, with the bias along the last dimension.

    ``kind`` is ``"relu"``, ``"relu2"`` (squared), ``"relu6"``, ``"gelu"``, ``"gelu_tanh"``,
    ``"quick_gelu"`` (``x * sigmoid(1.702 * x)``), ``"silu"``, ``"hardswish"`` or ``"sigmoid"``.

    >>> warpnorm.activation(torch.tensor([-3.0, 2.0]), "relu2", torch.ones(2))
    tensor([0., 9.])
    """
    return _ops(input, bias).activation(input, kind, bias)


def gated_activation(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    kind: str,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """``kind(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)``

    ``kind`` is any that :func:`activation` takes, and without a ``limit`` nothing is clamped.
    Without ``up``, ``gate`` holds both along its last dimension, gate first: as two halves, or with
    ``interleaved`` in turns.

    >>> warpnorm.gated_activation(torch.tensor([-1.0, 2.0, 10.0, 20.0]), kind="relu")
    tensor([ 0., 40.])
    >>> pairs = torch.tensor([2.0, 3.0, 10.0, -20.0])
    >>> warpnorm.gated_activation(pairs, kind="relu", limit=7, up_offset=1, interleaved=True)
    tensor([  8., -42.])
    """
    return _ops(gate, up).gated_activation(gate, up, kind, limit, up_offset, interleaved)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """``silu(gate) * up``, packed or separate as for :func:`gated_activation`.

    >>> warpnorm.swiglu(torch.tensor([1.0]), torch.tensor([2.0]))
    tensor([1.4621])
    """
    return _ops(gate, up).swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    """``gelu(gate) * up``, packed or separate as for :func:`gated_activation`.

    >>> warpnorm.geglu(torch.tensor([1.0, 2.0]))
    tensor([1.6827])
    """
    return _ops(gate, up).geglu(gate, up, approximate)
