"""A plan is a class's forward with the patterns applied, behind the guards of one kind of call."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing import fuse
from warpnorm._fusing.fusion import Declined, Fusion
from warpnorm._fusing.labels import describe
from warpnorm._fusing.operands import normalized_dims
from warpnorm._fusing.patterns.quantized import QUANTIZERS
from warpnorm._fusing.patterns.rows import dropout_add_then_norm
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example, is_guess
from warpnorm._patching import calls, guesses
from warpnorm._patching.calls import Call
from warpnorm._patching.recorder import NeedsSizes, Recorder, RowNorm, invoke
from warpnorm._patching.sandbox import Refusal
from warpnorm._torch_internals import FakeTensorMode, on_fake_tensors_only

# Past this, a class gets no more plans: an attribute may change at every step.
_MAX_PLANS = 512

_SOURCE = """
def fits(module):
    try:
        return {module_guards}
    except (AttributeError, KeyError):
        return False

def run(module, args, kwargs):
    try:
        if not ({call_guards} and {module_guards}):
            return NotImplemented
    except (AttributeError, KeyError):
        return NotImplemented
    if not ({size_guards}):
        return type(module).forward(module, *args, **kwargs)
    return forward(None, {operands})
"""


@dataclass
class Plan:
    fits: Callable[[nn.Module], bool]
    run: Callable[[nn.Module, Any, Any], Any]  # NotImplemented if the guards fail.
    fused: list[str] = field(default_factory=list)
    unfused: list[tuple[str, str]] = field(default_factory=list)  # Ops that remain, and why.
    refusal: str | None = None
    inlined: Collection[str] = ()  # The children that it computes without calling them.
    row_norm: RowNorm | None = None


_plans: dict[tuple[type, Call], list[Plan]] = defaultdict(list)
_planning = threading.RLock()


def plan_for(module: nn.Module, call: Call, *, always: bool = False) -> Plan | None:
    plans = _plans[type(module), call]
    plan = next((plan for plan in plans if plan.fits(module)), None)
    if plan is None and (always or len(plans) < _MAX_PLANS):
        with _planning, _isolated():
            plans.append(plan := _make(module, call))
    return plan


@contextmanager
def _isolated() -> Iterator[None]:
    """On fake tensors, unseen by the caller's modes and transforms, and with no log of errors."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(quiet := lambda record: record.thread != thread)
    try:
        with on_fake_tensors_only():
            yield
    finally:
        log.removeFilter(quiet)


def _make(module: nn.Module, call: Call) -> Plan:
    guards: dict[str, None] = {}
    names: dict[str, Any] = {}
    traced, refusal = None, None
    guessed_sizes = deque(calls.fixed_sizes(module, len(call.first.order)))
    while guessed_sizes:
        fixed = guessed_sizes.popleft()
        like = calls.made_up_tensor(call.first, call.device, fixed)
        recorder = Recorder(like, fixed, _as_row_norm)
        recorder.sandbox.guards, recorder.sandbox.names = guards, names
        try:
            _record(recorder, module, _arguments(recorder, call, fixed))
            plan = _fused(recorder, call, fixed)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except NeedsSizes as need:
            guessed_sizes.appendleft(fixed | need.args[0])
            continue
        except Refusal as reason:  # No other guess would help.
            refusal = str(reason)
            break
        except Exception as error:
            refusal = refusal or f"cannot be traced ({error})".splitlines()[0]
            continue
        if plan.fused:
            return plan
        traced = traced or plan
        if not plan.unfused:
            break
    stock = Plan(*_generate(recorder, call, None), refusal=refusal)
    return replace(stock, unfused=traced.unfused, refusal=None) if traced else stock


def _as_row_norm(child: nn.Module, input: Tensor) -> RowNorm | None:
    call = calls.describe_call((input,), {})
    plan = plan_for(child, Call(*call)) if call else None
    return plan.row_norm if plan else None


def _arguments(recorder: Recorder, call: Call, fixed: dict[int, int]) -> dict[int | str, Any]:
    arguments = dict(call.arguments)
    for key, layout in call.layouts.items():
        value = calls.made_up_tensor(layout, call.device, fixed if layout.like_first else {})
        arguments[key] = recorder.placeholder(calls.source_of(key), value)
        arguments[key].node.meta["guessed"] = not layout.like_first
    return arguments


def _record(recorder: Recorder, module: nn.Module, arguments: dict[int | str, Any]) -> None:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    result = recorder.sandbox.forward(module, "module")(*args, **kwargs)
    if type(result) is not tuple and not isinstance(result, torch.fx.Proxy):
        raise Refusal("returns neither a tensor nor a tuple")
    recorder.graph.output(recorder.create_arg(result))
    for node in recorder.graph.find_nodes(op="call_method", target="size"):
        if not node.users:  # The rest of a shape, of which the code took a part.
            recorder.graph.erase_node(node)
    # The code may have tested such a result for None.
    if any(node.target is invoke and not node.users for node in recorder.graph.nodes):
        raise Refusal("does not use what a child returns")


def _fused(recorder: Recorder, call: Call, fixed: dict[int, int]) -> Plan:
    def veto(fusion: Fusion) -> None:
        if fusion.function in QUANTIZERS and recorder.sandbox.query(torch.is_grad_enabled):
            raise Declined("quantises a value that may require a gradient")
        guesses.veto(fusion)

    guesses.keep_originals(recorder.graph)
    outcome = fuse(
        recorder.graph, without=[dropout_add_then_norm], veto=veto, any_layout=_keeps_own_layout
    )
    for node in recorder.graph.nodes:
        has_own_type = "out_dtype" in node.kwargs or ((op := op_of(node)) and op.name == "cast")
        if "sets_autocast" in node.meta and not has_own_type:
            raise Refusal("sets autocast for more than a norm")
    formulas, norm = list(map(describe, outcome.fused)), _row_norm(recorder)
    inlined = {
        call.meta["child"] for node in outcome.fused for call in guesses.check_when_run(node)
    }
    runs = outcome.fused and not any(node.users for node in recorder.unreadable)
    fits, run = _generate(recorder, call, fixed if runs else None)
    row_norm = RowNorm(*norm, fixed, fits) if norm else None
    return Plan(fits, run, formulas, outcome.unfused, None, inlined - {None}, row_norm)


def _keeps_own_layout(fused: Node) -> bool:
    """A GroupNorm's result stays channels-last where torch's would not, for the convolution."""
    is_result = all(user.op == "output" for user in fused.users)
    return guesses.has_guessed_layout(fused) or (
        is_result and fused.target is functional.group_norm
    )


def _row_norm(recorder: Recorder) -> tuple[str, int, Any, Any, float, float, torch.dtype] | None:
    """The first fields of a RowNorm, if the graph is nothing but one."""
    result: Any = recorder.graph.output_node().args[0]
    if not is_fused(result) or result.target not in (functional.layer_norm, functional.rms_norm):
        return None
    given = result.kwargs
    input, *parameters = (given.get(key) for key in ("input", "weight", "bias"))
    if input is not next(iter(recorder.sources)) or {*parameters} - {None, *recorder.attributes}:
        return None
    rest = (op_of(node) for node in recorder.graph.nodes)
    if is_guess(result) or any(op and op.name not in ("size", "getattr") for op in rest):
        return None
    weight, bias = map(recorder.attributes.get, parameters)
    name, dims = result.target.__name__, len(normalized_dims(result))
    return name, dims, weight, bias, given["weight_offset"], given["eps"], example(result).dtype


def _generate(recorder: Recorder, call: Call, fixed: dict[int, int] | None) -> tuple[Any, Any]:
    """Guards as straight-line code take a microsecond. With no `fixed`, the stock forward runs."""
    sandbox = recorder.sandbox
    sizes = [f"x.size({dim}) == {size}" for dim, size in (fixed or {}).items()]
    source = _SOURCE.format(
        module_guards=" and ".join(sandbox.guards),
        call_guards=" and ".join(calls.guards_of(call, sandbox.name)),
        size_guards=" and ".join(sizes) or fixed is not None,
        operands=", ".join(recorder.sources.values()),
    )
    names = dict(sandbox.names)
    if fixed is not None:
        code = recorder.graph.python_code("self")
        source, names = code.src + source, names | code.globals
    exec(source, names)
    return names["fits"], names["run"]
