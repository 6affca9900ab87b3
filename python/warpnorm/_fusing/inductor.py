"""Divides the work with Inductor, so that adding warpnorm to it costs no speed.

To Inductor a fused op is a call that it cannot see into. That pays only where the kernel saves more
than the call costs, and more than Inductor would save by joining the op to its neighbours. Any
other op is handed over as its stock definition. The figures below are from fp32 models on AVX2.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from warpnorm._fusing.algebra import Algebra
from warpnorm._fusing.layouts import in_order
from warpnorm._fusing.notes import notes
from warpnorm._fusing.preparing import respell_own_op
from warpnorm._fusing.spellings import is_fused, op_of
from warpnorm._fusing.values import example, hint, memory_order, tensors_of
from warpnorm._ops.kinds import KINDS
from warpnorm._ops.record import OPS
from warpnorm._torch_internals.dynamo import nodes_of_current_module
from warpnorm._torch_internals.inductor import allow_caching, inductor_setting, settings_if_inductor

Settings = dict[str, Any]  # Inductor's, where they differ from the process's.

# A call takes some 25 µs longer than one of Inductor's, and a kernel saves about 0.4 ns an element.
_FEWEST_ELEMENTS = 2**16
# With one of these, our CPU kernels are 1.6 to 4.6 times as fast as Inductor's. Without, an
# elementwise op is bound by memory, and Inductor's takes 0.6 of the time, in place and joined.
_COSTLY_CURVES = {"exp", "erf", "tanh"}


def hand_over(node: Node, settings: Settings) -> str | None:
    """Makes the fused node a call that Inductor takes. If the work is left to it, says why."""
    function: Any = node.target
    name = function.__name__
    if name not in OPS:  # A pattern's own function, which is traced to the op that it calls.
        return None
    if (reason := _why_inductor_wins(node, name, settings)) and _has_exact_stock(node, name):
        results = tensors_of(node)
        if "out_dtype" in OPS[name].defaults:  # The stock definition knows nothing of autocast.
            node.update_kwarg("out_dtype", results[0].dtype)
        node.target, node.args = by_stock_definition, (name, list(map(memory_order, results)))
        return reason
    node.target = getattr(torch.ops.warpnorm, name)
    return None


def hand_over_patched_call(context: Any) -> None:
    """For the patched module that Dynamo has just traced, since Inductor may get it directly."""
    if torch.compiler.is_exporting():
        return
    settings = settings_if_inductor(context)
    for node in nodes_of_current_module(context):
        if str(node.target).startswith("warpnorm."):
            notes(node).is_from_patch = True
            if settings is not None:
                respell_own_op(node)
                hand_over(node, settings)
                allow_caching([by_stock_definition], {})


def gains_from_recompute(node: Node) -> bool:
    """As its record says, unless it returns a sum: backward would redo the whole stream."""
    if len(tensors_of(node)) > 1:
        return False
    if (record := OPS.get(getattr(node.target, "__name__", ""))) is None:
        return True
    given = {**record.defaults, **map_arg(node.kwargs, example)}
    return bool(record.replay and record.replay(given, example(node)))


def by_stock_definition(name: str, orders: list[list[int]], /, **arguments: Any) -> Any:
    """Each result has its dimensions in that order in memory, as the code after it expects."""
    results = OPS[name].stock(**arguments)
    if isinstance(results, Tensor):
        return _in_order(results, *orders)
    return tuple(map(_in_order, results, orders))


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if memory_order(tensor) == order else in_order(tensor, order)


def _why_inductor_wins(node: Node, name: str, settings: Settings) -> str | None:
    given: Any = node.kwargs
    is_frozen = inductor_setting("freezing", settings) and not torch.is_grad_enabled()
    is_evaluating = name == "batch_norm" and not given.get("training")
    if is_evaluating and is_frozen:
        return "is folded into the weights by freezing"
    if _is_the_user_s_own(node):  # Who calls an op by name is promised its accuracy.
        return None
    sizes = [hint(x.numel()) for each in node.all_input_nodes for x in tensors_of(each)]
    if None not in sizes and max(sizes) < _FEWEST_ELEMENTS:
        return "is too small to pay for a call"
    is_activation = name in ("activation", "gated_activation")
    if is_evaluating or is_activation:
        kind = given.get("kind") or given.get("activation")
        if not (kind and _is_costly(kind) and tensors_of(node)[0].is_cpu):
            return "is bound by memory, and can share a loop with its neighbours"
    if is_activation and is_frozen and _takes_epilogue(given[OPS[name].full_size[0]], settings):
        return "can run within the product before it"
    return None


def _is_the_user_s_own(node: Node) -> bool:
    """Whether it is, or has taken in, a call that neither `patch` nor a pattern wrote."""
    calls = map(notes, filter(is_fused, (node, *notes(node).replaced)))
    return not all(call.is_from_pattern or call.is_from_patch for call in calls)


def _is_costly(kind: str) -> bool:
    return bool(KINDS[kind].formula(Algebra(0).tensor(None)).curves() & _COSTLY_CURVES)


def _takes_epilogue(node: Node, settings: Settings) -> bool:
    """Freezing uses oneDNN's epilogues, but for an fp32 `linear`. Autotuning writes its own."""
    name = node.args[0] if node.target is by_stock_definition else (op := op_of(node)) and op.name
    if name == "linear":
        return example(node).dtype != torch.float32 or inductor_setting("max_autotune", settings)
    return name == "batch_norm" or str(name).startswith("conv")


def _has_exact_stock(node: Node, name: str) -> bool:
    """Stock definitions update no statistics, check no targets, and keep their input's type."""
    given: Any = node.kwargs
    updates = given.get("training", given.get("use_input_stats", name == "instance_norm"))
    if (updates and given.get("running_mean") is not None) or "target" in given:
        return False
    input = example(given[OPS[name].full_size[0]])
    return "out_dtype" in OPS[name].defaults or tensors_of(node)[0].dtype == input.dtype
