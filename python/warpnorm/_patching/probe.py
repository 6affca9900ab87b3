"""Decides how to fuse a call, probing once for each class, situation and set of facts."""

import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any, TypeVar

import torch
from torch import nn

from warpnorm._patching.facts import Facts, Situation, fact_about
from warpnorm._patching.plans import Activation, Gated, Norm
from warpnorm._patching.probe_gated import probe_gated
from warpnorm._patching.probe_leaf import probe_leaf
from warpnorm._patching.stand_in import MissingFact, Refusal

# A plan, or the reason that there is none.
Verdict = Norm | Activation | Gated | str

# Past this, a class is no longer probed during forward. Otherwise an attribute that changes
# at every step would cost a probe at every step.
_MAX_VERDICTS = 2048

_attributes_read: dict[type, tuple[str, ...]] = {}
_verdicts: dict[type, dict[Any, Verdict]] = defaultdict(dict)

_F = TypeVar("_F", bound=Callable[..., Any])


def verdict_on(
    module: nn.Module, cls: type[nn.Module], situation: Situation, *, insist: bool = False
) -> Verdict:
    """What `cls.forward` computes, given `module`'s attributes as they are now."""
    has_children = len(module._modules) > 0
    verdict = None
    while verdict is None:
        facts = tuple([(name, fact_about(module, name)) for name in _names(cls)])
        verdict = _cached_verdict(cls, has_children, facts, insist, *situation)
    return verdict


def _run_while_compiling(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_while_compiling
def _names(cls: type[nn.Module]) -> tuple[str, ...]:
    return _attributes_read.get(cls, ())


@_run_while_compiling
def _cached_verdict(
    cls: type[nn.Module], has_children: bool, facts: Facts, insist: bool, *situation: Any
) -> Verdict | None:
    """None if forward read another attribute, which `_names` includes from now on."""
    verdicts, key = _verdicts[cls], (cls.forward, has_children, facts, situation)
    verdict = verdicts.get(key)
    if verdict is not None:
        return verdict
    if len(verdicts) >= _MAX_VERDICTS and not insist:
        return "changes too often"

    def settle() -> None:
        try:
            verdicts[key] = _probe(cls, has_children, facts, Situation(*situation))
        except MissingFact as missing:
            _attributes_read[cls] = tuple(dict.fromkeys((*_names(cls), *missing.args)))

    # A new thread has none of the caller's modes, transforms or saved-tensor hooks.
    thread = Thread(target=settle)
    thread.start()
    thread.join()
    return verdicts.get(key)


def _probe(cls: type[nn.Module], has_children: bool, facts: Facts, situation: Situation) -> Verdict:
    if not situation.dtype.is_floating_point:
        return f"takes {situation.dtype}"
    try:
        with torch.set_grad_enabled(situation.grad_enabled), _no_randomness():
            return (probe_gated if has_children else probe_leaf)(cls, facts, situation)
    except MissingFact:
        raise
    except Refusal as refusal:
        return str(refusal)
    except BaseException as error:
        return f"raised {type(error).__name__} when probed: {error}".splitlines()[0]


@contextmanager
def _no_randomness() -> Iterator[None]:
    """Undoes and refuses draws from Python's or NumPy's generator. Torch's are never run."""
    generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append((numpy_random.get_state, numpy_random.set_state))
    states = [get() for get, _ in generators]
    try:
        yield
    finally:
        for (get, restore), state in zip(generators, states, strict=True):
            if pickle.dumps(get()) != pickle.dumps(state):
                restore(state)
                raise Refusal("draws random numbers")
