"""The hooks behind `watch`."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from warpnorm._norms import is_norm
from warpnorm._tensors import tensors_in
from warpnorm._torch_internals.autograd import is_in_backward
from warpnorm._watching.features import feature_dim
from warpnorm._watching.report import NonFinite, NormHistory, WatchReport
from warpnorm.nn import LayerNorm, RMSNorm

# Gaussian features stay well below this multiple of the median, even in a single row.
_OUTLIER_RATIO = 8.0
_MAX_OUTLIERS = 4


class _Frame(NamedTuple):
    name: str
    input_was_finite: bool
    norm_input: Tensor | None  # A copy, to be measured once the output is known.


class Watcher:
    def __init__(self, model: nn.Module) -> None:
        self.report = WatchReport()
        self._model = model
        self._running: list[_Frame] = []
        self._step = -1
        self._token = object()  # Marks the autograd nodes that this watcher has hooked.
        self._handles: list[RemovableHandle] = []

    def attach(self) -> None:
        for name, module in self._model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            enter = partial(self._enter, name, is_norm(module, self._model))
            self._handles += [
                module.register_forward_pre_hook(enter, with_kwargs=True),
                module.register_forward_hook(partial(self._leave, name), always_call=True),
            ]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def _enter(self, name: str, norms: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        recomputing = is_in_backward()  # As checkpointing does.
        if module is self._model and not recomputing:
            self._step += 1
            self._handles = [each for each in self._handles if each.hooks_dict_ref() is not None]
        inputs = list(_tensors((args, kwargs)))
        self._claim_nodes(inputs, self._running[-1].name if self._running else None)
        norm_input = None
        if norms and inputs and inputs[0].numel():
            history = self.report.norms.setdefault(name, NormHistory())
            if not recomputing:
                terms = (
                    inputs
                    if isinstance(module, (LayerNorm, RMSNorm)) and len(inputs) == 2
                    else inputs[:1]
                )
                norm_input = torch.stack([term.detach().double() for term in terms]).sum(0)
            if inputs[0].requires_grad and torch.is_grad_enabled():
                self._record_gradient(history, inputs[0])
        # Later arguments are often masks, in which -inf is normal.
        self._running.append(_Frame(name, _finite(inputs[:1]), norm_input))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running or self._running[-1].name != name:
            return  # An earlier pre-hook raised.
        outputs = list(_tensors(output))
        if (input := self._running[-1].norm_input) is not None:
            input = torch.atleast_1d(input)
            dim = feature_dim(module, input, outputs[0] if outputs else None)
            _record_input(self.report.norms[name], input.movedim(dim, -1))
        self._claim_nodes(outputs, name)
        if self.report.first_nonfinite is None and not _finite(outputs):
            # Every earlier output was finite, so blame the innermost module with a finite input.
            culprits = (frame.name for frame in reversed(self._running) if frame.input_was_finite)
            self._found(next(culprits, None), "forward")
        self._running.pop()

    def _record_gradient(self, history: NormHistory, input: Tensor) -> None:
        def record(grad: Tensor | None) -> None:
            if input_is_leaf:
                handle.remove()  # A leaf outlives the step, and would collect a hook in each.
            if grad is not None:
                history.grad_norm.append(grad.detach().double().norm().item())

        input_is_leaf = input.is_leaf
        handle = input.register_hook(record)
        self._handles.append(handle)

    def _claim_nodes(self, tensors: list[Tensor], owner: str | None) -> None:
        """Hooks the autograd nodes behind `tensors` that are new, and so were made by `owner`."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes and self.report.first_nonfinite is None:
            node = nodes.pop()
            if node is None or not node.next_functions or self._token in node.metadata:
                continue
            node.metadata[self._token] = True
            self._handles.append(node.register_hook(partial(self._check_node, owner)))
            nodes += [source for source, _ in node.next_functions]

    def _check_node(self, owner: str | None, produced: Any, received: Any) -> None:
        if self.report.first_nonfinite is None and not _finite(produced):
            self._found(owner if _finite(received) else None, "backward")

    def _found(self, layer: str | None, direction: str) -> None:
        self.report.first_nonfinite = NonFinite(layer, direction, max(self._step, 0))


def _tensors(value: Any) -> Iterator[Tensor]:
    """Those whose values can be read, and may be NaN."""
    for tensor in tensors_in(value):
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        is_packed = tensor.dtype == torch.float4_e2m1fn_x2  # It has no NaN, and no inf.
        if tensor.is_floating_point() and is_dense and not (is_packed or tensor.is_meta):
            yield tensor


def _finite(value: Any) -> bool:
    # torch has next to no kernels for 8-bit floats. bfloat16 holds all their values.
    wide = (x.detach().bfloat16() if x.itemsize == 1 else x.detach() for x in _tensors(value))
    return all(tensor.isfinite().all() for tensor in wide)


def _record_input(history: NormHistory, input: Tensor) -> None:
    mean_squares = input.reshape(-1, input.shape[-1]).square().mean(0)
    ratios = (mean_squares / mean_squares.median()).sqrt().nan_to_num(0, posinf=torch.inf)
    largest, indices = ratios.topk(min(_MAX_OUTLIERS, len(ratios)))
    pairs = zip(indices.tolist(), largest.tolist(), strict=True)
    history.input_rms.append(mean_squares.mean().sqrt().item())
    history.outliers.append({index: ratio for index, ratio in pairs if ratio >= _OUTLIER_RATIO})
