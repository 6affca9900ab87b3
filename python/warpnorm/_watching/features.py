"""Finds the dimension of a norm's input that holds its features."""

import torch
from torch import Tensor, nn

from warpnorm._norms import CHANNEL_NORMS
from warpnorm._torch_internals.modules import AnyInstanceNorm, unbatched_rank
from warpnorm.nn import ChannelsFirstLayerNorm, ChannelsFirstRMSNorm

_FEATURES_FIRST = (*CHANNEL_NORMS, ChannelsFirstLayerNorm, ChannelsFirstRMSNorm)


def feature_dim(norm: nn.Module, input: Tensor, output: Tensor | None) -> int:
    """The module's class and size decide where they can, and else what it did to this input."""
    usual = _usual_dim(norm, input)
    if str(type(norm).forward.__module__).startswith(("torch.nn.", "warpnorm.nn.")):
        return usual
    weight = getattr(norm, "weight", None)
    size = weight.numel() if isinstance(weight, Tensor) else None
    dims = sorted(range(input.dim()), key=lambda dim: dim != usual)
    sized = [dim for dim in dims if input.shape[dim] == size]
    candidates = sized or [dim for dim in dims if input.shape[dim] > 1] or dims
    if len(candidates) == 1 or output is None or output.shape != input.shape:
        return candidates[0]
    misfits = [_misfit(input, output.detach().double(), dim) for dim in candidates]
    best = min(range(len(misfits)), key=misfits.__getitem__)
    # A near tie, as with too few rows to tell, goes to the usual dimension.
    return candidates[best if misfits[best] < misfits[0] / 2 - 1e-9 else 0]


def _usual_dim(norm: nn.Module, input: Tensor) -> int:
    if isinstance(norm, AnyInstanceNorm) and input.dim() == unbatched_rank(norm):
        return 0
    last = input.dim() - 1
    return min(1, last) if isinstance(norm, _FEATURES_FIRST) else last


def _misfit(input: Tensor, output: Tensor, dim: int) -> float:
    """The share of the output's variance that no norm with its features along `dim` explains.

    Each feature of such a norm's output is a straight-line function of the input's: as it is for
    a BatchNorm, over its row's RMS for an RMSNorm, or standardised for a LayerNorm.
    """
    x, y = (each.movedim(dim, -1).reshape(-1, each.shape[dim]) for each in (input, output))
    y = y - y.mean(0)
    rows = (x, x - x.mean(1, keepdim=True))
    shares = []
    for xhat in (x, *(nn.functional.normalize(each, dim=1) for each in rows)):
        xhat = xhat - xhat.mean(0)
        slope = ((xhat * y).sum(0) / xhat.square().sum(0)).nan_to_num(0, 0, 0)
        shares.append((y - slope * xhat).square().sum() / y.square().sum())
    return torch.stack(shares).min().item()
