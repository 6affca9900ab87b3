"""Finds norms and activations in a graph of torch calls, and puts the fused ops in their place.

spellings, values, dataflow   what a node is, what it holds, and what it may overwrite
algebra, formulas, sites      one form for all the ways of writing a formula
patterns, fusion, operands    the table, what an entry proposes, and helpers for entries
rewrite, layouts              the change, if nothing can tell
labels                        what was fused and what was not, in words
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
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.labels import unfused_ops
from warpnorm._fusing.layouts import restore_layout
from warpnorm._fusing.patterns.gates import kind_of
from warpnorm._fusing.rewrite import Rewriter, ask_size_earlier, check_rounding
from warpnorm._fusing.sites import sites
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, is_float_tensor
from warpnorm._torch_internals import parameters_of


class Outcome(NamedTuple):
    fused: list[Node]
    unfused: list[tuple[str, str]]  # The name of each notable op that remains, and the reason.


def fuse(
    graph: Graph,
    *,
    without: Collection[Callable[..., Any]],
    veto: Callable[[Fusion], None] = lambda fusion: None,
    any_layout: Callable[[Node], bool] = lambda fused: False,
) -> Outcome:
    """Applies the patterns, but for those in `without`. `veto` may raise `Declined`."""
    for node in graph.nodes:
        _respell_fused_op(node)
        ask_size_earlier(node)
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
    return Outcome(fused, unfused_ops(graph, reasons))


def activation_kind(graph: Graph, input: Node) -> str | None:
    """The activation that the whole graph is, if it is one and keeps its input's type."""
    steps = {node for node in graph.nodes if node.op not in ("placeholder", "output")}
    for site in sites(input, Dataflow(graph)):
        is_whole = site.steps.keys() == steps and graph.output_node().args[0] is site.root
        is_whole = is_whole and not any(op.in_place for op in map(op_of, steps) if op)
        if is_whole and example(site.root).dtype == example(input).dtype:
            with suppress(Declined):
                check_rounding(site)
                return kind_of(site)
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
