"""Drop-in activation modules."""

import torch
from torch import Tensor
from torch.fx import Proxy

from warpnorm import functional
from warpnorm.nn._tracing import as_leaf


class GELU(torch.nn.GELU):
    """`torch.nn.GELU` on `warpnorm.gelu`.

    >>> warpnorm.nn.GELU()(torch.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])
    """

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy) and (leaf := as_leaf(self, GELU, input)) is not None:
            return leaf
        return functional.gelu(input, self.approximate)


class SiLU(torch.nn.SiLU):
    """`torch.nn.SiLU` on `warpnorm.silu`. `inplace=True` is honoured, at the cost of a copy.

    >>> warpnorm.nn.SiLU()(torch.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.2689,  0.0000,  0.7311])
    """

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy) and (leaf := as_leaf(self, SiLU, input)) is not None:
            return leaf
        return _silu_in_place(input) if self.inplace else functional.silu(input)


@torch.fx.wrap
def _silu_in_place(input: Tensor) -> Tensor:
    # Backward reads the input, which is about to be overwritten.
    return input.copy_(functional.silu(input.clone() if input.requires_grad else input))
