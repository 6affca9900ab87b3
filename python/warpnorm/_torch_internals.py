"""All that warpnorm needs of torch beyond its public API, and its process-wide hooks.

Each says why nothing public serves. When a new torch breaks something, look here first.
"""

import gc
import inspect
import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# A dispatch mode also gets these, such as `cond`, which have no schema.
from torch._ops import HigherOrderOperator as HigherOrderOperator

# Dynamo's graphs carry fake tensors, and nothing else has a real tensor's device and no memory.
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.fx import GraphModule, Node
from torch.nn.modules import batchnorm, instancenorm
from torch.nn.modules import module as module_globals

# Nothing public sees every op that runs.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from warpnorm._native import fingerprint

# ---- Ops ----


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

# ---- Autograd, which has public ways to set these things and none to read them ----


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


# ---- Tensors that stand for others ----

# A subclass can call torch as a plain tensor would only by `super()`, which converts the results.
subclasses_ignored = torch._C.DisableTorchFunctionSubclass


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that takes memory only if either of the two is written to while both are alive."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # The memory is not from torch's allocator.
        return tensor.clone()


def tensor_without_memory(cls: type, layout: Tensor, device: torch.device) -> Tensor:
    """Of a subclass with a `__torch_dispatch__`, which sees even C++ read it."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, layout.shape, layout.stride(), dtype=layout.dtype, device=device)


def trade_places(one: Tensor, other: Tensor) -> None:
    """Each Python object becomes the other's tensor. `swap_tensors` refuses any that is in use."""
    torch._C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__


# ---- Modules ----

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


# ---- Tracing and compiling ----

# `torch.compiler.disable` imports Dynamo, which takes seconds. This waits for the first call.
never_compiled = torch._disable_dynamo


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`never_compiled`, for code that must not import Dynamo in a program that does not use it."""
    hidden = never_compiled(function)
    return wraps(function)(
        lambda *args: (hidden if "torch._dynamo" in sys.modules else function)(*args)
    )


def is_faking() -> bool:
    """Whether this thread computes on fake tensors, as every compiler and exporter does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def key_compile_caches() -> None:
    """Each op calls this when it is traced, which is before any backend looks in a cache."""
    if is_faking():
        _add_build_to_cache_keys()


@cache
def _add_build_to_cache_keys() -> None:
    """A process-wide hook, which would be slow to install on import.

    The keys hold an op's name, and not what this build expands it to. They also hold Inductor's
    settings, but a user's would replace ours, and the id of each device's own pass. So the build
    is a pass for a device that no graph has.
    """
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Build(CustomGraphModulePass):
        def __call__(self, gm: GraphModule) -> None:
            pass

        def uuid(self) -> str:
            return fingerprint()

    custom_backend_passes["warpnorm"] = Build()


def allow_caching(functions: list[Any], settings: dict[str, Any]) -> None:
    """A graph that calls any other Python function is never cached. The user's entries stay."""
    from torch._inductor import config

    key = "unsafe_marked_cacheable_functions"
    ours = {f"{each.__module__}.{each.__name__}": fingerprint() for each in functions}
    if key in settings:
        settings[key] = settings[key] | ours
    else:
        setattr(config, key, getattr(config, key) | ours)


def compiling_here() -> bool:
    """`torch.compiler.is_compiling` also holds while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and is_faking())


# Dynamo records this call where a forward makes a module. It has no effect on tensors.
log_api_usage = torch._C._log_api_usage_once


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


def while_compiling(callback: Callable[[Any], None]) -> None:
    """Dynamo calls back at this point of its trace, with a context whose `graph()` is so far."""
    from torch._dynamo.comptime import comptime

    comptime(callback)


def nodes_of_current_module(context: Any) -> Iterator[Node]:
    """Those that the code of the module being traced has just added, and not its children's."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    path = list(tracer.nn_module_stack)
    for node in reversed(context.graph().nodes):
        if node.op.startswith("call_"):
            own = list(node.meta.get("nn_module_stack", ()))
            if own[: len(path)] != path:
                return
            if own == path:
                yield node


def module_ids_of(node: Node) -> list[int]:
    """The `id` of each module in whose call Dynamo made the node, from the outermost."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
    return [int(key) for key in keys if key.isdigit()]


def modules_being_called() -> Iterator[nn.Module]:
    """On this thread, from the innermost. Hooks could tell too, but Dynamo would trace them."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_call_impl":
            yield frame.f_locals.get("self")


@contextmanager
def fresh_dynamo() -> Iterator[list[tuple[str, Any]]]:
    """Within the block Dynamo knows nothing of earlier compiles, and after it nothing of these.

    It keeps its graphs, their count and its verdicts on each code object, and `reset` would lose
    them all. So the functions that it has met run on copies of their code meanwhile. Yields a list
    that gets the reason and the user's stack of each graph break, when the block ends.
    """
    from torch._dynamo import convert_frame, pgo, reset_code, trace_rules, utils

    met, sizes, count = convert_frame.input_codes, pgo._CODE_STATE, len(utils.graph_break_reasons)
    codes = [code for ref in met.seen if (code := ref()) and not trace_rules.check(code)]
    functions = [each for each in gc.get_referrers(*codes) if type(each) is FunctionType]
    originals = {function: function.__code__ for function in functions}
    convert_frame.input_codes = convert_frame.Tracker()
    pgo._CODE_STATE = defaultdict(pgo.CodeState)  # From the sizes in it, Dynamo makes some dynamic.
    breaks: list[tuple[str, Any]] = []
    try:
        for function, code in originals.items():
            function.__code__ = _copy_of_code(code)
        yield breaks
    finally:
        for function, code in originals.items():
            function.__code__ = code
        for ref in convert_frame.input_codes.seen:
            if (new := ref()) and new not in met:
                reset_code(new)
        convert_frame.input_codes, pgo._CODE_STATE = met, sizes
        breaks += ((each.reason, each.user_stack) for each in utils.graph_break_reasons[count:])
        del utils.graph_break_reasons[count:]


def _copy_of_code(code: CodeType) -> CodeType:
    inner = (_copy_of_code(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_consts=tuple(inner))


def when_graph_is_whole(context: Any, callback: Callable[[GraphModule], None]) -> None:
    """Dynamo calls back once with the graph that it is tracing, before the backend gets it."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if callback not in output.register_finalizer_fns:
        output.add_graph_finalizer(callback)


def is_compiled_function(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def rename(node: Node, name: str) -> None:
    """To that name, or a like one that is free."""
    node._rename(name)


@contextmanager
def fake_errors_unlogged() -> Iterator[None]:
    """A fake tensor logs an op's error before it raises it. Other threads' still do."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
    log.addFilter(quiet := lambda record: record.thread != thread)
    try:
        yield
    finally:
        log.removeFilter(quiet)


@contextmanager
def on_fake_tensors_only() -> Iterator[None]:
    """Unseen by the caller's modes, subclasses and transforms, which have no public off switch."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        FakeTensorMode(),
    ):
        yield


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """What `torch.compile` makes of these for Inductor. It also refuses bad ones."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def inductor_setting(name: str, settings: dict[str, Any]) -> Any:
    """From `settings`, or else from its config, which the environment sets too."""
    from torch._inductor import config

    return settings.get(name, getattr(config, name))


def settings_if_inductor(context: Any) -> dict[str, Any] | None:
    """Inductor's settings, if it is the backend for which Dynamo is tracing."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    backend = tracer.output.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend.config if type(backend) is torch._TorchCompileInductorWrapper else None


def compile_with_inductor(module: GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    """A backend cannot hand its graph to another by name."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=settings)


# Dynamo's 8 suits a compiler. `generate` alone needs a graph for each mix of one row or several,
# one token or several, padding or none, and an empty cache or a filled one.
RECOMPILE_LIMIT = 64


@cache
def adjust_dynamo_for(backend_name: str) -> None:
    """A process-wide hook, installed when torch looks the backend up. No other backend is affected.

    A backend is called only once a graph has been traced, too late to prevent two things that leave
    code to Python: the limit on a function's graphs, and a graph break within a checkpoint.
    """
    from unittest.mock import patch

    from torch._dynamo import config, convert_frame, side_effects

    compile_frame, effects = convert_frame._compile, side_effects.SideEffects
    signature = inspect.signature(compile_frame)
    default_limit = config._config["recompile_limit"].default  # type: ignore[attr-defined]

    @wraps(compile_frame)
    def compile_adjusted(*args: Any, **kwargs: Any) -> Any:
        backend = signature.bind(*args, **kwargs).arguments["compiler_fn"]
        splitter = getattr(backend, "__self__", None)  # DDP puts one before the backend.
        backend = getattr(splitter, "backend_compile_fn", backend)
        if getattr(backend, "__name__", None) != backend_name:
            return compile_frame(*args, **kwargs)
        limit = config.recompile_limit
        with (
            config.patch(recompile_limit=RECOMPILE_LIMIT if limit == default_limit else limit),
            patch.object(effects, "store_attr", _undoable_in_checkpoints(effects.store_attr)),
        ):
            return compile_frame(*args, **kwargs)

    convert_frame._compile = compile_adjusted


def _undoable_in_checkpoints(store: Callable[..., None]) -> Callable[..., None]:
    """Dynamo lets a checkpoint set an attribute if it puts the old value back, but only a constant.

    With the `kernels` package installed, each attention layer of transformers sets one to a dict.
    So Dynamo is shown a constant for that check, and still breaks the graph if the value stays.
    """
    from torch._dynamo.variables import ConstantVariable

    def store_attr(effects: Any, owner: Any, name: str, value: Any, *rest: Any, **kw: Any) -> None:
        output = effects.output_graph_weakref()
        within = output and output.current_tracer.source_target
        if within is not torch.ops.higher_order.tag_activation_checkpoint:
            return store(effects, owner, name, value, *rest, **kw)
        shown = value if value.is_python_constant() else ConstantVariable.create("<not undone>")
        store(effects, owner, name, shown, *rest, **kw)
        effects.store_attr_mutations[owner][name] = value

    return store_attr


def marked_dims(value: Any) -> set[int]:
    """Those given to `torch._dynamo.mark_dynamic`, which makes a guard on their size an error."""
    return getattr(value, "_dynamo_dynamic_indices", set())


def checkpoint_context(body: GraphModule) -> Any:
    """The `context_fn` of a checkpointed subgraph, which Dynamo moves out of the call, or None."""
    return body.meta.get("_checkpoint_context_fn")
