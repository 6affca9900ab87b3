"""A patched module has a `forward` of its own. Its class and everything else stay as they were.

All that users' pickles name is in this file, and `_stored.py` follows any move: `new_patched`, and
`Patch` with its first four arguments and the methods that `install` puts on a module.
"""

import copyreg
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import MethodType, SimpleNamespace
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from warpnorm import _recomputing
from warpnorm._fusing.inductor import hand_over_patched_call
from warpnorm._native import bindings
from warpnorm._patching import losses, survey
from warpnorm._patching.calls import CallKind, describe_call
from warpnorm._patching.children import is_wrapped
from warpnorm._patching.hub_kernels import is_kernelized, kernel_of
from warpnorm._patching.losses import Role
from warpnorm._patching.plans import Plan, known_plan, plan_for
from warpnorm._torch_internals.autograd import is_in_backward
from warpnorm._torch_internals.dynamo import constant_when_compiled, while_compiling
from warpnorm._torch_internals.modules import REPLICATE

# A trace takes milliseconds. After this many, a module gets one only for every so many calls.
_PATIENCE = 64


class Patch:
    """What `patch` adds to a module. It holds the module weakly, so `del model` frees at once."""

    def __init__(
        self, module: nn.Module, fuses: bool = True, recomputes: bool = False, role: Role = ""
    ) -> None:
        self.module: Any = weakref.ref(module)
        self.fuses, self.recomputes, self.role = fuses, recomputes, role
        self.run: Callable[..., Any] = _unplanned  # The plan that served the last call.
        self.misses = 0  # The calls for which there was no plan.
        self.kernel: Callable[..., Any] | None = None  # The forward that it has taken over from.
        _patches.add(self)

    def __reduce__(self) -> Any:
        return Patch, (self.module(), self.fuses, self.recomputes, self.role)

    @property
    def is_active(self) -> bool:
        return self.fuses or self.recomputes or bool(self.role)

    @property
    def forward(self) -> MethodType:
        """A method, because torch.compile would compile each layer anew for any other callable."""
        return MethodType(_forward_for(self.module().__class__), self)

    def call(self, args: Any, kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise ReferenceError("a patched forward was called after its module had been deleted")
        return losses.around(self._call, self.role, tap)(module, args, kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args = tuple(map(losses.plain, args)) if self.fuses else args
        call = describe_call(args, kwargs) if self.fuses and not bindings.is_tracing() else None
        if plan := call and self._plan(module, CallKind(*call)):
            self.run = _unplanned if self.role else plan.run
            if (result := plan.run(module, args, kwargs)) is not NotImplemented:
                return result
        return _stock(module, args, kwargs)

    def _plan(self, module: nn.Module, call: CallKind) -> Plan | None:
        if plan := known_plan(module, call):
            return plan
        self.misses += 1
        # In backward, a checkpoint repeats a call, which must save what it saved before.
        is_due = self.misses % _PATIENCE == 0 and not is_in_backward()
        return plan_for(module, call) if self.misses <= _PATIENCE or is_due else None

    def put_in_place(self) -> None:
        module = self.module()
        if self.fuses and (kernel := kernel_of(module)):
            self.kernel = kernel
        elif is_wrapped(module) or not self.is_active:
            return
        vars(module)["forward"] = self.forward

    def train_module(self, *args: Any, **kwargs: Any) -> Any:
        """A model's own `train` may reset its layers' forwards, as transformers' does."""
        if (module := self.module()) is None:
            raise ReferenceError(
                "a patched model was deleted before its `train` ran, as in `load().train()`: "
                "assign the model to a name first"
            )
        result = type(module).train(module, *args, **kwargs)
        for patch in filter(None, map(patch_of, module.modules())):
            patch.put_in_place()
        return result

    def added(self) -> list[str]:
        """The names of the module's attributes that are this patch's."""
        own = vars(self.module()).items()
        methods = (
            name for name, value in own if type(value) is MethodType and value.__self__ is self
        )
        return ["_warpnorm", "forward", *methods]

    # Copies and replicas take over `__dict__`, and would compute with the original's weights.

    def reduce_module(self, protocol: int) -> Any:
        module = self.module()
        make, args, state, *rest = module.__class__.__reduce_ex__(module, max(protocol, 2))
        if make is copyreg.__newobj__ and type(state) is dict and not is_wrapped(module):  # type: ignore[attr-defined]
            state = {name: value for name, value in state.items() if name not in self.added()}
            make, args = new_patched, (*args, self.fuses, self.recomputes, self.role)
        return make, args, state, *rest

    def replicate_module(self) -> nn.Module:
        replica = getattr(type(self.module()), REPLICATE)(self.module())
        if is_wrapped(self.module()):
            return replica
        vars(replica).pop("forward", None)
        return install(replica, self.fuses, self.recomputes, self.role)


@cache
def _forward_for(cls: type[nn.Module]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # accelerate binds a forward's function to the module itself.
        patch = self if type(self) is Patch else self._warpnorm
        if is_dynamo_compiling():
            run = losses.around(_compiled if patch.fuses else _stock, patch.role, tap)
            if patch.recomputes:
                return _recomputed(run, patch.module(), args, kwargs)
            return run(patch.module(), args, kwargs)
        if patch.recomputes:
            with _recomputing.recompute():
                return patch.call(args, kwargs)
        result = (
            NotImplemented if bindings.is_tracing() else patch.run(patch.module(), args, kwargs)
        )
        return patch.call(args, kwargs) if result is NotImplemented else result

    forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
    return forward


def _unplanned(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return NotImplemented


def _stock(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


# ---- Installing ----


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get("_warpnorm")


def has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def patch_for(module: nn.Module) -> Patch:
    return patch_of(module) or install(module, fuses=False)._warpnorm


def give_role(module: nn.Module, role: Role) -> None:
    patch = patch_for(module)
    if patch.role != role:
        patch.role, patch.run = role, _unplanned
        patch.put_in_place()


def tap(head: nn.Module) -> None:
    """A forward that another tool has wrapped is tapped only if it was patched before."""
    if patch_of(head) or not survey.obstacle(head):
        give_role(head, "head")


def install(module: Any, fuses: bool = True, recomputes: bool = False, role: Role = "") -> Any:
    patch = Patch(module, fuses, recomputes, role)
    vars(module).update(
        {
            "_warpnorm": patch,
            "__reduce_ex__": patch.reduce_module,
            REPLICATE: patch.replicate_module,
        }
    )
    if has_own_train(module):
        vars(module)["train"] = patch.train_module
    patch.put_in_place()
    return module


def uninstall(module: nn.Module) -> None:
    if patch := patch_of(module):
        patch.put_in_place()  # `kernels` may have chosen again since.
        patch.fuses, patch.recomputes, patch.role, patch.run = False, False, "", _unplanned
        if not is_wrapped(module):  # A wrapper still calls it.
            for name in patch.added():
                vars(module).pop(name, None)
            if patch.kernel and is_kernelized(module):
                vars(module)["forward"] = MethodType(patch.kernel, module)


def new_patched(
    original: type, fuses: bool = True, recomputes: bool = False, role: Role = ""
) -> nn.Module:
    return install(object.__new__(original), fuses, recomputes, role)


# ---- Under torch.compile, which traces a plan's guards and so takes them over ----

_patches: "weakref.WeakSet[Patch]" = weakref.WeakSet()
_named_plans = SimpleNamespace()
_names: dict[Any, set[str]] = defaultdict(set)


def _compiled(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if (call := describe_call(args, kwargs)) is not None:
        for name in _name_plans(type(module), *call):
            # To ask whether this is one token would put a guard on a size.
            result = getattr(_named_plans, name)(module, args, kwargs, token_type=None)
            if result is not NotImplemented:
                while_compiling(_recomputing.mark_patched_call)
                while_compiling(hand_over_patched_call)
                return result
    return _stock(module, args, kwargs)


def _recomputed(run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """At a graph break Dynamo leaves this function to Python, and the block covers every piece."""
    with _recomputing.recompute():
        return run(module, args, kwargs)


@constant_when_compiled
def _name_plans(cls: type, *call: Any) -> tuple[str, ...]:
    """Names the plans for every patched module of the class.

    To take the module itself would tie the compiled code to it, and so compile each layer anew.
    """
    modules = [patch.module() for patch in list(_patches) if patch.fuses]
    plans = (plan_for(module, CallKind(*call)) for module in modules if type(module) is cls)  # type: ignore[arg-type]
    runs = {f"run_{id(plan)}": plan.run for plan in plans if plan.fused}
    vars(_named_plans).update(runs)
    # No name is forgotten: Dynamo may trace twice, and a module be collected in between.
    _names[cls, call].update(runs)
    return tuple(sorted(_names[cls, call]))
