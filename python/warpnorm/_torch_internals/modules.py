"""Modules: their tables, their hooks and their private bases."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm, instancenorm
from torch.nn.modules import module as module_globals

# The classes that torch itself tests for, as in `convert_sync_batchnorm`, have private names.
AnyBatchNorm = batchnorm._BatchNorm


AnyInstanceNorm = instancenorm._InstanceNorm


# Where torch.compile, checkpoint_wrapper and FSDP keep the module that they pass each call on to.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


# The method by which DataParallel copies a module. It copies `__dict__`, and calls no hook.
REPLICATE = "_replicate_for_data_parallel"


def check_input_rank(norm: AnyBatchNorm, input: Tensor) -> None:
    """With the error of torch's own forward."""
    norm._check_input_dim(input)


def unbatched_rank(norm: AnyInstanceNorm) -> int:
    return norm._get_no_batch_dim()


class InstanceNormBase(AnyInstanceNorm):
    """torch's forward checks the input, gives it a batch dimension, and calls a private method."""

    def normalize_batch(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return self.normalize_batch(input)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """`named_children` is slow, and gives a child that has two names under only one."""
    return module._modules


def attribute_source(module: nn.Module, name: str) -> str:
    """Code that reads the attribute. For a tensor or child, it is ten times quicker than a dot."""
    for table in ("_parameters", "_buffers", "_modules"):
        if name in getattr(module, table) and name not in vars(module):
            return f".{table}[{name!r}]"
    return f".{name}"


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Where it keeps its attributes, under all their names and with no hook on a change."""
    tables: list[Any] = [vars(module), module._parameters, module._buffers, module._modules]
    return [table for table in tables if isinstance(table, dict)]  # A scripted module's are not.


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those before and after forward. Hooks can be added in public, but not listed."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in hooks if hook is not idle_hook]


def idle_hook(module: nn.Module, args: Any) -> None:
    """Users' pickles name this function."""


def insist_on_calls(module: nn.Module, insists: bool) -> None:
    """A hook is the only sign at which torch's fast paths call a module and leave its tensors.

    It has a key of its own, since a registered one may be given out again after unpickling.
    """
    if insists:
        module._forward_pre_hooks[-1] = idle_hook
    else:
        module._forward_pre_hooks.pop(-1, None)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs any hook, forward or backward, its own or global."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._has_any_global_hook()
    )


@cache
def on_every_add_module(callback: Callable[[nn.Module, str, Any], None]) -> None:
    """A process-wide hook, installed by the first norm that computes more than torch's would.

    A tool such as `convert_sync_batchnorm` builds a new module and shows it to none of the old
    one's code. Without this, what the norm adds would be silently lost.
    """
    module_globals.register_module_module_registration_hook(callback)
