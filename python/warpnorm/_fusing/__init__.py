"""Finds norms and activations in a graph of torch calls, and puts the fused ops in their place.

spellings, values, dataflow   what a node is, what it holds, and what it may overwrite
algebra, formulas, sites      one form for all the ways of writing a formula
patterns                      the table
rewrite, layouts              the change, if nothing can tell
backend                       all this for torch.compile
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from warpnorm import functional
from warpnorm._fusing import patterns
from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.formulas import GELU_KINDS
from warpnorm._fusing.layouts import restore_layout
from warpnorm._fusing.patterns import Declined, Fusion
from warpnorm._fusing.rewrite import Rewriter, check_rounding
from warpnorm._fusing.sites import sites
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, is_float_tensor
from warpnorm._torch_internals import parameters_of

_NO_PATTERN = "is not part of a formula that warpnorm has"
_NO_KERNEL = "has no fused op"
# torch's ops that betray a norm or an activation, and why they usually remain.
WHY_UNFUSED = {
    "relu": "is one kernel already, and torch's saves less for backward",
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm"), _NO_PATTERN),
    **dict.fromkeys(("instance_norm", "gelu", "silu", "rsqrt", "var", "std", "erf"), _NO_PATTERN),
    **dict.fromkeys(("normalize", "local_response_norm", "glu", "sigmoid", "tanh"), _NO_KERNEL),
    **dict.fromkeys(("elu", "celu", "selu", "prelu", "rrelu", "leaky_relu", "relu6"), _NO_KERNEL),
    **dict.fromkeys(("mish", "softplus", "hardswish", "hardsigmoid", "hardtanh"), _NO_KERNEL),
}
# A root may be anything, and a module's activation is fused by itself if its product is not.
_REPORTED_IF_DECLINED = {"sqrt": "sqrt", "activation": "its gate"}


class Outcome(NamedTuple):
    fused: list[Node]
    unfused: list[tuple[str, str]]  # The name of each notable op that remains, and the reason.


def fuse(
    graph: Graph,
    *,
    without: Collection[Callable[..., Any]] = (),
    veto: Callable[[Fusion], None] = lambda fusion: None,
    any_layout: Callable[[Node], bool] = lambda fused: False,
) -> Outcome:
    """Applies the patterns, but for those in `without`. `veto` may raise `Declined`."""
    for node in graph.nodes:
        _respell_fused_op(node)
    rewriter = Rewriter(graph)
    reasons: dict[Node, str] = {}

    def attempt(pattern: Callable[[Any], Fusion | None], subject: Any, nodes: Any) -> bool:
        try:
            if pattern in without or (fusion := pattern(subject)) is None:
                return False
            if not isinstance(subject, Node):
                check_rounding(subject)
            rewriter.check(fusion)
            veto(fusion)
        except Declined as reason:
            for node in nodes:  # The longest match comes first, and has the reason that matters.
                reasons.setdefault(node, str(reason))
            return False
        except Unsupported:
            return False
        for number in fusion.numbers:
            (float if isinstance(number, torch.SymFloat) else int)(number)  # Makes it a guard.
        rewriter.apply(fusion)
        return True

    # Iteration goes on to the nodes that a fusion adds, which may start a formula of their own.
    for node in graph.nodes:
        while is_float_tensor(node) and any(
            attempt(pattern, site, site.steps)
            for site in sites(node, rewriter.flow)
            for pattern in patterns.FORMULAS
        ):
            pass
    for pattern in patterns.CALLS:
        for node in list(graph.nodes):
            attempt(pattern, node, [node])

    fused = [node for node in graph.nodes if node.meta.get("fused")]
    for node in fused:
        if not any_layout(node):
            restore_layout(node)
    remaining = ((node, op.name) for node in graph.nodes if (op := op_of(node)))
    left = [
        (name, reasons.get(node, WHY_UNFUSED[name]))
        for node, name in remaining
        if name in WHY_UNFUSED
    ]
    for node, reason in reasons.items():
        if node in rewriter.flow and (op := op_of(node)) and op.name in _REPORTED_IF_DECLINED:
            left.append((_REPORTED_IF_DECLINED[op.name], reason))
    return Outcome(fused, left)


def activation_kind(graph: Graph, input: Node) -> str | None:
    """The activation that the whole graph is, if it is one and keeps its input's type."""
    steps = {node for node in graph.nodes if node.op not in ("placeholder", "output")}
    for site in sites(input, Dataflow(graph)):
        is_whole = site.steps.keys() == steps and graph.output_node().args[0] is site.root
        is_whole = is_whole and not any(op.in_place for op in map(op_of, steps) if op)
        if is_whole and example(site.root).dtype == example(input).dtype:
            with suppress(Declined):
                check_rounding(site)
                return patterns.kind_of(site)
    return None


def _respell_fused_op(node: Node) -> None:
    """Writes a call of a warpnorm op as the patterns write theirs, so that they can build on it."""
    packet = getattr(node.target, "overloadpacket", node.target)
    name = getattr(packet, "__name__", "")
    if name not in functional.__all__ or packet is not getattr(torch.ops.warpnorm, name):
        return
    names = (argument.name for argument in parameters_of(packet.default))
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    if name in ("silu", "gelu", "relu"):
        kind = GELU_KINDS[str(arguments.pop("approximate", "none"))] if name == "gelu" else name
        name, arguments["kind"] = "activation", kind
    node.target, node.args, node.kwargs = getattr(functional, name), (), arguments
    node.meta["fused"] = False  # Not by a pattern.


def describe(node: Node) -> str:
    """What a fused node computes, in a few words."""
    name, arguments = node.target.__name__, node.kwargs  # type: ignore[union-attr]
    if name == "activation":
        return str(arguments["kind"])
    if name == "gated_activation":
        return f"gated {arguments['kind']}" + ", packed" * _is_packed(arguments)
    words = ["frozen batch_norm" if node.target is patterns.scale_and_shift else name]
    if offset := arguments.get("weight_offset"):
        words.append(f"{offset:g} + weight")
    if activation := arguments.get("activation"):
        words.append(str(activation))
    return ", ".join(words)


def _is_packed(arguments: Any) -> bool:
    sources = [
        op.input
        for op in map(op_of, (arguments["gate"], arguments["up"]))
        if op and op.name == "getitem"
    ]
    return arguments["up"] is None or (len(sources) == 2 and sources[0] is sources[1])
