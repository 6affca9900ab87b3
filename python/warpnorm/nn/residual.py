"""A stack of residual sublayers whose adds are fused into its norms."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.types import Device

from warpnorm.nn._additions import options_repr
from warpnorm.nn._keywords import select_keywords
from warpnorm.nn.row_norms import LayerNorm, RMSNorm

_NORMS = {"layer": LayerNorm, "rms": RMSNorm}


@torch.fx.wrap
def _widened(input: Tensor) -> Tensor:
    return input.float() if input.itemsize < 4 else input


@torch.fx.wrap
def _without_keywords(input: Tensor, kwargs: dict[str, Any]) -> Tensor:
    if kwargs:
        raise TypeError(f"this ResidualStack was traced without keywords, but got {list(kwargs)}")
    return input


class ResidualStack(torch.nn.Module):
    """Runs each sublayer F in a residual connection, with the add fused into a norm.

    `placement="pre"` computes `x + F(Norm(x))` and ends with one more norm. `"post"` computes
    `Norm(x + F(x))`. `norm` is `"layer"` or `"rms"`. With `fp32_residual` the stream stays in
    fp32 while the sublayers and the result have the input's dtype. In training, each element
    of F's result is dropped with the chance `dropout`. With `layer_scale`, F's result is multiplied
    by a learned factor for each channel, which starts at that value (LayerScale); these are in
    `layer_scales`. Each keyword argument of a call goes to the sublayers whose forward names it or
    takes `**kwargs`.

    >>> sublayers = [warpnorm.nn.SwiGLU(16), torch.nn.Linear(16, 16)]
    >>> stack = warpnorm.nn.ResidualStack(sublayers, 16, norm="rms")
    >>> stack(torch.randn(2, 5, 16)).shape, len(stack.norms)
    (torch.Size([2, 5, 16]), 3)
    >>> warpnorm.nn.ResidualStack(sublayers, 16, layer_scale=1e-5).layer_scales[1].shape
    torch.Size([16])
    """

    # For a stack that was pickled without them.
    dropout: float = 0.0
    layer_scale: float | None = None

    def __init__(
        self,
        sublayers: Iterable[torch.nn.Module],
        hidden_size: int,
        *,
        placement: Literal["pre", "post"] = "pre",
        norm: Literal["layer", "rms"] = "layer",
        eps: float = 1e-5,
        fp32_residual: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        if placement not in ("pre", "post"):
            raise ValueError(f"placement must be 'pre' or 'post', but got {placement!r}")
        if norm not in _NORMS:
            raise ValueError(f"norm must be 'layer' or 'rms', but got {norm!r}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, but got {dropout!r}")
        self.dropout = dropout
        self.placement = placement
        self.fp32_residual = fp32_residual
        self.sublayers = torch.nn.ModuleList(sublayers)
        count = len(self.sublayers) + (placement == "pre")
        self.norms = torch.nn.ModuleList(
            _NORMS[norm](hidden_size, eps, device=device, dtype=dtype) for _ in range(count)
        )
        self.layer_scale = layer_scale
        if layer_scale is not None:
            self.layer_scales = torch.nn.ParameterList(
                torch.empty(hidden_size, device=device, dtype=dtype) for _ in self.sublayers
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the layer scales. The sublayers and the norms have methods of their own."""
        if self.layer_scale is not None:
            for scale in self.layer_scales:
                torch.nn.init.constant_(scale, self.layer_scale)

    def forward(self, input: Tensor, **kwargs: Any) -> Tensor:
        if isinstance(kwargs, Proxy):  # This is the root of a trace, which knows no names.
            input, kwargs = _without_keywords(input, kwargs), {}
        selected = self._select_keywords(kwargs)
        for name in kwargs:
            if not any(name in keywords for keywords in selected):
                raise TypeError(f"no sublayer's forward has an argument named {name!r}")
        stream = _widened(input) if self.fp32_residual else input
        norms = list(self.norms)
        hidden = norms.pop(0)(input) if self.placement == "pre" else input
        steps = zip(self.sublayers, selected, norms, strict=True)
        for index, (sublayer, keywords, norm) in enumerate(steps):
            update, options = sublayer(hidden, **keywords), self._add_options(index)
            if self.placement == "pre":
                hidden, stream = norm(update, stream, **options)
            else:
                # The result has the update's dtype, and is the next stream.
                stream, _ = norm(update.to(stream.dtype), stream, **options)
                hidden = stream.to(input.dtype)
        return hidden.to(input.dtype)

    def _add_options(self, index: int) -> dict[str, Any]:
        """Only those in use: a norm that a user has put in place of ours need not know the rest."""
        options: dict[str, Any] = {}
        if self.training and self.dropout:
            options["dropout"] = self.dropout
        if self.layer_scale is not None:
            options["branch_scale"] = self.layer_scales[index]
        return options

    def _select_keywords(self, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        return [select_keywords(sublayer, kwargs) for sublayer in self.sublayers]

    def extra_repr(self) -> str:
        options = f"placement={self.placement!r}, fp32_residual={self.fp32_residual}"
        scaled = "" if self.layer_scale is None else f", layer_scale={self.layer_scale}"
        return options + options_repr(self, "dropout") + scaled
