"""Every op in elementary torch ops: the oracle where a test needs autograd or a transform.

torch's fused norms are left alone, since some of their higher derivatives are wrong.
"""

import torch

import parity
from op_table import Call

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "relu6": lambda x: torch.relu(x) - torch.relu(x - 6),
    "hardswish": lambda x: x * (torch.relu(x + 3) - torch.relu(x - 3)) / 6,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * torch.sigmoid(x),
    "sigmoid": torch.sigmoid,
}


def _standardize(x, dims, eps, centered=True):
    x = x - x.mean(dims, keepdim=True) if centered else x
    return x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()


def _row_norm(call):
    get, tensor, centered = call.arguments.get, call.tensors.get, "layer" in call.function
    x = call["input"] * parity.dropout_factors(call) * tensor("branch_scale", 1) + tensor(
        "residual", 0
    )
    gate = ACTIVATIONS[get("kind", "silu")](call["gate"]) if "gate" in call.tensors else 1
    before, after = (gate, 1) if get("gate_first") else (1, gate)
    eps = get("eps", 1e-5 if centered else torch.finfo(x.dtype).eps)
    dims = len(get("normalized_shape", x.shape[-1:]))
    grouped = (x * before).flatten(-dims).unflatten(-1, (get("groups", 1), -1))
    y = _standardize(grouped, -1, eps, centered).reshape(x.shape)
    if "weight" in call.tensors:
        y = y * (call["weight"] + get("weight_offset", 0))
    y = (y + tensor("bias", 0)) * after * (1 + tensor("scale", 0)) + tensor("shift", 0)
    return (y, x) if call.adds else (y,)


def _rotary(call):
    (x,) = _row_norm(call) if call.function.endswith("_norm") else (call["input"],)
    cos, sin = call["cos"], call["sin"]
    angles, pair = cos.shape[-1], -1 if call.arguments.get("interleaved") else -2
    x, rest = x.split([angles, x.shape[-1] - angles], -1)
    a, b = x.unflatten(-1, (-1, 2) if pair == -1 else (2, -1)).unbind(pair)
    return (torch.cat([x * cos + torch.stack([-b, a], pair).flatten(-2) * sin, rest], -1),)


def _channels_first(call):
    if call.arguments.get("eps_is_floor"):
        x, size = call["input"].movedim(1, -1), call["input"].shape[1] ** 0.5
        y = size * torch.nn.functional.normalize(x, dim=-1, eps=size * call["eps"] ** 0.5)
        return ((y * call.tensors.get("weight", 1)).movedim(-1, 1),)
    (y,) = _row_norm(call.replace(input=call["input"].movedim(1, -1)))
    return (y.movedim(-1, 1),)


def _channel_norm(call):
    get, x = call.arguments.get, call["input"]
    positions, eps = tuple(range(2, x.dim())), get("eps", 1e-5)

    def per_channel(name, default=None):
        return call[name].reshape(-1, *[1] * len(positions)) if name in call.tensors else default

    if call.function == "group_norm":
        y = _standardize(x.reshape(len(x), call["num_groups"], -1), 2, eps).reshape(x.shape)
    elif call.function == "instance_norm" and get("use_input_stats", True):
        y = _standardize(x, positions, eps)
    elif get("training"):
        y = _standardize(x, (0, *positions), eps)
    else:
        y = (x - per_channel("running_mean")) / (per_channel("running_var") + eps).sqrt()
    y = y * per_channel("weight", 1) + per_channel("bias", 0) + call.tensors.get("residual", 0)
    return (ACTIVATIONS[get("activation")](y),)


def _weight_norm(call):
    v, g = call["v"], call["g"]
    return (g * v / (v * v).sum_to_size(g.shape).sqrt(),)


def _pointwise(call):
    get = call.arguments.get
    kind = get("kind") or {"swiglu": "silu", "geglu": "gelu"}.get(call.function, call.function)
    f = ACTIVATIONS[kind + "_tanh" * (get("approximate") == "tanh")]
    if "gate" not in call.tensors:
        return (f(call["input"] + get("bias", 0)),)
    gate, up = call["gate"], get("up")
    if call.packed:
        gate, up = (
            gate.unflatten(-1, (-1, 2)).unbind(-1) if get("interleaved") else gate.chunk(2, -1)
        )
    if limit := get("limit"):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (f(gate) * (up + get("up_offset", 0)),)


def run(call):
    """What `call()` returns. Running statistics are not updated."""
    if call.function.startswith("rotary"):
        return _rotary(call)
    if call.function.startswith("channels_first"):
        return _channels_first(call)
    if call.function.endswith(("layer_norm", "rms_norm")):
        return _row_norm(call)
    if call.function == "weight_norm":
        return _weight_norm(call)
    return _channel_norm(call) if call.function.endswith("_norm") else _pointwise(call)


def as_functions(call):
    """`(ours, plain, tensors)`: two functions of the call's differentiable tensors, by position."""

    def bind(runner):
        names = list(call.differentiable)
        return lambda *tensors: runner(call.replace(**dict(zip(names, tensors, strict=True))))

    return bind(Call.__call__), bind(run), tuple(call.differentiable.values())
