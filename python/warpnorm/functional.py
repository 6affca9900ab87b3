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
from warpnorm._torch_internals import parameters_of

__all__ = [
    "activation",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "gated_activation",
    "geglu",
    "gelu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "relu",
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
    if is_compiling():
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
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(layer_norm(summed), summed)``, where ``summed = input + residual``.

    ``summed`` has the residual's dtype, and the norm sees it as stored.

    >>> warpnorm.add_layer_norm(torch.tensor([1.0, 5.0]), torch.ones(2), [2], eps=0)
    (tensor([-1.,  1.]), tensor([2., 6.]))
    """
    return _ops(input, residual, weight, bias).add_layer_norm(
        input, residual, normalized_shape, weight, bias, eps, weight_offset, out_dtype
    )


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_scale: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(rms_norm(summed), summed)``, where ``summed = input + residual``.

    ``summed`` has the residual's dtype, so a float32 stream can run under a bfloat16 model.

    >>> branch = torch.ones(2, 8, dtype=torch.bfloat16)
    >>> normed, stream = warpnorm.add_rms_norm(branch, torch.ones(2, 8), [8])
    >>> normed.dtype, stream.dtype
    (torch.bfloat16, torch.float32)
    """
    return _ops(input, residual, weight).add_rms_norm(
        input, residual, normalized_shape, weight, eps, weight_offset, round_before_scale, out_dtype
    )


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

    ``activation`` is ``None``, ``"relu"``, ``"gelu"`` or ``"silu"``.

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
) -> Tensor:
    """``activation((x - mean) / sqrt(var + eps) * weight + bias)``, per channel.

    Training uses the batch's statistics, and moves the running ones toward them by ``momentum``.
    Evaluation uses the running ones. ``activation`` is as for :func:`group_norm`.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> y = warpnorm.batch_norm(torch.tensor([[0.0], [2.0]]), mean, var, training=True)
    >>> mean, var
    (tensor([0.1000]), tensor([1.1000]))
    """
    return _ops(input, running_mean, running_var, weight, bias).batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps, activation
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


def activation(input: Tensor, kind: str, bias: Tensor | None = None) -> Tensor:
    """``kind(input + bias)``, with the bias along the last dimension.

    ``kind`` is ``"relu"``, ``"relu2"`` (squared), ``"gelu"``, ``"gelu_tanh"``, ``"quick_gelu"``
    (``x * sigmoid(1.702 * x)``) or ``"silu"``.

    >>> warpnorm.activation(torch.tensor([-3.0, 2.0]), "relu2", torch.ones(2))
    tensor([0., 9.])
    """
    return _ops(input, bias).activation(input, kind, bias)


def gated_activation(gate: Tensor, up: Tensor | None = None, *, kind: str) -> Tensor:
    """``kind(gate) * up``, for any kind that :func:`activation` takes.

    Without ``up``, ``gate`` holds both halves along its last dimension, gate first.

    >>> warpnorm.gated_activation(torch.tensor([-1.0, 2.0, 10.0, 20.0]), kind="relu")
    tensor([ 0., 40.])
    """
    return _ops(gate, up).gated_activation(gate, up, kind)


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
