"""A plan is a class's forward, recorded and fused for one kind of call. Llama's norm becomes:

def run(module, args, kwargs):
    if not (args[0] is a contiguous bf16 tensor and module.variance_epsilon == 1e-6 and ...):
        return NotImplemented
    if not args[0].size(2) == 4096:
        return LlamaRMSNorm.forward(module, *args, **kwargs)
    weight = module._parameters["weight"]
    return rms_norm(args[0], weight.shape, weight, eps=1e-6, round_before_scale=True)
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from warpnorm import functional
from warpnorm._fusing import activation_kind, fuse
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.labels import describe
from warpnorm._fusing.notes import notes
from warpnorm._fusing.operands import normalized_dims
from warpnorm._fusing.patterns.residuals import dropout_add_then_norm
from warpnorm._fusing.patterns.rotary import rotation
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example, is_guess
from warpnorm._patching import calls, children
from warpnorm._patching.bytecode import Refusal
from warpnorm._patching.calls import CallKind
from warpnorm._patching.language import Language
from warpnorm._patching.recorder import NeedsSizes, Recorder, as_argument, needing_grad
from warpnorm._patching.source import invoke, statements
from warpnorm._recomputing import saving_unseen
from warpnorm._torch_internals.autograd import innermost_saved_tensors_hooks
from warpnorm._torch_internals.tracing import fake_errors_unlogged, on_fake_tensors_only

_SOURCE = """
def fits(module):
    try:
        return {module_guards}
    except (AttributeError, KeyError):
        return False

def run(module, args, kwargs, token_type=Tensor):
    try:
        if not (is_token := {token_guards}) and not ({call_guards} and {module_guards}):
            return NotImplemented
    except (AttributeError, KeyError):
        return NotImplemented
    if is_token:
        {unfused}
    if not ({is_usable}):
        return type(module).forward(module, *args, **kwargs)
    {fused}
"""
# Only with one of these can a formula be a norm at one width, and none at another.
_COUNTING = {"sum", "norm", "vector_norm", "normalize", "size", "numel"}
# On one token of up to so many values, torch's op is quicker than the fused one with its guards.
_QUICKER_ON_A_TOKEN = {"silu": 2048, "layer_norm": 8192, "normalize": 8192}
_QUICKER_ON_A_TOKEN |= {"group_norm": sys.maxsize, "batch_norm": sys.maxsize}


class RowNorm(NamedTuple):
    """What a module computes, if that is just a LayerNorm or an RMSNorm."""

    name: str
    dims: int
    weight: str | None  # The names of its attributes.
    bias: str | None
    weight_offset: float
    eps: float
    dtype: torch.dtype  # Of the result.
    sizes: dict[int, int]  # Those that it prescribes for its input, by dimension.


@dataclass
class Plan:
    fits: Callable[[nn.Module], bool]
    run: Callable[..., Any]  # NotImplemented if the guards fail.
    fused: list[str] = field(default_factory=list)
    unfused: list[tuple[str, str]] = field(default_factory=list)  # Ops that remain, and why.
    refusal: str | None = None
    taken_in: Collection[str] = ()  # The children that it computes without calling them.
    # What the whole module is, if its parent can take it in.
    row_norm: RowNorm | None = None
    activation: str | None = None


# The oldest go, since an attribute may change at every step.
_plans: dict[tuple[type, CallKind], deque[Plan]] = defaultdict(lambda: deque(maxlen=256))
_planning = threading.RLock()


def known_plan(module: nn.Module, call: CallKind) -> Plan | None:
    return next((plan for plan in [*_plans[type(module), call]] if plan.fits(module)), None)


def plan_for(module: nn.Module, call: CallKind) -> Plan:
    if (plan := known_plan(module, call)) is None:
        with _planning, _isolated(), torch.set_grad_enabled(call.grad):
            _plans[type(module), call].append(plan := _make(module, call))
    return plan


@contextmanager
def _isolated() -> Iterator[None]:
    """On fake tensors, unseen by the caller's modes, hooks and transforms, logging no errors."""
    unseen = saving_unseen() if innermost_saved_tensors_hooks() else nullcontext()
    with on_fake_tensors_only(), torch.inference_mode(False), unseen, fake_errors_unlogged():
        yield


def _make(module: nn.Module, call: CallKind) -> Plan:
    """Tries each guess at the input's sizes. If none fuses, the plan is the stock forward."""
    recorder, traced, refusal = Recorder(_plan_of_child), None, None
    guesses = deque(calls.fixed_sizes(module, len(call.first.order)))
    while guesses:
        fixed = guesses.popleft()
        try:
            _record(recorder, module, call, fixed)
            plan = _fused(recorder, call, fixed)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except NeedsSizes as need:
            guesses.appendleft(fixed | need.args[0])
        except Refusal as reason:  # No other guess would help.
            refusal = str(reason)
            break
        except Exception as error:
            refusal = refusal or f"cannot be traced ({error})".splitlines()[0]
            if not isinstance(error, (RuntimeError, ValueError, AssertionError)):
                break  # torch says in one of those that sizes do not fit.
        else:
            if plan.fused or plan.activation:
                return plan
            traced = traced or plan
            ops = {op.name for op in map(op_of, recorder.graph.nodes) if op}
            if not plan.unfused or ops.isdisjoint(_COUNTING):
                break
    fits, run = _compiled(recorder, call)
    return Plan(fits, run, [], traced.unfused) if traced else Plan(fits, run, refusal=refusal)


def _plan_of_child(child: nn.Module, input: Tensor) -> Plan | None:
    """Only what could be an activation or a norm is looked into."""
    has_matrix = any(nn.parameter.is_lazy(each) or each.ndim != 1 for each in child.parameters())
    if has_matrix or [*child.children()] or type(child).__call__ is not nn.Module.__call__:
        return None
    call = calls.describe_call((input,), {})
    return plan_for(child, CallKind(*call)) if call else None


def _record(recorder: Recorder, module: nn.Module, call: CallKind, fixed: dict[int, int]) -> None:
    language, arguments = Language(recorder, module), dict(call.arguments)
    recorder.start(calls.made_up_tensor(call.first, call.device, fixed), fixed)
    for key, layout in call.layouts.items():
        value = calls.made_up_tensor(layout, call.device, fixed if layout.like_first else {})
        arguments[key] = recorder.read(calls.source_of(key), needing_grad(value))
        notes(arguments[key]).is_guess = not layout.like_first
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    with recorder.blocks:
        recorder.graph.output(as_argument(language.forward(args, kwargs), leaves=True))
    for node in [node for node in recorder.graph.nodes if not node.users]:
        if node.target is invoke:
            raise Refusal("calls a child for its effects alone")
        if node.target == "size":  # The rest of a shape, of which the code took a part.
            recorder.graph.erase_node(node)


def _fused(recorder: Recorder, call: CallKind, fixed: dict[int, int]) -> Plan:
    def veto(fusion: Fusion) -> None:
        if set(fusion.numbers) & set(calls.MADE_UP_SIZES):
            raise Declined("holds at one width only")
        children.veto(fusion)

    graph = recorder.graph
    input = next(iter(graph.nodes))
    # A parent checks the type of what it passes, and no more.
    activation = None if fixed or recorder.asked - {"dtype"} else activation_kind(graph, input)
    original = children.keep_originals(graph)
    outcome = fuse(
        graph,
        without=[dropout_add_then_norm, rotation],  # Columns are followed at real sizes only.
        veto=veto,
        any_layout=lambda fused: any(map(is_guess, fused.all_input_nodes)),
    )
    for node in graph.nodes:
        has_own_type = "out_dtype" in node.kwargs or ((op := op_of(node)) and op.name == "cast")
        if notes(node).sets_autocast and not has_own_type:
            raise Refusal("sets autocast for more than a norm")
    formulas, norm = list(map(describe, outcome.fused)), _row_norm(recorder, input, fixed)
    taken = {notes(each).child for node in outcome.fused for each in children.make_runnable(node)}
    is_readable = not any(node.users or recorder.held[node] for node in recorder.unreadable)
    parts = {}
    if formulas and is_readable:
        sizes = [f"x.size({dim}) == {size}" for dim, size in fixed.items()]
        usable = " and ".join([*sizes, *recorder.unhooked]) or "True"
        parts = {"is_usable": usable, "fused": statements(graph.nodes, recorder.name)}
        parts |= _for_one_token(recorder, call, original, formulas)
    fits, run = _compiled(recorder, call, **parts)
    return Plan(fits, run, formulas, outcome.unfused, None, taken - {""}, norm, activation)


def _row_norm(recorder: Recorder, input: Node, fixed: dict[int, int]) -> RowNorm | None:
    result: Any = recorder.graph.output_node().args[0]
    if not is_fused(result) or result.target not in (functional.layer_norm, functional.rms_norm):
        return None
    given, rest = result.kwargs, map(op_of, recorder.graph.nodes)
    parameters = given.get("weight"), given.get("bias")
    if given["input"] is not input or {*parameters} - {None, *recorder.held}:
        return None
    if is_guess(result) or any(op and op.name not in ("size", "getattr") for op in rest):
        return None
    weight, bias = map(recorder.held.get, parameters)
    name, dims, dtype = result.target.__name__, len(normalized_dims(result)), example(result).dtype
    return RowNorm(name, dims, weight, bias, given["weight_offset"], given["eps"], dtype, fixed)


def _for_one_token(recorder: Recorder, call: CallKind, original: Graph, formulas: list[str]) -> Any:
    """Where fusing cannot win, the graph runs as written. That needs few of the guards."""
    ops = {op.name for op in map(op_of, original.nodes) if op}
    limit = min(_QUICKER_ON_A_TOKEN.get(each, 0) if each in ops else 0 for each in formulas)
    # A gate saves less than it takes to check the children around it. On a GPU it saves a launch.
    are_gates = all(each.startswith("gated ") for each in formulas)
    limit = sys.maxsize if are_gates and "call" in ops and call.device.type == "cpu" else limit
    if not limit or recorder.asked - {"dim", "ndim"} or [*dict(call.arguments)] != [0]:
        return {}
    guards = [
        "len(args) == 1 and not kwargs and type(x := args[0]) is token_type",
        f"(s := x.numel()) <= {limit} and not x.is_nested and s in x.shape",
        *[f"x.ndim == {len(call.first.order)}"] * bool(recorder.asked),
        *(guard for guard, is_for_kernels in recorder.guards.items() if not is_for_kernels),
        *recorder.unhooked,
    ]
    return {
        "token_guards": " and ".join(guards),
        "unfused": statements(original.nodes, recorder.name),
    }


def _compiled(recorder: Recorder, call: CallKind, **parts: str) -> tuple[Any, Any]:
    """`fits` and `run`. Without any parts, that runs the stock forward."""
    source = _SOURCE.format_map(
        defaultdict(lambda: "None", parts)
        | {"module_guards": " and ".join(recorder.guards)}
        | {"call_guards": " and ".join(calls.guards_of(call, recorder.name))}
    )
    exec(source, scope := {"Tensor": Tensor, **recorder.name})
    return scope["fits"], scope["run"]
