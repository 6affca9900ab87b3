"""GroupNorm, BatchNorm, InstanceNorm and WeightNorm."""

from functools import partial

from torch import Tensor
from torch.nn import functional as F

from warpnorm._ops.declaring import op
from warpnorm._ops.kinds import activated
from warpnorm._ops.record import Arguments, Replay, stock
from warpnorm._ops.stock import affine, cast, wide


def _without_update(updates: str, given: Arguments, output: Tensor) -> Replay:
    """`updates` names the argument under which the running statistics are written, and not read."""
    untracked = {"running_mean": None, "running_var": None} if given[updates] else {}
    return Replay(output, {**given, **untracked})


@op(details={"activation": "{}"})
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

    ``activation`` is ``None``, ``"relu"``, ``"relu6"``, ``"gelu"``, ``"silu"`` or ``"hardswish"``.

    >>> warpnorm.group_norm(torch.tensor([[1.0, 3.0, 30.0, 10.0]]), 2, eps=0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    output = F.group_norm(wide(input), num_groups, wide(weight), wide(bias), eps)
    return cast(activated(activation, output), input.dtype)


@op(
    details={"residual": "residual", "activation": "{}"},
    full_size=("input", "residual"),
    replay=partial(_without_update, "training"),
)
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
    residual: Tensor | None = None,
) -> Tensor:
    """``activation((x - mean) / sqrt(var + eps) * weight + bias + residual)``, per channel.

    Training uses the batch's statistics, and moves the running ones toward them by ``momentum``.
    Evaluation uses the running ones. ``activation`` is as for :func:`group_norm`. ``residual`` has
    the input's shape, like the shortcut at the end of a ResNet block.

    >>> mean, var = torch.zeros(1), torch.ones(1)
    >>> y = warpnorm.batch_norm(torch.tensor([[0.0], [2.0]]), mean, var, training=True)
    >>> mean, var
    (tensor([0.1000]), tensor([1.1000]))
    """
    x, mean, variance, weight, bias = map(wide, (input, running_mean, running_var, weight, bias))
    if training:
        # ONNX keeps no state, so nothing is updated, and the batch can count as one sample.
        pooled = F.instance_norm(x.transpose(0, 1).unsqueeze(0), weight=weight, bias=bias, eps=eps)
        output = pooled.squeeze(0).transpose(0, 1).contiguous()
    else:
        output = F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    return cast(activated(activation, affine(output, None, residual)), input.dtype)


@op(details={"activation": "{}"}, replay=partial(_without_update, "use_input_stats"))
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
    if not use_input_stats:
        return stock(batch_norm)(
            input, running_mean, running_var, weight, bias, eps=eps, activation=activation
        )
    output = F.instance_norm(wide(input), weight=wide(weight), bias=wide(bias), eps=eps)
    return cast(activated(activation, output), input.dtype)


@op(full_size=("v",), replay=None)  # Its operands are parameters.
def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """``g * v / |v|``, with one length for each index of ``dim``.

    As in torch, ``dim=None`` and ``dim=-1`` both take one length for the whole tensor.

    >>> warpnorm.weight_norm(torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0]]))
    tensor([[1.2000, 1.6000]])
    """
    kept = None if dim is None or dim == -1 else dim % v.dim()
    dims = [d for d in range(v.dim()) if d != kept]
    squares = wide(v).pow(2)
    length = (squares.sum(dims, keepdim=True) if dims else squares).sqrt()
    return cast(wide(v) / length * wide(g).reshape(length.shape), v.dtype)
