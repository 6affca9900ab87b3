"""Who is measured: warpnorm, its peers and the copy limit."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .cases import EPS, Case, Function, Op
from .workload import Workload


@dataclass(frozen=True)
class Contender:
    function: Function  # takes the case's operands
    overwrites_inputs: bool = False
    own_threads: bool = False  # runs on a thread pool other than torch's


def eager(case: Case, mode: str) -> Contender:
    return Contender(case.op.stock)


def eager_operators(op: Op, device: str) -> list[str]:
    """The operators that eager PyTorch runs for a small bf16 case, forward and backward.

    One outside `aten` has taken over from torch's usual kernel. Since 2.13, for one, torch sends
    rms_norm to its own copy of quack, as `_native::_fused_rms_norm_cutedsl_*`, where that can run.
    """
    case = Case(op, (2, 4096) if 2 in op.grid.ranks else (2, 64, 8), "bf16", "contiguous", device)
    step = Workload.forward(case).with_backward(case).bind(op.stock)
    try:
        # Without Kineto, which would attach to the GPU and could slow the launches timed later.
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            step()
    except Exception as failure:  # The cases that it fails in say more.
        return [f"failed: {type(failure).__name__}"]
    names = {event.name for event in profile.function_events}
    return sorted(name for name in names if re.fullmatch(r"\w+::\w+", name))


def compiled(case: Case, mode: str) -> Contender:
    # Past its recompile limit dynamo runs eagerly. The reset starts each case's count afresh, and
    # with fullgraph any fallback is an error.
    torch.compiler.reset()
    stock = case.op.stock
    return Contender(
        torch.compile(lambda *arguments: stock(*arguments), fullgraph=True, dynamic=False)
    )


def liger(case: Case, mode: str) -> Contender | None:
    from liger_kernel.transformers import functional as ops

    if case.op.name == "swiglu":  # Liger's GeGLU is the tanh form, so it is no peer of ours
        return Contender(ops.liger_swiglu, overwrites_inputs=True)
    functions: dict[str, Function] = {
        "layer_norm": lambda x, _, w, b, eps: ops.liger_layer_norm(x, w, b, eps),
        "rms_norm": lambda x, _, w, eps: ops.liger_rms_norm(x, w, eps, in_place=False),
        "add_rms_norm": lambda x, r, _, w, eps: ops.liger_fused_add_rms_norm(
            x, r, w, eps, in_place=False
        ),
        "group_norm": lambda x, groups, w, b: ops.liger_group_norm(x, w, b, len(w), groups, EPS),
    }
    return Contender(functions[case.op.name]) if case.op.name in functions else None


def quack(case: Case, mode: str) -> Contender | None:
    from quack import rmsnorm

    functions: dict[str, Function] = {
        "rms_norm": lambda x, _, w, eps: rmsnorm(x, w, eps=eps),
        "add_rms_norm": lambda x, r, _, w, eps: rmsnorm(x, w, residual=r, eps=eps, prenorm=True),
    }
    return Contender(functions[case.op.name]) if case.op.name in functions else None


def onnx_runtime(case: Case, mode: str) -> Contender | None:
    nodes = {
        "layer_norm": ("LayerNormalization", ["input", "weight", "bias"]),
        "rms_norm": ("RMSNormalization", ["input", "weight"]),
    }
    if case.op.name not in nodes or case.dtype != "fp32" or mode != "forward":
        return None
    import onnxruntime
    from onnx import TensorProto, helper

    kind, names = nodes[case.op.name]
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in [*names, "output"]
    )
    node = helper.make_node(kind, names, ["output"], epsilon=EPS)
    model = helper.make_model_gen_version(
        helper.make_graph([node], kind, inputs, [output]),
        opset_imports=[helper.make_opsetid("", 23)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    feed: dict[str, Any] = {}

    def run(*operands: Any) -> Any:
        if not feed:  # once, since its users have arrays already
            arrays = (value.numpy() for value in operands if isinstance(value, Tensor))
            feed.update(zip(names, arrays, strict=True))
        return session.run(None, feed)[0]

    return Contender(run, own_threads=True)


@dataclass(frozen=True)
class Peer:
    """`enter` returns None for a case that the peer does not offer."""

    enter: Callable[[Case, str], Contender | None]
    devices: tuple[str, ...] = ("cpu", "cuda")
    modules: tuple[str, ...] = ()

    def available(self, device: str) -> bool:
        return device in self.devices and all(map(importlib.util.find_spec, self.modules))


PEERS = {
    "eager": Peer(eager),
    "compile": Peer(compiled),
    "liger": Peer(liger, ("cuda",), ("liger_kernel",)),
    "quack": Peer(quack, ("cuda",), ("quack",)),
    "onnxruntime": Peer(onnx_runtime, ("cpu",), ("onnxruntime", "onnx")),
}


def copy(bytes_moved: int, device: str) -> Callable[[], Tensor]:
    """The limit: a copy that reads and writes `bytes_moved` in all, into warm memory."""
    source = torch.ones(bytes_moved // (2 * torch.float32.itemsize), device=device)
    return partial(source.clone().copy_, source)
