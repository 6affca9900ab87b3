"""What was fused and what was not, in the words of `patch`'s report and the backend's log."""

from typing import Any

from torch.fx import Graph, Node

from warpnorm._fusing.notes import notes
from warpnorm._fusing.patterns.channels import scale_and_shift
from warpnorm._fusing.patterns.quantized import quantized_above_floor
from warpnorm._fusing.patterns.residuals import SCALED_RESIDUAL
from warpnorm._fusing.patterns.rotary import rotary_by_factors
from warpnorm._fusing.patterns.unit_rows import normalize
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._ops.kinds import KINDS, TORCH_KINDS
from warpnorm._ops.record import OPS

_NO_PATTERN = "is not part of a formula that warpnorm has"
_NO_KERNEL = "has no fused op"
_NO_GAIN = "is one kernel already, and fusing it alone saves nothing"
# torch's ops that betray a norm or an activation, and why they usually remain.
WHY_UNFUSED = {
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm"), _NO_PATTERN),
    **dict.fromkeys(("instance_norm", "rsqrt", "var", "std", "erf"), _NO_PATTERN),
    **dict.fromkeys(("glu", "normalize"), _NO_PATTERN),
    **dict.fromkeys(("local_response_norm", "tanh"), _NO_KERNEL),
    **dict.fromkeys(("elu", "celu", "selu", "prelu", "rrelu", "leaky_relu"), _NO_KERNEL),
    **dict.fromkeys(("mish", "softplus", "hardsigmoid", "hardtanh"), _NO_KERNEL),
    **{kind: _NO_PATTERN if KINDS[kind].gains_alone else _NO_GAIN for kind in TORCH_KINDS},
}
ROTARY_EMBEDDING = "rotary embedding"
# The same for formulas of ops that betray nothing.
_WHY_FORMULA_UNFUSED = {
    ROTARY_EMBEDDING: "does not end in one tensor of its input's shape, in halves or neighbours",
    SCALED_RESIDUAL: "is not followed by a fused row norm",
}
# A root may be anything, and a child's activation is fused by itself if its gate is not.
_REPORTED_IF_DECLINED = {"sqrt": "sqrt", "activation": "its gate"}
_REPORTED_IF_DECLINED["cross_entropy"] = "cross_entropy"


def unfused_ops(graph: Graph, reasons: dict[Node, str]) -> list[tuple[str, str]]:
    """The name of each such op in the graph, and the reason. The node notes both."""
    found = []
    for node in graph.nodes:
        if (op := op_of(node)) is None or is_fused(node):
            continue
        if name := notes(node).stands_for:
            found.append((name, reasons.get(node, _WHY_FORMULA_UNFUSED[name])))
        elif op.name in WHY_UNFUSED and not notes(node).reads_as:
            found.append((op.name, reasons.get(node, WHY_UNFUSED[op.name])))
        elif op.name in _REPORTED_IF_DECLINED and node in reasons:
            found.append((_REPORTED_IF_DECLINED[op.name], reasons[node]))
        else:
            continue
        notes(node).why_unfused = " ".join(found[-1])
    return found


def describe(node: Node) -> str:
    """What a fused node computes, in a few words."""
    target: Any = node.target
    given: Any = node.kwargs
    if target is quantized_above_floor:
        _, *details = OPS["quantized_rms_norm"].describe(given)
        return ", ".join(["quantized_rms_norm", "floored", *details])
    if target is normalize:
        return "normalize"
    if target is rotary_by_factors:
        return ", ".join(OPS["rotary"].describe(given))
    if target is scale_and_shift:
        _, *details = OPS["batch_norm"].describe(given)
        name = "frozen batch_norm" if _has_root(given["weight"]) else "scale and shift"
        return ", ".join([name, *details])
    words = OPS[target.__name__].describe(given)
    if "up" in given and _is_packed(given):
        words.append("interleaved" if given.get("interleaved") else "packed")
    return ", ".join(words)


def _has_root(node: Node, depth: int = 4) -> bool:
    """Whether a square root went into it, as a variance's does into a frozen BatchNorm's scale."""
    if (op := op_of(node)) is None or not depth:
        return False
    return op.name in ("sqrt", "rsqrt") or any(
        _has_root(x, depth - 1) for x in node.all_input_nodes
    )


def _is_packed(given: Any) -> bool:
    ops = map(op_of, (given["gate"], given["up"]))
    sources = [op.input for op in ops if op and op.name == "getitem"]
    return given["up"] is None or (len(sources) == 2 and sources[0] is sources[1])
