"""What Dynamo knows while it traces, and the hooks that change what it does."""

import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

# `torch.compiler.disable` imports Dynamo, which takes seconds. This waits for the first call.
never_compiled = torch._disable_dynamo


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`never_compiled`, for code that must not import Dynamo in a program that does not use it."""
    hidden = never_compiled(function)
    return wraps(function)(
        lambda *args: (hidden if "torch._dynamo" in sys.modules else function)(*args)
    )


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
