"""What stands in a graph for a saved tensor: a source of its values, and its version."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from warpnorm._tensors import is_in_memory, memory_of
from warpnorm._torch_internals.autograd import after_this_backward, is_in_backward, version_of

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Source:
    """Values for backward. If `shared`, they are made once in a pass, however many read them.

    They go with the source, which goes when autograd releases its last reader.
    """

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.shared = False
        self._make = make
        self._value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._value is not None:
            return self._value
        value = self._make()
        if self.shared and is_in_backward():
            self._value = value
            # A retained graph releases nothing.
            after_this_backward(partial(_release, weakref.ref(self)))
        return value


def _release(reference: "weakref.ref[Source]") -> None:
    if source := reference():
        source._value = None


class Version:
    """Follows a tensor's version without holding its memory."""

    def __init__(self, tensor: Tensor, *, hold: bool = False) -> None:
        self._description = (tensor.dtype, tensor.shape if is_in_memory(tensor) else "")
        self._expected = version_of(tensor)
        self._counter = tensor
        if not hold:
            self._counter = tensor.detach()
            self._counter.data = self._counter.new_empty(0)

    @property
    def changed(self) -> bool:
        return version_of(self._counter) != self._expected

    def check(self) -> None:
        """autograd makes this check itself only where no hooks are in force."""
        if self.changed:
            dtype, shape = self._description
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{dtype} {list(shape)}] is at version "
                f"{version_of(self._counter)}; expected version {self._expected} instead."
            )


class Saved:
    def __init__(self, source: Source, version: Version | None) -> None:
        self.source, self._version = source, version

    def load(self) -> Tensor:
        if self._version is not None:
            self._version.check()
        return self.source()


class Slot:
    """What autograd holds for one saved tensor."""

    saved: Saved
    recipe: object = None  # That of the op which saved it. It lasts as long as the slot.
    is_mask = False

    def __init__(self, is_at_hand: bool) -> None:
        self.is_at_hand = is_at_hand  # No other hooks hold it, so it can be loaded at any time.


def view_of(tensor: Tensor, whole: Source, guarded: bool) -> Saved:
    """Saves the tensor as a view of what the source makes."""
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    version = Version(tensor) if guarded else None
    return Saved(Source(lambda: whole().as_strided(*geometry)), version)


def with_strides(value: Tensor, strides: tuple[int, ...]) -> Tensor:
    if value.stride() == strides:
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


def keep(tensor: Tensor, hooks: Hooks | None = None) -> Saved:
    """Saves the tensor as autograd would under these hooks."""
    if hooks is not None:
        return Saved(Source(_through(hooks, tensor)), None)
    # An output would hold the node that holds it. A parameter stays itself, as its data may move.
    held = tensor if tensor.grad_fn is None else tensor.detach()
    return Saved(Source(lambda: held), Version(held, hold=True))


def _through(hooks: Hooks, tensor: Tensor) -> Callable[[], Tensor]:
    """A later write does no harm if the hooks give back a copy, and is an error if they do not."""
    pack, unpack = hooks
    packed = pack(tensor)
    if not is_in_memory(tensor):
        return partial(unpack, packed)
    version, memory = Version(tensor), memory_of(tensor)

    def load() -> Tensor:
        value = unpack(packed)
        if version.changed and is_in_memory(value) and memory_of(value) == memory:
            version.check()
        return value

    return load
