"""`model.compile(backend="warpnorm")`, which torch finds through an entry point."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from warpnorm import _recomputing
from warpnorm._fusing import Outcome, Pattern, fuse, runnable
from warpnorm._fusing.attention import share_heads
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.inductor import Settings, gains_from_recompute, hand_over
from warpnorm._fusing.labels import describe
from warpnorm._fusing.options import Options, parse
from warpnorm._fusing.overwriting import overwrite_dead_inputs
from warpnorm._fusing.patterns import LOSSES, channels, residuals
from warpnorm._fusing.spellings import is_fused
from warpnorm._fusing.values import example, symbols_in, tensors_of
from warpnorm._torch_internals.autograd import base_of
from warpnorm._torch_internals.dynamo import adjust_dynamo_for, checkpoint_context, marked_dims
from warpnorm._torch_internals.inductor import allow_caching, compile_with_inductor

log = logging.getLogger("warpnorm")
adjust_dynamo_for("warpnorm")  # So nothing imports this file before it is to compile.


def compile_graph(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    after_fusing: Callable[[], None] = lambda: None,  # Where `explain` reads the graph.
) -> Callable[..., Any]:
    settings = parse(mode, options or {})
    graphs = list(dict.fromkeys(_graphs(module)))
    is_asked = settings.recompute or _recomputing.is_asked_of(module.graph)
    settings = replace(settings, recompute=is_asked and _records_gradients(module))
    _log(_fuse_graphs(graphs, _marked_sizes(module, inputs), settings))
    after_fusing()
    for each in graphs:
        share_heads(each.graph)
    if settings.inductor is not None:
        _prepare_for_inductor(graphs, settings.inductor, settings.recompute)
        return compile_with_inductor(module, inputs, settings.inductor)
    for each in graphs:
        _prepare_to_run(each)
    return _recomputing.recompute()(module.forward) if settings.recompute else module.forward


def _fuse_graphs(graphs: list[GraphModule], marked: set[Any], settings: Options) -> list[Outcome]:
    without: list[Pattern] = [] if settings.dropout else [residuals.dropout_add_then_norm]
    if settings.inductor is not None:
        without.append(channels.frozen_batch_norm)  # It would join that to a neighbour, or fold it.
    also = [*LOSSES, channels.block_end] if settings.recompute else LOSSES

    def veto(fusion: Fusion) -> None:
        if any(marked & symbols_in(number) for number in fusion.numbers):
            raise Declined("holds at one size only, which is marked as dynamic")
        if settings.inductor is not None and settings.recompute and len(fusion.results) > 1:
            raise Declined("returns a sum, and Inductor can only recompute a whole op")

    return [fuse(each.graph, without=without, also=also, veto=veto) for each in graphs]


def _records_gradients(module: GraphModule) -> bool:
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    # A view that was made without gradients refuses the question once it has been written to.
    bases = (base_of(x) for node in calls for x in tensors_of(node))
    return torch.is_grad_enabled() or any(x.grad_fn for x in bases)


def _log(outcomes: list[Outcome]) -> None:
    nodes = (node for outcome in outcomes for node in outcome.fused)
    fused = Counter(describe(node) for node in nodes if node.target is not channels.end_block)
    left = Counter(entry for outcome in outcomes for entry in outcome.unfused)
    log.info("fused %s", ", ".join(f"{n} x ({name})" for name, n in fused.items()) or "nothing")
    for (name, reason), count in left.items():
        log.info("left %d x %s: it %s", count, name, reason)


def _marked_sizes(module: GraphModule, inputs: list[Any]) -> set[Any]:
    """The symbols of the sizes that the user has marked as dynamic."""
    fakes = map(example, module.graph.find_nodes(op="placeholder"))
    sizes = (x.size(d) for x, real in zip(fakes, inputs, strict=True) for d in marked_dims(real))
    return {symbol for size in sizes for symbol in symbols_in(size)}


def _graphs(module: GraphModule) -> Iterator[GraphModule]:
    """The graph, and those within it that run as ordinary code, unlike an attention's score_mod."""
    yield module
    for node in module.graph.nodes:
        users = {getattr(user.target, "__name__", None) for user in node.users}
        if node.op == "get_attr" and users & {
            "tag_activation_checkpoint",
            "invoke_subgraph",
            "cond",
        }:
            body = getattr(module, str(node.target))
            yield from _graphs(body) if isinstance(body, GraphModule) else ()


def _prepare_to_run(module: GraphModule) -> None:
    overwrite_dead_inputs(module.graph)
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target = _checkpoint
        elif is_fused(node):
            node.target = runnable(node)
    module.recompile()


def _prepare_for_inductor(graphs: list[GraphModule], settings: Settings, recompute: bool) -> None:
    nodes = [node for each in graphs for node in each.graph.nodes]
    left: Counter[tuple[str, str]] = Counter()
    for node in filter(is_fused, nodes):
        if not gains_from_recompute(node):
            node.meta.pop("recompute", None)
        elif recompute:
            _recomputing.mark(node)
        label = "" if node.target is channels.end_block else describe(node)
        if reason := hand_over(node, settings):
            left[label, reason] += 1
    for (label, reason), count in left.items():
        log.info("handed %d x (%s) to Inductor: it %s", count, label, reason)
    targets = (node.target for node in nodes)
    allow_caching(
        [x for x in targets if str(getattr(x, "__module__", "")).startswith("warpnorm.")], settings
    )
    for each in graphs:
        each.recompile()


def _checkpoint(body: GraphModule, *args: Any, **options: Any) -> Any:
    """torch's own stand-in expects a compiler, and would draw dropout's mask anew in backward."""
    if context := checkpoint_context(body):
        options["context_fn"] = context
    options["use_reentrant"] = False
    return checkpoint(body, *args, **options)
