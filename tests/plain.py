"""Every op in elementary torch ops: the oracle where a test needs autograd or a transform.

torch's fused norms are left alone, since some of their higher derivatives are wrong.
"""

import torch

from op_table import Call

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * torch.sigmoid(x),
}


def _standardize(x, dims, eps, centered=True):
    x = x - x.mean(dims, keepdim=True) if centered else x
    return x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()


def _row_norm(call):
    get, centered = call.arguments.get, "layer" in call.function
    x = call["input"] + get("residual", 0)
    eps = get("eps", 1e-5 if centered else torch.finfo(x.dtype).eps)
    y = _standardize(x, tuple(range(-len(call["normalized_shape"]), 0)), eps, centered)
    if "weight" in call.tensors:
        y = y * (call["weight"] + get("weight_offset", 0))
    y = y + get("bias", 0)
    return (y, x) if "residual" in call.tensors else (y,)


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
    return (ACTIVATIONS[get("activation")](y * per_channel("weight", 1) + per_channel("bias", 0)),)


def _weight_norm(call):
    v, g = call["v"], call["g"]
    return (g * v / (v * v).sum_to_size(g.shape).sqrt(),)


def _pointwise(call):
    get = call.arguments.get
    kind = get("kind") or {"swiglu": "silu", "geglu": "gelu"}.get(call.function, call.function)
    f = ACTIVATIONS[kind + "_tanh" * (get("approximate") == "tanh")]
    if "gate" not in call.tensors:
        return (f(call["input"] + get("bias", 0)),)
    gate, up = (call["gate"], call["up"]) if "up" in call.tensors else call["gate"].chunk(2, -1)
    return (f(gate) * up,)


def run(call):
    """What `call()` returns. Running statistics are not updated."""
    if "normalized_shape" in call.arguments:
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
