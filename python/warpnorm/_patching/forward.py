"""The forward of a patched module: fused when a probe has matched this very situation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_module

from warpnorm import functional
from warpnorm._patching.facts import Situation, is_plain, situation_of
from warpnorm._patching.plans import Activation, Gated, Norm, run_activation, run_norm
from warpnorm._patching.probe import verdict_on

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda input: F.gelu(input, approximate="tanh"),
}


def original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "_warpnorm_original", type(module))


def fused_forward(module: nn.Module, cls: type[nn.Module], input: Tensor) -> Tensor | None:
    """What `cls.forward(module, input)` returns, or None if that has to run."""
    if not is_plain(input) or input.ndim == 0 or torch.jit.is_tracing():
        return None
    if not input.is_contiguous() and 0 in input.stride():
        return None  # An expanded tensor has no memory order for a probe to imitate.
    plan = verdict_on(module, cls, situation_of(input))
    if isinstance(plan, Norm):
        return run_norm(plan, module, input)
    if isinstance(plan, Activation):
        return run_activation(plan, input)
    if isinstance(plan, Gated):
        return _run_gated(plan, module, input)
    return None


def activation_kind(activation: nn.Module, situation: Situation) -> str | None:
    """The kind that can stand in for a call of this module, if there is one."""
    if "forward" in activation.__dict__:
        return None
    plan = verdict_on(activation, original_class(activation), situation)
    return plan.kind if isinstance(plan, Activation) and plan.out_dtype == situation.dtype else None


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._has_any_global_hook()
    )


def _run_gated(plan: Gated, module: nn.Module, input: Tensor) -> Tensor | None:
    activation = None if plan.activation is None else getattr(module, plan.activation)
    if activation is not None and _has_hooks(activation):
        return None

    projected = [getattr(module, name)(input) for name in plan.projections]
    packed = len(projected) == 1
    first, second = projected[0].chunk(2, dim=-1) if packed else projected
    gate, up = (first, second) if plan.gate_first else (second, first)

    kind = None
    if is_plain(gate) and is_plain(up) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        kind = plan.kind if activation is None else activation_kind(activation, situation_of(gate))
    if kind is None or not gate.is_floating_point():
        hidden = (_FUNCTIONS[str(plan.kind)] if activation is None else activation)(gate) * up
    elif packed and plan.gate_first:
        hidden = functional.gated_activation(projected[0], kind=kind)
    else:
        hidden = functional.gated_activation(gate, up, kind=kind)

    for name in plan.tail:
        hidden = getattr(module, name)(hidden)
    return hidden
