"""Runs the model once, and follows each norm's result through the calls of its modules."""

import gc
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from warpnorm._folding.norms import Norm, examine, followed_its_formula
from warpnorm._folding.readers import Exports, Readers
from warpnorm._folding.untouched import untouched
from warpnorm._norms import is_norm
from warpnorm._tensors import tensors_in
from warpnorm._torch_internals.modules import forward_hooks
from warpnorm._torch_internals.ops import whole_composites


def run_once(model: nn.Module, args: Any, kwargs: Any) -> tuple[list[Norm], Readers]:
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("fold_norms cannot run a model with lazy modules: call it once first")
    run = _Run(model)
    readers = run.readers
    with ExitStack() as stack:
        stack.enter_context(untouched(model))
        for module in run.names:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(run.enter, with_kwargs=True))
                hook = module.register_forward_hook(run.leave, with_kwargs=True, always_call=True)
                stack.enter_context(hook)
        stack.callback(run.restore_parameters)
        torch.clear_autocast_cache()  # A cast that was made earlier would not be seen.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.no_grad(), whole_composites(), Exports(readers), readers:
            result = model(*args, **kwargs)
        for norm in readers.norms_in(result):
            norm.refuse("has a result that the model returns")
        gc.collect()
        for memory, rows in readers.results.items():
            if not memory.expired():
                rows.norm.refuse("has a result that is kept after the call")
    return list(run.norms.values()), readers


class _Run:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.norms = {
            module: examine(name, module, model)
            for name, module in model.named_modules()
            if is_norm(module, model)
        }
        self._hooked = set(filter(forward_hooks, self.names))
        self._running = [model]
        self.readers = Readers(model, lambda: (self.names[self._running[-1]], self._running[-1]))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(module)
        self._pass_hooks(module, (args, kwargs))

    def leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if len(self._running) > 1 and self._running[-1] is module:  # Unless a pre-hook raised.
            self._running.pop()
        if len(rest) < 2:  # torch leaves the keywords out if forward raised.
            return
        kwargs, output = rest
        norm = self.norms.get(module)
        if norm and norm.reason is None and (result := next(tensors_in(output), None)) is not None:
            with self.readers.looking_away():
                self.readers.follow(norm, result)
                if norm.reason is None and not followed_its_formula(norm, (args, kwargs), result):
                    norm.refuse("is not a plain LayerNorm or RMSNorm in this call")
        self._pass_hooks(module, output)
        for norm in self.readers.norms_in(output):
            norm.holders.add(self._running[-1])

    def _pass_hooks(self, module: nn.Module, value: Any) -> None:
        """A hook that ignores a value in this call may read it in the next."""
        if module in self._hooked:
            for norm in self.readers.norms_in(value):
                norm.refuse(f"is shown to a hook on {self.names[module]}")

    def restore_parameters(self) -> None:
        with torch.inference_mode():
            for name, value in self.readers.overwritten.items():
                self.readers.parameters[name].copy_(value)
