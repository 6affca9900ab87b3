"""The table of ops. A new row gets the parity, layout, contract and PyTorch-seam tests.

call = OP["layer_norm"].call((7, 769), torch.bfloat16, backend.device)
parity.check(call)
"""

import inspect
import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import reference
import warpnorm

HALF_DTYPES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALF_DTYPES, torch.float64]
KINDS = list(reference.ACTIVATIONS)
FUSED_KINDS = ["relu", "relu6", "gelu", "silu", "hardswish"]

FULL_SIZE = ("input", "residual", "gate", "up", "v")
MODULATION = ("scale", "shift", "branch_scale")
ANGLES = ("cos", "sin")
RUNNING = ("running_mean", "running_var")
# A small shape for each family, with no size that a vector divides.
SHAPES = {"row": (3, 5, 37), "channel": (3, 6, 5, 7), "weight": (6, 5, 7), "pointwise": (3, 5, 37)}


def channels_last(x):
    """The same values with dimension 1 innermost, at any rank."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclass(frozen=True)
class Call:
    """A public function's name, and its arguments by keyword."""

    function: str
    arguments: dict

    def __call__(self):
        """Runs the function. The result is always a tuple."""
        result = getattr(warpnorm, self.function)(**self.arguments)
        return result if isinstance(result, tuple) else (result,)

    def __getitem__(self, name):
        return self.arguments[name]

    @property
    def tensors(self):
        return {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}

    @property
    def differentiable(self):
        return {name: x for name, x in self.tensors.items() if name not in (*RUNNING, "target")}

    @property
    def input(self):
        """The first tensor, whatever its name."""
        return next(iter(self.tensors.values()))

    @property
    def adds(self):
        """Whether it returns `summed` after its output."""
        return self.function.startswith("add_")

    @property
    def is_loss(self):
        return "target" in self.arguments

    @property
    def packed(self):
        """Whether `gate` holds `up` too."""
        return list(self.tensors) == ["gate"]

    @property
    def normalised(self):
        """The names of the tensors whose magnitude a norm takes away."""
        return ("input", "residual") if self.adds else ("input", "v")

    def replace(self, **arguments):
        return Call(self.function, self.arguments | arguments)

    def map(self, change, names=None):
        """The same call with `change` applied to its tensors, or to those of them in `names`."""
        chosen = [name for name in self.tensors if names is None or name in names]
        return self.replace(**{name: change(self[name]) for name in chosen})

    def with_leaves(self):
        """The same call on new autograd leaves that share the tensors' memory."""
        return self.map(lambda x: x.detach().requires_grad_(), self.differentiable)


@dataclass(frozen=True)
class Op:
    """One way to call a public function."""

    name: str
    function: str
    family: str
    tensors: str  # The names of the tensor arguments that are given.
    options: dict = field(default_factory=dict)
    per_sample: bool = False  # Whether a sample's tokens share each operand of MODULATION.
    turns: float = 1  # The share of the columns that have an angle.
    per_head: bool = False  # Whether the weight differs along the last dimension but one.

    def __str__(self):
        return self.name

    def takes(self, parameter):
        return parameter in inspect.signature(getattr(warpnorm, self.function)).parameters

    @property
    def packed(self):
        return self.tensors == "gate"

    def using(self, tensors=None, **options):
        """This row with other tensor arguments or further options."""
        return replace(self, tensors=tensors or self.tensors, options=self.options | options)

    def call(self, shape=None, dtype=torch.float32, device="cpu", *, seed=0, **dtypes):
        """Seeded arguments of order 1 for an output of `shape`. `dtypes` overrides by name."""
        shape = SHAPES[self.family] if shape is None else tuple(shape)
        generator = torch.Generator().manual_seed(seed)
        arguments = {
            name: self._draw(name, shape, generator).to(device, dtypes.get(name, dtype))
            for name in self.tensors.split()
        }
        if self.takes("normalized_shape"):
            arguments["normalized_shape"] = self._shape_of("weight", shape)
        if self.function.startswith("add_"):
            arguments.setdefault("residual", None)
        return Call(self.function, arguments | self.options)

    def _shape_of(self, name, shape):
        if self.packed:
            return (*shape[:-1], 2 * shape[-1])
        if name in MODULATION and self.per_sample:
            return tuple(size if i in (0, len(shape) - 1) else 1 for i, size in enumerate(shape))
        if name in FULL_SIZE + MODULATION:
            return shape
        heads = shape[1:-1][-1:]  # Never the batch, which tests slice and resize.
        if name in ANGLES:
            return (*heads, int(self.turns * shape[-1]) // 2 * 2)
        if self.per_head:
            return (*heads, shape[-1])
        if name == "g":
            dim = self.options.get("dim", 0)
            if dim in (None, -1):
                return ()
            return tuple(size if i == dim % len(shape) else 1 for i, size in enumerate(shape))
        if self.family == "channel":
            return shape[1:2]
        return self.options.get("normalized_shape", shape[-1:])

    def _draw(self, name, shape, generator):
        x = torch.randn(self._shape_of(name, shape), generator=generator)
        if name == "running_var":
            return x.abs() + 0.5
        if name == "g":  # Long enough to give outputs of order 1.
            return x * math.sqrt(math.prod(shape) / max(1, x.numel()))
        # An offset and a spread, or a norm that ignored its statistics would nearly pass.
        return 1.5 * x + 0.5 if name in FULL_SIZE else x


class Loss(Op):
    """Its shape is that of the logits. Every third row is ignored, from the second on."""

    def call(self, shape=None, dtype=torch.float32, device="cpu", *, seed=0, features=24):
        rows, classes = shape or (7, 37)
        generator = torch.Generator().manual_seed(seed)
        draw = partial(torch.randn, generator=generator)
        target = torch.randint(classes, (rows,), generator=generator)
        target[1::3] = self.options.get("ignore_index", -100)
        if self.takes("weight"):
            weight = 3 * draw(classes, features) / math.sqrt(features)
            floats = {"input": draw(rows, features), "weight": weight, "bias": draw(classes)}
        else:
            floats = {"input": 3 * draw(rows, classes) + 0.5}
        given = {name: x.to(device, dtype) for name, x in floats.items() if name in self.tensors}
        return Call(self.function, given | {"target": target.to(device)} | self.options)


_AFFINE = "input weight bias"
_TRACKED = "input running_mean running_var weight bias"
_TRAINING = {"training": True}
_GATED = "input gate weight"
_MODULATED = "input scale shift weight"
# gpt-oss's options, with a limit that a third of the values pass.
_CLAMPED = {"kind": "quick_gelu", "limit": 1.5, "up_offset": 1.0, "interleaved": True}

OPS = [
    Op("layer_norm", "layer_norm", "row", _AFFINE),
    Op("rms_norm", "rms_norm", "row", "input weight"),
    Op("add_layer_norm", "add_layer_norm", "row", "input residual weight bias"),
    Op("add_rms_norm", "add_rms_norm", "row", "input residual weight"),
    Op("gated_rms_norm", "gated_rms_norm", "row", _GATED),
    Op("gated_rms_norm_first", "gated_rms_norm", "row", _GATED, {"gate_first": True}),
    Op(
        "modulated_layer_norm", "modulated_layer_norm", "row", f"{_MODULATED} bias", per_sample=True
    ),
    Op("modulated_rms_norm", "modulated_rms_norm", "row", _MODULATED),
    Op("add_rms_norm_scaled", "add_rms_norm", "row", "input residual weight branch_scale"),
    Op(
        "add_modulated_layer_norm",
        "add_modulated_layer_norm",
        "row",
        f"{_MODULATED} bias residual branch_scale",
        per_sample=True,
    ),
    Op("add_modulated_rms_norm", "add_modulated_rms_norm", "row", "input residual scale shift"),
    Op("rotary_rms_norm", "rotary_rms_norm", "row", "input cos sin weight"),
    Op(
        "rotary_rms_norm_heads",
        "rotary_rms_norm",
        "row",
        "input cos sin weight",
        {"interleaved": True},
        turns=0.5,
        per_head=True,
    ),
    Op("rotary", "rotary", "pointwise", "input cos sin"),
    Op("channels_first_layer_norm", "channels_first_layer_norm", "channel", _AFFINE),
    Op("channels_first_rms_norm", "channels_first_rms_norm", "channel", "input weight"),
    Op("group_norm", "group_norm", "channel", _AFFINE, {"num_groups": 2}),
    Op(
        "group_norm_silu", "group_norm", "channel", _AFFINE, {"num_groups": 2, "activation": "silu"}
    ),
    Op("instance_norm", "instance_norm", "channel", _TRACKED),
    Op("instance_norm_eval", "instance_norm", "channel", _TRACKED, {"use_input_stats": False}),
    Op("batch_norm", "batch_norm", "channel", _TRACKED, _TRAINING),
    Op("batch_norm_gelu", "batch_norm", "channel", _TRACKED, _TRAINING | {"activation": "gelu"}),
    Op("batch_norm_eval", "batch_norm", "channel", _TRACKED),
    Op(
        "batch_norm_residual",
        "batch_norm",
        "channel",
        f"{_TRACKED} residual",
        _TRAINING | {"activation": "silu"},
    ),
    Op("weight_norm", "weight_norm", "weight", "v g"),
    Op("weight_norm_dim1", "weight_norm", "weight", "v g", {"dim": 1}),
    Op("relu", "relu", "pointwise", "input"),
    Op("relu6", "relu6", "pointwise", "input"),
    Op("hardswish", "hardswish", "pointwise", "input"),
    Op("gelu", "gelu", "pointwise", "input"),
    Op("silu", "silu", "pointwise", "input"),
    Op("activation", "activation", "pointwise", "input bias", {"kind": "gelu_tanh"}),
    Op("gated_activation", "gated_activation", "pointwise", "gate up", {"kind": "quick_gelu"}),
    Op("gated_activation_clamped", "gated_activation", "pointwise", "gate", _CLAMPED),
    Op("swiglu", "swiglu", "pointwise", "gate up"),
    Op("swiglu_packed", "swiglu", "pointwise", "gate"),
    Op("geglu", "geglu", "pointwise", "gate up"),
]
# About half of the positions have a mean square below this eps.
FLOORED = Op(
    "channels_first_rms_norm_floor",
    "channels_first_rms_norm",
    "channel",
    "input weight",
    {"eps": 2.0, "eps_is_floor": True},
)
# Tests ask for these by name: the first three draw random numbers, and the last has no gradient.
# These chances scale by powers of two, so that the reference rounds the sum as a kernel must.
DROPPING = [
    Op(
        "add_layer_norm_dropout",
        "add_layer_norm",
        "row",
        "input residual weight bias",
        {"dropout": 0.75},
    ),
    Op("add_rms_norm_dropout_alone", "add_rms_norm", "row", "input weight", {"dropout": 0.5}),
    Op(
        "add_layer_norm_dropout_scaled",
        "add_layer_norm",
        "row",
        "input residual weight bias branch_scale",
        {"dropout": 0.5},
        per_sample=True,
    ),
]
QUANTIZED = Op("quantized_rms_norm", "quantized_rms_norm", "row", "input weight")
# The losses have tests of their own, since a row's result is one number.
_CAPPED = {"reduction": "none", "label_smoothing": 0.1, "scale": 0.7, "softcap": 4.0}
LOSSES = [
    Loss("cross_entropy", "cross_entropy", "loss", "input"),
    Loss("cross_entropy_capped", "cross_entropy", "loss", "input", _CAPPED),
    Loss("linear_cross_entropy", "linear_cross_entropy", "loss", "input weight bias"),
    Loss("linear_cross_entropy_capped", "linear_cross_entropy", "loss", "input weight", _CAPPED),
]
OP = {op.name: op for op in [*OPS, FLOORED, *DROPPING, QUANTIZED, *LOSSES]}


def family(*names):
    return [op for op in OPS if op.family in names]


def taking(parameter):
    return [op for op in OPS if op.takes(parameter)]


def rows(*names):
    return [OP[name] for name in names]
