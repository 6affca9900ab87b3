"""Ops, their schemas and the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

# A dispatch mode also gets these, such as `cond`, which have no schema.
from torch._ops import HigherOrderOperator as HigherOrderOperator

# Nothing public sees every op that runs.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from warpnorm._torch_internals.inductor import key_compile_caches


def parameters_of(op: Any) -> list[torch.Argument]:
    """An op's schema has no public accessor."""
    return op._schema.arguments


def override_when(condition: Callable[[], bool], op: Any, function: Callable[..., Any]) -> None:
    """While `condition()` holds, tracers expand the composite op as `function`, called by position.

    They go through torch's Python dispatcher, which eager calls never reach. A public decomposition
    would not do: fake tensors and Inductor read that table too.
    """
    composite = torch.DispatchKey.CompositeImplicitAutograd

    @op.py_impl(composite)
    def expand(*args: Any, **kwargs: Any) -> Any:
        key_compile_caches()
        if not condition():
            return op._op_dk(composite, *args, **kwargs)
        rest = parameters_of(op)[len(args) :]
        return function(*args, *(kwargs.get(each.name, each.default_value) for each in rest))


# Within it a dispatch mode gets `linear` whole, as otherwise only in inference mode.
whole_composites = torch._C._AutoDispatchBelowAutograd


to_copy = torch.ops.aten._to_copy.default  # Every cast, as a dispatch mode sees it.


native_pad = torch._C._nn.pad  # `F.pad`, as it stands in Dynamo's graphs.


# Models call these, so `patch` must know them: torch's weight_norm the first, and timm the second.
weight_norm, assert_that = torch._weight_norm, torch._assert


# It takes a quarter of the time of the public question, which has to parse a device's name.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
