"""Fusions that rest on a guess, which each call checks.

What a child returns is not known until the call, nor are the sizes of a second argument, nor
whether a child that the op takes in has hooks. If a guess fails, the replaced nodes run instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from warpnorm import _recomputing, functional
from warpnorm._fusing.fusion import Declined, Fusion, nodes_in
from warpnorm._fusing.patterns.quantized import QUANTIZERS
from warpnorm._fusing.spellings import op_of
from warpnorm._fusing.values import example, is_float_tensor, is_guess, same_shape
from warpnorm._patching.calls import MADE_UP_SIZES
from warpnorm._patching.recorder import invoke
from warpnorm._patching.wrapping import is_wrapped
from warpnorm._tensors import is_ordinary
from warpnorm._torch_internals import allows_saved_tensors_hooks, compiling_here, has_hooks

ACROSS_MODULES = 'spans several modules, which torch.compile(model, backend="warpnorm") can fuse'

# The operands that may be guessed. `_as_guessed` checks all that the op needs of them.
_CHECKED: dict[Any, set[str]] = {
    functional.activation: {"input"},
    functional.gated_activation: {"gate", "up"},
    functional.gated_rms_norm: {"gate"},
    functional.modulated_layer_norm: {"scale", "shift"},
    functional.modulated_rms_norm: {"scale", "shift"},
}
_POINTWISE = (functional.activation, functional.gated_activation)


# ---- When planning ----


def veto(fusion: Fusion) -> None:
    """Declines a fusion whose guesses no call could check."""
    if set(fusion.numbers) & set(MADE_UP_SIZES):
        raise Declined("holds at one width only")
    root, *rest = fusion.results
    sums = rest[1:] if fusion.function in QUANTIZERS else rest
    if any(user.op == "output" or user.target is invoke for node in sums for user in node.users):
        raise Declined("follows a sum whose gradient may be asked for")
    if not is_guess(root):
        return
    steps, operands = [root, *fusion.steps], set(nodes_in(fusion.arguments))
    ops = [op for op in map(op_of, steps) if op]
    read = {source for node in (*steps, *fusion.bypassed) for source in node.all_input_nodes}
    guessed = _guessed_operands(fusion.arguments)
    if (
        rest
        or fusion.order
        or any(op.in_place for op in ops)
        or any("sets_autocast" in node.meta for node in steps)
        or any(map(is_guess, read - {*steps, *fusion.bypassed, *operands}))
        or guessed - _CHECKED.get(fusion.function, set())
        or {op.name for op in ops} - {"cast"} in ({"layer_norm"}, {"rms_norm"})  # A child alone.
    ):
        raise Declined(ACROSS_MODULES)
    if guessed:
        (_veto_pointwise if fusion.function in _POINTWISE else _veto_norm)(fusion, guessed)


def _guessed_operands(arguments: Any) -> set[str]:
    return {key for key, value in arguments.items() if any(map(is_guess, nodes_in(value)))}


def _veto_pointwise(fusion: Fusion, guessed: set[str]) -> None:
    given = fusion.arguments
    if len({example(node).stride(-1) for node in (*fusion.results, *nodes_in(given))}) > 1:
        is_interleaved = all(example(node).stride(-1) == 2 for node in nodes_in(given))
        if not is_interleaved:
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


def has_guessed_layout(fused: Node) -> bool:
    return any(map(is_guess, fused.all_input_nodes))


def keep_originals(graph: Graph) -> None:
    """Notes on each node its twin in a copy of the graph, which no pattern will change."""
    twins: dict[Node, Node] = {}
    Graph().graph_copy(graph, twins)
    for node, twin in twins.items():
        node.meta["original"] = twin


def check_when_run(fused: Node) -> list[Node]:
    """Makes the node check its guesses. Returns the calls of children that it has taken in."""
    if not is_guess(fused):
        return []
    earlier = [node for node in fused.graph.nodes if node < fused]
    alive = {node.meta.get("original"): node for node in earlier}
    replaced, inputs = _replaced_by(fused.meta["original"], alive)
    calls = [node for node in replaced if node.target is invoke]
    function: Any = fused.target
    # Defaults are spelt out, or torch.compile would make symbols of those that are floats.
    given = (function.__kwdefaults__ or {}) | fused.kwargs
    values = {key: example(given[key]) for key in sorted(_guessed_operands(given))}
    guesses = tuple((key, value.dtype, value.device) for key, value in values.items())
    fused.target = _checking(function, _as_function(replaced, inputs), guesses)
    children = tuple(alive[call.args[0]] for call in calls)
    fused.args, fused.kwargs = (given, children, *(alive[node] for node in inputs)), {}
    return calls


def _replaced_by(root: Node, alive: dict[Any, Node]) -> tuple[list[Node], list[Node]]:
    """The original nodes that compute `root` from values that are still there, and those."""
    found, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in alive else node.all_input_nodes
    return sorted(found - alive.keys()), sorted(found & alive.keys())


def _as_function(nodes: list[Node], inputs: list[Node]) -> Callable[..., Any]:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[nodes[-1]])
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return code.globals["forward"]


# ---- In each call ----


def _checking(function: Any, unfused: Callable[..., Any], guesses: Any) -> Callable[..., Any]:
    def checked(arguments: dict[str, Any], children: tuple[nn.Module, ...], *inputs: Any) -> Any:
        fits, hooked = not guesses or _as_guessed(arguments, guesses), False
        for child in children:
            fits, hooked = fits and not is_wrapped(child), hooked or has_hooks(child)
        if fits and not hooked:
            return function(**arguments)
        if not fits or compiling_here() or not torch.is_grad_enabled():
            return unfused(None, *inputs)
        if not allows_saved_tensors_hooks():
            return unfused(None, *inputs)
        # A hook needs the unfused value. But checkpointing pairs the saved tensors of two runs by
        # their order, and the hook may be there in only one. So it is shown what the op saves.
        function(**arguments)
        with _recomputing.saving_unseen():
            return unfused(None, *inputs)

    return checked


def _as_guessed(arguments: dict[str, Any], guesses: Any) -> bool:
    for key, dtype, device in guesses:
        value = arguments[key]
        if not is_ordinary(value) or value.dtype != dtype or value.device != device:
            return False
    if "scale" in arguments:
        input, shift = arguments["input"], arguments["shift"]
        return _modulates(arguments["scale"], input) and (shift is None or _modulates(shift, input))
    if "gate" not in arguments:
        return True
    gate, other = arguments["gate"], arguments["up" if "up" in arguments else "input"]
    if other is None:
        return gate.is_contiguous() and gate.size(-1) % 2 == 0
    return other.shape == gate.shape and other.stride() == gate.stride()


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
