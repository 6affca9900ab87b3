"""Drop-in GroupNorm, InstanceNorm and BatchNorm, each with an optional fused activation."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.types import Device

from warpnorm import functional
from warpnorm._torch_internals.modules import (
    AnyBatchNorm,
    InstanceNormBase,
    check_input_rank,
    children_of,
    forward_hooks,
    on_every_add_module,
    unbatched_rank,
)
from warpnorm.nn._additions import WithAdditions, options_repr, refuse_to_drop_additions
from warpnorm.nn._tracing import as_leaf


def _fusable(activation: str | None) -> str | None:
    """Lets the op, which holds the list of kinds, refuse an unknown one at construction."""
    if activation is not None:
        functional.group_norm(torch.empty(0, 1, 2, device="cpu"), 1, activation=activation)
    return activation


class GroupNorm(WithAdditions, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `warpnorm.group_norm`, with an optional fused activation.

    >>> norm = warpnorm.nn.GroupNorm(1, 2, activation="relu")
    >>> norm(torch.tensor([[[2.0, 4.0], [4.0, 10.0]]])).detach().flatten()
    tensor([0.0000, 0.0000, 0.0000, 1.6667])
    """

    _options = ("activation",)
    activation: str | None = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **torch_options)
        self.activation = _fusable(activation)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy) and (leaf := as_leaf(self, GroupNorm, input)) is not None:
            return leaf
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + options_repr(self, "activation")


@torch.fx.wrap
def _with_batch(input: Tensor, unbatched_dims: int) -> Tensor:
    return input.unsqueeze(0) if input.dim() == unbatched_dims else input


class _InstanceNorm(WithAdditions, InstanceNormBase):
    _options = ("activation",)
    activation: str | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **torch_options
        )
        self.activation = _fusable(activation)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Proxy):
            return super().forward(input)
        if (leaf := as_leaf(self, _InstanceNorm, input)) is not None:
            return leaf
        batched = _with_batch(input, unbatched_rank(self))
        return self.normalize_batch(batched).view_as(input)

    def normalize_batch(self, input: Tensor) -> Tensor:
        return functional.instance_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + options_repr(self, "activation")


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on `warpnorm.instance_norm`, with an optional fused activation."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on `warpnorm.instance_norm`, with an optional fused activation."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on `warpnorm.instance_norm`, with an optional fused activation."""


class _FusedActivation(torch.nn.Module):
    """Carries a BatchNorm's activation through conversion to another class.

    `SyncBatchNorm.convert_sync_batchnorm` builds a new module, and keeps of the old one only its
    tensors and its children. So the activation is a child, and a foreign BatchNorm that adopts it
    is given a forward hook that applies it.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "_FusedActivation":
        on_every_add_module(_on_adoption)  # Here, because unpickling skips __init__.
        on_every_add_module(refuse_to_drop_additions)
        return super().__new__(cls)

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def extra_repr(self) -> str:
        return repr(self.kind)


def _apply_fused_activation(norm: Any, args: Any, output: Tensor) -> Tensor:
    return functional.activation(output, norm.fused_activation.kind)


def _on_adoption(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if (
        isinstance(child, _FusedActivation)
        and isinstance(parent, AnyBatchNorm)
        and not isinstance(parent, _BatchNorm)
        and _apply_fused_activation not in forward_hooks(parent)
    ):
        parent.register_forward_hook(_apply_fused_activation)


@torch.fx.wrap
def _batch_norm(
    input: Tensor,
    args: tuple[Any, Any, Any, Any, bool],
    momentum: float | None,
    eps: float,
    activation: str | None,
    batches: Tensor | None,
) -> Tensor:
    if momentum is None:  # A cumulative average.
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    output = functional.batch_norm(input, *args, momentum, eps, activation=activation)
    if batches is not None:  # Last, so that a refused batch is not counted.
        batches.add_(1)
    return output


class _BatchNorm(WithAdditions, AnyBatchNorm):
    _options = ("activation",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        **torch_options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **torch_options
        )
        self.activation = _fusable(activation)

    @property
    def activation(self) -> str | None:
        child: Any = children_of(self).get("fused_activation")
        return None if child is None else child.kind

    @activation.setter
    def activation(self, kind: str | None) -> None:
        if self.activation is not None:
            delattr(self, "fused_activation")
        if kind is not None:
            self.fused_activation = _FusedActivation(kind)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Proxy):
            check_input_rank(self, input)
        elif (leaf := as_leaf(self, _BatchNorm, input)) is not None:
            return leaf
        mean, variance = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            mean = variance = None
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        training = self.training or (mean is None and variance is None)
        args = (mean, variance, self.weight, self.bias, training)
        return _batch_norm(input, args, self.momentum, self.eps, self.activation, batches)


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `warpnorm.batch_norm`, with an optional fused activation.

    >>> norm = warpnorm.nn.BatchNorm1d(1, momentum=None)
    >>> for batch in ([[0.0], [2.0]], [[4.0], [8.0]]):
    ...     _ = norm(torch.tensor(batch))
    >>> norm.running_mean, norm.running_var
    (tensor([3.5000]), tensor([5.]))
    """


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `warpnorm.batch_norm`, with an optional fused activation."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `warpnorm.batch_norm`, with an optional fused activation."""
