"""Weight normalisation as a parametrization."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from warpnorm import functional

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _WeightNorm(torch.nn.Module):
    """Stores the length `g` as `original0` and the direction `v` as `original1`, as torch does."""

    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        return functional.weight_norm(v, g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        # In double, because a long fp32 sum would change the weight that it is meant to keep.
        return torch.norm_except_dim(weight.double(), 2, self.dim).to(weight.dtype), weight

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def _rename_legacy_keys(
    name: str, module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Accepts checkpoints of the older, hook-based `torch.nn.utils.weight_norm`."""
    legacy = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state_dict for key in legacy):
        for index, key in enumerate(legacy):
            state_dict[f"{prefix}parametrizations.{name}.original{index}"] = state_dict.pop(key)


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Reparametrizes `module`'s tensor `name` as `g * v / |v|`, and returns `module`.

    Each slice along `dim` has its own length; `None` or -1 gives the whole tensor one. It stands
    in for `torch.nn.utils.parametrizations.weight_norm`, with the same `state_dict` keys.

    >>> layer = warpnorm.nn.weight_norm(torch.nn.Linear(20, 40))
    >>> layer.parametrizations.weight.original0.shape
    torch.Size([40, 1])
    """
    parametrize.register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(partial(_rename_legacy_keys, name))
    return module
