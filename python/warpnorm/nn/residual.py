"""A stack of residual sublayers whose adds are fused into its norms."""

import inspect
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.types import Device

from warpnorm.nn.norms import LayerNorm, RMSNorm

_NORMS = {"layer": LayerNorm, "rms": RMSNorm}


class ResidualStack(torch.nn.Module):
    """Runs each sublayer F in a residual connection, with the add fused into a norm.

    `placement="pre"` computes `x + F(Norm(x))` and ends with one more norm. `"post"` computes
    `Norm(x + F(x))`. `norm` is `"layer"` or `"rms"`. With `fp32_residual` the stream stays in
    fp32 while the sublayers and the result have the input's dtype. Each keyword argument of a
    call goes to the sublayers whose forward names it.

    >>> sublayers = [warpnorm.nn.SwiGLU(16), torch.nn.Linear(16, 16)]
    >>> stack = warpnorm.nn.ResidualStack(sublayers, 16, norm="rms")
    >>> stack(torch.randn(2, 5, 16)).shape, len(stack.norms)
    (torch.Size([2, 5, 16]), 3)
    """

    def __init__(
        self,
        sublayers: Iterable[torch.nn.Module],
        hidden_size: int,
        *,
        placement: Literal["pre", "post"] = "pre",
        norm: Literal["layer", "rms"] = "layer",
        eps: float = 1e-5,
        fp32_residual: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if placement not in ("pre", "post"):
            raise ValueError(f"placement must be 'pre' or 'post', but got {placement!r}")
        if norm not in _NORMS:
            raise ValueError(f"norm must be 'layer' or 'rms', but got {norm!r}")
        self.placement = placement
        self.fp32_residual = fp32_residual
        self.sublayers = torch.nn.ModuleList(sublayers)
        count = len(self.sublayers) + (placement == "pre")
        self.norms = torch.nn.ModuleList(
            _NORMS[norm](hidden_size, eps, device=device, dtype=dtype) for _ in range(count)
        )
        # Taken now, because a later wrapper such as a checkpoint hides the signature.
        self._keywords = [list(inspect.signature(f.forward).parameters)[1:] for f in self.sublayers]

    def forward(self, input: Tensor, **kwargs: Any) -> Tensor:
        for name in kwargs:
            if not any(name in keywords for keywords in self._keywords):
                raise TypeError(f"no sublayer's forward has an argument named {name!r}")
        stream = input.float() if self.fp32_residual and input.itemsize < 4 else input
        norms = list(self.norms)
        hidden = norms.pop(0)(input) if self.placement == "pre" else input
        for sublayer, keywords, norm in zip(self.sublayers, self._keywords, norms, strict=True):
            update = sublayer(hidden, **{k: v for k, v in kwargs.items() if k in keywords})
            if self.placement == "pre":
                hidden, stream = norm(update, stream)
            else:
                # The result has the update's dtype, and is the next stream.
                stream, _ = norm(update.to(stream.dtype), stream)
                hidden = stream.to(input.dtype)
        return hidden.to(input.dtype)

    def extra_repr(self) -> str:
        return f"placement={self.placement!r}, fp32_residual={self.fp32_residual}"
