"""Keeps an op's input for backward, and not its output as well.

replays   the call that repeats an op, from its record
scope     the hooks that see what autograd saves
recipes   which saved tensors are an op's output
outputs   whether an output still holds what its op wrote
masks     a dropout's mask, as bits
dropped   which saved tensors are a dropout's result
saved     what is held in their place
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from warpnorm._recomputing.replays import Recording
from warpnorm._recomputing.saved import Saved, keep
from warpnorm._recomputing.scope import Scope
from warpnorm._torch_internals.autograd import (
    allows_saved_tensors_hooks,
    innermost_saved_tensors_hooks,
    lift_hooks_for_transforms,
)
from warpnorm._torch_internals.dynamo import never_traced, nodes_of_current_module, while_compiling
from warpnorm._torch_internals.tracing import compiling_here, rename

# Of all threads. While it is empty, the ops need not look for a scope.
open_scopes: set[Scope] = set()
_IN_BLOCK = "warpnorm_recompute"


@contextmanager
def recompute() -> Iterator[None]:
    """Within the block, backward does not keep the outputs of warpnorm's norms and activations.

    It makes each again when it needs it, from the input that the op keeps anyway. Of a dropout
    it keeps torch's own mask, as bits, and makes the result again too. Gradients have the same
    bits. Put the forward pass in the block; backward may run anywhere.

    >>> block = warpnorm.nn.SwiGLU(64)
    >>> with warpnorm.recompute():
    ...     loss = block(torch.randn(8, 64)).sum()
    >>> loss.backward()
    """
    if torch.compiler.is_dynamo_compiling():
        yield
        if torch.is_grad_enabled():
            while_compiling(_note_block)
    else:
        with _open_scope():
            yield


@never_traced  # Around a graph break, Dynamo would compile each function that this calls.
def _open_scope() -> ExitStack:
    closing = ExitStack()
    if not compiling_here() and allows_saved_tensors_hooks() and not Scope.innermost():
        lift_hooks_for_transforms(Scope.innermost)
        scope = Scope(innermost_saved_tensors_hooks())
        closing.enter_context(saved_tensors_hooks(scope.pack, scope.unpack))
        open_scopes.add(scope)
        closing.callback(open_scopes.remove, scope)
        closing.callback(scope.close)
    return closing


def recording(ops: Any) -> Any:
    scope = Scope.innermost() if torch.is_grad_enabled() else None
    return ops if scope is None else Recording(ops, scope)


def remakeable(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Calls a cheap, deterministic function of tensors, whose output is treated like an op's."""
    if (scope := Scope.innermost()) is None:
        return function(*operands)
    return scope.record(function, operands, lambda output: (output, function, operands))


def saving_unseen() -> AbstractContextManager[None]:
    """Within the block, autograd saves tensors as usual, but no hook around it gets them."""
    return saved_tensors_hooks(keep, Saved.load)


def _note_block(context: Any) -> None:
    """On the nodes, since DDP cuts a graph into new ones. The same bits are safe to ask of all."""
    if not torch.compiler.is_exporting():
        for node in context.graph().nodes:
            node.meta[_IN_BLOCK] = True


def is_asked_of(graph: Graph) -> bool:
    """Whether Dynamo traced a `recompute` block into the graph."""
    return any(_IN_BLOCK in node.meta for node in graph.nodes)


def mark(node: Node) -> None:
    """Tells torch.compile's partitioner to recompute the node, which it never does unasked."""
    if "recompute" not in node.meta:
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        rename(node, f"remade_{node.name}")  # The key of torch's cache covers names, and no marks.


def mark_patched_call(context: Any) -> None:
    """Marks the fused ops of the patched module that Dynamo has just traced.

    Inductor would redo the stock ops in backward rather than keep their results. An op that adds a
    residual is left out: its operand is the one before it, so backward would redo the whole stream.
    """
    if not torch.compiler.is_exporting():
        for node in nodes_of_current_module(context):
            op = str(node.target)
            if op.startswith("warpnorm.") and not op.startswith("warpnorm.add_"):
                mark(node)
