"""A cross-entropy, with all the steps before it whose values nothing else reads.

    logits = F.linear(hidden, weight)
    F.cross_entropy(logits.float().view(-1, classes), target)

is `linear_cross_entropy(hidden, weight, target)`, or `cross_entropy(logits, target)` where the
logits are also returned or read.
"""

from itertools import pairwise
from typing import Any

from torch.fx import Graph, Node

from warpnorm._fusing.algebra import Unsupported
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.logits import ARITHMETIC, HEADS, RECASTS, STEPS, Logits, Loss, loss_of
from warpnorm._fusing.operands import number
from warpnorm._fusing.spellings import Op, op_of
from warpnorm._fusing.values import example, hint, is_float_tensor, same_sizes, tensors_of


def head_then_loss(node: Node) -> Fusion | None:
    """`cross_entropy(steps(linear(x)))`"""
    chain = _chain(node)
    for start, head in enumerate(chain):
        op = op_of(head)
        if op and (logits := Logits.of_head(op, example(head).dtype)):
            return _fusion(node, logits, chain[start:], [head])
    return None


def loss(node: Node) -> Fusion | None:
    """`cross_entropy(steps(logits))`"""
    if not (chain := _chain(node, past_readers=True)):
        return None
    for start, source in enumerate(chain):
        if fusion := _fusion(node, Logits(source), chain[start:], []):
            return fusion
    input = example(chain[-1])
    if hint(input.stride(1)) != 1:
        raise Declined("has classes that do not lie side by side in memory")
    return _fusion(node, Logits(chain[-1], axis=1 - input.ndim), chain[-1:], [])


def _fusion(node: Node, logits: Logits | None, chain: list[Node], head: list[Node]) -> Any:
    """`logits` is the value of the chain's first node."""
    numbers: list[Any] = []
    for before, step in pairwise(chain):
        op = _with_constants(_step_of(step), numbers)
        logits = logits and logits.after(op, example(before), example(step))
    given: Any = loss_of(_with_constants(op_of(node), numbers))
    if not (call := logits and logits.call(given)):
        return None
    return Fusion(*call, [node], [*head, *chain[1:]], numbers=numbers, is_loss=True)


def _loss_at(node: Node) -> Loss | None:
    op = op_of(node)
    if op is None or op.name != "cross_entropy":
        return None
    given = loss_of(_with_constants(op, []))
    if given is None or not is_float_tensor(given.input):
        raise Declined("has class weights, soft targets or no batch")
    return given


def _chain(node: Node, past_readers: bool = False) -> list[Node]:
    """The steps that lead to a loss and to nothing else, after the value that they start from.

    That value has other readers only if `past_readers`.
    """
    value: Any = given.input if (given := _loss_at(node)) else None
    chain: list[Node] = []
    while is_float_tensor(value) and example(value).ndim > 1:
        is_shared = sum(not _asks_size(user) for user in value.users) > 1
        if past_readers or not is_shared:
            chain.insert(0, value)
        value = op.input if not is_shared and (op := _step_of(value)) else None
    return chain


def _asks_size(node: Node) -> bool:
    return (
        (op := op_of(node)) is not None and op.name in ("size", "getattr") and not tensors_of(node)
    )


def _step_of(node: Node) -> Op | None:
    """With the logits as its first operand."""
    op = op_of(node)
    if op is None or op.name not in STEPS or op.in_place or not op.args:
        return None
    if op.name in ("mul", "add") and len(op.args) == 2 and not _is_like(op.args[0], node):
        return op._replace(args=op.args[::-1])
    return op


def _is_like(operand: Any, node: Node) -> bool:
    return is_float_tensor(operand) and same_sizes(example(operand).shape, example(node).shape)


def _with_constants(op: Any, assumed: list[Any]) -> Op:
    def constant(value: Any) -> Any:
        return (
            number(value, assumed) if isinstance(value, Node) and not tensors_of(value) else value
        )

    if op.name not in (*ARITHMETIC, "cross_entropy"):
        return op
    kwargs = {key: constant(value) for key, value in op.kwargs.items()}
    return op._replace(args=tuple(map(constant, op.args)), kwargs=kwargs)


# ---- For `logits=False` ----


def are_logits_of_a_loss(node: Node, graph: Graph) -> bool:
    """Whether it lies between a head and a loss, or is what does in another shape or type."""
    ways = {step for each in graph.nodes for step in _way_from_head(each)}
    while node not in ways and (op := _step_of(node)) and op.name in RECASTS:
        node = op.input
    return node in ways


def _way_from_head(node: Node) -> list[Node]:
    try:
        given = _loss_at(node)
    except (Declined, Unsupported):
        return []
    way = [given.input] if given else []
    while way and not ((op := op_of(way[-1])) and op.name in HEADS):
        sources = [x for x in way[-1].all_input_nodes if is_float_tensor(x)]
        if not (sources := [x for x in sources if example(x).ndim > 1]):
            return []
        step = _step_of(way[-1])
        way.append(step.input if step and step.input in sources else sources[0])
    return way
