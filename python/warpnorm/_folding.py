"""Folds a norm's weight and bias into the linear layers that read it."""

import torch
from torch import Tensor, nn

from warpnorm._patching.survey import obstacle, typical_plan
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals import forward_hooks
from warpnorm.nn import LayerNorm, RMSNorm

_CONV1D_FORWARD = "transformers.pytorch_utils.Conv1D.forward"


@torch.no_grad()
def fold_norm(norm: nn.Module, *linears: nn.Module) -> None:
    """Moves a LayerNorm's or RMSNorm's weight and bias into `linears`, in place.

    Each layer's W and b become W * weight and b + W @ bias, and the norm then only normalises.
    `linears` must be everything that reads the norm's output, and must read nothing else.
    Folded parameters are replaced rather than overwritten, so whatever they were tied to keeps
    its values. Raises ValueError, and changes nothing, if the layers cannot be folded.

    >>> norm, linear = torch.nn.LayerNorm(8), torch.nn.Linear(8, 4)
    >>> _ = torch.nn.init.normal_(norm.weight)
    >>> x = torch.randn(2, 8)
    >>> before = linear(norm(x))
    >>> warpnorm.fold_norm(norm, linear)
    >>> torch.allclose(linear(norm(x)), before, atol=1e-5), bool((norm.weight == 1).all())
    (True, True)
    """
    for module in (norm, *linears):
        if not isinstance(module, nn.Module):
            raise TypeError(f"fold_norm takes modules, but got {type(module).__name__}")
    if not linears:
        raise ValueError("fold_norm needs at least one linear layer to fold into")
    if len(set(map(id, linears))) < len(linears):
        raise ValueError("fold_norm was given the same linear layer twice")

    weight_name, bias_name, offset = _affine_attributes(norm)
    scale = shift = None
    updates: list[tuple[nn.Module, str, Tensor]] = []
    if weight_name:
        scale = _parameter(norm, weight_name) + offset
        updates.append((norm, weight_name, torch.full_like(scale, 1 - offset)))
    if bias_name:
        shift = _parameter(norm, bias_name)
        updates.append((norm, bias_name, torch.zeros_like(shift)))
    for linear in linears:
        updates += _folded(linear, scale, shift)

    replacements = []
    for module, name, value in updates:
        old = getattr(module, name)
        new = value.to(old.device, old.dtype).contiguous()
        if not new.isfinite().all():
            raise ValueError(f"the folded {name} of {_title(module)} is not finite in {old.dtype}")
        replacements.append((module, name, nn.Parameter(new, old.requires_grad)))
    for module, name, parameter in replacements:
        setattr(module, name, parameter)


def _title(module: nn.Module) -> str:
    return f"{type(module).__name__}({module.extra_repr()})"


def _check_unwrapped(module: nn.Module) -> None:
    reason = obstacle(module)
    if forward_hooks(module):
        reason = "has forward hooks, which may change what it computes"
    if reason:
        raise ValueError(f"cannot fold {_title(module)}: it {reason}")


def _parameter(module: nn.Module, name: str) -> Tensor:
    """The parameter in float64, so that folding rounds once."""
    value = getattr(module, name)
    if not (isinstance(value, nn.Parameter) and is_ordinary(value) and value.is_floating_point()):
        raise ValueError(
            f"cannot fold {_title(module)}: its {name} is not a plain floating-point parameter "
            "on a CPU or CUDA device"
        )
    return value.double()


def _affine_attributes(norm: nn.Module) -> tuple[str | None, str | None, float]:
    """The names of the norm's weight and bias, and what it adds to the weight."""
    _check_unwrapped(norm)
    if type(norm).forward in (LayerNorm.forward, RMSNorm.forward):
        weight, bias = (
            n if getattr(norm, n, None) is not None else None for n in ("weight", "bias")
        )
        return weight, bias, getattr(norm, "weight_offset", 0.0)
    plan = typical_plan(norm, norm)
    if plan.row_norm is None:
        raise ValueError(
            f"cannot fold {_title(norm)}: it is not a LayerNorm or RMSNorm over the last dimension"
            + (f" (it {plan.refusal})" if plan.refusal else "")
        )
    return plan.row_norm.weight, plan.row_norm.bias, plan.row_norm.weight_offset


def _folded(
    linear: nn.Module, scale: Tensor | None, shift: Tensor | None
) -> list[tuple[nn.Module, str, Tensor]]:
    _check_unwrapped(linear)
    forward = type(linear).forward
    # GPT-2's Conv1D is a Linear that stores its weight transposed.
    transposed = f"{forward.__module__}.{forward.__qualname__}" == _CONV1D_FORWARD
    if forward is not nn.Linear.forward and not transposed:
        raise ValueError(f"cannot fold into {_title(linear)}: it is not a plain linear layer")
    weight = _parameter(linear, "weight")
    weight = weight.T if transposed else weight
    for vector in (scale, shift):
        if vector is not None and vector.shape != weight.shape[1:]:
            raise ValueError(
                f"cannot fold a norm over {tuple(vector.shape)} into {_title(linear)}, "
                f"which reads {weight.shape[1]} features"
            )

    updates: list[tuple[nn.Module, str, Tensor]] = []
    if scale is not None:
        scaled = weight * scale.to(weight.device)
        updates.append((linear, "weight", scaled.T if transposed else scaled))
    if shift is not None and shift.any():
        if linear.bias is None:
            raise ValueError(
                f"cannot fold the norm's bias into {_title(linear)}, which has none: "
                "give it a bias of zeros first"
            )
        updates.append((linear, "bias", _parameter(linear, "bias") + weight @ shift.to(weight)))
    return updates
