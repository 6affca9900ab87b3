"""Fusing around children, which may return anything, write to anything, and have hooks.

Such a fusion rests on guesses, and each call checks them. `act(gate(x)) * up(x)` becomes:

    g = gate(x)
    a = act(g) if act has hooks else None                                          _run_if_observed
    g = g if `up` is a plain Linear else g.clone()                                 _out_of_reach
    u = up(x)
    gated_activation(g, u) if a is None and g, u are as guessed else (a or act(g)) * u    _checking
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from warpnorm import _recomputing, functional
from warpnorm._fusing import runnable
from warpnorm._fusing.effects import effects_of
from warpnorm._fusing.fusion import Declined, Fusion, nodes_in
from warpnorm._fusing.notes import notes
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, is_float_tensor, is_guess, same_shape
from warpnorm._patching.bytecode import Refusal
from warpnorm._patching.source import function_of, invoke
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals.autograd import innermost_saved_tensors_hooks
from warpnorm._torch_internals.modules import has_hooks
from warpnorm._torch_internals.tracing import compiling_here

_ACROSS = 'spans several modules, which model.compile(backend="warpnorm") can fuse'

# The operands that may be guessed. `_as_guessed` checks all that the op needs of them.
_CHECKED: dict[Any, set[str]] = {
    functional.activation: {"input"},
    functional.gated_activation: {"gate", "up"},
    functional.gated_rms_norm: {"gate"},
    functional.modulated_layer_norm: {"scale", "shift"},
    functional.modulated_rms_norm: {"scale", "shift"},
}


def is_wrapped(module: nn.Module) -> bool:
    """Whether something other than `patch` has given the module a forward of its own."""
    forward: Any = module.__dict__.get("forward")
    if not isinstance(forward, MethodType):
        return forward is not None
    if forward.__self__ is module:
        return forward.__func__ is not type(module).forward
    return forward.__self__ is not module.__dict__.get("_warpnorm")


# ---- Which fusions a call can check ----


def veto(fusion: Fusion) -> None:
    root, *rest = fusion.results
    steps, operands = [root, *fusion.steps], set(nodes_in(fusion.arguments))
    moved = {*steps, *rest, *fusion.bypassed}
    nodes, first, last = root.graph.nodes, min(moved), max(moved)
    if any(node.target is invoke and node < last for node in nodes):
        for node in (node for node in nodes if first < node < last and node not in moved):
            # An op that waits for a child's result can hold its other operands across that call.
            if node.target is invoke and not (is_guess(root) and node <= max(operands)):
                raise Declined("is interrupted by a call of a child")
            if node.target is not invoke and effects_of(node).writes:
                raise Declined("is interrupted by a write to what a child may have returned")
    if not is_guess(root):
        return
    ops = [op for op in map(op_of, steps) if op]
    read = {source for node in moved for source in node.all_input_nodes}
    guessed = _guessed_operands(fusion.arguments)
    if any(op.in_place for op in ops):
        raise Declined("works in place on what a child returns")
    if any(notes(node).sets_autocast for node in steps):
        raise Declined("sets autocast around what a child returns")
    if {op.name for op in ops} - {"cast"} in ({"layer_norm"}, {"rms_norm"}):
        raise Declined("is a child's own")
    if rest or fusion.order or any(map(is_guess, read - moved - operands)):
        raise Declined(_ACROSS)
    if guessed - _CHECKED.get(fusion.function, set()):
        raise Declined(_ACROSS)
    if guessed:
        is_pointwise = fusion.function in (functional.activation, functional.gated_activation)
        (_veto_pointwise if is_pointwise else _veto_norm)(fusion, guessed)


def _guessed_operands(arguments: Any) -> set[str]:
    return {key for key, value in arguments.items() if any(map(is_guess, nodes_in(value)))}


def _veto_pointwise(fusion: Fusion, guessed: set[str]) -> None:
    given = fusion.arguments
    strides = {example(node).stride(-1) for node in nodes_in(given)}
    if strides not in ({example(fusion.results[0]).stride(-1)}, {2}):  # 2: interleaved.
        raise Declined("mixes layouts")
    if given.get("kind") == "sigmoid" and guessed == {"gate"}:
        raise Declined("may scale whole channels, as in squeeze-and-excitation")
    # The guess may have the wrong rank, so only a cut of dimension -1 is known to be the last.
    if given.get("up", True) is None:
        ops = [op for op in map(op_of, fusion.steps) if op and is_float_tensor(op.input)]
        cuts = [(*op.args[1:], *op.kwargs.values()) for op in ops]
        alternates = given["interleaved"] and all(cut[0][:-1] == (...,) for cut in cuts)
        if not (cuts == [(2, -1)] and ops[0].name == "chunk") and not alternates:
            raise Declined("is not cut along its last dimension")


def _veto_norm(fusion: Fusion, guessed: set[str]) -> None:
    """The result's strides would depend on the guess, unless all before it is contiguous."""
    input = fusion.arguments["input"]
    steps = [node for node in fusion.steps if not ((op := op_of(node)) and op.name == "cast")]
    # The op's result is contiguous whatever the input is, unless that may be channels-last.
    for node in [*steps, input] if "gate" in guessed or example(input).ndim > 3 else steps:
        if is_float_tensor(node) and same_shape(node, input) and not example(node).is_contiguous():
            raise Declined("mixes layouts")


# ---- Adding the checks to a graph ----


def keep_originals(graph: Graph) -> Graph:
    """Notes on each node its twin in a copy of the graph, which no pattern will change."""
    twins: dict[Node, Node] = {}
    (copy := Graph()).output(copy.graph_copy(graph, twins))
    for node, twin in twins.items():
        notes(node).original = twin
    return copy


def make_runnable(fused: Node) -> list[Node]:
    """Makes the node check what it assumes. Returns the calls of children that it has taken in."""
    graph, op, function = fused.graph, fused.target, runnable(fused)
    # A pattern puts its op as early as it can. A child with hooks must run where it stood.
    while is_guess(fused) and fused.next not in fused.users and _stood_before(fused.next, fused):
        fused.next.append(fused)
    alive = {notes(node).original: node for node in graph.nodes if node < fused}
    replaced, inputs = _computing(notes(fused).original, alive)
    # The ops refuse halves that merely broadcast, and a group of one value. torch's do not.
    is_cut = any(node.target is operator.getitem for node in (*replaced, *inputs))
    is_stricter = op is functional.gated_activation and is_cut
    if not (is_guess(fused) or is_stricter or any(n.target is torch.group_norm for n in replaced)):
        fused.target = function
        return []
    # Defaults are spelt out, or torch.compile would make symbols of those that are floats.
    given = (op.__kwdefaults__ or {}) | fused.kwargs  # type: ignore[union-attr]
    values = {key: example(given[key]) for key in sorted(_guessed_operands(given))}
    guesses = tuple((key, value.dtype, value.device) for key, value in values.items())
    calls = [node for node in replaced if node.target is invoke]
    children: Any = [call.args[0] for call in calls]
    inputs = children + [node for node in inputs if node not in children]
    fused.target = _checking(function, function_of(replaced, inputs), guesses)
    fused.args, fused.kwargs = (given, [alive[node] for node in inputs]), {}
    for call in graph.find_nodes(op="call_function", target=invoke):
        if call < fused and replaced[0] < notes(call).original:
            _hold_across(call, fused, replaced)
    fused.args = (*fused.args, [_at_its_place(call, fused, alive) for call in calls])
    return calls


def _stood_before(node: Node, other: Node) -> bool:
    return bool(notes(node).original) and notes(node).original < notes(other).original


def _computing(root: Node, alive: dict[Any, Node]) -> tuple[list[Node], list[Node]]:
    """The original nodes that compute `root` from values that are still there, and those."""
    found, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in alive else node.all_input_nodes
    return sorted(found - alive.keys()), sorted(found & alive.keys())


def _hold_across(call: Node, fused: Node, replaced: list[Node]) -> None:
    """What the code read before this call, the fused op reads after it."""
    readers = [fused]
    for node in readers:  # With the small steps that the pattern added for its operands.
        readers += (
            each for each in node.all_input_nodes if call < each and not notes(each).original
        )
    for value in sorted({each for node in readers for each in node.all_input_nodes if each < call}):
        twin = notes(value).original
        sides = {node < notes(call).original for node in replaced if twin in node.all_input_nodes}
        if len(sides) > 1:
            raise Refusal("calls a child in the middle of a formula")
        if is_float_tensor(value) and sides != {False}:
            with call.graph.inserting_before(call):
                held = call.graph.call_function(_out_of_reach, (value, call.args[0]))
            held.meta.update(example_value=example(value))
            value.replace_all_uses_with(held, readers.__contains__)


def _at_its_place(call: Node, fused: Node, alive: dict[Any, Node]) -> Node:
    """The original call of a child that was taken in, for when that cannot be left out."""
    steps, inputs = _computing(call, alive)
    later = (node for twin, node in alive.items() if twin is not None and call < twin)
    with fused.graph.inserting_before(min(later, default=fused)):
        holds = fused.graph.placeholder("holds")
        notes(holds).source = notes(call).holds
        operands: Any = (function_of(steps, inputs), [alive[node] for node in inputs])
        return fused.graph.create_node(
            "call_function", _run_if_observed, (alive[call.args[0]], holds, *operands)
        )


# ---- In each call ----


def is_left_alone(child: nn.Module) -> bool:
    """Or else in a checkpoint, whose two runs must save alike though only one may have a hook."""
    return not _is_observed(child) or (
        not compiling_here() and bool(innermost_saved_tensors_hooks())
    )


def changed_by_a_hook(module: nn.Module, label: str) -> NoReturn:
    raise RuntimeError(
        f"a hook changed {label} during a checkpointed call of a patched {type(module).__name__}, "
        "which warpnorm cannot follow: leave that module out, with patch(model, exclude=...)"
    )


def _out_of_reach(value: Any, child: nn.Module) -> Any:
    is_plain = type(child) in (nn.Linear, nn.Conv1d, nn.Conv2d) and not _is_observed(child)
    return value.clone() if not is_plain and isinstance(value, Tensor) else value


def _is_observed(child: nn.Module) -> bool:
    return has_hooks(child) or is_wrapped(child)


def _run_if_observed(child: nn.Module, holds: bool, call: Any, inputs: list[Any]) -> Any:
    """None, or a stand-in that returns the child's result, and whether its saving was hidden."""
    if holds and not _is_observed(child):
        return None
    hides = holds and not is_wrapped(child) and torch.is_grad_enabled()
    hides = hides and not compiling_here() and bool(innermost_saved_tensors_hooks())
    with _recomputing.saving_unseen() if hides else nullcontext():
        result = call(*inputs)
    return (lambda input: result), hides


def _checking(function: Any, unfused: Callable[..., Any], guesses: Any) -> Callable[..., Any]:
    def checked(arguments: dict[str, Any], inputs: list[Any], ran: list[Any]) -> Any:
        fits = _as_guessed(arguments, guesses)
        if fits and not any(ran):
            return function(**arguments)
        children, others = inputs[: len(ran)], inputs[len(ran) :]
        callees = [ran[index][0] if ran[index] else child for index, child in enumerate(children)]
        if not any(each and each[1] for each in ran):
            return unfused(*callees, *others)
        # Checkpointing pairs the saved tensors of two runs by their order, and a hook may be there
        # in only one. So it is shown what a run without hooks saves, unless they gather weights.
        if all(p.untyped_storage().size() for child in children for p in child.parameters()):
            function(**arguments) if fits else unfused(*(c.forward for c in children), *others)
        with _recomputing.saving_unseen():
            return unfused(*callees, *others)

    return checked


def _as_guessed(arguments: dict[str, Any], guesses: Any) -> bool:
    for key, dtype, device in guesses:
        value = arguments[key]
        if not is_ordinary(value) or value.dtype != dtype or value.device != device:
            return False
    if "num_groups" in arguments:
        return arguments["input"].numel() > arguments["num_groups"]
    if "scale" in arguments:
        input, shift = arguments["input"], arguments["shift"]
        return _modulates(arguments["scale"], input) and (shift is None or _modulates(shift, input))
    if "gate" not in arguments:
        return True
    gate, other = arguments["gate"], arguments["up" if "up" in arguments else "input"]
    if other is None:
        return (not guesses or gate.is_contiguous()) and gate.size(-1) % 2 == 0
    return other.shape == gate.shape and (not guesses or other.stride() == gate.stride())


def _modulates(tensor: Tensor, input: Tensor) -> bool:
    """Whether it broadcasts to the input's rows, and has its dimensions in order in memory."""
    if not 0 < tensor.ndim <= input.ndim or tensor.size(-1) != input.size(-1):
        return False
    inner = tensor.stride(-1)
    for dim in range(-2, -tensor.ndim - 1, -1):
        if tensor.size(dim) != 1:
            if tensor.size(dim) != input.size(dim) or tensor.stride(dim) < inner:
                return False
            inner = tensor.stride(dim)
    return True
