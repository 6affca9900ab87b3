"""Keeps other tools from dropping what a norm computes beyond torch's class of its kind.

Such a tool finds a norm by its type, reads its tensors, and does the arithmetic itself:

    SyncBatchNorm's conversion          takes the activation along, since that is a child
    TransformerEncoderLayer's fast path stands aside for a LayerNorm that has a hook
    any that puts a rebuilt norm, or an Identity, in the norm's place, gets an error
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from warpnorm._tensors import is_in_memory
from warpnorm._torch_internals.modules import children_of, insist_on_calls, on_every_add_module


class WithAdditions(nn.Module):
    """A subclass of a norm of torch's that may compute something else than it."""

    _options: ClassVar[tuple[str, ...]] = ()  # The attributes that, if set, make it differ.
    _always: ClassVar[tuple[str, ...]] = ()  # How it differs whatever they are.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "eps" or name in self._options:  # Every norm's constructor sets the first.
            self._protect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect()

    def _protect(self) -> None:
        additions = _additions_of(self)
        if additions:
            on_every_add_module(refuse_to_drop_additions)
        if isinstance(self, nn.LayerNorm) and self._options:
            insist_on_calls(self, bool(additions))


def options_repr(module: nn.Module, *names: str) -> str:
    """Those of the named options that are set, to follow torch's own `extra_repr`."""
    return "".join(f", {name}={value!r}" for name in names if (value := getattr(module, name)))


def _additions_of(module: nn.Module) -> list[str]:
    if isinstance(module, WithAdditions):
        options = ((name, getattr(module, name)) for name in module._options)
        return [*module._always, *(f"{name}={value!r}" for name, value in options if value)]
    carried: Any = children_of(module).get("fused_activation")  # By a SyncBatchNorm.
    is_ours = type(carried).__module__ == "warpnorm.nn.channel_norms"
    return [f"activation={carried.kind!r}"] if is_ours else []


def refuse_to_drop_additions(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """Runs before `new` becomes a child of any module."""
    old = children_of(parent).get(name)
    if old is None or new is None or isinstance(new, WithAdditions) or _additions_of(new):
        return
    additions = _additions_of(old)
    # Folding a BatchNorm into the layer before it leaves an Identity behind.
    is_folded = type(new) is nn.Identity and "fused_activation" in children_of(old)
    if additions and (is_folded or _is_rebuilt(new, old)):
        raise ValueError(
            f"warpnorm: {type(new).__name__} would replace {name!r}, a {type(old).__name__} with "
            f"{' and '.join(additions)}, and silently drop that. Leave this norm out, or first "
            "rewrite it as torch's own modules, with any activation as a module of its own."
        )


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    return {name: tensor for name, tensor in tensors.items() if is_in_memory(tensor)}


def _is_rebuilt(new: nn.Module, old: nn.Module) -> bool:
    """Whether `new` holds a tensor of `old`, or a copy of one that no fresh norm would have."""
    theirs = _own_tensors(new)
    for name, tensor in _own_tensors(old).items():
        other = theirs.get(name)
        if other is None or (other.shape, other.device) != (tensor.shape, tensor.device):
            continue
        fresh = 1 if name in ("weight", "running_var") else 0
        is_copy = bool((tensor != fresh).any()) and torch.equal(tensor, other)
        if is_copy or tensor.data_ptr() == other.data_ptr():
            return True
    return False
