"""Shows what the backend does with a model.

run          the model's one run through the backend, and the module behind each op
parameters   puts back the parameters that the run wrote to
report       what was found
"""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from warpnorm._explaining.parameters import parameters_kept
from warpnorm._explaining.report import ExplainReport, report_on
from warpnorm._explaining.run import Run
from warpnorm._folding.untouched import untouched
from warpnorm._torch_internals.dynamo import fresh_dynamo


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> ExplainReport:
    """Shows what `model.compile(backend="warpnorm")` fuses in this call, and what it leaves.

    It calls `model(*args, **kwargs)` once through the backend, with the default options and in the
    caller's gradient and autocast modes. The model, its gradients, the random generators and all
    that torch.compile has compiled stay as they were. An argument that the call changes, such as a
    cache, is changed. The model may be patched or compiled already. No other thread may run
    compiled code meanwhile.

    Dynamo starts at no `forward` of torch's own. So for a bare `nn.Sequential`, this is what
    `compile` fuses after `patch(model, recompute=True)`, or within a module of yours.

    Returns a printable report. Its `fused` and `skipped` map module names to a formula or a reason,
    and its `graph_breaks` lists the places where Dynamo had to end a graph.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.ELU())
    >>> report = warpnorm.explain(model, torch.randn(2, 8))
    >>> report.fused, report.skipped, report.graph_breaks
    ({'0': 'layer_norm'}, {'1': 'elu has no fused op'}, [])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("explain cannot run a model with lazy modules: call it once first")
    run = Run(model)
    with fresh_dynamo() as breaks, untouched(model), parameters_kept(model):
        run.call(model, args, kwargs)
    return report_on(model, run, breaks)
