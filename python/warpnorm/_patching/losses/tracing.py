"""Fuses a patched model's loss while a compiler or an exporter traces it.

Nothing has to be put off here: what the fused loss does not read is dead code.
"""

import threading
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from warpnorm._fusing import fuse_only
from warpnorm._fusing.logits import HEADS, STEPS, Logits, loss_of
from warpnorm._fusing.patterns import LOSSES
from warpnorm._fusing.patterns.losses import are_logits_of_a_loss
from warpnorm._fusing.spellings import Op
from warpnorm._patching.losses.eager import Lineage, fused_loss, lineage_after, op_for
from warpnorm._tensors import is_ordinary, tensors_in
from warpnorm._torch_internals.autograd import version_of
from warpnorm._torch_internals.dynamo import (
    constant_when_compiled,
    when_graph_is_whole,
    while_compiling,
)

# ---- Dynamo, whose graph goes through the backend's patterns before any backend gets it ----


def fuse_when_traced(context: Any) -> None:
    when_graph_is_whole(context, _fuse)


def _fuse(module: GraphModule) -> None:
    fuse_only(module.graph, LOSSES)
    module.recompile()


def are_logits(tensor: Tensor) -> bool:
    """Dynamo traces this. A callback can read the graph, and a constant can carry its answer."""
    while_compiling(_ask)
    return _answer()


_asked = threading.local()


def _ask(context: Any) -> None:
    asker = context.get_local("tensor", stacklevel=1)
    _asked.answer = are_logits_of_a_loss(asker.as_proxy().node, context.graph())


@constant_when_compiled
def _answer() -> bool:
    return _asked.answer


# ---- torch.export, which runs the Python code on fake tensors ----


class _Known(NamedTuple):
    lineage: Lineage
    logits: Logits | None
    versions: list[tuple[Tensor, int]]  # Of all that `logits` stands for.


class ExportScope(TorchFunctionMode):
    """Logits that are returned stay the loss's input, as here nothing says which those will be."""

    def __init__(self, drops: bool) -> None:
        super().__init__()
        self.drops = drops
        self._known = WeakIdKeyDictionary()
        self._read: set[object] = set()

    def open(self) -> "ExportScope":
        return self.__enter__()

    def close(self, has_failed: bool) -> None:
        self.__exit__(None, None, None)

    def are_logits(self, tensor: Tensor) -> bool:
        return tensor in self._known and self._known[tensor].lineage[0] in self._read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = op_for(func, args, kwargs or {})
        is_plain = all(map(is_ordinary, tensors_in((args, kwargs))))
        if is_plain and (result := self._fuse(op)) is not None:
            return result
        result = func(*args, **op.kwargs)
        if self.drops and is_plain and isinstance(result, Tensor) and result.is_floating_point():
            self._follow(op, result)
        return result

    def _logits(self, tensor: Tensor) -> Logits | None:
        known = self._known.get(tensor)
        is_intact = known and all(version_of(x) == version for x, version in known.versions)
        return known.logits if is_intact else None

    def _fuse(self, op: Op) -> Tensor | None:
        if (loss := loss_of(op)) is None:
            return None
        logits = self._logits(loss.input) or Logits(loss.input, axis=1 - loss.input.ndim)
        result = fused_loss(logits, loss)
        if result is not None and loss.input in self._known:
            self._read.update(self._known[loss.input].lineage)
        return result

    def _follow(self, op: Op, result: Tensor) -> None:
        versions = [(x, version_of(x)) for x in (result, *tensors_in(op.args))]
        if op.name in HEADS:
            self._known[result] = _Known((object(),), Logits.of_head(op, result.dtype), versions)
        elif isinstance(op.input, Tensor) and (known := self._known.get(op.input)):
            logits = self._logits(op.input) if op.name in STEPS else None
            logits = logits and logits.after(op, op.input, result)
            lineage = lineage_after(op, known.lineage)
            self._known[result] = _Known(
                lineage, logits, (logits and versions + known.versions) or []
            )
