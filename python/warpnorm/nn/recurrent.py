"""The layer-normalised LSTM cell."""

import torch
from torch import Tensor
from torch.nn import Linear
from torch.types import Device

from warpnorm.nn.row_norms import LayerNorm


@torch.fx.wrap
def _state(input: Tensor, hx: tuple[Tensor, Tensor] | None, size: int) -> tuple[Tensor, Tensor]:
    shape = (*input.shape[:-1], size)
    if hx is None:
        return input.new_zeros(shape), input.new_zeros(shape)
    hidden, cell = hx
    if hidden.shape != shape or cell.shape != shape:
        raise RuntimeError(
            f"expected both states to have shape {shape}, "
            f"but got {tuple(hidden.shape)} and {tuple(cell.shape)}"
        )
    return hidden, cell


class LayerNormLSTMCell(torch.nn.Module):
    """An LSTM cell with a LayerNorm on each projection and on the cell state's read-out.

        i, f, g, o = Norm(W_x x) + Norm(W_h h)
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(Norm(c'))

    It is called as `torch.nn.LSTMCell` is. The gates' bias is that of `input_norm`.

    >>> cell = warpnorm.nn.LayerNormLSTMCell(3, 8)
    >>> state = None
    >>> for x in torch.randn(5, 2, 3):
    ...     state = cell(x, state)
    >>> state[0].shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.input_proj = Linear(input_size, 4 * hidden_size, False, device, dtype)
        self.hidden_proj = Linear(hidden_size, 4 * hidden_size, False, device, dtype)
        self.input_norm = LayerNorm(4 * hidden_size, eps, device=device, dtype=dtype)
        self.hidden_norm = LayerNorm(4 * hidden_size, eps, bias=False, device=device, dtype=dtype)
        self.cell_norm = LayerNorm(hidden_size, eps, device=device, dtype=dtype)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, cell = _state(input, hx, self.hidden_size)
        gates = self.input_norm(self.input_proj(input)) + self.hidden_norm(self.hidden_proj(hidden))
        i, f, g, o = gates.chunk(4, dim=-1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.cell_norm(cell).tanh(), cell
