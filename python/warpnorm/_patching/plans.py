"""A plan is a class's forward with the patterns applied, behind the guards of one kind of call."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from warpnorm import functional
from warpnorm._fusing import describe, fuse
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._patching import activating, calls
from warpnorm._patching.calls import Call
from warpnorm._patching.recorder import Recorder, invoke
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
    activations: Collection[str] = ()  # The children that it may compute without calling them.
    # If the forward is just a row norm: the names of its weight and bias, and the weight's offset.
    affine: tuple[str | None, str | None, float] | None = None


_plans: dict[tuple[type, Call], list[Plan]] = defaultdict(list)
_planning = threading.Lock()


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
    layouts = call.layouts
    first = next(iter(layouts.values()))
    guards: dict[str, None] = {}
    names: dict[str, Any] = {}
    unfused, refusal = None, None
    for fixed in calls.fixed_sizes(module, len(first.order)):
        recorder = Recorder(calls.made_up_tensor(first, call.device, fixed), fixed)
        recorder.sandbox.guards, recorder.sandbox.names = guards, names
        arguments = dict(call.arguments)
        for key, layout in layouts.items():
            value = calls.made_up_tensor(layout, call.device, fixed)
            arguments[key] = recorder.placeholder(calls.source_of(key), value)
        try:
            _record(recorder, module, arguments)
            plan = _fused(recorder, call, fixed)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Refusal as reason:  # No other guess would help.
            refusal = str(reason)
            break
        except Exception as error:
            refusal = refusal or f"cannot be traced ({error})".splitlines()[0]
            continue
        if plan.fused:
            return plan
        unfused = unfused or plan
        if not plan.unfused:
            break
    stock = Plan(*_generate(recorder, call, None), refusal=refusal)
    return replace(stock, unfused=unfused.unfused, refusal=None) if unfused else stock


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
    outcome = fuse(recorder.graph, veto=activating.veto, any_layout=_is_group_norms_result)
    for node in recorder.graph.nodes:
        has_own_type = "out_dtype" in node.kwargs or ((op := op_of(node)) and op.name == "cast")
        if "sets_autocast" in node.meta and not has_own_type:
            raise Refusal("sets autocast for more than a norm")
    formulas, affine = list(map(describe, outcome.fused)), _affine(recorder)
    for node in outcome.fused:
        activating.check_when_run(node)
    runs = outcome.fused and recorder.is_runnable
    functions = _generate(recorder, call, fixed if runs else None)
    return Plan(
        *functions, formulas, outcome.unfused, activations=recorder.activations, affine=affine
    )


def _is_group_norms_result(node: Node) -> bool:
    """It stays channels-last where torch's would not, for the convolution that follows."""
    return node.target is functional.group_norm and all(user.op == "output" for user in node.users)


def _affine(recorder: Recorder) -> tuple[str | None, str | None, float] | None:
    result: Any = recorder.graph.output_node().args[0]
    if not (is_fused(result) and "normalized_shape" in result.kwargs):
        return None
    input, *parameters = (result.kwargs.get(key) for key in ("input", "weight", "bias"))
    if input not in recorder.sources or {*parameters} - {None, *recorder.attributes}:
        return None
    weight, bias = map(recorder.attributes.get, parameters)
    return weight, bias, result.kwargs["weight_offset"]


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
