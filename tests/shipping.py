"""Every function and module packed into one model each, since an export takes seconds."""

from functools import partial

import torch

from op_table import FULL_SIZE, KINDS, LOSSES, MODULATION, OP, OPS, QUANTIZED, SHAPES
from warpnorm import nn

_TRACKED = {"affine": True, "track_running_stats": True}


def _stack(**options):
    return nn.ResidualStack([nn.SwiGLU(4), torch.nn.Linear(4, 4)], 4, **options)


class Gated(torch.nn.Module):
    """Gives a gated norm its second argument."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GatedRMSNorm(4, gate_first=True, groups=2)

    def forward(self, x):
        return self.norm(x, x.flip(-1))


# A builder, and the rank of its input, whose sizes after the batch are all 4.
MODULES = {
    "LayerNorm": (partial(nn.LayerNorm, 4, weight_offset=1.0), 3),
    "RMSNorm": (partial(nn.RMSNorm, (4, 4)), 3),
    "GatedRMSNorm": (Gated, 3),
    "ChannelsFirstLayerNorm": (partial(nn.ChannelsFirstLayerNorm, 4), 5),
    "ChannelsFirstRMSNorm": (partial(nn.ChannelsFirstRMSNorm, 4), 3),
    "GELU": (partial(nn.GELU, "tanh"), 2),
    "SiLU": (partial(nn.SiLU, inplace=True), 2),
    "GroupNorm": (partial(nn.GroupNorm, 2, 4, activation="silu"), 4),
    "InstanceNorm1d": (partial(nn.InstanceNorm1d, 4), 3),
    "InstanceNorm2d": (partial(nn.InstanceNorm2d, 4, activation="gelu", **_TRACKED), 4),
    "InstanceNorm3d": (partial(nn.InstanceNorm3d, 4, affine=True), 5),
    "BatchNorm1d": (partial(nn.BatchNorm1d, 4, momentum=None), 2),
    "BatchNorm2d": (partial(nn.BatchNorm2d, 4, activation="relu"), 4),
    "BatchNorm3d": (partial(nn.BatchNorm3d, 4, affine=False, track_running_stats=False), 5),
    "FeedForward": (partial(nn.FeedForward, 4, 3, "relu2"), 2),
    "GatedFeedForward": (partial(nn.GatedFeedForward, 4, 3, "gelu"), 2),
    "SwiGLU": (partial(nn.SwiGLU, 4, 3), 2),
    "ResidualStack": (partial(_stack, norm="rms", placement="post", fp32_residual=True), 3),
    "LayerNormLSTMCell": (partial(nn.LayerNormLSTMCell, 4, 4), 2),
    "weight_norm": (lambda: nn.weight_norm(torch.nn.Conv1d(4, 4, 1)), 3),
}


def module_and_input(name):
    """With parameters and statistics that are not the initial ones."""
    build, rank = MODULES[name]
    module, x = build(), torch.randn(3, *[4] * (rank - 1))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        module(x + 1)
    return module, x


class EveryModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(module_and_input(name)[0] for name in MODULES)

    def forward(self, x):
        outputs = []
        for part, (_, rank) in zip(self.parts, MODULES.values(), strict=True):
            output = part(x[(..., *[0] * (5 - rank))].clone())
            outputs += output if isinstance(output, tuple) else [output]
        return outputs

    def inputs(self, batch):
        return (torch.randn(batch, 4, 4, 4, 4),)


VARIANTS = [
    *OPS,
    *LOSSES,
    *[OP["activation"].using("input", kind=kind) for kind in KINDS],
    OP["layer_norm"].using("input", normalized_shape=(5, 37)),
    OP["layer_norm"].using("input bias"),
    OP["rms_norm"].using(weight_offset=1.0, eps=0.5),
    OP["geglu"].using("gate", approximate="tanh"),
    OP["group_norm"].using("input bias"),
    OP["weight_norm"].using(dim=None),
    OP["add_rms_norm"].using("input weight"),
    OP["gated_rms_norm"].using("input gate", kind="sigmoid", normalized_shape=(5, 37)),
    OP["modulated_layer_norm"].using("input scale"),
    OP["batch_norm_residual"].using(training=False, activation="relu"),
    OP["channels_first_rms_norm_floor"],
    OP["gated_activation"].using(limit=0.5),
    QUANTIZED.using("input weight residual", dtype=torch.int8, weight_offset=1.0),
    QUANTIZED.using(dtype=torch.int8, normalized_shape=(5, 37)),
]


class EveryFunction(torch.nn.Module):
    """The two inputs are rows and images, and the other operands are buffers."""

    def __init__(self, ops=VARIANTS, dtype=torch.float32):
        super().__init__()
        self.ops, self.dtype = ops, dtype
        self.calls = [op.call(None, dtype) for op in ops]
        for i, call in enumerate(self.calls):
            for name, tensor in call.tensors.items():
                if name not in FULL_SIZE + MODULATION or name == "v":
                    self.register_buffer(f"{name}_{i}", tensor)

    def forward(self, rows, images):
        outputs = []
        for i, (op, call) in enumerate(zip(self.ops, self.calls, strict=True)):
            x = images if op.family == "channel" else rows
            full = {"input": x, "residual": x.flip(1), "up": x.flip(1)}
            full["gate"] = torch.cat([x, x.flip(1)], -1) if op.packed else x.flip(-1)
            tokens = x[:, :1] if op.per_sample else x
            full |= {"scale": tokens.flip(-1), "shift": -tokens, "branch_scale": tokens / 2}
            if call.is_loss:
                tokens = x.flatten(0, 1)[:, : call.input.shape[1]]
                target = torch.where(tokens[:, 0] > 1, -100, tokens.argmin(1))
                full = {"input": tokens, "target": target}
            own = {k: full[k] if k in full else getattr(self, f"{k}_{i}") for k in call.tensors}
            outputs += call.replace(**own)()
        return outputs

    def inputs(self, batch):
        shapes = (SHAPES["row"], SHAPES["channel"])
        return tuple(torch.randn(batch, *shape[1:]).to(self.dtype) for shape in shapes)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.functions = EveryModule().eval(), EveryFunction()

    def forward(self, volumes, rows, images):
        return (*self.parts(volumes), *self.functions(rows, images))

    def inputs(self, batch):
        return (*self.parts.inputs(batch), *self.functions.inputs(batch))
