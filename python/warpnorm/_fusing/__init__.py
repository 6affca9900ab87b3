"""Finds norms and activations in a graph of torch calls, and puts the fused ops in their place.

A graph goes through these in order:

spellings, values, notes       what a node is, what it holds, and what else is known of it
preparing                      finds out where a fake cannot be believed
effects, dataflow              what it reads and writes
algebra, formulas, sites       one form for all the ways of writing a formula
columns                        and one for all the ways of mixing a row's columns
logits                         what lies between a head and its loss
patterns, fusion, operands     the table, what an entry proposes, and helpers for entries
rewrite                        the change, if nothing can tell
saving, layouts                what the fused op may save, and the strides that its results owe
overwriting                    which ops may write over their input
labels                         what was fused and what was not, in words
backend, options               all this for torch.compile
attention                      a copy that the backend also spares
inductor                       which ops to keep, where Inductor compiles the rest
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from warpnorm._fusing import patterns
from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.columns import mixtures
from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.labels import ROTARY_EMBEDDING, unfused_ops
from warpnorm._fusing.layouts import restore_layout, restore_view
from warpnorm._fusing.notes import notes
from warpnorm._fusing.patterns.gates import kind_of
from warpnorm._fusing.preparing import prepare, study
from warpnorm._fusing.rewrite import Rewrite, check_rounding
from warpnorm._fusing.saving import plan_copies
from warpnorm._fusing.saving import runnable as runnable
from warpnorm._fusing.sites import Site, sites
from warpnorm._fusing.spellings import is_fused, works_in_place
from warpnorm._fusing.values import example, is_float_tensor

Pattern = Callable[[Any], Fusion | None]


class Outcome(NamedTuple):
    fused: list[Node]
    unfused: list[tuple[str, str]]  # The name of each notable op that remains, and the reason.


def fuse(
    graph: Graph,
    *,
    without: Collection[Pattern],
    also: Collection[Pattern] = (),
    veto: Callable[[Fusion], None] = lambda fusion: None,
    any_layout: Callable[[Node], bool] = lambda fused: False,
) -> Outcome:
    """Applies the usual patterns but for `without`, and `also`. `veto` may raise `Declined`."""
    prepare(graph)
    flow = Dataflow(graph)
    reasons: dict[Node, str] = {}
    skipped = {*without, *patterns.OPTIONAL} - {*also}

    def attempt(pattern: Pattern, subject: Any, nodes: Iterable[Node]) -> bool:
        try:
            if pattern in skipped or (fusion := pattern(subject)) is None:
                return False
            if isinstance(subject, Site):
                check_rounding(subject)
            rewrite = Rewrite(fusion, graph, flow)
            veto(fusion)
        except Unsupported:
            return False
        except Exception as error:  # Nothing has changed yet, so the code can always stay as it is.
            reason = str(error) if isinstance(error, Declined) else f"is not understood ({error!r})"
            for node in nodes:  # The longest match comes first, and has the reason that matters.
                reasons.setdefault(node, reason)
            return False
        rewrite.apply()
        return True

    # Iteration goes on to the nodes that a fusion adds, which may start a formula of their own.
    for node in graph.nodes:
        while (is_float_tensor(node) and not notes(node).is_reshaped) and any(
            attempt(pattern, site, site.steps)
            for site in sites(node)
            for pattern in patterns.FORMULAS
        ):
            pass
    for of_mixture in (each for each in patterns.MIXTURES if each not in skipped):
        for node in graph.nodes:
            while found := mixtures(node):
                notes(found[-1].root).stands_for = ROTARY_EMBEDDING
                if not any(attempt(of_mixture, each, each.steps) for each in found):
                    break
    for pattern in patterns.CALLS:
        for node in list(graph.nodes):
            if node in flow:
                attempt(pattern, node, [node])

    for node in filter(is_fused, graph.nodes):
        plan_copies(node, flow)
    for node in reversed([*graph.nodes]):  # The last of a chain of views comes first.
        restore_view(node, flow)
    fused = [node for node in graph.nodes if notes(node).is_from_pattern]
    for node in fused:
        if not any_layout(node):
            restore_layout(node)
    return Outcome(fused, unfused_ops(graph, reasons))


def fuse_only(graph: Graph, calls: Iterable[Pattern]) -> None:
    """Applies these patterns of calls, and leaves a graph that any backend can take."""
    study(graph)
    flow = Dataflow(graph)
    for pattern, node in product(calls, graph.nodes):
        try:
            if node not in flow or (fusion := pattern(node)) is None:
                continue
            rewrite = Rewrite(fusion, graph, flow)
        except Exception:  # As in `fuse`, the code can stay as it is.
            continue
        rewrite.apply()
    for node in graph.nodes:
        if notes(node).is_from_pattern:
            node.target = getattr(torch.ops.warpnorm, node.target.__name__)


def activation_kind(graph: Graph, input: Node) -> str | None:
    """The activation that the whole graph is, if it is one and keeps its input's type."""
    steps = {node for node in graph.nodes if node.op not in ("placeholder", "output")}
    for site in sites(input):
        is_whole = site.steps.keys() == steps and graph.output_node().args[0] is site.root
        is_whole = is_whole and not any(map(works_in_place, steps))
        if is_whole and example(site.root).dtype == example(input).dtype:
            with suppress(Declined):
                check_rounding(site)
                return kind_of(site)
    return None
