"""`torch.compile(model, backend="warpnorm")`, which torch finds through an entry point."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from warpnorm import _recomputing, functional
from warpnorm._fusing import fuse
from warpnorm._fusing.dataflow import Dataflow
from warpnorm._fusing.labels import describe
from warpnorm._fusing.operands import addends
from warpnorm._fusing.patterns import channels, rows
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example
from warpnorm._torch_internals import checkpoint_context, compile_with_inductor

OPTIONS = {"inductor": False, "recompute": False, "dropout": False}

log = logging.getLogger("warpnorm")


def compile_graph(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    inductor, recompute, dropout = _settings(options or {}, mode)
    graphs = list(dict.fromkeys(_graphs(module)))
    without = [] if dropout else [rows.dropout_add_then_norm]
    # Inductor can only recompute a whole op, and would redo every sum of the residual stream.
    if inductor and recompute:
        without = [rows.add_then_norm, rows.dropout_add_then_norm]
    outcomes = [fuse(each.graph, without=without) for each in graphs]
    fused = Counter(describe(node) for outcome in outcomes for node in outcome.fused)
    left = Counter(entry for outcome in outcomes for entry in outcome.unfused)
    log.info("fused %s", ", ".join(f"{n} x ({name})" for name, n in fused.items()) or "nothing")
    for (name, reason), count in left.items():
        log.info("left %d x %s: it %s", count, name, reason)

    for each in graphs:
        (_prepare_for_inductor if inductor else _prepare_to_run)(each, recompute)
        each.recompile()
    if inductor:
        return compile_with_inductor(module, inputs)
    return _recomputing.recompute()(module.forward) if recompute else module.forward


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


def _settings(options: dict[str, Any], mode: str | None) -> tuple[bool, ...]:
    for name, value in options.items():
        if name not in OPTIONS:
            raise ValueError(f"warpnorm: unknown option {name!r}; the options are {list(OPTIONS)}")
        if value not in (False, True):
            raise ValueError(f"warpnorm: option {name!r} must be True or False, but is {value!r}")
    if mode is not None:
        raise ValueError(f"warpnorm: mode={mode!r} is Inductor's; the options are {list(OPTIONS)}")
    return tuple((OPTIONS | options).values())


def _prepare_to_run(module: GraphModule, recompute: bool) -> None:
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target = _checkpoint
    if recompute:
        for total, relu in _block_ends(module):
            relu.op, relu.target, relu.args, relu.kwargs = (
                "call_function",
                _end_block,
                total.args,
                {},
            )
            module.graph.erase_node(total)


def _prepare_for_inductor(module: GraphModule, recompute: bool) -> None:
    fused = list(filter(is_fused, module.graph.nodes))
    if recompute:
        for node in (*fused, *(node for pair in _block_ends(module) for node in pair)):
            _recomputing.mark(node)
    for node in fused:
        if node.target in (functional.add_layer_norm, functional.add_rms_norm):
            node.meta.pop("recompute", None)  # Or backward would redo the whole stream.
        node.target = getattr(torch.ops.warpnorm, node.target.__name__, node.target)


def _checkpoint(body: GraphModule, *args: Any, **options: Any) -> Any:
    """torch's own stand-in expects a compiler, and would draw dropout's mask anew in backward."""
    if context := checkpoint_context(body):
        options["context_fn"] = context
    options["use_reentrant"] = False
    return checkpoint(body, *args, **options)


def _block_ends(module: GraphModule) -> list[tuple[Node, Node]]:
    """The sum and the ReLU of each `relu(norm(x) + shortcut)` that the norm did not take in."""
    flow = Dataflow(module.graph)
    found = []
    for relu in module.graph.nodes:
        op = op_of(relu)
        terms = addends(op.input) if op and op.name == "relu" else None
        if op and terms and any(map(channels.is_channel_norm, terms)):
            total, add = op.input, op_of(op.input)
            hidden = not (add and add.in_place) or flow.may_overwrite(total, terms[0])
            pair = [total, relu]
            moves = not (flow.obstacle(pair, terms) or flow.is_overwritten_later(pair, terms))
            dtype = torch.promote_types(*(example(term).dtype for term in terms))
            if hidden and moves and example(total).dtype == dtype and len(total.users) == 1:
                found.append((total, relu))
    return found


def _end_block(left: Tensor, right: Tensor) -> Tensor:
    return _recomputing.remakeable(_relu_of_sum, left, right)


def _relu_of_sum(left: Tensor, right: Tensor) -> Tensor:
    return (left + right).relu_()
