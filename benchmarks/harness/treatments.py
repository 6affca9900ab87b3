"""The one-line changes to a model that `models.py` compares."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config

import warpnorm

BUDGET = 0.5


def twin(model: Any) -> Any:
    """A copy on the very same parameters, so that no treatment has luckier memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _within_budget(graph: Any, inputs: Any) -> Any:
    with config.patch(activation_memory_budget=BUDGET):
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def _checkpoint(model: Any) -> None:
    """Each block, by the switch of timm, transformers or diffusers."""
    for name in ("set_grad_checkpointing", "gradient_checkpointing_enable"):
        if hasattr(model, name):
            return getattr(model, name)()
    model.enable_gradient_checkpointing()


TREATMENTS: dict[str, Callable[[Any], object]] = {
    "eager": lambda model: None,
    "patch": warpnorm.patch,
    "backend": lambda model: model.compile(backend="warpnorm"),
    "inductor": lambda model: model.compile(),
    "backend+inductor": lambda model: model.compile(backend="warpnorm", options={"inductor": True}),
    "inductor+budget": lambda model: model.compile(backend=_within_budget),
    "checkpointing": _checkpoint,
    "patch+recompute": lambda model: warpnorm.patch(model, recompute=True),
    "backend+recompute": lambda model: model.compile(
        backend="warpnorm", options={"recompute": True}
    ),
}
