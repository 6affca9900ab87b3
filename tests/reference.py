"""Every op in NumPy float64, straight from its definition, with an analytic backward.

A function takes the public op's arguments as arrays and returns `(outputs, backward)`. `outputs`
maps names to arrays. `backward` takes a gradient for each differentiable output and returns one
for each tensor argument, by name. Nothing here uses torch or warpnorm.
"""

import math
from importlib.metadata import version

import numpy as np

_TORCH_FROM_2_14 = tuple(map(int, version("torch").split(".")[:2])) >= (2, 14)

# ---- Rounding ----


def round_to(x, dtype):
    """Rounds to nearest even in the named type, by way of float32 as the ops' arithmetic does."""
    if dtype == "float64":
        return x
    if dtype == "int8":
        return np.rint(x)
    if dtype == "float8_e4m3fn":  # Four significant bits, in steps of at least 2^-9.
        step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 4, -9))
        return np.rint(x / step) * step
    x = x.astype(np.float32)
    if dtype == "bfloat16":
        mantissa, exponent = np.frexp(x)
        x = np.ldexp(np.rint(mantissa * 256) / 256, exponent)
    elif dtype == "float16":
        x = x.astype(np.float16)
    return x.astype(np.float64)


# ---- Activations: each returns its value and its derivative ----


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _times_sigmoid(x, u, du):
    s = _sigmoid(u)
    return x * s, s + x * du * s * _sigmoid(-u)


def _gelu(x):
    cdf = np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2
    return x * cdf, cdf + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(x):
    # (1 + tanh(u)) / 2 = sigmoid(2u), which keeps its digits in the negative tail.
    k = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(x, k * (x + 0.044715 * x**3), k * (1 + 3 * 0.044715 * x**2))


def _hardswish(x):
    slope = np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + 0.5))
    return x * np.clip(x + 3, 0, 6) / 6, slope


ACTIVATIONS = {
    "relu": lambda x: (np.maximum(x, 0), (x > 0) * 1.0),
    "relu2": lambda x: (np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)),
    "relu6": lambda x: (np.clip(x, 0, 6), ((x > 0) & (x < 6)) * 1.0),
    "hardswish": _hardswish,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: _times_sigmoid(x, 1.702 * x, 1.702),
    "silu": lambda x: _times_sigmoid(x, x, 1),
    "sigmoid": lambda x: (_sigmoid(x), _sigmoid(x) * _sigmoid(-x)),
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def activation(input, kind, bias=None):
    value, slope = ACTIVATIONS[kind](input if bias is None else input + bias)

    def backward(grad):
        dx = grad * slope
        return {"input": dx, "bias": dx.sum(tuple(range(dx.ndim - 1)))}

    return {"output": value}, backward


def _clamps(x, limit):
    """Where the limit stops the gradient. At the limit itself, torch's clamp does from 2.14 on."""
    return (x > limit) | ((x == limit) & _TORCH_FROM_2_14 & np.isfinite(limit))


def gated_activation(gate, up=None, *, kind, limit=None, up_offset=0.0, interleaved=False):
    packed, shape, limit = up is None, gate.shape, np.inf if limit is None else limit
    if packed:
        gate, up = (gate[..., ::2], gate[..., 1::2]) if interleaved else np.split(gate, 2, axis=-1)
    value, slope = ACTIVATIONS[kind](np.minimum(gate, limit))
    factor = np.clip(up, -limit, limit) + up_offset

    def backward(grad):
        dgate = np.where(_clamps(gate, limit), 0, grad * factor * slope)
        dup = np.where(_clamps(np.abs(up), limit), 0, grad * value)
        if packed:
            return {"gate": np.stack([dgate, dup], -1 if interleaved else -2).reshape(shape)}
        return {"gate": dgate, "up": dup}

    return {"output": value * factor}, backward


def relu(input):
    return activation(input, "relu")


def relu6(input):
    return activation(input, "relu6")


def hardswish(input):
    return activation(input, "hardswish")


def gelu(input, approximate="none"):
    return activation(input, _GELUS[approximate])


def silu(input):
    return activation(input, "silu")


def swiglu(gate, up=None):
    return gated_activation(gate, up, kind="silu")


def geglu(gate, up=None, approximate="none"):
    return gated_activation(gate, up, kind=_GELUS[approximate])


# ---- What all norms share ----


def _standardize(x, axes, eps, centered=True, eps_is_floor=False):
    """Returns xhat, and the function from its gradient to x's."""

    def mean(a):
        return a.sum(axes, keepdims=True) / max(1, math.prod(x.shape[axis] for axis in axes))

    if centered:
        x = x - mean(x)
        x = x - mean(x)  # What the first subtraction's rounding left.
    variance = mean(x * x)
    rstd = 1 / np.sqrt(np.maximum(variance, eps) if eps_is_floor else variance + eps)
    xhat = x * rstd
    follows_x = variance >= eps if eps_is_floor else 1
    return xhat, lambda g: rstd * (g - centered * mean(g) - follows_x * xhat * mean(g * xhat))


def _affine(xhat, to_input, weight, bias, axes, activation=None, residual=None):
    """activation(xhat * weight + bias + residual), with parameters broadcast along `axes`."""
    scale = 1 if weight is None else np.expand_dims(weight, axes)
    output = xhat * scale + (0 if bias is None else np.expand_dims(bias, axes))
    output = output if residual is None else output + residual
    output, slope = (output, 1) if activation is None else ACTIVATIONS[activation](output)

    def backward(grad):
        grad = grad * slope
        return {
            "input": to_input(grad * scale),
            "weight": (grad * xhat).sum(axes),
            "bias": grad.sum(axes),
            "residual": grad,
        }

    return {"output": output}, backward


# ---- Row norms ----


def _row_norm(input, normalized_shape, weight, bias, eps, weight_offset, centered):
    axes = tuple(range(input.ndim))
    split = input.ndim - len(normalized_shape)
    xhat, to_input = _standardize(input, axes[split:], eps, centered)
    scale = None if weight is None else weight + weight_offset
    return _affine(xhat, to_input, scale, bias, axes[:split])


def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5, *, weight_offset=0.0):
    return _row_norm(input, normalized_shape, weight, bias, eps, weight_offset, centered=True)


def rms_norm(input, normalized_shape, weight=None, *, eps, weight_offset=0.0):
    return _row_norm(input, normalized_shape, weight, None, eps, weight_offset, centered=False)


def _sum_to(x, shape):
    """The gradient of a broadcast from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(i for i, size in enumerate(padded) if size == 1)).reshape(shape)


def _add_norm(norm, input, residual, summed_dtype, factors=1, branch_scale=1, **options):
    """Dropout multiplies the input by `factors`: 0 where it drops, and 1 / (1 - p) elsewhere."""
    branch = input * factors * branch_scale
    summed = round_to(branch + (0 if residual is None else residual), summed_dtype)
    outputs, norm_backward = norm(summed, **options)

    def backward(grad, grad_summed):
        grads = norm_backward(grad)
        total = grads["input"] + grad_summed
        return grads | {
            "input": total * factors * branch_scale,
            "residual": total,
            "branch_scale": _sum_to(total * factors * input, np.shape(branch_scale)),
        }

    return outputs | {"summed": summed}, backward


def add_layer_norm(input, residual, *, summed_dtype, **options):
    return _add_norm(layer_norm, input, residual, summed_dtype, **options)


def add_rms_norm(input, residual, *, summed_dtype, **options):
    return _add_norm(rms_norm, input, residual, summed_dtype, **options)


def gated_rms_norm(
    input, gate, normalized_shape, weight=None, *, eps, kind="silu", gate_first=False, groups=1
):
    factor, slope = ACTIVATIONS[kind](gate)
    axes = tuple(range(input.ndim - len(normalized_shape)))
    grouped = (*input.shape[: len(axes)], groups, math.prod(normalized_shape) // groups)
    x = input * factor if gate_first else input
    xhat, to_grouped = _standardize(x.reshape(grouped), (-1,), eps, centered=False)

    def to_x(grad):
        return to_grouped(grad.reshape(grouped)).reshape(input.shape)

    outputs, norm_backward = _affine(xhat.reshape(input.shape), to_x, weight, None, axes)
    normed = outputs["output"]

    def backward(grad):
        if not gate_first:
            return norm_backward(grad * factor) | {"gate": grad * normed * slope}
        grads = norm_backward(grad)
        return grads | {"input": grads["input"] * factor, "gate": grads["input"] * input * slope}

    return {"output": normed if gate_first else normed * factor}, backward


def _modulated(norm, input, scale, shift=None, **options):
    outputs, norm_backward = norm(input, input.shape[-1:], **options)
    normed = outputs["output"]

    def backward(grad):
        grads = norm_backward(grad * (1 + scale)) | {"scale": _sum_to(grad * normed, scale.shape)}
        return grads if shift is None else grads | {"shift": _sum_to(grad, shift.shape)}

    return {"output": normed * (1 + scale) + (0 if shift is None else shift)}, backward


def modulated_layer_norm(input, scale, shift=None, **options):
    return _modulated(layer_norm, input, scale, shift, **options)


def modulated_rms_norm(input, scale, shift=None, **options):
    return _modulated(rms_norm, input, scale, shift, **options)


def add_modulated_layer_norm(input, residual, *, summed_dtype, **options):
    return _add_norm(modulated_layer_norm, input, residual, summed_dtype, **options)


def add_modulated_rms_norm(input, residual, *, summed_dtype, **options):
    return _add_norm(modulated_rms_norm, input, residual, summed_dtype, **options)


def quantized_rms_norm(input, normalized_shape, *, dtype, residual=None, **options):
    """`q` and `scale`, and `steps`, which is `q` before it is rounded. It has no backward."""
    if residual is None:
        outputs, _ = rms_norm(input, normalized_shape, **options)
    else:
        outputs, _ = add_rms_norm(input, residual, normalized_shape=normalized_shape, **options)
    normed, axes = outputs.pop("output"), tuple(range(-len(normalized_shape), 0))
    scale = np.abs(normed).max(axes, keepdims=True) / {"int8": 127, "float8_e4m3fn": 448}[dtype]
    steps = normed / scale
    return outputs | {"q": round_to(steps, dtype), "scale": scale, "steps": steps}, None


# ---- Rotary embedding ----


def rotary(input, cos, sin, *, interleaved=False):
    angles = cos.shape[-1]
    column = np.arange(angles)
    partner = column ^ 1 if interleaved else np.roll(column, angles // 2)
    sign = np.where(partner > column, -1, 1)
    x, rest = np.split(input, [angles], axis=-1)
    turned = sign * x[..., partner]

    def backward(grad):
        grad, grad_rest = np.split(grad, [angles], axis=-1)
        grad_x = grad * cos + (grad * sign * sin)[..., partner]
        return {
            "input": np.concatenate([grad_x, grad_rest], -1),
            "cos": _sum_to(grad * x, cos.shape),
            "sin": _sum_to(grad * turned, sin.shape),
        }

    return {"output": np.concatenate([x * cos + turned * sin, rest], -1)}, backward


def rotary_rms_norm(input, cos, sin, weight=None, *, eps, interleaved=False, weight_offset=0.0):
    xhat, to_input = _standardize(input, (-1,), eps, centered=False)
    scale = np.ones(()) if weight is None else weight + weight_offset
    outputs, turn_backward = rotary(xhat * scale, cos, sin, interleaved=interleaved)

    def backward(grad):
        grads = turn_backward(grad)
        grad = grads["input"]
        return grads | {
            "input": to_input(grad * scale),
            "weight": _sum_to(grad * xhat, scale.shape),
        }

    return outputs, backward


# ---- Channel norms ----


def _all_but(x, dim):
    return tuple(axis for axis in range(x.ndim) if axis != dim)


def channels_first_layer_norm(input, weight=None, bias=None, eps=1e-5):
    return _affine(*_standardize(input, (1,), eps), weight, bias, _all_but(input, 1))


def channels_first_rms_norm(input, weight=None, *, eps, eps_is_floor=False):
    xhat, to_input = _standardize(input, (1,), eps, centered=False, eps_is_floor=eps_is_floor)
    return _affine(xhat, to_input, weight, None, _all_but(input, 1))


def group_norm(input, num_groups, weight=None, bias=None, eps=1e-5, *, activation=None):
    grouped = (len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    xhat, to_grouped = _standardize(input.reshape(grouped), (2,), eps)

    def to_input(grad):
        return to_grouped(grad.reshape(grouped)).reshape(input.shape)

    axes = _all_but(input, 1)
    return _affine(xhat.reshape(input.shape), to_input, weight, bias, axes, activation)


def _tracked_norm(input, over, mean, variance, weight, bias, training, momentum, eps, *after):
    """Normalises over the axes `over` in training, and by the running statistics otherwise."""
    axes = _all_but(input, 1)
    if training:
        xhat, to_input = _standardize(input, over, eps)
    else:
        rstd = 1 / np.sqrt(np.expand_dims(variance, axes) + eps)
        xhat, to_input = (input - np.expand_dims(mean, axes)) * rstd, lambda grad: grad * rstd
    outputs, backward = _affine(xhat, to_input, weight, bias, axes, *after)

    if mean is not None:
        if training and input.size:
            seen_mean = input.mean(over, keepdims=True).mean(axes)
            seen_variance = input.var(over, ddof=1, keepdims=True).mean(axes)
            mean = (1 - momentum) * mean + momentum * seen_mean
            variance = (1 - momentum) * variance + momentum * seen_variance
        outputs |= {"running_mean": mean, "running_var": variance}
    return outputs, backward


def batch_norm(
    input,
    running_mean,
    running_var,
    weight=None,
    bias=None,
    training=False,
    momentum=0.1,
    eps=1e-5,
    *,
    activation=None,
    residual=None,
):
    rest = (running_mean, running_var, weight, bias, training, momentum, eps, activation, residual)
    return _tracked_norm(input, _all_but(input, 1), *rest)


def instance_norm(
    input,
    running_mean=None,
    running_var=None,
    weight=None,
    bias=None,
    use_input_stats=True,
    momentum=0.1,
    eps=1e-5,
    *,
    activation=None,
):
    rest = (running_mean, running_var, weight, bias, use_input_stats, momentum, eps, activation)
    return _tracked_norm(input, tuple(range(2, input.ndim)), *rest)


def weight_norm(v, g, dim=0):
    axes = _all_but(v, None if dim in (None, -1) else dim % v.ndim)
    length = np.sqrt((v * v).sum(axes, keepdims=True))
    direction, gain = v / length, g.reshape(length.shape)

    def backward(grad):
        along = (grad * direction).sum(axes, keepdims=True)
        return {"v": gain / length * (grad - direction * along), "g": along.reshape(g.shape)}

    return {"output": gain * direction}, backward


# ---- Losses ----


def cross_entropy(
    input,
    target,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    scale=1.0,
    softcap=None,
):
    counted = target != ignore_index
    z, slope = np.where(counted[:, None], input, 0) * scale, scale
    if softcap is not None:
        z = softcap * np.tanh(z / softcap)
        slope = scale * (1 - (z / softcap) ** 2)
    chosen = np.arange(z.shape[1]) == np.where(counted, target, 0)[:, None]
    # Both sums leave out their largest term, so that a probability near 1 keeps its digits.
    z = z - z.max(1, keepdims=True)
    top = np.arange(z.shape[1]) == z.argmax(1)[:, None]
    log_p = z - np.log1p(np.where(top, 0, np.exp(z)).sum(1, keepdims=True))
    excess = np.where(chosen, np.expm1(log_p), np.exp(log_p))
    losses = -log_p[chosen]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(1)
        excess += label_smoothing * (chosen - 1 / z.shape[1])
    share = 1 / counted.sum() if reduction == "mean" else 1
    losses = np.where(counted, losses, 0) * share

    def backward(grad):
        return {"input": (counted * grad * share)[:, None] * slope * excess}

    return {"output": losses if reduction == "none" else np.asarray(losses.sum())}, backward


def linear_cross_entropy(input, weight, target, bias=None, **options):
    logits = input @ weight.T + (0 if bias is None else bias)
    outputs, to_logits = cross_entropy(logits, target, **options)

    def backward(grad):
        grad = to_logits(grad)["input"]
        return {"input": grad @ weight, "weight": grad.T @ input, "bias": grad.sum(0)}

    return outputs, backward
