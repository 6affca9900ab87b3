"""Finds the wiring of a gated MLP. Its children are black boxes: they are never run or read."""

from typing import Any

import torch
from torch import Tensor, nn

from warpnorm._patching.facts import Facts, Situation
from warpnorm._patching.plans import Gated
from warpnorm._patching.stand_in import Call, Recorder, Refusal, stand_in

_ALLOWED = {"mul", "chunk", "silu", "gelu", "relu"}

# How a value came from the input: "input", or (operation, detail, *operands).
_Expression = Any


class _Child:
    def __init__(self, name: str, recorder: Recorder, results: list[Tensor]) -> None:
        self.__dict__.update(_name=name, _recorder=recorder, _results=results)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not self._results:
            raise Refusal("is not a gated MLP")
        result = self._results.pop()
        self._recorder.calls.append(Call("child", args, {"name": self._name}, result))
        return result

    def __getattribute__(self, name: str) -> Any:
        if name in ("__dict__", "_name", "_recorder", "_results"):
            return object.__getattribute__(self, name)
        raise Refusal(f"reads {self._name}.{name}")  # `isinstance` reads __class__.

    def __setattr__(self, name: str, value: Any) -> None:
        raise Refusal(f"sets {self._name}.{name}")


def probe_gated(cls: type[nn.Module], facts: Facts, situation: Situation) -> Gated:
    # The real children might return other types than these stand-ins do.
    if {"isinstance", "type", "is_tensor"} & set(cls.forward.__code__.co_names):
        raise Refusal("branches on types")

    def tensor(name: str) -> Tensor:
        raise Refusal(f"computes with its own {name}")

    # Only the identity of these values matters. Forward can see neither sizes nor dtypes.
    input, *results = (torch.zeros((2,) * len(situation.order)) for _ in range(12))
    recorder = Recorder(_ALLOWED, [input, *results])
    module = stand_in(cls, facts, tensor, lambda name: _Child(name, recorder, results))
    with recorder:
        output = cls.forward(module, input)

    expression = _expressions(input, recorder.calls).get(id(output))
    tail: tuple[str, ...] = ()
    while expression and expression[0] == "child":
        tail, expression = (expression[1], *tail), expression[2]
    match expression:
        case ("mul", None, left, right):
            children = [call.kwargs["name"] for call in recorder.calls if call.name == "child"]
            plan = _match(left, right, children, tail) or _match(right, left, children, tail)
            # Two projections, or one and a chunk; the activation; the product; and no more.
            if plan and len(recorder.calls) == 4 + len(tail):
                return plan
    raise Refusal("is not a gated MLP")


def _expressions(input: Tensor, calls: list[Call]) -> dict[int, _Expression]:
    known: dict[int, _Expression] = {id(input): "input"}
    for call in calls:
        first = known.get(id(call.args[0]))
        options = {key: value for key, value in call.kwargs.items() if value is not False}
        if call.result is call.args[0]:
            raise Refusal("works in place")  # On an intermediate, which the recorder allows.
        match call.name, call.args[1:], list(options.items()):
            case "child", _, [("name", name)]:
                known[id(call.result)] = ("child", name, first)
            case "mul", (other,), []:
                known[id(call.result)] = ("mul", None, first, known.get(id(other)))
            case ("silu" | "relu" | "gelu", (), []) | ("gelu", (), [("approximate", "none")]):
                known[id(call.result)] = ("function", call.name, first)
            case "gelu", (), [("approximate", "tanh")]:
                known[id(call.result)] = ("function", "gelu_tanh", first)
            case ("chunk", (2, -1), []) | ("chunk", (2,), [("dim", -1)]):
                for index, half in enumerate(call.result):
                    known[id(half)] = ("half", index, first)
    return known


def _match(
    activated: _Expression, up: _Expression, children: list[str], tail: tuple[str, ...]
) -> Gated | None:
    match activated:
        case ("child", activation, gate):
            kind = None
        case ("function", kind, gate):
            activation = None
        case _:
            return None
    match gate, up:
        case ("child", a, "input"), ("child", b, "input") if a != b:
            gate_first = children.index(a) < children.index(b)
            return Gated((a, b) if gate_first else (b, a), gate_first, activation, kind, tail)
        case ("half", i, ("child", a, "input")), ("half", j, ("child", b, "input")):
            return Gated((a,), i == 0, activation, kind, tail) if a == b and i != j else None
    return None
