"""The changes to a model that `models.py` compares. A treatment is steps joined by "+"."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch._functorch import config as partitioner
from torch._inductor import config as inductor

import warpnorm

STEPS = {
    "patch": "warpnorm.patch",
    "recompute": "that option of patch, or without patch of the backend",
    "backend": 'compile(backend="warpnorm")',
    "inductor": "compile(), or with backend the option of that name",
    "frozen": "Inductor's freezing",
    "budget": "Inductor's activation_memory_budget, at a half",
    "checkpointing": "of each block, by the switch of transformers or diffusers",
}
_NEEDS = {"recompute": {"patch", "backend"}, "frozen": {"inductor"}, "budget": {"inductor"}}

EAGER = "eager"
LINE = "patch+recompute"  # The README's.
BACKEND = f"{LINE}+backend"
_COMPILED = [LINE, BACKEND, "inductor", f"{BACKEND}+inductor"]
_FROZEN = ["inductor+frozen", f"{BACKEND}+inductor+frozen"]
RIVALS = {
    "inference": _COMPILED + _FROZEN,
    "decode": _COMPILED + _FROZEN,
    "training": [*_COMPILED, "checkpointing", f"{LINE}+checkpointing"],
}


def treatment(name: str) -> str:
    """The name, if it is one. argparse says which is not."""
    steps = set(name.split("+"))
    if steps - STEPS.keys() or any(not steps & _NEEDS[step] for step in steps & _NEEDS.keys()):
        raise ValueError(name)
    return name


def twin(model: Any) -> Any:
    """A copy whose parameters lie in the very same memory, so that no treatment is luckier."""
    shared = {id(x): torch.nn.Parameter(x.detach(), x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, shared)


def can_take(model: Any, name: str) -> bool:
    switches = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
    return "checkpointing" not in name or any(getattr(model, x, False) for x in switches)


def treat(model: Any, name: str) -> ExitStack:
    """Changes the model in place. Make its first call within the block that this returns."""
    steps, settings = name.split("+"), ExitStack()
    if "checkpointing" in steps:
        switch = getattr(model, "gradient_checkpointing_enable", None)
        (switch or model.enable_gradient_checkpointing)()
    if "patch" in steps:
        warpnorm.patch(model, recompute="recompute" in steps)
    # Dynamo shares code between equal options, and sees none of the process's settings.
    options: dict[str, Any] = {}
    if "frozen" in steps:
        options["freezing"] = True
        settings.enter_context(inductor.patch(freezing=True))
    if "budget" in steps:
        options["freezing"] = False
        settings.enter_context(partitioner.patch(activation_memory_budget=0.5))
    if "backend" in steps:
        options |= {step: True for step in ("inductor", "recompute") if step in steps}
        model.compile(backend="warpnorm", options=options)
    elif "inductor" in steps:
        model.compile(options=options)
    return settings
