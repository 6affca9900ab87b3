"""Autograd, which has public ways to set these things and none to read them."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from warpnorm._torch_internals.tracing import compiling_here


def innermost_saved_tensors_hooks() -> Any:
    """The pack and unpack hooks in force, or None. torch runs no others."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def allows_saved_tensors_hooks() -> bool:
    """torch.func's transforms forbid them."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@cache
def lift_hooks_for_transforms(can_be_lifted: Callable[[], Any]) -> None:
    """A process-wide hook, installed by the first `recompute` block.

    torch.func's transforms refuse to start under any saved-tensor hooks, and announce themselves
    only by the call that refuses. So that call first lifts the innermost hooks if they
    `can_be_lifted()`, and its counterpart puts them back.
    """
    engine: Any = torch._C._autograd
    disable, enable = engine._saved_tensors_hooks_disable, engine._saved_tensors_hooks_enable
    thread = threading.local()

    @wraps(disable)
    def lift_and_disable(message: str, fail_if_non_empty: bool = True) -> None:
        if fail_if_non_empty and can_be_lifted():
            thread.lifted = innermost_saved_tensors_hooks()
            engine._pop_saved_tensors_default_hooks()
        disable(message, fail_if_non_empty)

    @wraps(enable)
    def enable_and_put_back() -> None:
        enable()
        if lifted := vars(thread).pop("lifted", None):
            engine._push_saved_tensors_default_hooks(*lifted)

    engine._saved_tensors_hooks_disable = lift_and_disable
    engine._saved_tensors_hooks_enable = enable_and_put_back


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def packed_by(node: Any, name: str) -> Any:
    """What the pack hook gave for the tensor that an autograd node saved under that name."""
    return getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)


def saved_argument(node: Any, name: str) -> Any:
    """One that an autograd node saved. torch gives a negative integer as unsigned."""
    value = getattr(node, f"_saved_{name}")
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def result_of(node: Any) -> tuple[list[int], torch.dtype]:
    """The shape and the type of the first result of an autograd node's op."""
    metadata = node._input_metadata[0]
    return metadata.shape, metadata.dtype


assert_on_device = torch._assert_async  # Any public check would wait for the device.


def version_of(tensor: Tensor) -> int:
    """How often it, or a view of it, has been written to."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def as_no_view(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor of its own. Only for a view whose base nobody else holds.

    `detach` would cut the gradient, and `_unsafe_view` changes the strides of dimensions of size 1.
    """
    if compiling_here():
        return torch.ops.aten.alias.default(tensor)  # The backend turns it back.
    if tensor._base is None:
        return tensor
    with torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):
        return tensor[...]


_VIEW_TRACKING = torch._C.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or make_fx has a hand in each op."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
